#include "sharding/exchange_plan.hpp"

#include <algorithm>

#include "sharding/payload_routes.hpp"
#include "sharding/pooled_routes.hpp"

namespace rowstow::runtime {
namespace {

ops::Place place_in_output(const FeatureLayout& feature) {
  const int size = size_of(feature.data_type);
  return {feature.offset / size, feature.stride / size};
}

void describe_tables(const RankPlan& plan, ExchangePlan& routes) {
  checked_count(plan.bags, "bags");
  for (const TableGrid& grid : plan.tables) {
    const Table& table = *grid.table;
    const bool unbucketizes =
        table.weighted || grid.sends_sequences() || (table.padding_idx && grid.sends_outputs());
    const int index = static_cast<int>(routes.tables.size());
    const RowOrder order = maps_ids(table) ? RowOrder::kScrambled : grid.split.row_order;
    routes.tables.push_back({.map = RowMap(order, table.num_embeddings, grid.name),
                             .rows = table.num_embeddings,
                             .first_block = static_cast<int>(routes.block_starts.size()),
                             .blocks = grid.blocks(),
                             .first_split = grid.first_split,
                             .column_parts = grid.parts(),
                             .first_feature = grid.first_feature,
                             .end_feature = grid.end_feature,
                             .first_bag = static_cast<std::uint32_t>(grid.first_bag),
                             .bags = static_cast<std::uint32_t>(grid.layout->bags()),
                             .id_capacity = checked_count(grid.layout->id_capacity(), "ids"),
                             .first_destination = unbucketizes ? routes.destination_count : -1,
                             .padding = padding_id(table).value_or(0),
                             .output_type = grid.output_type,
                             .forward_type = grid.forward_type,
                             .backward_type = grid.backward_type,
                             .direct = grid.direct,
                             .weighted = table.weighted && !grid.deduplicated(),
                             .scored = grid.scored,
                             .pruned = table.pruning.has_value(),
                             .hashed = table.hashing.has_value(),
                             .padded = table.padding_idx.has_value(),
                             .deduplicated = grid.deduplicated()});
    for (int block = 0; block < grid.blocks(); ++block) {
      routes.block_starts.push_back(grid.first_position(block));
    }
    if (unbucketizes) routes.destination_count += grid.layout->id_capacity();
    routes.sent_id_capacity += grid.parts() * grid.layout->request_capacity(grid.split);

    auto bag = static_cast<std::uint32_t>(grid.first_bag);
    std::uint32_t sequence_bag = 0;
    auto pooled_bag = static_cast<std::uint32_t>(grid.sequence_bags);
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      const FeatureLayout& feature = plan.batch.features[f];
      const auto samples = static_cast<std::uint32_t>(feature.samples);
      std::uint32_t& split_bag = feature.sequence ? sequence_bag : pooled_bag;
      routes.features.push_back({place_in_output(feature), index, bag, split_bag, samples, 1,
                                 feature.sequence, feature.mean});
      if (feature.sequence && grid.sends_outputs()) routes.merged_sequences.push_back(f);
      split_bag += samples;
      routes.max_samples = std::max<std::int64_t>(routes.max_samples, samples);
      bag += samples;
    }
  }
  checked_count(routes.sent_id_capacity, "ids");
}

/// With several ranks, empty bags fill up each peer's, so that every message of lengths is aligned.
std::int64_t aligned_bags(const RankPlan& plan, std::int64_t bags) {
  return plan.world_size == 1
             ? bags
             : (bags + kMessageAlignment - 1) / kMessageAlignment * kMessageAlignment;
}

void describe_send_splits(const RankPlan& plan, ExchangePlan& routes) {
  routes.send_splits.resize(plan.send_split_count);
  std::int64_t bags = 0;
  for (const std::vector<ShardId>& owned : plan.shards) {
    routes.sent_bags.push_back(checked_count(bags, "bags"));
    for (const ShardId id : owned) {
      const TableGrid& grid = plan.tables[id.table];
      routes.send_splits[grid.send_split_of(id.block, id.part)] = {
          static_cast<std::uint32_t>(bags), grid.sent_bags(),
          grid.sent_sequence_bags(),        static_cast<int>(grid.column_starts[id.part]),
          grid.columns_of(id.part),         static_cast<int>(routes.sent_bags.size()) - 1,
          routes.sent_bags.back()};
      bags += grid.sent_bags();
    }
    bags = aligned_bags(plan, bags);
  }
  routes.sent_bags.push_back(checked_count(bags, "bags"));

  for (std::size_t t = 0; t < plan.tables.size(); ++t) {
    const TableGrid& grid = plan.tables[t];
    if (grid.deduplicated() || (grid.blocks() == 1 && !grid.table->padding_idx)) continue;
    routes.tables[t].first_chunk = checked_count(bags + 1 + routes.chunks, "bags");
    routes.tables[t].chunks = static_cast<std::uint32_t>(grid.layout->chunks());
    routes.chunks += grid.blocks() * grid.layout->chunks();
  }
  checked_count(bags + 1 + routes.chunks, "bags");
}

void describe_recv_splits(const RankPlan& plan, ExchangePlan& routes) {
  routes.first_recv_splits = {0};
  for (const ShardId id : plan.local_shards()) {
    const TableGrid& grid = plan.tables[id.table];
    const int sources = grid.replicated ? 1 : plan.world_size;
    routes.first_recv_splits.push_back(routes.first_recv_splits.back() + sources);
  }
  routes.recv_splits.resize(routes.first_recv_splits.back());
  std::int64_t bags = 0;
  for (int source = 0; source < plan.world_size; ++source) {
    routes.received_bags.push_back(checked_count(bags, "bags"));
    for (int shard = 0; shard < std::ssize(plan.local_shards()); ++shard) {
      const int recv_split = routes.recv_split_of(shard, source);
      if (recv_split < 0) continue;
      const TableGrid& grid = plan.tables[plan.local_shards()[shard].table];
      routes.recv_splits[recv_split] = {static_cast<std::uint32_t>(bags), grid.sent_bags(),
                                        grid.sent_sequence_bags()};
      bags += grid.sent_bags();
    }
    bags = aligned_bags(plan, bags);
  }
  routes.received_bags.push_back(checked_count(bags, "bags"));
}

void describe_segments(const RankPlan& plan, const PooledTargets& pooled, ExchangePlan& routes) {
  routes.packed.assign(plan.local_shards().size(), true);
  std::vector<ops::SegmentView> requests;
  std::vector<int> count_index(routes.split_count());
  for (const auto& [split, index] : routes.rows.counted) count_index[split] = index;
  for (int source = 0; source < plan.world_size; ++source) {
    for (int shard = 0; shard < std::ssize(plan.local_shards()); ++shard) {
      const int recv_split = routes.recv_split_of(shard, source);
      if (recv_split < 0) continue;
      const ShardId id = plan.local_shards()[shard];
      const TableGrid& grid = plan.tables[id.table];
      const int split = grid.send_split_of(id.block, id.part);
      const int columns = grid.columns_of(id.part);
      const std::uint32_t first = routes.recv_splits[recv_split].first_bag;
      // This rank's own rows go straight to where those from other ranks arrive.
      const int payload = source == plan.rank ? split : plan.send_split_count + recv_split;
      if (grid.deduplicated()) {
        routes.packed[shard] = columns % 4 == 0;
        requests.push_back({.target = {count_index[payload]},
                            .shard = shard,
                            .feature = -1,
                            .source = source,
                            .first_bag = first,
                            .samples = 1,
                            .split_first_bag = first,
                            .split = payload,
                            .sequence = true});
        continue;
      }
      for (int f = grid.first_feature; f < grid.end_feature; ++f) {
        const ops::FeatureView& feature = routes.features[f];
        ops::SegmentView segment{.shard = shard,
                                 .feature = f,
                                 .source = source,
                                 .first_bag = first + feature.split_bag,
                                 .samples = feature.samples,
                                 .split_first_bag = first,
                                 .split = payload,
                                 .sequence = feature.sequence,
                                 .mean = feature.mean && grid.direct};
        if (!grid.direct && !feature.sequence) segment.target = pooled.at({split, source, f});
        if ((segment.target.offset | segment.target.stride | columns) % 4 != 0) {
          routes.packed[shard] = false;
        }
        routes.segments.push_back(segment);
        routes.pooled_segments += feature.sequence ? 0 : 1;
      }
    }
  }
  std::stable_partition(routes.segments.begin(), routes.segments.end(),
                        [](const ops::SegmentView& segment) { return !segment.sequence; });
  routes.first_request_segment = static_cast<int>(routes.segments.size());
  routes.segments.insert(routes.segments.end(), requests.begin(), requests.end());
}

/// In an order that depends on the plan alone, so that two ranks list their links alike.
void link_column_shards(const RankPlan& plan, ExchangePlan& routes) {
  std::vector<int> local(plan.send_split_count);
  for (int shard = 0; shard < std::ssize(plan.local_shards()); ++shard) {
    const ShardId id = plan.local_shards()[shard];
    local[plan.tables[id.table].send_split_of(id.block, id.part)] = shard;
  }
  for (const TableGrid& grid : plan.tables) {
    for (int block = 0; grid.shares_squares() && block < grid.blocks(); ++block) {
      for (int pair = 0; pair < grid.parts() * grid.parts(); ++pair) {
        const int from = pair / grid.parts();
        const int to = pair % grid.parts();
        if (from != to && grid.rank_of(block, from) == plan.rank) {
          routes.squares.push_back(
              {grid.rank_of(block, to), true, local[grid.send_split_of(block, from)], from});
        }
        if (from != to && grid.rank_of(block, to) == plan.rank) {
          routes.squares.push_back(
              {grid.rank_of(block, from), false, local[grid.send_split_of(block, to)], from});
        }
      }
    }
  }
}

}  // namespace

ExchangePlan::ExchangePlan(const RankPlan& plan) : rank(plan.rank) {
  describe_tables(plan, *this);
  describe_send_splits(plan, *this);
  describe_recv_splits(plan, *this);
  route_payloads(plan, *this);
  describe_segments(plan, route_pooled_sums(plan, *this), *this);
  link_column_shards(plan, *this);
}

}  // namespace rowstow::runtime
