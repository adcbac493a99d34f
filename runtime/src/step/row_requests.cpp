#include "step/row_requests.hpp"

#include <algorithm>

namespace rowstow::runtime {

using std::int64_t;
using std::uint32_t;

RowRequests::RowRequests(Context& context, const Deduplication& deduplication)
    : context_(context),
      deduplication_(deduplication),
      routes_(context.routes.rows),
      views_(context.upload(routes_.views)),
      counted_(context.upload(routes_.counted)),
      own_lengths_(
          context.zeroed<uint32_t>(&TierBytes::exchange, routes_.bags[0] + 1 + routes_.chunks)),
      no_fault_(context.zeroed<ops::Fault>(&TierBytes::workspace, 1)),
      first_runs_(context.arena.on_device<uint32_t>(&TierBytes::workspace,
                                                    std::ssize(context.routes.block_starts))) {
  Arena& arena = context.arena;
  const RankPlan& plan = context.plan;
  const int64_t ids = routes_.ids[0];
  const bool scored =
      plan.any_table([](const TableGrid& grid) { return grid.scored && grid.deduplicated(); });
  own_ids_ = {arena.on_device<int64_t>(&TierBytes::exchange, ids),
              arena.on_device<float>(&TierBytes::exchange, plan.weighted ? ids : 0),
              arena.on_device<float>(&TierBytes::exchange, scored ? ids : 0)};
  lists_.own_ids = own_ids_.rows;
  lists_.scores =
      arena.on_device<std::uint64_t>(&TierBytes::exchange, scored ? routes_.runs[0] : 0);
  for (int i = 0; i < 2; ++i) {
    const int64_t sorted = std::max(ids, routes_.ids[1]);
    sort_.keys[i] = arena.on_device<std::uint64_t>(&TierBytes::workspace, sorted);
    sort_.positions[i] = arena.on_device<uint32_t>(&TierBytes::workspace, sorted);
  }
  sort_.workspace = deduplication.workspace();
  describe_first_tier();
  if (routes_.relayed > 0) describe_second_tier();
}

ops::ShardView RowRequests::shard_of(int index, int tier, int64_t ids) {
  const ops::RowsView& view = routes_.views[index];
  const TableGrid& grid = context_.plan.tables[view.table];
  const int members = context_.plan.spec.topology.domain_size();
  const auto columns = static_cast<int>(grid.table->embedding_dim);
  const bool to_relays = tier == 0 && view.relayed >= 0;
  // A relay's runs have at most one use for each member.
  const bool long_sums = tier == 0 || (view.format.trains && members > kGradientGroup);
  const ops::ShardView shard{
      .rows = view.positions * (to_relays ? members : 1),
      .positions = view.positions,
      .first_key = static_cast<int64_t>(tiers_[tier].keys),
      .table = index,
      .columns = columns,
      .row_bytes = view.format.row_bytes(columns),
      .type = view.format.row_type,
      .output_type = tier == 0 ? grid.output_type : view.format.row_type,
      .gradient_type = tier == 0 ? grid.output_type : view.format.gradient_type,
      .direct = tier == 0,
      .weighted = grid.table->weighted,
      .packed =
          std::ranges::all_of(grid.column_starts, [](int64_t start) { return start % 4 == 0; }),
      .trains = view.format.trains,
      .scaled = tier == 1 && view.format.scaled,
      .hashed = view.hashed(),
      .group_sums = context_.arena.on_device<float>(
          &TierBytes::workspace, long_sums ? (ids / kGradientGroup + 2) * columns : 0)};
  tiers_[tier].keys += shard.rows;
  ++tiers_[tier].shard_count;
  tiers_[tier].hashed |= shard.hashed;
  return shard;
}

void RowRequests::describe_first_tier() {
  std::vector<ops::TableView> tables;
  std::vector<ops::FeatureView> features;
  std::vector<ops::SendSplit> splits;
  std::vector<ops::ShardView> shards;
  std::vector<ops::SegmentView> segments;
  uint32_t bags = 0;
  auto chunk = static_cast<uint32_t>(routes_.bags[0] + 1);
  for (int index = 0; index < std::ssize(routes_.views); ++index) {
    const TableGrid& grid = context_.plan.tables[routes_.views[index].table];
    ops::TableView& table = tables.emplace_back(context_.routes.tables[routes_.views[index].table]);
    table.first_block = 0;
    table.blocks = table.column_parts = 1;
    table.first_split = index;
    table.first_feature = static_cast<int>(features.size());
    table.first_chunk = chunk;
    if (table.padded) chunk += static_cast<uint32_t>(grid.layout->chunks());
    table.direct = true;
    table.weighted = grid.table->weighted;
    table.deduplicated = false;
    splits.push_back({bags, table.bags, static_cast<uint32_t>(grid.sequence_bags)});
    shards.push_back(shard_of(index, 0, table.id_capacity));
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      ops::FeatureView& feature = features.emplace_back(context_.routes.features[f]);
      feature.table = index;
      segments.push_back({.shard = index,
                          .feature = f,
                          .first_bag = bags + feature.split_bag,
                          .samples = feature.samples,
                          .split_first_bag = bags,
                          .sequence = feature.sequence,
                          .mean = feature.mean});
    }
    bags += table.bags;
    max_blocks_ = std::max(max_blocks_, grid.blocks());
  }
  const auto sequences = std::stable_partition(segments.begin(), segments.end(),
                                               std::not_fn(&ops::SegmentView::sequence));
  tiers_[0].pooled_segments = static_cast<int>(sequences - segments.begin());
  tiers_[0].segment_count = static_cast<int>(segments.size());
  tiers_[0].segments = context_.upload(segments);
  tiers_[0].shards = context_.upload(shards);
  own_ = {context_.upload(tables), context_.upload(features), context_.upload(splits), nullptr,
          static_cast<int>(features.size())};
}

