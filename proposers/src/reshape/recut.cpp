#include "recut.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rowstow::internal {
namespace {

/// Nearly equal multiples of `unit`; the last block may be short.
void deal(std::int64_t length, int parts, std::int64_t unit, std::vector<std::int64_t>& blocks) {
  const std::int64_t units = (length + unit - 1) / unit;
  blocks.assign(parts, units / parts * unit);
  for (std::int64_t i = 0; i < units % parts; ++i) blocks[i] += unit;
  blocks.back() -= units * unit - length;
}

Load scaled(const Load& load, double factor) {
  Load product{.hbm = static_cast<Bytes>(static_cast<double>(load.hbm) * factor),
               .ddr = static_cast<Bytes>(static_cast<double>(load.ddr) * factor)};
  for (std::size_t phase = 0; phase < kPhases; ++phase) product.ms[phase] = load.ms[phase] * factor;
  return product;
}

}  // namespace

int Recutter::any_rank(int table) {
  const std::vector<int>& allowed = space_.allowed_ranks(table);
  return allowed.empty() ? random_.below(space_.rank_count())
                         : allowed[random_.below(allowed.size())];
}

bool Recutter::lay(int table, Split split, double cache_load_factor, Cutting& cutting) {
  const Freedom& freedom = plan_.freedom(table);
  cutting.kernel = split.compute_kernel;
  cutting.exchange = split.exchange;
  cutting.cache_load_factor = 0;
  cutting.ranks.clear();
  if (cutting.replicated()) {
    cutting.rows.assign(space_.rank_count(), freedom.rows);
    cutting.widths = {freedom.width};
    cutting.ranks.resize(space_.rank_count());
    std::iota(cutting.ranks.begin(), cutting.ranks.end(), 0);
    return true;
  }
  if (std::ranges::count(freedom.kernels, cutting.kernel) == 0) return false;
  if (cutting.cached()) {
    const std::vector<double>& sizes = space_.cache_sizes(table).load_factors;
    cutting.cache_load_factor = std::clamp(cache_load_factor, sizes.front(), sizes.back());
  }
  const std::vector<int>& allowed = space_.allowed_ranks(table);
  const std::int64_t ranks = allowed.empty() ? space_.rank_count() : std::ssize(allowed);
  split.row_parts = static_cast<int>(std::clamp<std::int64_t>(
      split.row_parts, 1,
      std::min(ranks, (freedom.rows + freedom.row_unit - 1) / freedom.row_unit)));
  if (split.column_parts < 1 || split.column_parts > freedom.width / freedom.narrowest)
    return false;
  const auto anywhere = freedom.type_for(split.row_parts > 1, split.column_parts > 1, false);
  if (!anywhere && !freedom.type_for(split.row_parts > 1, split.column_parts > 1, true))
    return false;

  // Columns are read in sectors, so widths that are multiples of 8 waste least.
  std::int64_t step = 8;
  while (step > 1 && (freedom.width < step * split.column_parts || freedom.narrowest % step > 1 ||
                      random_.below(4) == 0))
    step /= 2;
  deal(freedom.width, split.column_parts, step, cutting.widths);
  deal(freedom.rows, split.row_parts, freedom.row_unit, cutting.rows);
  split.row_order = split.row_parts > 1 ? freedom.row_order : RowOrder::kIdentity;
  split.blocks_per_sum = 0;
  const bool adds_sums = split.row_parts > 1 && split.exchange == Exchange::kPooled;
  const bool in_domains = space_.spec().topology.domain_count() > 1 &&
                          (!anywhere || (adds_sums && random_.below(8) > 0));
  plan_.lift(table);
  for (const std::int64_t width : cutting.widths)
    place_block(table, split, width, in_domains, cutting);
  plan_.rollback();
  return true;
}

