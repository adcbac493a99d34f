#include "rowstow/profiler/profile_trace.hpp"

#include <fmt/format.h>

#include "chunks.hpp"
#include "rowstow/base/internal/text.hpp"

namespace rowstow {

TraceProfile profile_trace(const std::filesystem::path& path, const TraceColumn& column,
                           std::int64_t lookups_per_batch, const TraceProfileOptions& options) {
  AccessProfiler table(column.num_embeddings, options.profile);
  TraceReader reader(path, {column}, options.trace);
  std::vector<ColumnIds> chunk;
  std::int64_t samples = 0;
  std::size_t ids = 0;
  while (const std::size_t count = reader.read(profiler::kChunkIds, chunk, profiler::kChunkIds)) {
    table.add_in_batches(chunk[0].ids, lookups_per_batch);
    samples += static_cast<std::int64_t>(count);
    ids += chunk[0].ids.size();
    profiler::report_progress(options, reader, samples);
  }
  if (ids == 0) {
    throw InputError(fmt::format("{}: holds no ids", reader.name()),
                     "check that this is the right file and column");
  }
  if (table.ids() == 0) {
    throw InputError(fmt::format("{}: holds {}, fewer than one batch of {}", reader.name(),
                                 internal::counted(ids, "id"), lookups_per_batch),
                     "record a longer trace, or lower --lookups-per-batch");
  }
  return {table.result(), reader.notes()};
}

}  // namespace rowstow
