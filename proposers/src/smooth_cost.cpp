#include "smooth_cost.hpp"

#include <cmath>
#include <limits>
#include <utility>

namespace rowstow::internal {
namespace {

/// Per byte: more than any time can outweigh.
constexpr double kWall = 1e30;
/// The exposed phases keep some weight, so that they do not drift up to the overlapped one.
constexpr double kMaxOverlap = 0.98;
/// Where the relaxation leaves memory free of charge, all of it weighs this share of all time.
constexpr double kFullMemoryCost = 0.25;

}  // namespace

SmoothCost::SmoothCost(const SearchSpace& space, RankLoads loads, const Prices& prices,
                       double scale_ms)
    : space_(space),
      loads_(std::move(loads)),
      scale_ms_(scale_ms),
      overlap_(std::min(prices.overlap, kMaxOverlap)),
      hbm_limits_(space.rank_count(), {.price = prices.per_hbm_byte}),
      ddr_limits_(space.pools().size(), {.price = prices.per_ddr_byte}),
      rank_stamps_(space.rank_count()),
      pool_stamps_(space.pools().size()) {
  const auto weigh = [&](double price, double capacity) {
    return std::max(price,
                    kFullMemoryCost * scale_ms * space.rank_count() / std::max(1.0, capacity));
  };
  hbm_ms_per_byte_ = weigh(prices.per_hbm_byte, space.capacity().hbm);
  ddr_ms_per_byte_ = weigh(prices.per_ddr_byte, space.capacity().ddr);
}

void SmoothCost::retarget(double softness, double price_rise, double price_fall) {
  stiffness_ = 1 / (softness * scale_ms_);
  retarget_time();
  all_hbm_price_ = all_ddr_price_ = 0;
  for (int rank = 0; rank < space_.rank_count(); ++rank) {
    reprice(hbm_limits_[rank], loads_[rank].hbm, space_.rank(rank).hbm, clear_[0], hbm_ms_per_byte_,
            price_rise, price_fall);
    all_hbm_price_ += hbm_limits_[rank].price;
    all_ddr_price_ += ddr_limits_[space_.rank(rank).pool].price;
  }
  for (int pool = 0; pool < std::ssize(ddr_limits_); ++pool) {
    reprice(ddr_limits_[pool], loads_.pool_used(pool), space_.pools()[pool], clear_[1],
            ddr_ms_per_byte_, price_rise, price_fall);
  }
  work_ += space_.rank_count();
}

void SmoothCost::harden() { hard_ = true; }

void SmoothCost::retarget_time() {
  double fall = 0;
  for (std::size_t phase = 0; phase < kOverlappedPhase; ++phase) {
    fall += retarget_phase(phase, 1 - overlap_);
  }
  fall += retarget_phase(kOverlappedPhase, std::max(overlap_, 1e-6));

  // The overlapped phase costs nothing until it outlasts the others. A damped Newton step moves
  // the weights towards where both end together.
  const double hidden = exposed_ms(targets_) + space_.model().rating().cover_ms;
  double& overlapped = targets_[kOverlappedPhase];
  if (fall > 0) {
    overlap_ = std::clamp(overlap_ + 0.5 * (overlapped - hidden) / fall, 0.0, kMaxOverlap);
  }
  overlapped = std::max(overlapped, hidden);
}

double SmoothCost::retarget_phase(std::size_t phase, double weight) {
  const int ranks = space_.rank_count();
  double slowest = 0;
  for (int rank = 0; rank < ranks; ++rank) slowest = std::max(slowest, loads_[rank].ms[phase]);
  double& target = targets_[phase];
  if (slowest <= 1e-12 * scale_ms_) {
    target = -weight / stiffness_ * (phase == 0);
    return 0;
  }
  // The target is where the slopes of all ranks add up to the phase's weight on each.
  const double wanted = weight * ranks / stiffness_;
  target = std::min(target, slowest - wanted / ranks);
  int above = 0;
  for (int before = -1; above != before;) {
    before = std::exchange(above, 0);
    double excess = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const double over = loads_[rank].ms[phase] - target;
      above += over > 0 ? 1 : 0;
      excess += std::max(over, 0.0);
    }
    if (above == 0) break;
    target += (excess - wanted) / above;
    if (std::abs(excess - wanted) <= 1e-3 * wanted) break;
  }
  return ranks / (stiffness_ * std::max(above, 1));
}

