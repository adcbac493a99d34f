#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "chunks.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/profiler/internal/feature_columns.hpp"
#include "rowstow/profiler/profile_trace.hpp"

namespace rowstow {
namespace {

/// A table whose features are the trace columns from `first_column` on.
struct Subject {
  std::size_t table = 0;
  std::size_t first_column = 0;
  std::size_t features = 0;
};

/// Ids of one column.
struct Tally {
  std::int64_t in_ended_batches = 0;
  std::int64_t in_current_batch = 0;
  std::int32_t longest_sample = 0;
};

void warn_unchanged(const std::vector<std::string>& names, std::string_view reason,
                    std::vector<std::string>& warnings) {
  if (names.empty()) return;
  warnings.push_back(fmt::format("{} not profiled, {}: {}",
                                 internal::counted(names.size(), "table"), reason,
                                 internal::listed(names)));
}

std::vector<Subject> find_subjects(const Spec& spec, const TraceReader& reader,
                                   std::vector<std::string>& warnings) {
  std::vector<Subject> subjects;
  std::vector<std::string> absent;
  std::vector<std::string> own_batch;
  std::size_t column = 0;
  for (std::size_t t = 0; t < spec.tables.size(); ++t) {
    const std::string name = qualified_name(spec.tables[t]);
    const std::vector<Feature> features = features_of(spec.tables[t]);
    std::vector<std::string> missing;
    for (const Feature& feature : features) {
      if (!reader.has_column(column++)) missing.push_back(feature.name);
    }
    const auto differs = [&](const Feature& feature) {
      return feature.batch_size && *feature.batch_size != batch_per_rank(spec);
    };
    if (missing.size() == features.size()) {
      absent.push_back(name);
    } else if (!missing.empty()) {
      throw InputError(fmt::format("{}: has only some features of table \"{}\": it lacks {}",
                                   reader.name(), name, internal::listed(missing)),
                       "a miss curve covers them all; pair them with --column FEATURE=COLUMN");
    } else if (std::ranges::any_of(features, differs)) {
      own_batch.push_back(name);
    } else {
      subjects.push_back({t, column - features.size(), features.size()});
    }
  }
  warn_unchanged(absent, "for lack of a column", warnings);
  warn_unchanged(own_batch, "because a feature has its own batch size", warnings);
  return subjects;
}

/// The rows that each table may track: small tables leave their share to the others.
std::int64_t share_of(std::int64_t tracked_rows, std::vector<std::int64_t> table_rows) {
  // Fewer would put a curve more than half a point off.
  constexpr std::int64_t kLeastShare = 40'000;
  if (tracked_rows <= kLeastShare || tracked_rows >= ProfileOptions::kMaxTrackedRows) {
    return tracked_rows;
  }
  std::ranges::sort(table_rows, std::greater());
  while (table_rows.size() > 1 && table_rows.back() <= tracked_rows / std::ssize(table_rows)) {
    tracked_rows -= table_rows.back();
    table_rows.pop_back();
  }
  return std::max(kLeastShare, tracked_rows / std::max<std::int64_t>(1, std::ssize(table_rows)));
}

std::vector<AccessProfiler> make_profilers(const Spec& spec, const std::vector<Subject>& subjects,
                                           ProfileOptions options) {
  std::vector<std::int64_t> table_rows(subjects.size());
  std::ranges::transform(subjects, table_rows.begin(), [&](const Subject& subject) {
    return spec.tables[subject.table].num_embeddings;
  });
  options.tracked_rows = share_of(options.tracked_rows, table_rows);
  std::vector<AccessProfiler> profilers;
  profilers.reserve(subjects.size());
  for (const std::int64_t rows : table_rows) profilers.emplace_back(rows, options);
  return profilers;
}

void fill_in(Table& table, std::span<const Tally> tallies, std::int64_t samples,
             std::vector<std::string>& warnings) {
  std::int32_t longest = 0;
  for (std::size_t f = 0; f < tallies.size(); ++f) {
    const double mean =
        static_cast<double>(tallies[f].in_ended_batches) / static_cast<double>(samples);
    // A feature that is ever used does not round to 0.
    (table.features.empty() ? table.pooling_factor : table.features[f].pooling_factor) =
        std::max(mean > 0 ? 1.0 : 0.0, std::round(mean * 1e6)) / 1e6;
    longest = std::max(longest, tallies[f].longest_sample);
  }
  table.torchrec.timed_features.reset();
  if (table.max_pooling_factor && *table.max_pooling_factor < longest) {
    warnings.push_back(
        fmt::format("max_pooling_factor of \"{}\" is raised from {} to {}, its longest sample",
                    qualified_name(table), *table.max_pooling_factor, longest));
    table.max_pooling_factor = longest;
  }
}

/// The ids of a table's features, one sample after another. They may lie in `merged`.
std::span<const std::int64_t> by_sample(std::span<const ColumnIds> columns,
                                        std::vector<std::int64_t>& merged) {
  if (columns.size() == 1) return columns.front().ids;
  merged.clear();
  std::vector<std::size_t> next(columns.size());
  for (std::size_t sample = 0; sample < columns.front().lengths.size(); ++sample) {
    for (std::size_t f = 0; f < columns.size(); ++f) {
      for (int i = 0; i < columns[f].lengths[sample]; ++i)
        merged.push_back(columns[f].ids[next[f]++]);
    }
  }
  return merged;
}

/// Feeds the whole trace to the profilers, and returns the number of samples in it.
std::int64_t scan(TraceReader& reader, std::int64_t batch, const std::vector<Subject>& subjects,
                  const TraceProfileOptions& options, std::vector<AccessProfiler>& profilers,
                  std::vector<Tally>& tallies) {
  // Enough for runs of ids that are worth prefetching, however many the columns.
  const std::size_t chunk_ids =
      std::clamp(64 * tallies.size(), profiler::kChunkIds, 64 * profiler::kChunkIds);
  std::vector<ColumnIds> chunk;
  std::vector<std::int64_t> merged;
  std::int64_t samples = 0;
  while (const std::size_t count = reader.read(batch - samples % batch, chunk, chunk_ids)) {
    samples += static_cast<std::int64_t>(count);
    const bool batch_ends = samples % batch == 0;
    for (std::size_t s = 0; s < subjects.size(); ++s) {
      profilers[s].add(by_sample(
          std::span(chunk).subspan(subjects[s].first_column, subjects[s].features), merged));
      for (std::size_t f = 0; f < subjects[s].features; ++f) {
        const ColumnIds& column = chunk[subjects[s].first_column + f];
        Tally& tally = tallies[subjects[s].first_column + f];
        tally.longest_sample = std::max(tally.longest_sample, std::ranges::max(column.lengths));
        tally.in_current_batch += std::ssize(column.ids);
        if (batch_ends) tally.in_ended_batches += std::exchange(tally.in_current_batch, 0);
      }
      if (batch_ends) profilers[s].end_batch();
    }
    profiler::report_progress(options, reader, samples);
  }
  return samples;
}

}  // namespace

SpecProfile profile_spec(const std::filesystem::path& path, const Spec& spec,
                         const std::vector<FeatureColumn>& columns,
                         std::optional<std::int64_t> samples_per_batch,
                         const TraceProfileOptions& options) {
  validate(spec);
  const std::int64_t batch = samples_per_batch.value_or(global_batch(spec));
  if (batch < 1) {
    throw InputError(fmt::format("samples per batch = {}: must be at least 1", batch),
                     "leave it out to use the spec's global batch");
  }
  const std::vector<TraceColumn> wanted = profiler::columns_for(spec, columns);
  TraceReader reader(path, wanted, options.trace);
  SpecProfile result{.spec = spec, .notes = reader.notes()};
  const std::vector<Subject> subjects = find_subjects(spec, reader, result.warnings);
  std::vector<AccessProfiler> profilers = make_profilers(spec, subjects, options.profile);
  std::vector<Tally> tallies(wanted.size());

  const std::int64_t samples = scan(reader, batch, subjects, options, profilers, tallies);
  if (samples < batch) {
    throw InputError(fmt::format("{}: holds {}, fewer than one global batch of {}", reader.name(),
                                 internal::counted(samples, "sample"), batch),
                     "record a longer trace, or profile smaller batches with --samples-per-batch");
  }
  result.samples = samples - samples % batch;

  std::vector<std::string> unused;
  for (std::size_t s = 0; s < subjects.size(); ++s) {
    Table& table = result.spec.tables[subjects[s].table];
    if (profilers[s].ids() == 0) {
      unused.push_back(qualified_name(table));
      continue;
    }
    AccessProfile profile = profilers[s].result();
    profile.access.global_batch_size = batch;
    table.access = profile.access;
    fill_in(table, std::span(tallies).subspan(subjects[s].first_column, subjects[s].features),
            result.samples, result.warnings);
    result.tables.push_back({subjects[s].table, std::move(profile)});
  }
  warn_unchanged(unused, "because the trace has no id for it", result.warnings);
  if (result.tables.empty()) {
    throw InputError(fmt::format("{}: {}", reader.name(), fmt::join(result.warnings, "; ")),
                     "check the columns, or profile one table with --rows and --lookups-per-batch");
  }
  validate(result.spec);
  return result;
}

}  // namespace rowstow
