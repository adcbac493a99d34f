#include "stats/step_stats.hpp"

#include <algorithm>

namespace rowstow::runtime {
namespace {

using std::int64_t;

ops::KeyCounts key_counts_of(const Slot& done, int shard) {
  return done.host_key_counts != nullptr ? done.host_key_counts[shard] : ops::KeyCounts{};
}

void note_peaks(Context& context, const Shards& shards, const Slot& done) {
  const RankPlan& plan = context.plan;
  const auto raise = [](int64_t& most, int64_t ids) { most = std::max(most, ids); };
  int64_t ids_of_table = 0;
  for (int s = 0; s < shards.count(); ++s) {
    const int64_t ids =
        done.host_shard_counters[s].lookups + key_counts_of(done, s).rowless_lookups;
    raise(context.max_ids_received[s], ids);
    if (plan.world_size > 1 || shards[s].column_part != 0) continue;
    // A lone rank's host has no counts of what it sent, but its shards, in order, got it all.
    ids_of_table = ids + (plan.local_shards()[s].block > 0 ? ids_of_table : 0);
    raise(context.max_ids_given[shards[s].table], ids_of_table);
  }
  for (std::size_t t = 0; plan.world_size > 1 && t < plan.tables.size(); ++t) {
    const TableGrid& grid = plan.tables[t];
    if (grid.deduplicated()) continue;
    int64_t ids = 0;
    for (int block = 0; block < grid.blocks(); ++block) {
      ids += done.host_counts[grid.send_split_of(block, 0)];
    }
    raise(context.max_ids_given[t], ids);
  }
}

void note_ids(Context& context, const Shards& shards, const Slot& done) {
  ++context.counters.batches;
  context.counters.skipped_ids += done.host_faults[context.plan.rank].skipped_ids;
  for (std::size_t t = 0; t < context.bags_seen.size(); ++t) {
    const TableGrid& grid = context.plan.tables[t];
    context.bags_seen[t] +=
        done.staged.bags[grid.end_feature] - done.staged.bags[grid.first_feature];
  }
  for (const ops::RowsView& view : context.routes.rows.views) {
    const int64_t ids = done.host_counts[view.kept];
    context.counters.tables[context.plan.tables[view.table].spec_index].lookups += ids;
    context.max_ids_given[view.table] = std::max(context.max_ids_given[view.table], ids);
    context.distinct_in_ranks[view.table] += done.host_sequence_counts[view.kept];
  }
  note_peaks(context, shards, done);
}

}  // namespace

void count_batch(Context& context, const Shards& shards, const Slot& done) {
  Counters& counters = context.counters;
  if (done.scaled) counters.skipped_steps += done.host_skips->last;
  if (!done.repeated) note_ids(context, shards, done);
  for (int s = 0; s < shards.count(); ++s) {
    const ops::ShardCounters& counts = done.host_shard_counters[s];
    const ops::ShardView& shard = shards[s];
    const TableGrid& grid = shards.table_of(s);
    TableCounters& table = counters.tables[grid.spec_index];
    const ops::KeyCounts keys = key_counts_of(done, s);
    const bool speaks = !grid.replicated || context.plan.rank == 0;
    if (speaks) table.rejected_values += static_cast<int64_t>(counts.rejected_values);
    if (shard.column_part == 0) table.reassigned_rows += counts.reassigned;
    if (shard.column_part == 0 && !done.repeated) {
      const int64_t distinct = counts.runs + (speaks ? keys.rowless_keys : 0);
      if (!grid.deduplicated()) {
        table.lookups += counts.lookups + keys.rowless_lookups;
        context.distinct_in_ranks[shard.table] += distinct + counts.extra_sources;
      }
      context.distinct_in_domains[shard.table] += distinct + counts.extra_domains;
      table.unique_lookups += distinct;
      if (speaks) {
        table.admitted_keys += keys.admitted;
        table.evicted_keys += keys.evicted;
        table.rowless_keys += keys.rowless_keys;
      }
      table.misses += counts.misses;
      table.evictions += counts.evictions;
      table.overflows += counts.overflows;
      table.shared_lookups += counts.shared_lookups;
    }
    // A row that stays in host memory is read once per id, and read and written by the update.
    const bool uncached = grid.split.compute_kernel == ComputeKernel::kFusedUvm;
    const Bytes reads = !done.looked_up ? 0 : uncached ? counts.lookups : counts.overflow_lookups;
    const Bytes updates = !done.updated || !shard.trains ? 0
                          : uncached                     ? counts.runs
                                                         : counts.overflows;
    const Bytes line = grid.layout->line_bytes(shard.columns);
    table.bytes_from_host +=
        reads * shard.row_bytes + (counts.misses - counts.overflows + updates) * line;
    table.bytes_to_host += (counts.write_backs + updates) * line;
  }
}

}  // namespace rowstow::runtime
