#include "tightening.hpp"

#include <algorithm>
#include <cmath>

#include "rowstow/cost_model/internal/fbgemm_cache.hpp"

namespace rowstow::internal {
namespace {

class TightenedModel final : public CostModel {
 public:
  TightenedModel(std::unique_ptr<CostModel> model, const Spec& spec, Tightening limits)
      : model_(std::move(model)), spec_(spec), limits_(std::move(limits)) {
    for (int rank = 0; rank < spec.topology.world_size; ++rank) {
      largest_hbm_ = std::max(largest_hbm_, usable_hbm(spec, rank));
    }
  }

  Cost shard_cost(const ShardQuery& shard) const override {
    Cost cost = model_->shard_cost(shard);
    if (shard.split.compute_kernel != ComputeKernel::kFusedUvmCaching) return cost;
    const Table& table = spec_.tables[shard.table];
    const double lines =
        fbgemm_cache_lines(static_cast<double>(table.num_embeddings), shard.split.row_parts,
                           shard.size.rows, shard.cache_load_factor);
    if (const auto width = limits_.line_width.find({shard.table, shard.split.sharding_type});
        width != limits_.line_width.end()) {
      const std::int64_t unused = (width->second - shard.size.columns) * cache_element_bytes(table);
      cost.hbm_margin = std::max(
          cost.hbm_margin, static_cast<Bytes>(std::ceil(lines * static_cast<double>(unused))));
    }
    if (const auto cap = limits_.max_lines.find(shard.table);
        cap != limits_.max_lines.end() && lines > cap->second) {
      cost.hbm_margin += largest_hbm_;  // so that it fits nowhere
    }
    return cost;
  }

  Cost fixed_cost(int rank) const override {
    Cost cost = model_->fixed_cost(rank);
    cost.hbm_margin += limits_.spare_hbm;
    return cost;
  }

  Cost every_rank_cost(std::size_t table, const Split& split, int rank) const override {
    return model_->every_rank_cost(table, split, rank);
  }
  std::array<std::size_t, kTimeTerms> phases() const override { return model_->phases(); }
  Rating rating() const override { return model_->rating(); }
  CacheSizes cache_sizes(std::size_t table) const override { return model_->cache_sizes(table); }
  std::vector<std::int64_t> hot_rows(std::size_t table, RowOrder order) const override {
    return model_->hot_rows(table, order);
  }

 private:
  std::unique_ptr<CostModel> model_;
  const Spec& spec_;
  Tightening limits_;
  Bytes largest_hbm_ = 0;
};

}  // namespace

void Tightening::filter(std::size_t table, std::vector<ShardingOption>& options) const {
  if (const auto width = column_width.find(table); width != column_width.end()) {
    std::erase_if(options, [&](const ShardingOption& option) {
      return option.split.sharding_type == ShardingType::kColumnWise &&
             option.width != width->second;
    });
  }
  if (const auto cap = max_cached_width.find(table); cap != max_cached_width.end()) {
    const auto too_wide = [&](const ShardingOption& option) {
      return option.cached() && option.width > cap->second;
    };
    if (!std::ranges::all_of(options, too_wide)) std::erase_if(options, too_wide);
  }
}

std::unique_ptr<CostModel> Tightening::applied_to(std::unique_ptr<CostModel> model,
                                                  const Spec& spec) const {
  if (*this == Tightening{}) return model;
  return std::make_unique<TightenedModel>(std::move(model), spec, *this);
}

}  // namespace rowstow::internal