void SmoothCost::reprice(Limit& limit, Bytes used, Bytes capacity, double clear, double ms_per_byte,
                         double rise, double fall) const {
  const auto margin = static_cast<Bytes>(clear * static_cast<double>(capacity));
  if (hard_ && margin > 0 && used <= capacity) {
    limit = {capacity - margin, limit.price, 2 * ms_per_byte / static_cast<double>(margin),
             limit.price, capacity};
    return;
  }
  if (hard_) {
    // Where memory is still overfull its price doubles, until some change is worth making.
    const double price = std::max({limit.linear * 2, limit.price, 0.01 * ms_per_byte});
    limit = {capacity, used <= capacity ? kWall : std::min(price, kWall), 0, limit.price};
    return;
  }
  capacity -= margin;
  const double stiffness = stiffness_ * ms_per_byte * ms_per_byte;
  const auto excess = static_cast<double>(used - capacity);
  // One large shard in a wrong place must not set the price.
  const double step = std::clamp(stiffness * excess, -ms_per_byte, ms_per_byte);
  limit.price = std::max(0.0, limit.price + (excess > 0 ? rise : fall) * step);
  limit.quadratic = stiffness / 2;
  limit.threshold = capacity - static_cast<Bytes>(std::min(limit.price / stiffness, 0x1p60));
}

void SmoothCost::replace_everywhere(const std::vector<Load>& before,
                                    const std::vector<Load>& after) {
  if (before == after) return;
  staged_everywhere_.resize(space_.class_count());
  for (std::size_t i = 0; i < before.size(); ++i) staged_everywhere_[i] -= before[i];
  for (std::size_t i = 0; i < after.size(); ++i) staged_everywhere_[i] += after[i];
}

double SmoothCost::staged_change() const {
  double change = 0;
  for (const auto& [rank, load] : saved_ranks_) change += energy(rank) - energy(rank, load);
  for (const auto& [pool, used] : saved_pools_) {
    const Bytes now = loads_.pool_used(pool);
    if (now != used) change += ddr_limits_[pool].energy(now) - ddr_limits_[pool].energy(used);
  }
  if (staged_everywhere_.empty()) return change;
  // To first order, which spares a pass over all ranks for each change that is then refused.
  const Load& load = staged_everywhere_.front();
  const double ms = (1 - overlap_) * exposed_ms(load.ms) + overlap_ * load.ms[kOverlappedPhase];
  return change + ms * space_.rank_count() + all_hbm_price_ * static_cast<double>(load.hbm) +
         all_ddr_price_ * static_cast<double>(load.ddr);
}

bool SmoothCost::commit() {
  if (!staged_everywhere_.empty()) {
    const Load& load = staged_everywhere_.front();
    work_ += space_.rank_count() / 2;
    loads_.add_everywhere(staged_everywhere_);
    if (hard_ && (load.hbm > 0 || load.ddr > 0) && !loads_.fits()) {
      loads_.remove_everywhere(staged_everywhere_);
      rollback();
      return false;
    }
    for (std::size_t phase = 0; phase < kPhases; ++phase) targets_[phase] += load.ms[phase];
  }
  forget_staged();
  return true;
}

void SmoothCost::rollback() {
  for (const auto& [rank, load] : saved_ranks_) loads_.set(rank, load);
  forget_staged();
}

void SmoothCost::forget_staged() {
  saved_ranks_.clear();
  saved_pools_.clear();
  staged_everywhere_.clear();
  ++stamp_;
}

double SmoothCost::marginal(int rank, const Load& load) const {
  Load with = loads_[rank];
  with += load;
  double change = energy(rank, with) - energy(rank);
  if (load.ddr != 0) {
    const int pool = space_.rank(rank).pool;
    const Bytes used = loads_.pool_used(pool);
    change += ddr_limits_[pool].energy(used + load.ddr) - ddr_limits_[pool].energy(used);
  }
  return change;
}

}  // namespace rowstow::internal
