#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "rank_loads.hpp"
#include "rowstow/proposers/relaxation.hpp"

namespace rowstow::internal {

/// The ranks' loads with an energy that a local search can descend, in milliseconds summed over
/// ranks. A maximum gives no signal until the slowest rank changes, so time is instead charged by
/// its square above a target: far below the loads this is their mean, and just below the slowest
/// it is the maximum. Memory is an augmented Lagrangian while soft, and a wall once hard.
///
/// Changes are staged, and then committed or rolled back.
class SmoothCost {
 public:
  /// `scale_ms` is about what a good plan costs.
  SmoothCost(const SearchSpace& space, RankLoads loads, const Prices& prices, double scale_ms);

  const RankLoads& loads() const { return loads_; }
  bool is_hard() const { return hard_; }

  /// Moves the targets so that the mean rank is `softness` times the scale above them, and the
  /// prices of memory by these shares of the way to what the overflows and gaps suggest.
  void retarget(double softness, double price_rise, double price_fall);
  /// From now on no rank that is within its memory can leave it.
  void harden();
  /// Charges for the last share of each memory as if it were not there. A full rank would otherwise
  /// block every change that adds a few bytes to all ranks.
  void keep_clear(double hbm_share, double ddr_share) { clear_ = {hbm_share, ddr_share}; }

  void add(int rank, const Load& load) {
    touch(rank);
    loads_.add(rank, load);
  }
  void remove(int rank, const Load& load) {
    touch(rank);
    loads_.remove(rank, load);
  }
  /// Stages one `Candidate::every_rank` in place of another.
  void replace_everywhere(const std::vector<Load>& before, const std::vector<Load>& after);

  double staged_change() const;
  /// Returns false, and rolls back, if a load on every rank would break a hard limit.
  bool commit();
  void rollback();

  /// The energy that the load would add to the rank.
  double marginal(int rank, const Load& load) const;
  double energy(int rank) const { return energy(rank, loads_[rank]); }

  /// Ranks touched so far: the measure of effort.
  std::int64_t work() const { return work_; }
  void count_work(std::int64_t amount) { work_ += amount; }

 private:
  /// Energy is x (linear + quadratic x) for x bytes above the threshold, and huge past the wall.
  struct Limit {
    Bytes threshold = 0;
    double linear = 0;
    double quadratic = 0;
    double price = 0;
    Bytes wall = std::numeric_limits<Bytes>::max();

    double energy(Bytes used) const {
      const auto excess = static_cast<double>(std::max<Bytes>(used - threshold, 0));
      return used > wall ? 1e30 : excess * (linear + quadratic * excess);
    }
  };
  struct SavedRank {
    int rank;
    Load load;
  };
  struct SavedPool {
    int pool;
    Bytes used;
  };

  double energy(int rank, const Load& load) const {
    double squares = 0;
    for (std::size_t phase = 0; phase < kPhases; ++phase) {
      const double above = load.ms[phase] - targets_[phase];
      squares += above * (above + std::abs(above));  // twice the square, or 0; without a branch
    }
    return stiffness_ / 4 * squares + hbm_limits_[rank].energy(load.hbm);
  }

  void touch(int rank) {
    ++work_;
    if (rank_stamps_[rank] == stamp_) return;
    rank_stamps_[rank] = stamp_;
    saved_ranks_.push_back({rank, loads_[rank]});
    const int pool = space_.rank(rank).pool;
    if (pool_stamps_[pool] == stamp_) return;
    pool_stamps_[pool] = stamp_;
    saved_pools_.push_back({pool, loads_.pool_used(pool)});
  }

  void forget_staged();
  void retarget_time();
  /// Returns how far the target falls for each unit of weight.
  double retarget_phase(std::size_t phase, double weight);
  void reprice(Limit& limit, Bytes used, Bytes capacity, double clear, double ms_per_byte,
               double rise, double fall) const;

  const SearchSpace& space_;
  RankLoads loads_;
  double scale_ms_;
  /// What a byte is taken to weigh against time, where it sets how steep a soft limit is.
  double hbm_ms_per_byte_;
  double ddr_ms_per_byte_;
  double overlap_;
  double stiffness_ = 0;
  bool hard_ = false;
  std::array<double, 2> clear_{};
  PhaseTimes targets_{};
  std::vector<Limit> hbm_limits_;
  std::vector<Limit> ddr_limits_;
  /// The energy of one more byte on every rank.
  double all_hbm_price_ = 0;
  double all_ddr_price_ = 0;

  std::vector<SavedRank> saved_ranks_;
  std::vector<SavedPool> saved_pools_;
  /// By class of device; empty if nothing is staged.
  std::vector<Load> staged_everywhere_;
  std::vector<std::int64_t> rank_stamps_;
  std::vector<std::int64_t> pool_stamps_;
  std::int64_t stamp_ = 1;
  std::int64_t work_ = 0;
};

}  // namespace rowstow::internal
