#include "native_terms.hpp"

#include <limits>

#include "models.hpp"

namespace rowstow::internal {
namespace {

/// Sets fill unevenly, so pinned rows may take only this share of a cache.
constexpr double kPinnedShare = 0.75;

/// More than the guards and alignment of one shard's arrays.
constexpr Bytes kShardPadding = 10 * padded_bytes(256);

/// A shard's bytes are concave in its rows, so the least are those of one block with nearly all of
/// them. They are also never less than those of the whole.
Bytes least_over_rows(const TableLayout& layout, const ShardQuery& whole, const Split& split,
                      std::int64_t columns, std::int64_t row_unit, Bytes slack,
                      TierBytes MemoryBytes::*tier) {
  const auto bytes_of = [&](std::int64_t rows) {
    return (layout.shard_bytes(split, {rows, columns}, whole.cache_load_factor).*tier).total();
  };
  const Bytes uncut = bytes_of(whole.size.rows);
  const Bytes others = split.row_parts - 1;
  if (others == 0) return uncut;
  return std::max(uncut, bytes_of(whole.size.rows - others * row_unit) +
                             others * bytes_of(row_unit) - split.row_parts * slack);
}

}  // namespace

TableFacts facts_of(const Spec& spec, const Table& table, const TableLayout& layout) {
  TableTraffic traffic(spec, table, layout);
  const double pinned = traffic.curve().distinct_rows(1 + pipeline_shape(spec).depth) /
                        static_cast<double>(physical_rows(table));
  auto sizes = cache_sizes_of(table, traffic.curve(), pinned / kPinnedShare, {pinned});
  const DataType output = output_type_of(spec, table);
  const Comms comms = spec.training.comms.value_or(Comms{output, output});
  double sequence_ids = 0;
  double pooled_bags = 0;
  for (const Feature& feature : features_of(table)) {
    const auto bags = static_cast<double>(feature.batch_size.value_or(batch_per_rank(spec)));
    if (pooling_of(table, feature) == Pooling::kNone) {
      sequence_ids += feature.pooling_factor * bags;
    } else {
      pooled_bags += bags;
    }
  }
  const double sequence_share = sequence_ids > 0 ? sequence_ids / traffic.ids_per_rank() : 0;
  return {.traffic = std::move(traffic),
          .width = static_cast<double>(table.embedding_dim),
          .element_bytes = static_cast<double>(size_of(table.data_type)),
          .output_bytes = static_cast<double>(size_of(output)),
          .forward_bytes = static_cast<double>(size_of(comms.forward)),
          .backward_bytes = static_cast<double>(size_of(comms.backward)),
          .optimizer = optimizer_of(spec, table).type,
          .sequence_share = sequence_share,
          .pooled_bags = pooled_bags,
          .weighted = table.weighted,
          .pinned_factor = pinned,
          .cache_sizes = std::move(sizes),
          .pruning = table.pruning,
          .ids_per_row =
              static_cast<double>(table.num_embeddings) / static_cast<double>(physical_rows(table)),
          .hashed = table.hashing.has_value()};
}

void set_least_bytes(const TableLayout& layout, const ShardQuery& whole, std::int64_t row_unit,
                     double domain_size, Bytes rounding, LeastCost& least) {
  const Bytes parts = whole.split.column_parts;
  const Bytes narrow = whole.size.columns / parts;
  const Bytes wide_parts = whole.size.columns % parts;
  const Bytes slack = kShardPadding + rounding;
  std::vector<Split> variants{whole.split};
  if (whole.split.row_parts > 1) {
    variants = {whole.split, whole.split};
    variants[0].row_order = RowOrder::kIdentity;
    variants[1].row_order = RowOrder::kScrambled;
  }
  for (std::size_t i = 0; i < 2 && layout.reduces_in_host(whole.split); ++i) {
    variants.emplace_back(Split(variants[i])).fills_hosts = true;
  }
  least.every_rank.memory = {};
  for (TierBytes MemoryBytes::*tier : {&MemoryBytes::hbm, &MemoryBytes::host}) {
    Bytes shards = std::numeric_limits<Bytes>::max();
    Bytes every_rank = shards;
    for (Split split : variants) {
      const auto of_block = [&](std::int64_t columns) {
        return least_over_rows(layout, whole, split, columns, row_unit, slack, tier);
      };
      Bytes sum = (parts - wide_parts) * of_block(narrow);
      if (wide_parts > 0) sum += wide_parts * of_block(narrow + 1);
      shards = std::min(shards, parts == 1 ? sum : std::max<Bytes>(0, sum - parts * kShardPadding));
      // Blocks that fill domains are at least as many as one has ranks.
      if (split.fills_hosts)
        split.row_parts = std::max(split.row_parts, static_cast<int>(domain_size));
      every_rank = std::min(every_rank, (layout.every_rank_bytes(split).*tier).total());
    }
    (least.parts.front().memory.*tier).weights = shards;
    (least.every_rank.memory.*tier).workspace = every_rank;
  }
}

}  // namespace rowstow::internal
