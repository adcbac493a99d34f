#include "corners.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "rowstow/proposers/internal/parallel.hpp"
#include "rowstow/spec/internal/sharding_rules.hpp"

namespace rowstow::internal {
namespace {

constexpr double kEndless = std::numeric_limits<double>::infinity();

bool is_cached(const Split& split) {
  return split.compute_kernel == ComputeKernel::kFusedUvmCaching;
}

Load least_of(Load a, const Load& b) {
  for (std::size_t phase = 0; phase < kPhases; ++phase)
    a.ms[phase] = std::min(a.ms[phase], b.ms[phase]);
  return {a.ms, std::min(a.hbm, b.hbm), std::min(a.ddr, b.ddr)};
}

template <class LoadOn>
Load least_in(const RankGroup& group, LoadOn load_on) {
  Load least = load_on(group.samples.front());
  for (int rank : std::span(group.samples).subspan(1)) least = least_of(least, load_on(rank));
  return least;
}

void keep_worse(Need& need, Bytes needed, Bytes available) {
  const double with_common = static_cast<double>(needed) + need.every_rank;
  if (with_common - static_cast<double>(available) <= need.needed - need.available) return;
  need.needed = with_common;
  need.available = static_cast<double>(available);
}

void add_native_shapes(CornerList& list, double scale_ms) {
  const Spec& spec = list.space.spec();
  const Table& table = spec.tables[list.table];
  for (const Candidate& candidate : list.space.candidates(list.table)) {
    if (candidate.option.split.sharding_type == ShardingType::kDataParallel)
      list.add(candidate.option);
  }
  // Every type but data_parallel admits one whole shard, and under that they all cost the same.
  const std::vector<ShardingType> types = requested_types(spec, table);
  if (types.back() == ShardingType::kDataParallel) return;
  for (Exchange exchange : distinct_exchanges(spec, table, ShardingType::kTableWise)) {
    for (ComputeKernel kernel : allowed_kernels(spec, table, ShardingType::kTableWise)) {
      if (widest_width(spec, table) < table.embedding_dim) break;
      list.add({.split = {.compute_kernel = kernel, .exchange = exchange},
                .width = table.embedding_dim,
                .runs = {{0, physical_rows(table)}}});
    }
  }
  add_families(list, scale_ms);
}

/// TorchRec takes only the listed splits, but caches of any size.
void add_listed_shapes(CornerList& list) {
  const Spec& spec = list.space.spec();
  const auto kernels = allowed_kernels(spec, spec.tables[list.table], ShardingType::kTableWise);
  const bool caches_unlisted = list.space.cache_sizes(list.table).load_factors.empty() &&
                               std::ranges::count(kernels, ComputeKernel::kFusedUvmCaching) > 0;
  for (const Candidate& candidate : list.space.candidates(list.table)) {
    list.add(candidate.option);
    if (!caches_unlisted || candidate.option.split.compute_kernel != ComputeKernel::kFused)
      continue;
    ShardingOption cached = candidate.option;
    cached.split.compute_kernel = ComputeKernel::kFusedUvmCaching;
    list.add(cached);
  }
}

}  // namespace

CornerList::CornerList(const SearchSpace& search_space, const Lines& all_lines, int table_index)
    : space(search_space), lines(all_lines), table(table_index), usable(lines.group_count()) {
  const std::vector<int>& allowed = space.allowed_ranks(table);
  for (int rank : allowed) ++usable[lines.group_of(rank)];
  if (allowed.empty()) std::ranges::transform(lines.groups(), usable.begin(), &RankGroup::ranks);
}

double CornerList::smallest_size(const Split& split) const {
  return is_cached(split) ? space.cache_sizes(table).valid_factors.front() : 0;
}

Sample CornerList::start(const Split& split, const std::function<Load(int)>& every_rank) const {
  Sample sample{{split, {.available = kEndless}, {.available = kEndless}},
                {},
                std::vector<double>(lines.count())};
  Load floor;
  for (int index = 0; index < lines.group_count(); ++index) {
    const RankGroup& group = lines.groups()[index];
    const Load load = least_in(group, every_rank);
    floor = index == 0 ? load : least_of(floor, load);
    for (int side = 0; side < kSides; ++side)
      sample.amounts[lines.time(index, side)] = sides_of(load)[side];
    sample.amounts[lines.hbm(index)] = static_cast<double>(load.hbm) * group.ranks;
    sample.amounts[lines.ddr(index)] += static_cast<double>(load.ddr) * group.ranks;
  }
  for (int side = 0; side < kSides; ++side)
    sample.amounts[lines.floor(side)] = sides_of(floor)[side];
  sample.shape.hbm.every_rank = static_cast<double>(floor.hbm);
  sample.shape.ddr.every_rank = static_cast<double>(floor.ddr);
  for (Need* need : {&sample.shape.hbm, &sample.shape.ddr})
    need->total = need->every_rank * space.rank_count();
  return sample;
}

void CornerList::lower(Sample& sample, const Sample& first, const Sample& largest) const {
  const CacheSizes& sizes = space.cache_sizes(table);
  const Split& split = sample.shape.split;
  const double rounding =
      static_cast<double>(sizes.hbm_slack) * split.row_parts * split.column_parts;
  const auto lower_time = [&](double& ms, double most, double least) {
    if (std::isfinite(ms)) ms = ms * (1 - sizes.time_slack) - sizes.saving_slack * (most - least);
  };
  for (int line = 0; line < lines.count(); ++line) {
    if (lines.side_of(line) >= 0)
      lower_time(sample.amounts[line], first.amounts[line], largest.amounts[line]);
  }
  for (int group = 0; group < lines.group_count(); ++group) {
    sample.amounts[lines.hbm(group)] -= rounding;
    for (std::size_t i = 0; i < sample.corner.shares.size(); ++i) {
      if (sample.corner.shares[i].kind >= kSides) continue;
      lower_time(sample.corner.shares[i].by_group[group], first.corner.shares[i].by_group[group],
                 largest.corner.shares[i].by_group[group]);
    }
  }
}

void CornerList::add(Sample first, const std::function<Sample(double)>& sample_at) {
  envelope_.shapes.push_back(first.shape);
  if (!first.shape.fits()) return;
  const std::vector<double>& sizes = space.cache_sizes(table).valid_factors;
  const bool sized = is_cached(first.shape.split) && sizes.size() > 1;
  first.corner.cache_load_factor = smallest_size(first.shape.split);
  std::vector<Sample> samples{first};
  const auto append = [&](double size) {
    samples.push_back(sample_at(size));
    samples.back().corner.cache_load_factor = size;
  };
  for (std::size_t i = 1; sized && i < sizes.size() && samples.back().shape.fits(); ++i) {
    append(sizes[i]);
    if (samples.back().shape.fits()) continue;
    // The limit lies between the last two sizes; close in on it from both sides.
    Sample over = std::move(samples.back());
    samples.pop_back();
    std::optional<Sample> within;
    for (double low = sizes[i - 1]; over.corner.cache_load_factor > 1.01 * low;) {
      const double middle = std::sqrt(low * over.corner.cache_load_factor);
      Sample sample = sample_at(middle);
      sample.corner.cache_load_factor = middle;
      if (sample.shape.fits()) low = middle;
      (sample.shape.fits() ? within.emplace() : over) = std::move(sample);
    }
    if (within) samples.push_back(*std::move(within));
    samples.push_back(std::move(over));
  }
  const bool thinned = sized && space.cache_sizes(table).saving_slack > 0;
  const Sample largest = thinned ? sample_at(sizes.back()) : first;
  for (std::size_t i = 0; i < samples.size(); ++i) {
    Sample& sample = samples[i];
    if (sized) lower(sample, first, largest);
    sample.corner.shape = static_cast<int>(envelope_.shapes.size()) - 1;
    sample.corner.size = static_cast<int>(i);
    std::ranges::transform(sample.corner.excess_ms,
                           samples[std::min(i + 1, samples.size() - 1)].corner.excess_ms,
                           sample.corner.excess_ms.begin(), std::ranges::min);
    envelope_.corners.push_back(std::move(sample.corner));
    envelope_.amounts.insert(envelope_.amounts.end(), sample.amounts.begin(), sample.amounts.end());
  }
}

Sample CornerList::sample_on(const ShardingOption& option, int first_rank, int stacked,
                             double size) const {
  const CostModel& model = space.model();
  const auto index = static_cast<std::size_t>(table);
  Sample sample = start(option.split, [&](int rank) {
    return model.load_of(model.every_rank_cost(index, option.split, rank));
  });
  Sides lightest{kEndless, kEndless, kEndless};
  Sides& slowest = sample.corner.excess_ms;
  int position = 0;
  int pool = -1;
  Bytes pooled = 0;  // a unit's shards in one pool are neighbours
  for (const RowRun& run : option.runs) {
    int group = -1;
    Load load;
    // With one group, shards of a run beyond a host's differ from the others only in number.
    const int host = space.spec().topology.local_world_size;
    const int visited = lines.group_count() == 1 ? std::min(run.count, 2 * host) : run.count;
    const double copies = static_cast<double>(option.units()) * run.count / visited;
    for (int i = 0; i < visited; ++i) {
      const int rank = option.rank_of(first_rank, position + i);
      if (std::exchange(group, lines.group_of(rank)) != lines.group_of(rank)) {
        load = least_in(lines.groups()[group], [&](int like) {
          return model.load_of(model.shard_cost(
              {index, option.split, run.first_row, {run.rows, option.width_of(run)}, size, like}));
        });
      }
      const RankGroup& limits = lines.groups()[group];
      for (int side = 0; side < kSides; ++side) {
        const double ms = sides_of(load)[side];
        sample.amounts[lines.time(group, side)] += copies * ms / limits.ranks;
        lightest[side] = std::min(lightest[side], stacked * ms);
        slowest[side] = std::max(slowest[side], stacked * ms);
      }
      if (std::exchange(pool, space.rank(rank).pool) != space.rank(rank).pool) pooled = 0;
      pooled += stacked * load.ddr;
      keep_worse(sample.shape.hbm, stacked * load.hbm, limits.max_hbm);
      keep_worse(sample.shape.ddr, pooled, limits.max_ddr);
      sample.amounts[lines.hbm(group)] += copies * static_cast<double>(load.hbm);
      sample.amounts[lines.ddr(group)] += copies * static_cast<double>(load.ddr);
      sample.shape.hbm.total += copies * static_cast<double>(load.hbm);
      sample.shape.ddr.total += copies * static_cast<double>(load.ddr);
    }
    position += run.count;
  }
  // The next size stands in for the excess, which a floor that falls with the size would offset.
  for (int side = 0; option.span == space.rank_count() && !option.cached() && side < kSides;
       ++side) {
    sample.amounts[lines.floor(side)] += lightest[side];
    slowest[side] -= lightest[side];
  }
  return sample;
}

void CornerList::count_slots(const ShardingOption& option,
                             const std::vector<std::pair<int, int>>& sites, double size,
                             Sample& sample) const {
  const auto room_for = [](const Need& need) {
    return std::floor(std::max(need.available - need.every_rank, 0.0) /
                      std::max(need.needed - need.every_rank, 1e-9));
  };
  std::array<std::vector<double>, kSides> slots;
  for (const auto& [first_rank, count] : sites) {
    const Sample one = sample_on(option, first_rank, 1, size);
    const double most =
        std::min({room_for(one.shape.hbm), room_for(one.shape.ddr), 1.0 * option.units()});
    for (int stacked = 1; stacked <= most; ++stacked) {
      for (int side = 0; side < kSides; ++side) {
        slots[side].insert(slots[side].end(), std::min(count, option.units()),
                           stacked * one.corner.excess_ms[side]);
      }
    }
  }
  const bool enough = std::ssize(slots[0]) >= option.units();
  if (!enough && sample.shape.fits()) {
    Need& need = room_for(sample.shape.hbm) <= room_for(sample.shape.ddr) ? sample.shape.hbm
                                                                          : sample.shape.ddr;
    need.needed += room_for(need) * (need.needed - need.every_rank);
  }
  for (int side = 0; enough && side < kSides; ++side) {
    std::ranges::nth_element(slots[side], slots[side].begin() + option.units() - 1);
    sample.corner.excess_ms[side] =
        std::max(sample.corner.excess_ms[side], slots[side][option.units() - 1]);
  }
}

void CornerList::add(const ShardingOption& option) {
  std::map<std::vector<int>, std::size_t> kinds;
  // The first site of each kind, and how many there are.
  std::vector<std::pair<int, int>> sites;
  int site_count = 0;
  const bool alike = lines.group_count() == 1 && space.allowed_ranks(table).empty();
  for (int site = 0; site < (alike ? 1 : space.site_count(option)); ++site) {
    const int first_rank = site * option.stride;
    if (!space.allows(table, option, first_rank)) continue;
    ++site_count;
    std::vector<int> groups(alike ? 0 : option.span);
    for (int i = 0; i < std::ssize(groups); ++i)
      groups[i] = lines.group_of(option.rank_of(first_rank, i));
    const auto [kind, is_new] = kinds.try_emplace(std::move(groups), sites.size());
    if (is_new) sites.emplace_back(first_rank, 0);
    ++sites[kind->second].second;
  }
  if (sites.empty()) return;
  if (alike) site_count = space.site_count(option);
  if (option.one_domain()) site_count = std::min(site_count, space.spec().topology.domain_size());
  if (!space.colocated(table).empty()) site_count = 1;
  const bool one_place = sites.size() == 1 || site_count == 1;
  const int stacked = one_place ? (option.units() + site_count - 1) / site_count : 1;

  const std::size_t first_corner = envelope_.corners.size();
  const auto first_shape = static_cast<int>(envelope_.shapes.size());
  for (const auto& site : sites) {
    const auto sample_at = [&](double size) {
      Sample sample = sample_on(option, site.first, stacked, size);
      if (!one_place && option.units() > 1) count_slots(option, sites, size, sample);
      return sample;
    };
    add(sample_at(smallest_size(option.split)), sample_at);
  }
  // Units may lie on several kinds of site at once, so no branch may tell those apart.
  for (std::size_t i = first_corner;
       !one_place && option.units() > 1 && i < envelope_.corners.size(); ++i) {
    envelope_.corners[i].shape = first_shape;
  }
}

Envelope envelope_of(const SearchSpace& space, double scale_ms, int threads) {
  Envelope envelope{Lines(space), std::vector<TableEnvelope>(space.table_count())};
  parallel_for(space.table_count(), threads, [&](int table) {
    CornerList list(space, envelope.lines, table);
    if (space.spec().cost_model == CostModelKind::kNative) {
      add_native_shapes(list, scale_ms);
    } else {
      add_listed_shapes(list);
    }
    envelope.tables[table] = list.take();
  });
  return envelope;
}

}  // namespace rowstow::internal