void RowRequests::describe_second_tier() {
  const RankPlan& plan = context_.plan;
  const Topology& topology = plan.spec.topology;
  const int members = topology.domain_size();
  std::vector<ops::ShardView> shards;
  std::vector<ops::SegmentView> segments;
  std::vector<std::uint8_t> near(context_.routes.block_starts.size(), 1);
  for (int index = 0; index < std::ssize(routes_.views); ++index) {
    const ops::RowsView& view = routes_.views[index];
    if (view.relayed < 0) continue;
    const TableGrid& grid = plan.tables[view.table];
    shards.push_back(
        shard_of(index, 1,
                 grid.layout->distinct_capacity() + (members - 1) * grid.layout->relay_capacity()));
    for (int member = 0; member < members; ++member) {
      const int link = member == plan.rank % members ? member : members + member;
      segments.push_back({.shard = view.relayed,
                          .feature = -1,
                          .split = view.first_link + link,
                          .sequence = true});
    }
    for (int i = 0; i < std::ssize(grid.ranks); ++i) {
      if (topology.domain_of(grid.ranks[i]) == topology.domain_of(plan.rank)) continue;
      near[context_.routes.tables[view.table].first_block + i / grid.parts()] = 0;
    }
  }
  tiers_[1].segment_count = static_cast<int>(segments.size());
  tiers_[1].segments = context_.upload(segments);
  tiers_[1].shards = context_.upload(shards);
  near_ = context_.upload(near);
  // NCCL copies a byte at a time unless both ends of a message are aligned to 16 bytes.
  const int64_t stride = (routes_.message_words + 1) / 2 * 2;
  const int64_t words = (members - 1) * stride;
  lists_ = {
      context_.zeroed<int64_t>(&TierBytes::exchange, words),
      context_.zeroed<int64_t>(&TierBytes::exchange, words),
      context_.arena.on_device<int64_t>(&TierBytes::exchange, routes_.own_words),
      stride,
      context_.arena.on_device<uint32_t>(&TierBytes::workspace, routes_.bags[1] + routes_.relayed),
      context_.zeroed<uint32_t>(&TierBytes::workspace, routes_.bags[1] + 1),
      lists_.scores,
      lists_.own_ids};
}

