#include "summary_text.hpp"

#include <fmt/format.h>

#include <set>

#include "rowstow/cost_model/stress.hpp"
#include "rowstow/spec/capacity.hpp"
#include "rowstow/spec/internal/settings.hpp"

namespace rowstow::internal {

MemoryTotals memory_totals(const Evaluation& evaluation) {
  MemoryTotals totals;
  for (const RankEstimate& rank : evaluation.ranks) {
    const Bytes used = rank.cost.memory.hbm.total();
    totals.hbm += used;
    totals.usable_hbm += rank.usable_hbm;
    if (rank.usable_hbm <= 0) continue;
    totals.fullest_hbm = std::max(totals.fullest_hbm, static_cast<double>(used) / rank.usable_hbm);
  }
  for (const PoolEstimate& pool : evaluation.pools) {
    totals.host += pool.used.total();
    totals.host_capacity += pool.capacity;
  }
  return totals;
}

std::string option_in_words(const TablePlan& table) {
  std::string text(name_of(table.sharding_type));
  if (table.shards.size() > 1) text += fmt::format(" x{}", table.shards.size());
  if (table.row_order != RowOrder::kIdentity) text += fmt::format(" {}", name_of(table.row_order));
  text += fmt::format(", {}", name_of(table.compute_kernel));
  if (table.cache_load_factor) text += fmt::format(" {:.3g}%", 100 * *table.cache_load_factor);
  if (table.exchange != Exchange::kPooled) text += fmt::format(", {}", name_of(table.exchange));
  return text;
}

std::string ranks_in_words(const TablePlan& table) {
  std::set<std::int64_t> ranks;
  for (const Shard& shard : table.shards) ranks.insert(shard.rank);
  std::vector<std::string> runs;
  for (auto rank = ranks.begin(); rank != ranks.end();) {
    const std::int64_t first = *rank;
    std::int64_t last = first;
    while (++rank != ranks.end() && *rank == last + 1) ++last;
    runs.push_back(first == last ? fmt::to_string(first) : fmt::format("{}-{}", first, last));
  }
  constexpr std::size_t kMaxRuns = 4;
  if (runs.size() <= kMaxRuns) return fmt::format("{}", fmt::join(runs, ", "));
  return fmt::format("{} from {} to {}", counted(ranks.size(), "rank"), *ranks.begin(),
                     *ranks.rbegin());
}

std::string cluster_in_words(const Topology& topology) {
  return fmt::format("{} on {}",
                     topology.hardware.empty()
                         ? counted(topology.world_size, "device")
                         : fmt::format("{} x {}", topology.world_size, topology.hardware),
                     counted(topology.host_count(), "host"));
}

std::string variant_in_words(const std::string& name, const std::vector<std::string>& settings) {
  if (!name.empty()) return name;
  return settings.empty() ? "the spec as it is" : fmt::format("{}", fmt::join(settings, ", "));
}

bool sizes_the_model(const std::string& setting) {
  const std::string path = setting_path(setting);
  return path.ends_with("num_embeddings") || path.ends_with("embedding_dim") ||
         path.ends_with("pooling_factor") || path.ends_with("physical_rows") ||
         path.ends_with("expected_keys");
}

std::string model_in_words(const Scenario& scenario) {
  std::vector<std::string> settings = scenario.settings;
  std::erase_if(settings, std::not_fn(sizes_the_model));
  for (std::string& setting : settings) setting = setting_in_words(setting);
  return variant_in_words({}, settings);
}

std::string failure_verdict(const PlanResult& result) {
  return result.status == Status::kInfeasible ? "Does not fit (proved infeasible)"
                                              : "No plan found (not proved impossible)";
}

std::string set_flags(const std::vector<std::string>& settings) {
  std::string flags;
  for (const std::string& setting : settings) flags += " --set " + shell_quoted(setting);
  return flags;
}

std::string stress_in_words() {
  return fmt::format("Zipf exponents {:g} lower, bags {:g}% longer and the host link {:g}% slower",
                     Stress::kFlatter, 100 * (Stress::kBags - 1), 100 * (1 - Stress::kHostLink));
}

std::vector<std::string> basis_lines(const std::vector<const Evaluation*>& evaluations) {
  std::vector<std::string> lines;
  for (const Evaluation* evaluation : evaluations) {
    const std::string& basis = evaluation->basis;
    const std::string line = "Basis: " + basis + (basis.ends_with('.') ? "" : ".");
    if (!basis.empty() && std::ranges::count(lines, line) == 0) lines.push_back(line);
  }
  return lines;
}

std::string bottleneck_sentence(const Explanation& explanation) {
  const Evaluation& evaluation = explanation.evaluation;
  const Cost& cost = evaluation.ranks[evaluation.slowest_rank].cost;
  return fmt::format("Rank {} is the slowest. Its largest cost is {}: {}.", evaluation.slowest_rank,
                     explanation.bottleneck.reason, format_ms(cost[explanation.bottleneck.term]));
}

std::string slowest_rank_sentence(const Evaluation& evaluation) {
  const Cost& cost = evaluation.ranks[evaluation.slowest_rank].cost;
  // Prefetch that delays nothing would top the list without being worth a reader's time.
  Cost exposed = cost;
  const bool hidden = evaluation.prefetch_delay_ms <= 1e-9 * evaluation.cost_ms;
  if (hidden) exposed[TimeTerm::kPrefetch] = 0;
  std::vector<std::string> terms;
  for (std::size_t term : largest(exposed.ms, 4, std::identity{})) {
    if (exposed.ms[term] < 0.01 * exposed.total_ms()) break;
    terms.push_back(spaced(names_of(TimeTerm{})[term]) + " " +
                    percent(exposed.ms[term], exposed.total_ms()));
  }
  const char* aside = hidden && cost[TimeTerm::kPrefetch] > 0 ? " (prefetch is hidden)" : "";
  std::vector<std::string> tables;
  for (std::size_t index : largest(evaluation.tables, 3, &TableEstimate::ms_on_slowest_rank)) {
    const TableEstimate& table = evaluation.tables[index];
    if (table.ms_on_slowest_rank == 0) break;
    tables.push_back(qualified_name(table.module, table.name) + " " +
                     percent(table.ms_on_slowest_rank, cost.total_ms()));
  }
  return fmt::format("Slowest rank: {}. Its time by work: {}{}; by table: {}",
                     evaluation.slowest_rank, listed(terms), aside, listed(tables));
}

std::string cost_parts_sentence(const CostParts& parts) {
  const auto adds = [&](double ms) {
    return ms < 1e-4 * parts.cost_ms() ? "nothing"
           : ms < 1                    ? fmt::format("{:.2g} ms", ms)
                                       : format_ms(ms);
  };
  return fmt::format(
      "Spread evenly, the work would take {}; uneven packing adds {}, and prefetch "
      "delay adds {}.",
      format_ms(parts.even_ms), adds(parts.imbalance_ms), adds(parts.prefetch_delay_ms));
}

std::string exchange_sentence(const Explanation& explanation) {
  if (!explanation.pooled_cost_ms) return {};
  const double pooled_ms = *explanation.pooled_cost_ms;
  const double saved = 1 - explanation.evaluation.cost_ms / pooled_ms;
  return fmt::format(
      "Sending distinct rows {} {:.0f}%: with every exchange pooled, the same shards would take "
      "{}.",
      saved >= 0 ? "saves" : "adds", 100 * std::abs(saved), format_ms(pooled_ms));
}

std::string another_gib_sentence(const CacheTradeoff& tradeoff) {
  const double share = tradeoff.saving_per_gib_ms / tradeoff.chosen.cost_ms();
  if (share < 5e-4) return "One more GiB of HBM on every device would save less than 0.05%.";
  return fmt::format("One more GiB of HBM on every device would save about {:.2g} ms ({:.1f}%).",
                     tradeoff.saving_per_gib_ms, 100 * share);
}

std::string limits_in_words(const Question& question) {
  std::string words;
  if (const auto ms = question.max_cost_ms) words += fmt::format(" within {} ms", *ms);
  if (const auto rate = question.min_samples_per_s)
    words += " at " + format_count(*rate) + " samples/s or more";
  if (const auto lost = question.max_lost_keys)
    words += fmt::format(" losing at most {}% of a table's keys", *lost);
  return words;
}

std::string goal_in_words(const Question& question) {
  std::string goal(question.find ? name_of(*question.find) : "scenarios");
  std::ranges::replace(goal, '-', ' ');
  goal[0] = static_cast<char>(std::toupper(goal[0]));
  return goal + limits_in_words(question);
}

std::string sweep_verdict(const Study& study) {
  const auto fit = std::ranges::count_if(study.scenarios, &Scenario::feasible);
  std::string verdict =
      fmt::format("{} of {} {}", fit == 0 ? "None" : fmt::to_string(fit),
                  counted(study.scenarios.size(), "scenario"), fit <= 1 ? "fits" : "fit");
  if (const std::string limits = limits_in_words(study.question); !limits.empty() && fit > 0) {
    verdict +=
        fmt::format(", {}{}", std::ranges::count_if(study.scenarios, &Scenario::passes), limits);
  }
  return verdict;
}

std::string loss_in_words(const Scenario& scenario) {
  const double lost = scenario.lost_key_share().value_or(0);
  if (lost <= kNegligibleKeyLoss) return {};
  return fmt::format(", but {:.3g}% of a table's keys lose their rows", 100 * lost);
}

std::string scenario_figures(const Scenario& scenario) {
  const Evaluation& rated = scenario.result.evaluation;
  const std::string part =
      rated.step_ms > rated.cost_ms ? " (" + format_ms(rated.cost_ms) + " of embedding work)" : "";
  return fmt::format("{} per step{}, {} samples/s{}", format_ms(rated.step_ms), part,
                     format_count(scenario.samples_per_s()), loss_in_words(scenario));
}

std::vector<Highlight> highlights(const Study& study) {
  std::vector<Highlight> found;
  const auto first = std::ranges::find_if(study.scenarios, &Scenario::passes);
  if (first == study.scenarios.end()) return found;
  const auto add = [&](const char* label, auto badness, auto words) {
    const auto best = std::ranges::min_element(study.scenarios, {}, [&](const Scenario& s) {
      return std::tuple(!s.passes() || s.model != first->model, badness(s), -s.samples_per_s());
    });
    const auto index = static_cast<std::size_t>(best - study.scenarios.begin());
    if (std::ranges::count(found, index, &Highlight::scenario) == 0) {
      found.push_back({label, index, words(badness(*best)) + loss_in_words(*best)});
    }
  };
  add(
      "Fastest", [](const Scenario& s) { return -s.samples_per_s(); },
      [](double minus_speed) { return format_count(-minus_speed) + " samples/s"; });
  const auto expense = [&](const Scenario& s) { return study.expense(s); };
  if (!study.priced) {
    add("Fewest devices", expense,
        [](double count) { return counted(static_cast<std::size_t>(count), "device"); });
    return found;
  }
  add("Cheapest per hour", expense, [](double usd) { return format_usd(usd) + " an hour"; });
  add(
      "Cheapest per sample",
      [](const Scenario& s) { return s.usd_per_billion_samples().value_or(0); },
      [](double usd) { return format_usd(usd) + " per billion"; });
  return found;
}

std::string highlights_scope(const Study& study) {
  const auto first = std::ranges::find_if(study.scenarios, &Scenario::passes);
  const auto other_size = [&](const Scenario& s) { return s.passes() && s.model != first->model; };
  if (std::ranges::none_of(study.scenarios, other_size)) return {};
  return "The best for " + model_in_words(*first) + ":";
}

std::vector<std::string> study_assumptions(const Study& study) {
  std::set<std::string_view> models;
  std::set<std::string> notes;
  std::vector<const Evaluation*> evaluations;
  bool dense = false;
  for (const Scenario& scenario : study.scenarios) {
    if (scenario.has_spec) models.insert(name_of(scenario.spec.cost_model));
    evaluations.push_back(&scenario.result.evaluation);
    const std::optional index = evaluations.size() - 1;
    if (!study.question.find || std::ranges::count(study.answers, index, &Answer::best) > 0) {
      notes.insert(evaluations.back()->notes.begin(), evaluations.back()->notes.end());
    }
    dense = dense || scenario.spec.training.dense_ms > 0 || scenario.spec.training.dense;
  }
  std::vector<std::string> lines{
      fmt::format("Figures are predicted by the {} model. Plans were searched for at --effort {}, "
                  "and checked.",
                  fmt::join(models, " and "), study.effort),
      dense ? "Samples/s include the dense model, scaled to each card and batch."
            : "Samples/s count embedding work alone; set training.dense or dense_ms to include the "
              "dense "
              "model."};
  if (std::ranges::any_of(study.scenarios, &Scenario::rough)) {
    lines.emplace_back(
        "Candidates far from an answer were settled by a short search, and show no times.");
  }
  const auto append = [&](const auto& more, const char* noun) {
    constexpr std::size_t kMax = 6;
    const std::size_t shown = std::min(more.size(), kMax);
    lines.insert(lines.end(), more.begin(), std::next(more.begin(), static_cast<long>(shown)));
    if (shown < more.size()) {
      lines.push_back(fmt::format("The JSON has {} more {}.", more.size() - shown, noun));
    }
  };
  append(basis_lines(evaluations), "bases");
  append(notes, "notes");
  if (!study.defaults_used.empty()) {
    lines.push_back(
        fmt::format("Defaults used: {}.", fmt::join(to_lines(study.defaults_used), ", ")));
  }
  return lines;
}

}  // namespace rowstow::internal
