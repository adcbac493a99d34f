// Explanations and diffs as text.

#include <fmt/format.h>

#include "rowstow/report/internal/text_table.hpp"
#include "summary_text.hpp"
#include "text_parts.hpp"

namespace rowstow {
namespace {

using namespace internal;

constexpr std::size_t kMaxRunnersUp = 8;
constexpr std::size_t kMaxChanges = 15;
constexpr std::size_t kCurveRows = 8;

std::string heading(const std::string& text, bool color) {
  return "\n" + toned(printable(text), Tone::kStrong, color);
}

std::string phase_section(const Bottleneck& bottleneck, bool color) {
  if (bottleneck.phases.size() < 2) return {};
  TextTable table({"phase", ">slowest", ">on rank", ">mean", ""});
  for (const PhaseBound& phase : bottleneck.phases) {
    table.add_row({spaced(listed(phase.terms)), format_ms(phase.slowest_ms),
                   fmt::to_string(phase.slowest_rank), format_ms(phase.mean_ms),
                   phase.overlapped ? "runs beside the others" : ""});
  }
  return heading("Phases", color) + " (each lasts until its slowest rank is done)\n" +
         table.render();
}

std::string tradeoff_section(const CacheTradeoff& tradeoff, bool color) {
  std::string text = heading("Cache trade-off", color);
  if (tradeoff.curve.empty()) return text + "\n" + another_gib_sentence(tradeoff) + "\n";
  TextTable table({">budget", ">cost", ">prefetch delay", ">imbalance",
                   tradeoff.curve.front().stressed_ms ? ">under stress" : "", ""});
  const auto max_budget = static_cast<double>(tradeoff.curve.back().budget);
  double next = 0;
  for (const auto& [budget, parts, fits, stressed_ms] : tradeoff.curve) {
    const bool chosen = budget == tradeoff.chosen_budget;
    const bool due = static_cast<double>(budget) >= next * (1 - 1e-4);
    if (due) next += max_budget / kCurveRows;
    if (!due && !chosen) continue;
    table.add_row({format_bytes(budget), format_ms(parts.cost_ms()),
                   fmt::format("{:.3f} ms", parts.prefetch_delay_ms),
                   fmt::format("{:.3f} ms", parts.imbalance_ms),
                   stressed_ms ? format_ms(*stressed_ms) : "",
                   chosen ? "this plan"
                   : fits ? ""
                          : "needs more HBM"});
  }
  return text + " (budget: the HBM given to caches beyond their minimum, over all ranks)\n" +
         table.render() + another_gib_sentence(tradeoff) + "\n";
}

std::string table_section(const TableExplanation& explanation, bool color) {
  TextTable table({"option", ">step", ">HBM", ">host memory", "why"});
  const auto add = [&](const Alternative& option, const std::string& why) {
    table.add_row({option_in_words(option.table), option.fits ? format_ms(option.cost_ms) : "",
                   format_bytes(option.cost.memory.hbm.total()),
                   format_bytes(option.cost.memory.host.total()), why});
  };
  const TablePlan& chosen = explanation.chosen.table;
  add(explanation.chosen, fmt::format("chosen, on rank{} {}", chosen.shards.size() > 1 ? "s" : "",
                                      ranks_in_words(chosen)));
  // The first few, and then the best of each sharding type, kernel and exchange not yet seen.
  std::vector<const TablePlan*> shown{&chosen};
  for (const Alternative& option : explanation.runners_up) {
    const bool is_new =
        std::ranges::count(shown, option.table.sharding_type, &TablePlan::sharding_type) == 0 ||
        std::ranges::count(shown, option.table.compute_kernel, &TablePlan::compute_kernel) == 0 ||
        std::ranges::count(shown, option.table.exchange, &TablePlan::exchange) == 0;
    if (shown.size() > kMaxRunnersUp && !is_new) continue;
    add(option, option.reason);
    shown.push_back(&option.table);
  }
  std::string text = heading("Options for " + qualified_name(chosen.module, chosen.name), color) +
                     " (all other tables left as planned)\n" + table.render();
  if (const std::size_t hidden = explanation.runners_up.size() + 1 - shown.size(); hidden > 0) {
    text += fmt::format("  and {} more; --json lists all\n", hidden);
  }
  if (!explanation.constraints.empty()) {
    text += fmt::format("Its constraints rule out other options: {}.\n",
                        fmt::join(explanation.constraints, ", "));
  }
  return text;
}

std::string before_and_after(const PlanDiff& diff) {
  TextTable table({"", ">before", ">after", ">change"});
  const auto add = [&](const char* label, auto figure, auto format) {
    const auto after = figure(diff.after);
    if (diff.before.ranks.empty()) return table.add_row({label, "?", format(after)});
    const auto before = figure(diff.before);
    table.add_row({label, format(before), format(after),
                   before > 0 ? fmt::format("{:+.1f}%", 100.0 * after / before - 100) : ""});
  };
  add(
      "cost per step", [](const Evaluation& e) { return e.cost_ms; }, format_ms);
  add(
      "HBM", [](const Evaluation& e) { return memory_totals(e).hbm; }, format_bytes);
  add(
      "fullest HBM", [](const Evaluation& e) { return memory_totals(e).fullest_hbm; },
      [](double share) { return percent(share, 1); });
  add(
      "host memory", [](const Evaluation& e) { return memory_totals(e).host; }, format_bytes);
  std::string text = "\n" + table.render();
  if (diff.before.valid()) return text;
  return text +
         lines_of(
             {diff.before.ranks.empty()
                  ? fmt::format(
                        "The old plan is for another spec ({}); give --old-spec to rate it.",
                        diff.before.faults.front())
                  : fmt::format("The old plan does not fit: {}.", diff.before.faults.front())});
}

std::string change_section(const PlanDiff& diff, bool color) {
  if (diff.tables.empty()) return {};
  TextTable table({"table", ">moves", "before", "after"});
  const auto words = [](const std::optional<TablePlan>& plan) {
    return plan ? fmt::format("{} on {}", option_in_words(*plan), ranks_in_words(*plan)) : "none";
  };
  for (std::size_t i = 0; i < std::min(diff.tables.size(), kMaxChanges); ++i) {
    const TableChange& change = diff.tables[i];
    const bool alike = words(change.before) == words(change.after);
    table.add_row({change.name, format_bytes(change.movement.moved), words(change.before),
                   !alike                        ? words(change.after)
                   : change.movement.created > 0 ? "the same, grown"
                                                 : "the same, with other shards"});
  }
  std::string text = heading("Changed tables", color) + "\n" + table.render();
  if (diff.tables.size() > kMaxChanges) {
    text += fmt::format("  and {} more; --json lists all\n", diff.tables.size() - kMaxChanges);
  }
  return text;
}

}  // namespace

std::string to_text(const Spec& spec, const Explanation& explanation, const TextOptions& options) {
  const Evaluation& evaluation = explanation.evaluation;
  if (evaluation.ranks.empty()) return fault_list(evaluation.faults, options.color);
  std::string text = verdict_line(spec, evaluation, "Valid", options.color) +
                     lines_of({bottleneck_sentence(explanation), slowest_rank_sentence(evaluation),
                               cost_parts_sentence(explanation.bottleneck.parts)});
  if (explanation.pooled_cost_ms) text += exchange_sentence(explanation) + "\n";
  text += explanation.table ? table_section(*explanation.table, options.color)
                            : phase_section(explanation.bottleneck, options.color);
  if (explanation.tradeoff) text += tradeoff_section(*explanation.tradeoff, options.color);
  return text + assumption_lines(evaluation, options);
}

std::string to_text(const PlanDiff& diff, const TextOptions& options) {
  if (diff.after.ranks.empty()) return fault_list(diff.after.faults, options.color);
  const Movement& movement = diff.movement;
  std::string text = diff.after.valid() ? "" : fault_list(diff.after.faults, options.color) + "\n";
  text +=
      fmt::format("{} {}{} between ranks, out of {} of weights and optimizer state\n",
                  toned("Moves:", Tone::kStrong, options.color), movement.estimated ? "about " : "",
                  format_bytes(movement.moved), format_bytes(diff.total_bytes));
  if (movement.retiered > 0) {
    text += fmt::format("Moves between HBM and host memory on the same rank: {}\n",
                        format_bytes(movement.retiered));
  }
  if (movement.created > 0)
    text += fmt::format("Newly created: {}\n", format_bytes(movement.created));
  text +=
      fmt::format("Tables: {} changed, {} unchanged\n", diff.tables.size(), diff.unchanged_tables);
  return text + before_and_after(diff) + change_section(diff, options.color) +
         assumption_lines(diff.after, options);
}

}  // namespace rowstow
