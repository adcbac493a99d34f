#include "summary.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "console.hpp"
#include "rowstow/spec/internal/text.hpp"
#include "text_table.hpp"

namespace rowstow::cli {
namespace {

using internal::counted;
using internal::listed;
using internal::printable;

constexpr std::size_t kMostRanks = 16;
constexpr std::size_t kMostTables = 10;

std::string spaced(std::string_view name) {
  std::string text(name);
  std::ranges::replace(text, '_', ' ');
  return text;
}

std::string percent(double part, double whole) {
  return fmt::format("{:.0f}%", whole > 0 ? 100 * part / whole : 0);
}

std::string usage(Bytes used, Bytes capacity) {
  return fmt::format("{} of {}", format_bytes(used), format_bytes(capacity));
}

/// The indices of the `most` items with the largest keys, largest first.
template <class Items, class Key>
std::vector<std::size_t> largest(const Items& items, std::size_t most, Key key) {
  std::vector<std::size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](std::size_t i) { return std::invoke(key, items[i]); });
  order.resize(std::min(most, order.size()));
  return order;
}

std::string slowest_rank_lines(const Evaluation& evaluation) {
  const Cost& cost = evaluation.ranks[evaluation.slowest_rank].cost;
  std::vector<std::string> terms;
  for (std::size_t term : largest(cost.ms, 4, std::identity{})) {
    if (cost.ms[term] < 0.01 * cost.total_ms()) break;
    terms.push_back(spaced(names_of(TimeTerm{})[term]) + " " +
                    percent(cost.ms[term], cost.total_ms()));
  }
  std::vector<std::string> tables;
  for (std::size_t index : largest(evaluation.tables, 3, &TableEstimate::ms_on_slowest_rank)) {
    const TableEstimate& table = evaluation.tables[index];
    if (table.ms_on_slowest_rank == 0) break;
    tables.push_back(printable(qualified_name(table.module, table.name)) + " " +
                     percent(table.ms_on_slowest_rank, cost.total_ms()));
  }
  return fmt::format("Slowest rank: {}, by work: {}; by table: {}\n", evaluation.slowest_rank,
                     listed(terms), listed(tables));
}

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
                                ? format_ms(evaluation.prefetch_delay_ms) + " of that cost"
                                : "none, it is all hidden";
  return fmt::format("Prefetch delay: {}; HBM left free: {}\n", delay, format_bytes(free));
}

std::string rank_section(const Evaluation& evaluation) {
  const auto& ranks = evaluation.ranks;
  const auto free_hbm = [](const RankEstimate& r) {
    return r.usable_hbm - r.cost.memory.hbm.total();
  };
  std::vector<std::size_t> shown =
      largest(ranks, ranks.size() > kMostRanks ? 4 : kMostRanks, &RankEstimate::ms);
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
  std::string text = "\n" + styled("Memory per rank", Tone::kStrong);
  if (shown.size() < ranks.size())
    text += fmt::format(" (the slowest and the fullest of {})", ranks.size());
  text += "\n" + table.render();

  const RankEstimate& fullest = *std::ranges::min_element(ranks, {}, free_hbm);
  std::vector<std::string> items;
  for (const auto& [name, item] : kMemoryItems) {
    const Bytes bytes = fullest.cost.memory.hbm.*item;
    if (bytes > 0) items.push_back(spaced(name) + " " + format_bytes(bytes));
  }
  if (!items.empty()) text += fmt::format("  Fullest HBM: {}\n", listed(items, items.size()));
  if (pooled) {
    const auto& host = *std::ranges::max_element(
        evaluation.pools, {}, [](const PoolEstimate& p) { return p.used.total(); });
    text += fmt::format("  Fullest host: {}\n", usage(host.used.total(), host.capacity));
  }
  return text;
}

