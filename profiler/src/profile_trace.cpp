#include "rowstow/profiler/profile_trace.hpp"

#include <fmt/format.h>

#include "ordered_trace.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/profiler/internal/feature_columns.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {

TraceProfile profile_trace(const TracePaths& paths, const TraceColumn& column,
                           std::int64_t lookups_per_batch, const TraceProfileOptions& options) {
  AccessProfiler table = column.raw_keys ? AccessProfiler(Hashing{}, options.profile)
                                         : AccessProfiler(column.num_embeddings, options.profile);
  TraceProfileOptions settled = options;
  settled.trace.counts_samples = false;
  profiler::OrderedTrace trace(paths.all, {column}, settled);
  std::size_t ids = 0;
  std::vector<std::string> notes = trace.feed([&](std::span<const ColumnIds> chunk) {
    table.add_in_batches(chunk[0].ids, lookups_per_batch);
    ids += chunk[0].ids.size();
  });
  const std::string& name = trace.reader().name();
  if (ids == 0) {
    throw InputError(fmt::format("{}: holds no ids", name),
                     "check that this is the right file and column");
  }
  if (table.ids() == 0) {
    throw InputError(fmt::format("{}: holds {}, fewer than one batch of {}", name,
                                 internal::counted(ids, "id"), lookups_per_batch),
                     "record a longer trace, or lower --lookups-per-batch");
  }
  return {table.result(), std::move(notes), options.order};
}

SpecProfile profile_spec(const TracePaths& paths, const Spec& spec,
                         const std::vector<FeatureColumn>& columns,
                         std::optional<std::int64_t> samples_per_batch,
                         const TraceProfileOptions& options) {
  validate(spec);
  const std::vector<TraceColumn> wanted = profiler::columns_for(spec, columns);
  profiler::OrderedTrace trace(paths.all, wanted, options);
  std::vector<bool> given(wanted.size());
  for (std::size_t c = 0; c < given.size(); ++c) given[c] = trace.reader().has_column(c);
  SpecProfiler profiler(spec, given, samples_per_batch, options.profile, trace.reader().name());
  std::vector<std::string> notes =
      trace.feed([&](std::span<const ColumnIds> chunk) { profiler.add(chunk); });
  SpecProfile result = profiler.result();
  result.notes.insert(result.notes.begin(), notes.begin(), notes.end());
  result.order = options.order;
  return result;
}

}  // namespace rowstow
