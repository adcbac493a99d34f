#pragma once

// What text and pages both say. Names in the results are not escaped yet.

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/planner/explain.hpp"
#include "rowstow/planner/whatif.hpp"
#include "rowstow/report/internal/format.hpp"
#include "rowstow/report/text.hpp"

namespace rowstow::internal {

/// The indices of the `count` items with the largest keys, largest first.
template <class Items, class Key>
std::vector<std::size_t> largest(const Items& items, std::size_t count, Key key) {
  std::vector<std::size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](std::size_t i) { return std::invoke(key, items[i]); });
  order.resize(std::min(count, order.size()));
  return order;
}

struct MemoryTotals {
  Bytes hbm = 0;
  Bytes usable_hbm = 0;
  Bytes host = 0;
  Bytes host_capacity = 0;
  /// The share in use on the fullest rank.
  double fullest_hbm = 0;
};
MemoryTotals memory_totals(const Evaluation& evaluation);

/// "row_wise x8, fused_uvm_caching 12%, rows".
std::string option_in_words(const TablePlan& table);
/// "0-3, 6".
std::string ranks_in_words(const TablePlan& table);
/// "8 x h100-80gb on 1 host".
std::string cluster_in_words(const Topology& topology);
/// The name, or else the settings.
std::string variant_in_words(const std::string& name, const std::vector<std::string>& settings);
/// What `Evaluation::stressed_cost_ms` is for.
std::string stress_in_words();
/// "Does not fit (proved infeasible)", or that it is not proved.
std::string failure_verdict(const PlanResult& result);
/// " --set A --set B", quoted for a shell.
std::string set_flags(const std::vector<std::string>& settings);

/// "Basis: ...", or nothing if the evaluation names none.
std::vector<std::string> basis_lines(const std::vector<const Evaluation*>& evaluations);
std::string bottleneck_sentence(const Explanation& explanation);
/// The largest terms and tables on the slowest rank.
std::string slowest_rank_sentence(const Evaluation& evaluation);
std::string cost_parts_sentence(const CostParts& parts);
/// Empty if every exchange is `pooled`.
std::string exchange_sentence(const Explanation& explanation);
std::string another_gib_sentence(const CacheTradeoff& tradeoff);

/// " within 5 ms", or nothing.
std::string limits_in_words(const Question& question);
/// "Fewest devices within 5 ms".
std::string goal_in_words(const Question& question);
/// "3 of 4 scenarios fit".
std::string sweep_verdict(const Study& study);
/// ", but 40% of a table's keys lose their rows", or nothing.
std::string loss_in_words(const Scenario& scenario);
/// "4.1 ms per step, 2 M samples/s".
std::string scenario_figures(const Scenario& scenario);

/// Whether the setting changes rows, widths or pooling factors; and a scenario's that do, in words.
bool sizes_the_model(const std::string& setting);
std::string model_in_words(const Scenario& scenario);

struct Highlight {
  std::string label;
  std::size_t scenario = 0;
  /// In which it stands out, with its unit.
  std::string figure;
};
/// The fastest passing scenario first, then those that stand out in another way. All are of
/// the first size of the model that passes, because the smallest would win every comparison.
std::vector<Highlight> highlights(const Study& study);
/// Says which size that is; empty if there is only one.
std::string highlights_scope(const Study& study);
/// The models and bases behind the figures, the notes and the defaults.
std::vector<std::string> study_assumptions(const Study& study);

}  // namespace rowstow::internal
