#include <fmt/format.h>

#include "rowstow/report/internal/text_table.hpp"
#include "summary_text.hpp"
#include "text_parts.hpp"

namespace rowstow {
namespace internal {
namespace {

constexpr std::size_t kMaxRanks = 16;
constexpr std::size_t kMaxTablesInText = 10;
constexpr std::size_t kMaxFaultsInText = 20;

std::string prefetch_line(const Evaluation& evaluation) {
  if (std::ranges::none_of(evaluation.tables,
                           [](const TableEstimate& t) { return t.misses.has_value(); })) {
    return {};
  }
  Bytes free = 0;
  for (const RankEstimate& rank : evaluation.ranks) {
    free += std::max<Bytes>(0, rank.usable_hbm - rank.cost.memory.hbm.total());
  }
  const std::string delay = evaluation.prefetch_delay_ms > 1e-9 * evaluation.cost_ms
                                ? format_ms(evaluation.prefetch_delay_ms) + " of each step"
                                : "none, since other work hides all prefetching";
  return fmt::format("Prefetch delay: {}; HBM left free: {}\n", delay, format_bytes(free));
}

std::string rank_section(const Evaluation& evaluation, bool color) {
  const auto& ranks = evaluation.ranks;
  const auto free_hbm = [](const RankEstimate& r) {
    return r.usable_hbm - r.cost.memory.hbm.total();
  };
  std::vector<std::size_t> shown =
      largest(ranks, ranks.size() > kMaxRanks ? 4 : kMaxRanks, &RankEstimate::ms);
  for (std::size_t rank : largest(ranks, 4, [&](const RankEstimate& r) { return -free_hbm(r); })) {
    if (std::ranges::count(shown, rank) == 0) shown.push_back(rank);
  }
  std::ranges::sort(shown);

  const bool pooled = evaluation.pools.size() < ranks.size();
  TextTable table({">rank", ">time", ">HBM", ">full", ">in caches", ">host memory", ">shards"});
  for (std::size_t index : shown) {
    const RankEstimate& rank = ranks[index];
    const Bytes hbm = rank.cost.memory.hbm.total();
    const Bytes host = rank.cost.memory.host.total();
    table.add_row({fmt::to_string(index), format_ms(rank.ms), usage(hbm, rank.usable_hbm),
                   percent(static_cast<double>(hbm), static_cast<double>(rank.usable_hbm)),
                   format_bytes(rank.cost.memory.hbm.cache_lines),
                   pooled ? format_bytes(host) : usage(host, evaluation.pools[index].capacity),
                   fmt::to_string(rank.shards)});
  }
  std::string text = "\n" + toned("Memory per rank", Tone::kStrong, color);
  if (shown.size() < ranks.size())
    text += fmt::format(" (the slowest and the fullest of {} ranks)", ranks.size());
  text += "\n" + table.render();

  const RankEstimate& fullest = *std::ranges::min_element(ranks, {}, free_hbm);
  std::vector<std::string> items;
  for (const auto& [name, item] : kMemoryItems) {
    const Bytes bytes = fullest.cost.memory.hbm.*item;
    if (bytes > 0) items.push_back(spaced(name) + " " + format_bytes(bytes));
  }
  if (!items.empty())
    text += fmt::format("  HBM of the fullest rank: {}\n", listed(items, items.size()));
  if (pooled) {
    const auto& host = *std::ranges::max_element(
        evaluation.pools, {}, [](const PoolEstimate& p) { return p.used.total(); });
    text +=
        fmt::format("  Memory of the fullest host: {}\n", usage(host.used.total(), host.capacity));
  }
  return text;
}

std::string table_section(const Plan& plan, const Evaluation& evaluation, bool color) {
  double all_ms = 0;
  for (const TableEstimate& table : evaluation.tables) all_ms += table.cost.total_ms();
  TextTable text({"table", "sharding", ">shards", "exchange", "kernel", ">cache", ">misses", ">HBM",
                  ">host memory", ">work"});
  const auto time_of = [](const TableEstimate& table) { return table.cost.total_ms(); };
  for (std::size_t index : largest(evaluation.tables, kMaxTablesInText, time_of)) {
    const TableEstimate& table = evaluation.tables[index];
    const TablePlan& planned = *find_table(plan, table.name, table.module);
    const auto factor = planned.cache_load_factor;
    text.add_row({qualified_name(table.module, table.name),
                  std::string(name_of(planned.sharding_type)),
                  fmt::to_string(planned.shards.size()), std::string(name_of(planned.exchange)),
                  std::string(name_of(planned.compute_kernel)),
                  factor ? fmt::format("{:.3g}%", 100 * *factor) : "",
                  factor ? percent(table.misses.value_or(0), table.unique_lookups.value_or(0)) : "",
                  format_bytes(table.cost.memory.hbm.total()),
                  format_bytes(table.cost.memory.host.total()), percent(time_of(table), all_ms)});
  }
  std::vector<std::string> kernels;
  for (ComputeKernel kernel : all_values<ComputeKernel>()) {
    const auto count = std::ranges::count(plan.tables, kernel, &TablePlan::compute_kernel);
    if (count > 0) kernels.push_back(fmt::format("{} {}", count, name_of(kernel)));
  }
  std::size_t shards = 0;
  for (const TablePlan& table : plan.tables) shards += table.shards.size();
  return fmt::format("\n{} (of {} in {}: {})\n{}",
                     toned("Tables with the most work", Tone::kStrong, color),
                     counted(plan.tables.size(), "table"), counted(shards, "shard"),
                     listed(kernels), text.render());
}

/// The verdict, then memory per rank, then the tables that matter most.
std::string plan_summary(const Plan& plan, const Evaluation& evaluation, const std::string& opening,
                         const TextOptions& options) {
  const auto stressed = evaluation.stressed_cost_ms;
  return opening +
         (stressed
              ? fmt::format("Under stress: {}, with {}\n", format_ms(*stressed), stress_in_words())
              : "") +
         lines_of({slowest_rank_sentence(evaluation)}) + prefetch_line(evaluation) +
         rank_section(evaluation, options.color) + table_section(plan, evaluation, options.color) +
         assumption_lines(evaluation, options);
}

std::string fitting_lines(const Spec& spec, const PlanResult& result, bool color) {
  std::string text = verdict_line(spec, result.evaluation, "Fits", color);
  if (const auto& estimate = result.plan.estimate; estimate && estimate->lower_bound_ms > 0) {
    text += fmt::format("{}: no plan costs less than {} (gap {:.2f}%)\n",
                        estimate->optimal() ? "Optimal" : "Lower bound",
                        format_ms(estimate->lower_bound_ms), 100 * estimate->gap());
  }
  return text;
}

std::string failure_summary(const PlanResult& result, bool color) {
  const Diagnosis& diagnosis = result.diagnosis;
  std::string text =
      fmt::format("{} {}.\n", toned(failure_verdict(result) + ":", Tone::kBad, color),
                  printable(diagnosis.reason));
  if (!diagnosis.tables.empty())
    text += "Tables, largest first: " + printable(listed(diagnosis.tables)) + "\n";
  if (!diagnosis.constraints.empty())
    text += "Their constraints: " + listed(diagnosis.constraints, 7) + "\n";
  return text + fix_list(diagnosis.fixes, color);
}

}  // namespace

std::string lines_of(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += printable(line) + "\n";
  return text;
}

std::string fault_list(const std::vector<std::string>& faults, bool color) {
  std::string text =
      toned("Invalid:", Tone::kBad, color) + " " + counted(faults.size(), "fault") + "\n";
  for (std::size_t i = 0; i < std::min(faults.size(), kMaxFaultsInText); ++i) {
    text += "  " + printable(faults[i]) + "\n";
  }
  if (faults.size() > kMaxFaultsInText)
    text += fmt::format("  and {} more; --json lists all\n", faults.size() - kMaxFaultsInText);
  return text;
}

std::string fix_list(const std::vector<Fix>& fixes, bool color) {
  if (fixes.empty()) return {};
  std::string text =
      "\n" + toned("Fixes", Tone::kStrong, color) + ", each verified by planning with it:\n";
  for (const Fix& fix : fixes) {
    text += fmt::format("  {}. {}: about {} per step\n", &fix - fixes.data() + 1,
                        printable(fix.description), format_ms(fix.cost_ms));
    if (!fix.settings.empty()) text += "    " + printable(set_flags(fix.settings)) + "\n";
  }
  return text;
}

std::string verdict_line(const Spec& spec, const Evaluation& evaluation, const std::string& verdict,
                         bool color) {
  const std::string faults = evaluation.valid() ? "" : fault_list(evaluation.faults, color) + "\n";
  const std::string whole =
      evaluation.step_ms > evaluation.cost_ms
          ? fmt::format("; {} with the dense model", format_ms(evaluation.step_ms))
          : "";
  return faults + fmt::format("{} {} per step on {}, predicted by the {} model{}\n",
                              evaluation.valid() ? toned(verdict + ":", Tone::kGood, color)
                                                 : toned("If it fitted:", Tone::kBad, color),
                              format_ms(evaluation.cost_ms),
                              counted(evaluation.ranks.size(), "rank"), name_of(spec.cost_model),
                              whole);
}

std::string assumption_lines(const Evaluation& evaluation, const TextOptions& options) {
  std::string text = lines_of(basis_lines({&evaluation})) + lines_of(evaluation.notes);
  if (!options.defaults_used.empty()) {
    text += fmt::format("Defaults used: {}.\n", fmt::join(to_lines(options.defaults_used), ", "));
  }
  return text.empty() ? text : "\n" + text;
}

}  // namespace internal

using namespace internal;

std::vector<std::string> to_lines(const std::vector<UsedDefault>& defaults) {
  std::vector<std::string> lines;
  lines.reserve(defaults.size());
  for (const auto& [key, value] : defaults) lines.push_back(fmt::format("{} {}", key, value));
  return lines;
}

std::string to_text(const Spec& spec, const PlanResult& result, const TextOptions& options) {
  if (!result.found()) return failure_summary(result, options.color);
  return plan_summary(result.plan, result.evaluation, fitting_lines(spec, result, options.color),
                      options);
}

std::string to_text(const Spec& spec, const ReplanResult& replanned, const TextOptions& options) {
  const PlanResult& result = replanned.result;
  if (!result.found()) return failure_summary(result, options.color);
  const std::string moves = fmt::format(
      "{} {}{}. The cost is {:+.1f}% against a fresh plan (tolerance {:g}%), which would move {}\n",
      toned("Moves:", Tone::kStrong, options.color), replanned.movement.estimated ? "about " : "",
      format_bytes(replanned.movement.moved),
      100 * (result.evaluation.cost_ms / replanned.fresh_cost_ms - 1), 100 * replanned.tolerance,
      format_bytes(replanned.fresh_movement.moved));
  return plan_summary(result.plan, result.evaluation,
                      fitting_lines(spec, result, options.color) + moves, options);
}

std::string to_text(const Spec& spec, const Plan& plan, const Evaluation& evaluation,
                    const TextOptions& options) {
  if (evaluation.ranks.empty()) return fault_list(evaluation.faults, options.color);
  // The plan's own bound may be for another spec, so it is not repeated.
  return plan_summary(plan, evaluation, verdict_line(spec, evaluation, "Valid", options.color),
                      options);
}

}  // namespace rowstow
