#include "wiring.hpp"

#include <algorithm>

#include "pooled_routes.hpp"

namespace rowstow::runtime {
namespace {

ops::Place place_in_output(const FeatureLayout& feature) {
  const int size = size_of(feature.data_type);
  return {feature.offset / size, feature.stride / size};
}

void describe_tables(const Model& model, Wiring& wiring) {
  checked_count(model.bags, "bags");
  for (const TableGrid& grid : model.tables) {
    const Table& table = *grid.table;
    const bool leaves_trail =
        table.weighted || grid.sends_sequences() || (table.padding_idx && !grid.direct);
    const int index = static_cast<int>(wiring.tables.size());
    const RowOrder order = table.pruning ? RowOrder::kScrambled : grid.split.row_order;
    wiring.tables.push_back({.map = RowMap(order, table.num_embeddings, grid.name),
                             .rows = table.num_embeddings,
                             .first_block = static_cast<int>(wiring.block_starts.size()),
                             .blocks = grid.blocks(),
                             .first_piece = grid.first_piece,
                             .column_parts = grid.parts(),
                             .end_feature = grid.end_feature,
                             .first_bag = static_cast<std::uint32_t>(grid.first_bag),
                             .bags = static_cast<std::uint32_t>(grid.layout->bags()),
                             .id_capacity = checked_count(grid.layout->id_capacity(), "ids"),
                             .first_trail = leaves_trail ? wiring.trail_size : -1,
                             .padding = padding_id(table),
                             .output_type = grid.output_type,
                             .forward_type = grid.forward_type,
                             .backward_type = grid.backward_type,
                             .direct = grid.direct,
                             .weighted = table.weighted,
                             .scored = grid.scored,
                             .pruned = table.pruning.has_value()});
    for (int block = 0; block < grid.blocks(); ++block) {
      wiring.block_starts.push_back(grid.first_position(block));
    }
    if (leaves_trail) wiring.trail_size += grid.layout->id_capacity();
    wiring.sent_id_capacity += grid.parts() * grid.layout->id_capacity();

    auto bag = static_cast<std::uint32_t>(grid.first_bag);
    std::uint32_t sequence_bag = 0;
    auto pooled_bag = static_cast<std::uint32_t>(grid.sequence_bags);
    for (int f = grid.first_feature; f < grid.end_feature; ++f) {
      const FeatureLayout& feature = model.batch.features[f];
      const auto samples = static_cast<std::uint32_t>(feature.samples);
      std::uint32_t& piece_bag = feature.sequence ? sequence_bag : pooled_bag;
      wiring.features.push_back({place_in_output(feature), index, bag, piece_bag, samples, 1,
                                 feature.sequence, feature.mean});
      if (feature.sequence && !grid.direct) wiring.merged_sequences.push_back(f);
      piece_bag += samples;
      wiring.most_samples = std::max<std::int64_t>(wiring.most_samples, samples);
      bag += samples;
    }
  }
  checked_count(wiring.sent_id_capacity, "ids");
}

void describe_pieces(const Model& model, Wiring& wiring) {
  wiring.pieces.resize(model.piece_count);
  std::int64_t bags = 0;
  for (const std::vector<ShardId>& owned : model.shards) {
    wiring.sent_bags.push_back(checked_count(bags, "bags"));
    for (const ShardId id : owned) {
      const TableGrid& grid = model.tables[id.table];
      wiring.pieces[grid.piece_of(id.block, id.part)] = {
          static_cast<std::uint32_t>(bags), wiring.tables[id.table].bags,
          static_cast<std::uint32_t>(grid.sequence_bags),
          static_cast<int>(grid.column_starts[id.part]), grid.columns_of(id.part)};
      bags += grid.layout->bags();
    }
  }
  wiring.sent_bags.push_back(checked_count(bags, "bags"));
}

void describe_arrivals(const Model& model, Wiring& wiring) {
  wiring.first_arrivals = {0};
  for (const ShardId id : model.local_shards()) {
    const TableGrid& grid = model.tables[id.table];
    const int sources = grid.replicated ? 1 : model.world_size;
    wiring.first_arrivals.push_back(wiring.first_arrivals.back() + sources);
  }
  wiring.arrivals.resize(wiring.first_arrivals.back());
  std::int64_t bags = 0;
  for (int source = 0; source < model.world_size; ++source) {
    wiring.received_bags.push_back(checked_count(bags, "bags"));
    for (int shard = 0; shard < std::ssize(model.local_shards()); ++shard) {
      const int arrival = wiring.arrival_of(shard, source);
      if (arrival < 0) continue;
      const int table = model.local_shards()[shard].table;
      const std::uint32_t count = wiring.tables[table].bags;
      wiring.arrivals[arrival] = {static_cast<std::uint32_t>(bags), count,
                                  static_cast<std::uint32_t>(model.tables[table].sequence_bags)};
      bags += count;
    }
  }
  wiring.received_bags.push_back(checked_count(bags, "bags"));
}

/// Both ends of a message list its parcels in the order of the owner's shards.
void describe_parcels(const Model& model, Wiring& wiring) {
  wiring.first_parcel_byte = wiring.wire_bytes;
  const auto add = [&](ShardId id, int piece, int peer) {
    const TableGrid& grid = model.tables[id.table];
    if (!grid.sends_sequences()) return;
    const int columns = grid.columns_of(id.part);
    wiring.parcels.push_back(
        {piece,
         peer,
         {columns * size_of(grid.forward_type), columns * size_of(grid.backward_type)}});
    wiring.wire_bytes += ops::Parcel::kAlignment;
  };
  for (int owner = 0; owner < model.world_size; ++owner) {
    for (const ShardId id : model.shards[owner]) {
      add(id, model.tables[id.table].piece_of(id.block, id.part), owner);
    }
  }
  for (int source = 0; source < model.world_size; ++source) {
    for (int shard = 0; source != model.rank && shard < std::ssize(model.local_shards()); ++shard) {
      add(model.local_shards()[shard], model.piece_count + wiring.arrival_of(shard, source),
          source);
    }
  }

  const auto reserve = [&](const TableGrid& grid, std::int64_t elements) {
    if (!grid.sends_sequences()) return;
    wiring.wire_bytes +=
        elements * std::max(size_of(grid.forward_type), size_of(grid.backward_type));
  };
  for (const TableGrid& grid : model.tables) {
    reserve(grid, grid.layout->id_capacity() * grid.table->embedding_dim);
  }
  if (model.world_size == 1) return;
  for (const ShardId id : model.local_shards()) {
    const TableGrid& grid = model.tables[id.table];
    reserve(grid, grid.id_capacity_of(id.block) * grid.columns_of(id.part));
  }
}

void describe_segments(const Model& model, const PooledTargets& pooled, Wiring& wiring) {
  wiring.packed.assign(model.local_shards().size(), true);
  for (int source = 0; source < model.world_size; ++source) {
    for (int shard = 0; shard < std::ssize(model.local_shards()); ++shard) {
      const int arrival = wiring.arrival_of(shard, source);
      if (arrival < 0) continue;
      const ShardId id = model.local_shards()[shard];
      const TableGrid& grid = model.tables[id.table];
      const int piece = grid.piece_of(id.block, id.part);
      const int columns = grid.columns_of(id.part);
      const std::uint32_t first = wiring.arrivals[arrival].first_bag;
      for (int f = grid.first_feature; f < grid.end_feature; ++f) {
        const ops::FeatureView& feature = wiring.features[f];
        // This rank's own sequence rows go straight to where those from other ranks arrive.
        ops::SegmentView segment{
            .shard = shard,
            .feature = f,
            .source = source,
            .first_bag = first + feature.piece_bag,
            .samples = feature.samples,
            .piece_first_bag = first,
            .piece = source == model.rank ? piece : model.piece_count + arrival,
            .sequence = feature.sequence,
            .mean = feature.mean && grid.direct};
        if (!grid.direct && !feature.sequence) segment.target = pooled.at({piece, source, f});
        if ((segment.target.offset | segment.target.stride | columns) % 4 != 0) {
          wiring.packed[shard] = false;
        }
        wiring.segments.push_back(segment);
        wiring.pooled_segments += feature.sequence ? 0 : 1;
      }
    }
  }
  std::stable_partition(wiring.segments.begin(), wiring.segments.end(),
                        [](const ops::SegmentView& segment) { return !segment.sequence; });
}

/// In an order that depends on the plan alone, so that two ranks list their links alike.
void link_column_shards(const Model& model, Wiring& wiring) {
  std::vector<int> local(model.piece_count);
  for (int shard = 0; shard < std::ssize(model.local_shards()); ++shard) {
    const ShardId id = model.local_shards()[shard];
    local[model.tables[id.table].piece_of(id.block, id.part)] = shard;
  }
  for (const TableGrid& grid : model.tables) {
    for (int block = 0; grid.shares_squares() && block < grid.blocks(); ++block) {
      for (int pair = 0; pair < grid.parts() * grid.parts(); ++pair) {
        const int from = pair / grid.parts();
        const int to = pair % grid.parts();
        if (from != to && grid.rank_of(block, from) == model.rank) {
          wiring.squares.push_back(
              {grid.rank_of(block, to), true, local[grid.piece_of(block, from)], from});
        }
        if (from != to && grid.rank_of(block, to) == model.rank) {
          wiring.squares.push_back(
              {grid.rank_of(block, from), false, local[grid.piece_of(block, to)], from});
        }
      }
    }
  }
}

}  // namespace

Wiring::Wiring(const Model& model) : rank(model.rank) {
  describe_tables(model, *this);
  describe_pieces(model, *this);
  describe_arrivals(model, *this);
  describe_segments(model, route_pooled_sums(model, *this), *this);
  describe_parcels(model, *this);
  link_column_shards(model, *this);
}

}  // namespace rowstow::runtime
