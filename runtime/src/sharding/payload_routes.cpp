#include "sharding/payload_routes.hpp"

#include <algorithm>

namespace rowstow::runtime {
namespace {

/// Returns each table's index among the views.
std::vector<int> describe_rows(const RankPlan& plan, ExchangePlan& routes) {
  RowRoutes& rows = routes.rows;
  const int members = plan.spec.topology.domain_size();
  std::vector<int> indices(plan.tables.size(), -1);
  int counts = 0;
  for (int t = 0; t < std::ssize(plan.tables); ++t) {
    const TableGrid& grid = plan.tables[t];
    if (!grid.deduplicated()) continue;
    const TableLayout& layout = *grid.layout;
    ops::RowsView view{layout.row_format(), t, routes.split_count(), -1, -1, counts};
    ++rows.splits;
    rows.bags[0] += layout.bags();
    rows.ids[0] += layout.id_capacity();
    rows.runs[0] += layout.distinct_capacity();
    if (grid.table->padding_idx) rows.chunks += layout.chunks();
    if (view.format.counted) {
      counts += grid.blocks() * grid.parts();
      rows.count_capacity += grid.parts() * layout.request_capacity(grid.split);
    }
    if (grid.exchange == Exchange::kHostRows) {
      view.relayed = rows.relayed++;
      view.first_link = routes.split_count();
      view.list_capacity = static_cast<std::uint32_t>(layout.relay_capacity());
      view.first_word = rows.message_words;
      view.first_own_word = rows.own_words;
      rows.splits += 2 * members;
      rows.message_words += 1 + layout.relay_capacity() * view.entry_words();
      rows.own_words += 1 + layout.distinct_capacity() * view.entry_words();
      rows.bags[1] += members;
      rows.runs[1] = rows.ids[1] +=
          layout.distinct_capacity() + (members - 1) * layout.relay_capacity();
    }
    indices[t] = static_cast<int>(rows.views.size());
    rows.views.push_back(view);
  }
  checked_count(std::max(rows.ids[0], rows.ids[1]), "ids");
  for (ops::RowsView& view : rows.views) {
    const TableGrid& grid = plan.tables[view.table];
    view.positions = grid.table->num_embeddings;
    if (!grid.table->hashing) continue;
    view.block_positions = std::max<std::int64_t>({rows.ids[0], rows.ids[1], 1});
    view.positions = grid.blocks() * view.block_positions;
  }
  return indices;
}

void add_payload(ExchangePlan& routes, const TableGrid& grid, int columns, int split, Link link) {
  const RowFormat format = grid.deduplicated()
                               ? grid.layout->row_format()
                               : RowFormat{grid.forward_type, grid.backward_type, true};
  routes.payloads.push_back({split, {format.row_bytes(columns), format.gradient_bytes(columns)}});
  routes.links.push_back(link);
}

void route_splits(const RankPlan& plan, const std::vector<int>& indices, ExchangePlan& routes) {
  RowRoutes& rows = routes.rows;
  const auto add = [&](ShardId id, int split, Link link) {
    const TableGrid& grid = plan.tables[id.table];
    if (!grid.sends_sequences() && !grid.deduplicated()) return;
    add_payload(routes, grid, grid.columns_of(id.part), split, link);
    if (!grid.deduplicated()) routes.payload_bytes += ops::Payload::kAlignment;
    if (!grid.deduplicated() || !grid.layout->row_format().counted) return;
    // The send splits' indices fill the range before the first receive split's.
    const int index = link.serves
                          ? static_cast<int>(rows.counted.size())
                          : rows.views[indices[id.table]].first_count + split - grid.first_split;
    rows.counted.push_back({split, index});
    rows.counted_links.push_back(link);
  };
  for (int owner = 0; owner < plan.world_size; ++owner) {
    for (const ShardId id : plan.shards[owner]) {
      add(id, plan.tables[id.table].send_split_of(id.block, id.part), {.peer = owner});
    }
  }
  for (int source = 0; source < plan.world_size; ++source) {
    for (int shard = 0; source != plan.rank && shard < std::ssize(plan.local_shards()); ++shard) {
      add(plan.local_shards()[shard], plan.send_split_count + routes.recv_split_of(shard, source),
          {.peer = source, .serves = true});
    }
  }
}

void route_relays(const RankPlan& plan, ExchangePlan& routes) {
  const int members = plan.spec.topology.domain_size();
  for (int link = 0; link < 2 * members; ++link) {
    const int peer = plan.rank / members * members + link % members;
    const bool serves = link >= members;
    for (const ops::RowsView& view : routes.rows.views) {
      if (view.relayed < 0 || (serves && peer == plan.rank)) continue;
      const TableGrid& grid = plan.tables[view.table];
      add_payload(routes, grid, static_cast<int>(grid.table->embedding_dim), view.first_link + link,
                  {Hop::kSourcesHost, peer, serves});
    }
  }
}

void reserve_room(const RankPlan& plan, ExchangePlan& routes) {
  const auto sequences = [](const TableGrid& grid, std::int64_t elements) {
    return grid.sends_sequences()
               ? elements * std::max(size_of(grid.forward_type), size_of(grid.backward_type))
               : 0;
  };
  for (const TableGrid& grid : plan.tables) {
    routes.payload_bytes +=
        grid.deduplicated()
            ? grid.layout->source_payload_bytes(grid.split)
            : sequences(grid, grid.layout->id_capacity() * grid.table->embedding_dim);
  }
  if (plan.world_size == 1) return;
  for (const ShardId id : plan.local_shards()) {
    const TableGrid& grid = plan.tables[id.table];
    const Extent size{grid.rows_of(id.block), grid.columns_of(id.part)};
    routes.payload_bytes += grid.deduplicated()
                                ? grid.layout->owner_payload_bytes(grid.split, size)
                                : sequences(grid, grid.id_capacity_of(id.block) * size.columns);
    if (grid.deduplicated() && grid.layout->row_format().counted) {
      routes.rows.count_capacity += grid.id_capacity_of(id.block);
    }
  }
}

}  // namespace

void route_payloads(const RankPlan& plan, ExchangePlan& routes) {
  const std::vector<int> indices = describe_rows(plan, routes);
  // Kept rows come first and are as large in both directions, so no gradient overwrites them.
  for (const ops::RowsView& view : routes.rows.views) {
    const int bytes = view.format.row_bytes(plan.tables[view.table].table->embedding_dim);
    routes.payloads.push_back({view.kept, {bytes, bytes}});
    routes.links.push_back({.peer = plan.rank});
  }
  route_splits(plan, indices, routes);
  route_relays(plan, routes);
  reserve_room(plan, routes);
}

}  // namespace rowstow::runtime