std::string table_section(const Plan& plan, const Evaluation& evaluation) {
  double all_ms = 0;
  for (const TableEstimate& table : evaluation.tables) all_ms += table.cost.total_ms();
  TextTable text({"table", "sharding", ">shards", "kernel", ">cache", ">misses", ">HBM",
                  ">host memory", ">work"});
  const auto time_of = [](const TableEstimate& table) { return table.cost.total_ms(); };
  for (std::size_t index : largest(evaluation.tables, kMostTables, time_of)) {
    const TableEstimate& table = evaluation.tables[index];
    const TablePlan& planned = *find_table(plan, table.name, table.module);
    const auto factor = planned.cache_load_factor;
    text.add_row(
        {qualified_name(table.module, table.name), std::string(name_of(planned.sharding_type)),
         fmt::to_string(planned.shards.size()), std::string(name_of(planned.compute_kernel)),
         factor ? fmt::format("{:.3g}%", 100 * *factor) : "",
         factor ? percent(table.misses.value_or(0), table.unique_lookups.value_or(0)) : "",
         format_bytes(table.cost.memory.hbm.total()), format_bytes(table.cost.memory.host.total()),
         percent(time_of(table), all_ms)});
  }
  std::vector<std::string> kernels;
  for (ComputeKernel kernel : all_values<ComputeKernel>()) {
    const auto count = std::ranges::count(plan.tables, kernel, &TablePlan::compute_kernel);
    if (count > 0) kernels.push_back(fmt::format("{} {}", count, name_of(kernel)));
  }
  std::size_t shards = 0;
  for (const TablePlan& table : plan.tables) shards += table.shards.size();
  return fmt::format("\n{} (of {} in {}: {})\n{}",
                     styled("Tables with the most work", Tone::kStrong),
                     counted(plan.tables.size(), "table"), counted(shards, "shard"),
                     listed(kernels), text.render());
}

}  // namespace

std::string format_ms(double ms) {
  const int decimals =
      ms > 0 ? std::clamp(3 - static_cast<int>(std::floor(std::log10(ms))), 0, 9) : 0;
  return fmt::format("{:.{}f} ms", ms, decimals);
}

std::string plan_summary(const Spec& spec, const Plan& plan, const Evaluation& evaluation,
                         const std::string& verdict, const std::optional<Estimate>& estimate,
                         const std::vector<std::string>& defaults_used) {
  std::string text =
      fmt::format("{} {} per step on {}, predicted by the {} model\n",
                  styled(verdict + ":", evaluation.valid() ? Tone::kGood : Tone::kBad),
                  format_ms(evaluation.cost_ms), counted(evaluation.ranks.size(), "rank"),
                  name_of(spec.cost_model));
  if (estimate) {
    text += fmt::format("{}: no plan costs less than {} (gap {:.2f}%)\n",
                        estimate->optimal() ? "Optimal" : "Lower bound",
                        format_ms(estimate->lower_bound_ms), 100 * estimate->gap());
  }
  text += slowest_rank_lines(evaluation) + prefetch_line(evaluation) + rank_section(evaluation) +
          table_section(plan, evaluation);
  if (!evaluation.notes.empty() || !defaults_used.empty()) text += "\n";
  for (const std::string& note : evaluation.notes) text += printable(note) + "\n";
  if (!defaults_used.empty())
    text += "Defaults used: " + listed(defaults_used, defaults_used.size()) + ".\n";
  return text;
}

std::string failure_summary(const PlanResult& result) {
  const Diagnosis& diagnosis = result.diagnosis;
  const char* verdict = result.status == Status::kInfeasible
                            ? "Does not fit (proved infeasible):"
                            : "No plan found (not proved impossible):";
  std::string text =
      fmt::format("{} {}.\n", styled(verdict, Tone::kBad), printable(diagnosis.reason));
  if (!diagnosis.tables.empty())
    text += "Tables, largest first: " + printable(listed(diagnosis.tables)) + "\n";
  if (!diagnosis.constraints.empty())
    text += "Their constraints: " + listed(diagnosis.constraints, 7) + "\n";
  if (diagnosis.fixes.empty()) return text;
  text += "\n" + styled("Fixes", Tone::kStrong) + ", each verified by planning with it:\n";
  for (const Fix& fix : diagnosis.fixes) {
    text += fmt::format("  {}. {}: about {} per step\n", &fix - diagnosis.fixes.data() + 1,
                        printable(fix.description), format_ms(fix.cost_ms));
    std::string flags;
    for (const std::string& setting : fix.settings) flags += " --set " + shell_quoted(setting);
    if (!flags.empty()) text += "    " + printable(flags) + "\n";
  }
  return text;
}

std::string shell_quoted(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-=.,/+:%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (char letter : word) quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return quoted + "'";
}

}  // namespace rowstow::cli
