#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "batch_peaks.hpp"
#include "ids.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/profiler/profile_trace.hpp"
#include "rowstow/spec/capacity.hpp"
#include "rowstow/spec/error.hpp"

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

std::vector<Subject> find_subjects(const Spec& spec, const std::vector<bool>& given,
                                   const std::string& source, std::vector<std::string>& warnings) {
  std::vector<Subject> subjects;
  std::vector<std::string> absent;
  std::vector<std::string> own_batch;
  std::size_t column = 0;
  for (std::size_t t = 0; t < spec.tables.size(); ++t) {
    const std::string name = qualified_name(spec.tables[t]);
    const std::vector<Feature> features = features_of(spec.tables[t]);
    std::vector<std::string> missing;
    for (const Feature& feature : features) {
      if (!given.at(column++)) missing.push_back(feature.name);
    }
    const auto differs = [&](const Feature& feature) {
      return feature.batch_size && *feature.batch_size != batch_per_rank(spec);
    };
    if (missing.size() == features.size()) {
      absent.push_back(name);
    } else if (!missing.empty()) {
      throw InputError(fmt::format("{}: has only some features of table \"{}\": it lacks {}",
                                   source, name, internal::listed(missing)),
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
    const Table& table = spec.tables[subject.table];
    return table.hashing ? ProfileOptions::kMaxTrackedRows : table.num_embeddings;
  });
  options.tracked_rows = share_of(options.tracked_rows, table_rows);
  std::vector<AccessProfiler> profilers;
  profilers.reserve(subjects.size());
  for (const Subject& subject : subjects) {
    const Table& table = spec.tables[subject.table];
    profilers.push_back(table.hashing ? AccessProfiler(*table.hashing, options)
                                      : AccessProfiler(table.num_embeddings, options));
  }
  return profilers;
}

void fill_in(Table& table, std::span<const Tally> tallies, std::int64_t samples) {
  for (std::size_t f = 0; f < tallies.size(); ++f) {
    const double mean =
        static_cast<double>(tallies[f].in_ended_batches) / static_cast<double>(samples);
    // A feature that is ever used does not round to 0.
    (table.features.empty() ? table.pooling_factor : table.features[f].pooling_factor) =
        std::max(mean > 0 ? 1.0 : 0.0, std::round(mean * 1e6)) / 1e6;
  }
  table.torchrec.timed_features.reset();
}

void raise_stated_limit(Table& table, std::int32_t longest, std::vector<std::string>& warnings) {
  if (!table.max_pooling_factor || *table.max_pooling_factor >= longest) return;
  warnings.push_back(
      fmt::format("max_pooling_factor of \"{}\" is raised from {} to {}, its longest sample",
                  qualified_name(table), *table.max_pooling_factor, longest));
  table.max_pooling_factor = longest;
}

/// Leaves the capacity as it was stated.
void expect_keys(Table& table, const AccessProfile& profile, std::vector<std::string>& warnings) {
  if (!table.hashing || !profile.keys) return;
  const KeyProfile& keys = *profile.keys;
  const auto stated = std::exchange(table.hashing->expected_keys, keys.expected_keys);
  if (stated && *stated < profile.distinct_rows) {
    warnings.push_back(
        fmt::format("expected_keys of \"{}\" is raised from {} to {}, since the trace alone has {}",
                    qualified_name(table), *stated, keys.expected_keys, profile.distinct_rows));
  }
  const double lost = lost_key_share(table);
  if (lost <= kNegligibleKeyLoss) return;
  warnings.push_back(fmt::format(
      "{1:.3g}% of the {2} keys that \"{0}\" expects would lose their rows, as it has {3}; to hold "
      "them, give --set 'tables[{0}].num_embeddings={4}'",
      qualified_name(table), 100 * lost, keys.expected_keys, table.num_embeddings,
      keys.suggested_capacity));
}

/// Ids in a bag that hold the fullest batch, and that leave the buffers no smaller than they were.
double limit_for(const Table& table, const TableLayout& sizes, std::int64_t fullest,
                 std::int32_t longest) {
  // Training's batches will not be these very ones.
  constexpr double kSpare = 1.25;
  const auto bags = static_cast<double>(sizes.bags());
  double limit = std::max(std::min<double>(kSpare * static_cast<double>(fullest) / bags, longest),
                          static_cast<double>(sizes.id_capacity()) / bags);
  for (const Feature& feature : features_of(table)) limit = std::max(limit, feature.pooling_factor);
  return std::ceil(100 * limit) / 100;
}

/// Some samples of a table's features together, one sample after another. They may lie in `merged`.
struct TableSamples {
  std::span<const std::int64_t> ids;
  std::span<const std::int32_t> lengths;
};

TableSamples by_sample(std::span<const ColumnIds> columns, ColumnIds& merged) {
  if (columns.size() == 1) return {columns.front().ids, columns.front().lengths};
  merged.ids.clear();
  merged.lengths.assign(columns.front().lengths.size(), 0);
  std::vector<std::size_t> next(columns.size());
  for (std::size_t sample = 0; sample < merged.lengths.size(); ++sample) {
    for (std::size_t f = 0; f < columns.size(); ++f) {
      merged.lengths[sample] += columns[f].lengths[sample];
      for (int i = 0; i < columns[f].lengths[sample]; ++i)
        merged.ids.push_back(columns[f].ids[next[f]++]);
    }
  }
  return {merged.ids, merged.lengths};
}

void check_samples(const ColumnIds& column, std::size_t samples, const Table& table,
                   std::size_t f) {
  const auto refuse = [&](const std::string& fault, const std::string& hint = {}) {
    return InputError(fmt::format("feature {}: {}", features_of(table)[f].name, fault), hint);
  };
  if (column.lengths.size() != samples) {
    throw refuse(fmt::format("has {}, where another has {}",
                             internal::counted(column.lengths.size(), "sample"), samples));
  }
  if (std::ranges::any_of(column.lengths, [](std::int32_t length) { return length < 0; }) ||
      std::accumulate(column.lengths.begin(), column.lengths.end(), std::int64_t{0}) !=
          std::ssize(column.ids)) {
    throw refuse("its samples' lengths do not add up to its ids");
  }
  if (table.hashing) return;
  for (const std::int64_t id : column.ids) {
    if (id >= 0 && id < table.num_embeddings) continue;
    throw refuse(
        fmt::format("id {} is outside the table's rows, 0 to {}", id, table.num_embeddings - 1),
        profiler::kRawKeysHint);
  }
}

}  // namespace