ops::Inputs RowRequests::own_inputs(const Slot& slot) const {
  ops::Inputs in = slot.inputs;
  in.tables = own_.tables;
  in.features = own_.features;
  in.send_splits = own_.send_splits;
  in.feature_count = own_.feature_count;
  return in;
}

ops::RowKeys RowRequests::keys_of(int tier) const {
  return {sort_.keys[0], tiers_[tier].keys, deduplication_.no_rows().data};
}

void RowRequests::number_keys(const Slot& slot, int tier) {
  Stream stream = context_.input_stream;
  const bool second = tier == 1;
  const int64_t ids = slot.max_tier_ids[tier];
  if (ids == 0) return;
  const ops::Grid grid{ids, 1, 1, slot.requests.tier(second).lookups.offsets + routes_.bags[tier]};
  // The sort's second buffers are free until it starts.
  const ops::KeySet set{reinterpret_cast<uint32_t*>(sort_.keys[1]), static_cast<uint32_t>(ids)};
  uint32_t* cell_of = sort_.positions[1];
  context_.device.zero_async(set.cells, 8 * ids, stream);
  context_.launch(ops::ClaimKeys{grid, slot.requests, lists_, second, set, cell_of}, stream);
  context_.launch(ops::NumberKeys{grid,
                                  slot.inputs,
                                  slot.requests,
                                  lists_,
                                  second,
                                  set.cells,
                                  cell_of,
                                  {near_},
                                  sort_.keys[0]},
                  stream);
}

void RowRequests::deduplicate(const Slot& slot, int tier) {
  if (tiers_[tier].hashed) number_keys(slot, tier);
  const int shards = tiers_[tier].shard_count;
  sort_.lookups = slot.requests.tier(tier == 1).lookups;
  sort_.count = sort_.lookups.offsets + routes_.bags[tier];
  sort_.max_count = slot.max_tier_ids[tier];
  // Every id is taken as cached, so that it learns its run.
  sort_.no_key = sort_.cached_keys = tiers_[tier].keys;
  sort_.shards_in_order = shards;
  context_.launch(sort_, context_.input_stream);
  context_.launch(ops::CountRuns{{shards}, sort_.lookups, shards}, context_.input_stream);
}

void RowRequests::collect(Slot& slot, ops::ErrorFlags* errors, uint32_t* lengths) {
  Stream stream = context_.input_stream;
  ops::Requests& requests = slot.requests;
  requests.views = views_;
  requests.members = context_.plan.spec.topology.domain_size();
  requests.member = context_.plan.rank % requests.members;
  requests.first.lookups.shards = tiers_[0].shards;
  requests.second.lookups.shards = tiers_[1].shards;
  const ops::Lookups& lookups = requests.first.lookups;
  const ops::Inputs own = own_inputs(slot);
  const int64_t ids = slot.max_tier_ids[0] = std::min(own.id_count, routes_.ids[0]);
  slot.max_tier_ids[1] =
      std::min(routes_.ids[1], ids + (requests.members - 1) * routes_.message_words);

  const ops::Grid bags{context_.routes.max_samples, own.feature_count, ids / routes_.bags[0]};
  const int64_t counters = routes_.bags[0] + 1 + routes_.chunks;
  context_.launch(
      ops::CountIds{bags, own, errors, own_lengths_, ids, routes_.chunks > 0 ? counters : 0},
      stream);
  context_.launch(ops::Scan{own_lengths_, lookups.offsets, counters, sort_.workspace}, stream);
  context_.launch(
      ops::RouteIds{bags, own, errors, context_.options.bad_ids == BadIds::kSkip, own_lengths_,
                    lookups.offsets, own_ids_.rows, own_ids_.weights, own_ids_.scores, ids},
      stream);
  context_.launch(ops::DescribeIds{bags,
                                   lookups,
                                   tiers_[0].segments,
                                   own_ids_.rows,
                                   own_ids_.weights,
                                   no_fault_,
                                   {},
                                   own_ids_.rows,
                                   nullptr,
                                   0,
                                   ids},
                  stream);
  context_.launch(ops::KeyByRelay{{ids, 1, 1, lookups.offsets + routes_.bags[0]},
                                  slot.inputs,
                                  requests,
                                  own_ids_.rows,
                                  {near_},
                                  keys_of(0)},
                  stream);
  deduplicate(slot, 0);
  if (lists_.scores != nullptr && ids > 0) {
    context_.device.zero_async(lists_.scores, 8 * std::min(ids, routes_.runs[0]), stream);
    context_.launch(
        ops::SumScores{
            {ids, 1, 1, &lookups.totals->cached_ids}, requests, own_ids_.scores, lists_.scores},
        stream);
  }
  if (routes_.relayed > 0) relay(slot);
  context_.launch(
      ops::CountRequests{
          {max_blocks_, tiers_[0].shard_count}, slot.inputs, requests, first_runs_, lengths},
      stream);
}