void Recutter::place_block(int table, const Split& split, std::int64_t width, bool in_domains,
                           Cutting& cutting) {
  const Topology& topology = space_.spec().topology;
  const std::vector<int>& allowed = space_.allowed_ranks(table);
  const int parts = split.row_parts;
  SmoothCost& cost = plan_.cost();
  loads_.clear();
  for (int index = 0; index < space_.class_count(); ++index) {
    loads_.push_back(plan_.shard_load(table, split, cutting.cache_load_factor,
                                      plan_.freedom(table).rows - cutting.rows.back(),
                                      {cutting.rows.back(), width}, space_.first_of_class(index)));
  }
  const auto load_on = [&](int rank) -> const Load& {
    return loads_[space_.rank(rank).device_class];
  };

  // A window of whole domains, so that the work does not grow with the cluster.
  const int domain = topology.domain_size();
  const int window =
      std::min(space_.rank_count(), (4 * parts + 24 + domain - 1) / domain * domain + domain);
  const int first = random_.below(topology.domain_count()) * domain;
  scores_.clear();
  for (int i = 0; i < (allowed.empty() ? window : std::ssize(allowed)); ++i) {
    const int rank = allowed.empty() ? (first + i) % space_.rank_count() : allowed[i];
    scores_.emplace_back(cost.marginal(rank, load_on(rank)), rank);
  }
  cost.count_work(std::ssize(scores_));
  std::ranges::sort(scores_);
  if (in_domains) {
    // A domain is as good as the ranks that it would give.
    const int wanted = std::min(parts, domain);
    std::vector<int> counts(topology.domain_count());
    domain_scores_.assign(counts.size(), 0);
    for (const auto& [score, rank] : scores_) {
      if (counts[topology.domain_of(rank)]++ < wanted)
        domain_scores_[topology.domain_of(rank)] += score;
    }
    if (parts == 1 && !cutting.ranks.empty())
      domain_scores_[topology.domain_of(cutting.ranks.front())] = -HUGE_VAL;
    std::ranges::stable_sort(scores_, {}, [&](const auto& scored) {
      const int own = topology.domain_of(scored.second);
      return std::tuple(counts[own] < wanted, domain_scores_[own], own);
    });
  }
  const auto chosen = static_cast<std::ptrdiff_t>(cutting.ranks.size());
  for (int i = 0; i < parts; ++i) {
    cutting.ranks.push_back(scores_[i].second);
    cost.add(cutting.ranks.back(), load_on(cutting.ranks.back()));
  }
  std::sort(cutting.ranks.begin() + chosen, cutting.ranks.end());
}

bool Recutter::even_out(int table, double share, Cutting& cutting) {
  constexpr int kChunks = 4;
  const Freedom& freedom = plan_.freedom(table);
  const int parts = cutting.row_parts();
  const std::int64_t unit = freedom.row_unit;
  const std::int64_t units = freedom.rows / unit;
  const std::int64_t chunk =
      std::llround(share * static_cast<double>(units) / (parts * kChunks)) * unit;
  if (parts == 1 || chunk == 0 || cutting.replicated()) return true;
  if (!plan_.stage(table, cutting)) return false;
  SmoothCost& cost = plan_.cost();

  // What a chunk adds, by column block and class of device. A short stretch seldom has a hot row.
  const std::int64_t stretch = std::max(unit, freedom.rows / parts / unit / 8 * unit);
  const auto first_row =
      static_cast<std::int64_t>(random_.uniform() * static_cast<double>(std::max<std::int64_t>(
                                                        0, freedom.rows - 2 * stretch)));
  loads_.clear();
  for (const std::int64_t width : cutting.widths) {
    for (int index = 0; index < space_.class_count(); ++index) {
      const auto load_of = [&](std::int64_t rows) {
        return plan_.shard_load(table, plan_.staged_split(), cutting.cache_load_factor, first_row,
                                {rows, width}, space_.first_of_class(index));
      };
      Load added = load_of(2 * stretch);
      added -= load_of(stretch);
      loads_.push_back(scaled(added, static_cast<double>(chunk) / static_cast<double>(stretch)));
    }
  }
  const auto for_each_shard = [&](int block, auto visit) {
    for (int column = 0; column < cutting.column_parts(); ++column) {
      const int rank = cutting.ranks[column * parts + block];
      visit(rank, loads_[column * space_.class_count() + space_.rank(rank).device_class]);
    }
  };
  const auto energy_of_chunk = [&](int block) {
    double energy = 0;
    for_each_shard(block, [&](int rank, const Load& load) { energy += cost.marginal(rank, load); });
    cost.count_work(cutting.column_parts());
    return energy;
  };

  std::int64_t taken = 0;
  for (int block = 0; block < parts; ++block) {
    const std::int64_t count = std::min<std::int64_t>(kChunks, (cutting.rows[block] - 1) / chunk);
    for_each_shard(block, [&](int rank, const Load& load) {
      cost.remove(rank, scaled(load, static_cast<double>(count)));
    });
    cutting.rows[block] -= count * chunk;
    taken += count;
  }
  scores_.clear();
  for (int block = 0; block < parts; ++block) scores_.emplace_back(energy_of_chunk(block), block);
  std::ranges::make_heap(scores_, std::greater{});
  while (taken > 0) {
    std::ranges::pop_heap(scores_, std::greater{});
    auto& [energy, block] = scores_.back();
    // Blocks that share a host's memory make each other dearer.
    if (energy_of_chunk(block) <= energy) {
      for_each_shard(block, [&](int rank, const Load& load) { cost.add(rank, load); });
      cutting.rows[block] += chunk;
      --taken;
    }
    energy = energy_of_chunk(block);
    std::ranges::push_heap(scores_, std::greater{});
  }
  plan_.rollback();
  return true;
}

}  // namespace rowstow::internal