struct SpecProfiler::State {
  Spec spec;
  std::string source;
  std::int64_t batch = 0;
  std::vector<Tally> tallies;
  std::vector<std::string> warnings;
  std::vector<Subject> subjects;
  // Both by subject.
  std::vector<AccessProfiler> profilers;
  std::vector<profiler::BatchPeaks> peaks;
  std::int64_t samples = 0;
  ColumnIds merged;

  std::span<const Tally> tallies_of(const Subject& subject) const {
    return std::span(tallies).subspan(subject.first_column, subject.features);
  }
  std::int32_t longest_sample(const Subject& subject) const {
    return std::ranges::max(tallies_of(subject), {}, &Tally::longest_sample).longest_sample;
  }

  void add(std::size_t s, std::span<const ColumnIds> columns) {
    TableSamples all = by_sample(columns, merged);
    peaks[s].add(all.ids, all.lengths);
    for (std::int64_t done = 0; done < std::ssize(all.lengths);) {
      const std::int64_t count =
          std::min(std::ssize(all.lengths) - done, batch - (samples + done) % batch);
      const bool batch_ends = (samples + done + count) % batch == 0;
      std::int64_t ids = 0;
      for (std::size_t f = 0; f < columns.size(); ++f) {
        Tally& tally = tallies[subjects[s].first_column + f];
        for (const std::int32_t length : std::span(columns[f].lengths).subspan(done, count)) {
          tally.longest_sample = std::max(tally.longest_sample, length);
          tally.in_current_batch += length;
          ids += length;
        }
        if (batch_ends) tally.in_ended_batches += std::exchange(tally.in_current_batch, 0);
      }
      profilers[s].add(all.ids.first(ids));
      if (batch_ends) profilers[s].end_batch();
      all.ids = all.ids.subspan(ids);
      done += count;
    }
  }