void RowRequests::relay(Slot& slot) {
  Stream stream = context_.input_stream;
  const ops::Inputs& in = slot.inputs;
  const ops::Requests& requests = slot.requests;
  const ops::Grid lists{requests.members, routes_.relayed};
  const ops::Grid runs{slot.max_tier_ids[0], 1, 1, &requests.first.lookups.totals->runs};
  context_.launch(ops::StartLists{lists, in, requests, lists_}, stream);
  context_.launch(ops::FillLists{runs, in, requests, lists_}, stream);
  context_.end_stage(Stage::kRoute, stream);

  const Bytes bytes = 8 * routes_.message_words;
  for (int message = 0; message + 1 < requests.members; ++message) {
    const int peer =
        context_.plan.rank - requests.member + message + (message >= requests.member ? 1 : 0);
    context_.exchanger.send(peer, lists_.sent + message * lists_.message_stride, bytes);
    context_.exchanger.receive(peer, lists_.received + message * lists_.message_stride, bytes);
  }
  context_.exchanger.exchange(stream);
  context_.end_stage(Stage::kExchange, stream);

  uint32_t* offsets = requests.second.lookups.offsets;
  const auto count = static_cast<int>(routes_.bags[1]);
  context_.launch(ops::MeasureLists{lists, in, requests, lists_}, stream);
  context_.launch(ops::Scan{lists_.lengths, offsets, count + 1, sort_.workspace}, stream);
  context_.launch(
      ops::DescribeListed{
          {slot.max_tier_ids[1], 1, 1, offsets + count}, in, requests, lists_, count, keys_of(1)},
      stream);
  deduplicate(slot, 1);
}

void RowRequests::write(const Slot& slot, ops::SentIds sent) {
  Stream stream = context_.input_stream;
  const ops::Requests& requests = slot.requests;
  if (const auto count = static_cast<int>(routes_.counted.size()); count > 0) {
    context_.launch(
        ops::PlaceCounts{{1, 1, 32}, slot.inputs, counted_, count, requests.count_starts}, stream);
  }
  for (const bool second : {false, true}) {
    if (routes_.relayed == (second ? 0 : std::ssize(routes_.views))) continue;
    const ops::Grid runs{slot.max_tier_ids[second], 1, 1,
                         &requests.tier(second).lookups.totals->runs};
    context_.launch(
        ops::WriteRequests{runs, slot.inputs, requests, lists_, second, first_runs_, sent}, stream);
  }
}

void RowRequests::receive(const Slot& slot) {
  ops::IdCount* counts = slot.requests.counts;
  for_messages(routes_.counted_links, [&](Link link, std::size_t first, std::size_t end) {
    int64_t count = 0;
    for (; first < end; ++first) count += slot.host_sequence_counts[routes_.counted[first].split];
    if (link.peer != context_.plan.rank) {
      context_.exchanger.list(link.peer, !link.serves, counts, count * Bytes{sizeof *counts});
    }
    counts += count;
  });
  const ops::Grid ids{slot.max_tier_ids[0], 1, 1, &slot.requests.first.lookups.totals->cached_ids};
  context_.launch(ops::PointAtKeptRows{ids, slot.inputs, slot.requests}, context_.input_stream);
}

}  // namespace rowstow::runtime
