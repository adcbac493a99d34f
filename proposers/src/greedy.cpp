// Starts from each table's fastest option, and gives up speed where that frees the most memory
// until the shards pack. Caches stay at their floors.

#include <algorithm>
#include <queue>

#include "proposers.hpp"
#include "selection.hpp"

namespace rowstow::internal {
namespace {

class Demoter {
 public:
  Demoter(const Search& search, double grain)
      : space_(search.space), choices_(space_.table_count()) {
    for (int table = 0; table < space_.table_count(); ++table) {
      usable_.push_back(usable_candidates(search, table, grain));
      const int fastest = std::ranges::min(usable_[table], {}, [&](int index) {
        return time_of(floor_of(table, index)) * (1 + 1e-9 * index);
      });
      choose(table, fastest);
    }
  }

  /// Demotes until at most `fill` of each memory is used. Returns false if it cannot.
  bool reach(double fill) {
    // Relieving one memory can overfill the other.
    for (int turn = 0; turn < 3; ++turn) {
      if (relieve(&Footprint::hbm, fill) && relieve(&Footprint::ddr, fill) &&
          total_footprint(space_, choices_).hbm <= fill * space_.capacity().hbm) {
        return true;
      }
    }
    return false;
  }
  const Assignment& choices() const { return choices_; }

 private:
  struct Demotion {
    double bytes_per_ms = 0;
    int table = 0;
    int candidate = 0;
    bool operator<(const Demotion& other) const {
      return std::pair(bytes_per_ms, other.table) < std::pair(other.bytes_per_ms, table);
    }
  };

  static double time_of(const Footprint& footprint) {
    return footprint.exposed_ms + footprint.overlapped_ms;
  }

  /// Of each kernel, the candidates within the grain, or the finest if none is.
  static std::vector<int> usable_candidates(const Search& search, int table, double grain) {
    const std::vector<Candidate>& candidates = search.space.candidates(table);
    const auto grain_at = [&](const Candidate& candidate) {
      return std::max(grain, grain_of(search, candidate, candidate.footprints.front()));
    };
    std::array<double, names_of(ComputeKernel{}).size()> finest{};
    finest.fill(std::numeric_limits<double>::infinity());
    const auto finest_for = [&](const Candidate& candidate) -> double& {
      return finest[static_cast<std::size_t>(candidate.option.split.compute_kernel)];
    };
    for (const Candidate& candidate : candidates) {
      if (candidate.fits())
        finest_for(candidate) = std::min(finest_for(candidate), grain_at(candidate));
    }
    std::vector<int> usable;
    for (int index = 0; index < std::ssize(candidates); ++index) {
      const Candidate& candidate = candidates[index];
      if (candidate.fits() && grain_at(candidate) <= finest_for(candidate)) usable.push_back(index);
    }
    return usable;
  }

  const Footprint& floor_of(int table, int candidate) const {
    return space_.candidates(table)[candidate].footprints.front();
  }
  void choose(int table, int candidate) {
    choices_[table] = {candidate, floor_of(table, candidate).cache_load_factor};
  }

  void offer_demotion(int table, double Footprint::*memory, std::priority_queue<Demotion>& queue) {
    const Footprint& now = floor_of(table, choices_[table].candidate);
    Demotion best{.table = table};
    for (int candidate : usable_[table]) {
      const Footprint& next = floor_of(table, candidate);
      const double gain =
          (now.*memory - next.*memory) / std::max(1e-12, time_of(next) - time_of(now));
      if (gain > best.bytes_per_ms) best = {gain, table, candidate};
    }
    if (best.bytes_per_ms > 0) queue.push(best);
  }

  bool relieve(double Footprint::*memory, double fill) {
    double excess = total_footprint(space_, choices_).*memory - fill * (space_.capacity().*memory);
    if (excess <= 0) return true;
    std::priority_queue<Demotion> queue;
    for (int table = 0; table < space_.table_count(); ++table) offer_demotion(table, memory, queue);
    while (excess > 0 && !queue.empty()) {
      const Demotion step = queue.top();
      queue.pop();
      excess -= floor_of(step.table, choices_[step.table].candidate).*memory -
                floor_of(step.table, step.candidate).*memory;
      choose(step.table, step.candidate);
      offer_demotion(step.table, memory, queue);
    }
    return excess <= 0;
  }

  const SearchSpace& space_;
  std::vector<std::vector<int>> usable_;
  Assignment choices_;
};

}  // namespace

Proposal propose_greedy(const Search& search) {
  BestAssignment best(search.space);
  for (double grain : kGrains) {
    Demoter demoter(search, grain);
    for (double fill : {1.0, 0.97, 0.9, 0.75, 0.5}) {
      search.report("greedy", 0.1);
      const bool reached = demoter.reach(fill);
      Assignment assignment = demoter.choices();
      const bool packed = partition(search.space, assignment, search.options.partitioner);
      if (packed) best.offer(assignment);
      if (packed || !reached) break;
    }
  }
  return {best.get()};
}

}  // namespace rowstow::internal