  /// Not by the headroom, which would let one feature's burst grow every table's buffers.
  void hold_every_batch(SpecProfile& result) const {
    const Layout by_means(result.spec);
    std::vector<std::string> limited;
    for (std::size_t s = 0; s < subjects.size(); ++s) {
      Table& table = result.spec.tables[subjects[s].table];
      const TableLayout& sizes = by_means.table(subjects[s].table);
      profiler::BatchPeaks found = peaks[s];
      found.finish();
      if (table.max_pooling_factor || found.fit(sizes, physical_rows(table))) continue;
      table.max_pooling_factor =
          limit_for(table, sizes, found.of_rank(), longest_sample(subjects[s]));
      limited.push_back(fmt::format("{} ({})", qualified_name(table), *table.max_pooling_factor));
    }
    if (limited.empty()) return;
    result.notes.push_back("max_pooling_factor is set, so that buffers hold the fullest batch: " +
                           internal::listed(limited));
  }
};

SpecProfiler::SpecProfiler(const Spec& spec, const std::vector<bool>& given,
                           std::optional<std::int64_t> samples_per_batch,
                           const ProfileOptions& options, std::string source)
    : state_(std::make_unique<State>(State{spec, std::move(source)})) {
  validate(spec);
  State& state = *state_;
  state.batch = samples_per_batch.value_or(global_batch(spec));
  if (state.batch < 1) {
    throw InputError(fmt::format("samples per batch = {}: must be at least 1", state.batch),
                     "leave it out to use the spec's global batch");
  }
  if (options.horizon &&
      std::ranges::none_of(spec.tables, [](const Table& t) { return t.hashing.has_value(); })) {
    throw InputError("--horizon would have no effect: no table is hashed", "leave it out");
  }
  state.tallies.resize(given.size());
  state.subjects = find_subjects(spec, given, state.source, state.warnings);
  state.profilers = make_profilers(spec, state.subjects, options);
  for (const Subject& subject : state.subjects)
    state.peaks.emplace_back(spec, spec.tables[subject.table]);
}

SpecProfiler::SpecProfiler(SpecProfiler&&) noexcept = default;
SpecProfiler& SpecProfiler::operator=(SpecProfiler&&) noexcept = default;
SpecProfiler::~SpecProfiler() = default;

void SpecProfiler::add(std::span<const ColumnIds> features) {
  State& state = *state_;
  if (features.size() != state.tallies.size()) {
    throw InputError(fmt::format("got {}, where the spec has {}",
                                 internal::counted(features.size(), "feature"),
                                 state.tallies.size()));
  }
  if (state.subjects.empty()) return;
  const std::size_t samples = features[state.subjects.front().first_column].lengths.size();
  for (const Subject& subject : state.subjects) {
    for (std::size_t f = 0; f < subject.features; ++f) {
      check_samples(features[subject.first_column + f], samples, state.spec.tables[subject.table],
                    f);
    }
  }
  for (std::size_t s = 0; s < state.subjects.size(); ++s) {
    state.add(s, features.subspan(state.subjects[s].first_column, state.subjects[s].features));
  }
  state.samples += static_cast<std::int64_t>(samples);
}

SpecProfile SpecProfiler::result() const {
  const State& state = *state_;
  if (state.samples < state.batch && !state.subjects.empty()) {
    throw InputError(fmt::format("{}: holds {}, fewer than one global batch of {}", state.source,
                                 internal::counted(state.samples, "sample"), state.batch),
                     "record a longer trace, or profile smaller batches with --samples-per-batch");
  }
  SpecProfile result{.spec = state.spec,
                     .samples = state.samples - state.samples % state.batch,
                     .notes = state.spec.origin.notes,
                     .warnings = state.warnings};
  std::vector<std::string> unused;
  for (std::size_t s = 0; s < state.subjects.size(); ++s) {
    const Subject& subject = state.subjects[s];
    Table& table = result.spec.tables[subject.table];
    raise_stated_limit(table, state.longest_sample(subject), result.warnings);
    if (state.profilers[s].ids() == 0) {
      unused.push_back(qualified_name(table));
      continue;
    }
    AccessProfile profile = state.profilers[s].result();
    profile.access.global_batch_size = state.batch;
    table.access = profile.access;
    expect_keys(table, profile, result.warnings);
    fill_in(table, state.tallies_of(subject), result.samples);
    result.tables.push_back({subject.table, std::move(profile)});
  }
  warn_unchanged(unused, "because the trace has no id for it", result.warnings);
  if (result.tables.empty()) {
    throw InputError(fmt::format("{}: {}", state.source, fmt::join(result.warnings, "; ")),
                     "check the columns, or profile one table with --rows and --lookups-per-batch");
  }
  validate(result.spec);
  state.hold_every_batch(result);
  validate(result.spec);
  return result;
}

}  // namespace rowstow
