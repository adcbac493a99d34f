#include "simplify.hpp"

#include <algorithm>
#include <numeric>

#include "cache_steps.hpp"
#include "move_evaluator.hpp"

namespace rowstow::internal {
namespace {

class Simplifier {
 public:
  Simplifier(const Search& search, const Assignment& assignment, double limit_ms)
      : search_(search),
        space_(search.space),
        limit_ms_(limit_ms),
        evaluator_(space_, assignment, search.relaxation.prices, limit_ms),
        all_ranks_(space_.rank_count()),
        now_ms_(evaluator_.cost().loads().cost()) {
    std::iota(all_ranks_.begin(), all_ranks_.end(), 0);
    evaluator_.cost().harden();
    evaluator_.cost().retarget(/*softness=*/0.01, 0, 0);
  }

  Assignment run() {
    std::vector<int> tables(space_.table_count());
    std::iota(tables.begin(), tables.end(), 0);
    std::ranges::stable_sort(tables, std::greater{}, [&](int table) {
      return evaluator_.candidate(table).option.shard_count();
    });
    for (auto pass :
         {&Simplifier::merge_shards, &Simplifier::move_into_hbm, &Simplifier::trim_cache}) {
      for (int table : tables) {
        search_.report("tidying", 0.1);
        (this->*pass)(table);
      }
    }
    return evaluator_.assignment();
  }

 private:
  /// Commits the staged change to `table` if the plan then fits and costs at most `max_ms`.
  bool keep_if_within(int table, int candidate, double max_ms) {
    const RankLoads& loads = evaluator_.cost().loads();
    const std::vector<Load>& before = evaluator_.candidate(table).every_rank;
    const std::vector<Load>& after = space_.candidates(table)[candidate].every_rank;
    double cost = std::numeric_limits<double>::infinity();
    if (before == after) {
      if (loads.fits()) cost = loads.cost();
    } else {
      RankLoads changed = loads;
      changed.remove_everywhere(before);
      changed.add_everywhere(after);
      if (changed.fits()) cost = changed.cost();
    }
    if (cost > max_ms) {
      evaluator_.rollback();
      return false;
    }
    now_ms_ = cost;
    return evaluator_.commit();
  }

  void merge_shards(int table) {
    const std::vector<Candidate>& candidates = space_.candidates(table);
    const ShardingOption& present = evaluator_.candidate(table).option;
    const double cache = evaluator_.assignment()[table].cache_load_factor;
    for (int index = 0; index < std::ssize(candidates); ++index) {
      const Candidate& next = candidates[index];
      if (next.option.shard_count() >= present.shard_count()) return;
      const ComputeKernel kernel = next.option.split.compute_kernel;
      if (kernel != present.split.compute_kernel && kernel != ComputeKernel::kFused) continue;
      if (!next.fits() || next.footprints.back().peak_ms > limit_ms_) continue;
      const double size = std::clamp(cache, next.smallest_cache(), next.largest_cache());
      if (!evaluator_.stage_choice(table, index, size, all_ranks_)) {
        evaluator_.rollback();
      } else if (keep_if_within(table, index, limit_ms_)) {
        return;
      }
    }
  }

  void move_into_hbm(int table) {
    if (evaluator_.first_load(table).ddr == 0) return;
    const int present = evaluator_.assignment()[table].candidate;
    const int fused = sibling(space_, table, present, ComputeKernel::kFused);
    if (fused < 0 || fused == present) return;
    evaluator_.stage_in_place(table, fused, 0);
    keep_if_within(table, fused, limit_ms_);
  }

  void trim_cache(int table) {
    const Choice choice = evaluator_.assignment()[table];
    const std::vector<Footprint>& footprints = evaluator_.candidate(table).footprints;
    const auto smaller = std::ranges::lower_bound(footprints, choice.cache_load_factor, {},
                                                  &Footprint::cache_load_factor);
    // Time is given up only for memory that someone would notice.
    const double noticeable = 0.02 * space_.capacity().hbm;
    for (auto size = footprints.begin(); size != smaller; ++size) {
      const bool worth_time = smaller[-1].hbm - size->hbm >= noticeable;
      evaluator_.stage_in_place(table, choice.candidate, size->cache_load_factor);
      if (keep_if_within(table, choice.candidate, worth_time ? limit_ms_ : now_ms_)) return;
    }
  }

  const Search& search_;
  const SearchSpace& space_;
  double limit_ms_;
  MoveEvaluator evaluator_;
  std::vector<int> all_ranks_;
  double now_ms_;
};

}  // namespace

Assignment simplify(const Search& search, const Assignment& assignment, double limit_ms) {
  return Simplifier(search, assignment, limit_ms).run();
}

}  // namespace rowstow::internal
