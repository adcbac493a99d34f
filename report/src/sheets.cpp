#include "sheets.hpp"

#include <fmt/format.h>

#include <map>

#include "rowstow/report/data.hpp"
#include "rowstow/spec/capacity.hpp"
#include "rowstow/spec/internal/settings.hpp"
#include "summary_text.hpp"

namespace rowstow {
namespace internal {
namespace {

Cell whole_cell(std::int64_t number) { return {fmt::to_string(number), number}; }
Cell bytes_cell(Bytes bytes) { return {bytes == 0 ? "" : format_bytes(bytes), bytes}; }
Cell share_cell(std::optional<double> share) {
  return {share ? fmt::format("{:.3g}%", 100 * *share) : "", share};
}

Cell loss_cell(std::optional<double> share) {
  return {share ? fmt::format("{:.2f}%", 100 * *share) : "", share};
}

/// The path without what every reader can guess.
std::string short_path(const std::string& path) {
  for (const std::string_view prefix : {"topology.", "training.", "tables[*]."}) {
    if (path.starts_with(prefix)) return path.substr(prefix.size());
  }
  return path;
}

std::vector<std::string> paths_of(const Study& study) {
  std::vector<std::string> paths;
  for (const Scenario& scenario : study.scenarios) {
    for (const std::string& setting : scenario.settings) {
      std::string path = setting_path(setting);
      if (std::ranges::count(paths, path) == 0) paths.push_back(std::move(path));
    }
  }
  return paths;
}

std::string outcome_of(const Study& study, std::size_t index) {
  const Scenario& scenario = study.scenarios[index];
  if (scenario.fails_by_keys) return "loses too many keys";
  if (scenario.feasible() && !scenario.passes()) {
    const double bound = scenario.result.plan.estimate.value_or(Estimate{}).lower_bound_ms;
    return bound > study.question.max_cost_ms.value_or(bound)
               ? "too slow: no plan is under " + format_ms(bound)
           : scenario.failure_proved ? "too slow with any plan"
                                     : "too slow";
  }
  if (!scenario.passes()) {
    return (scenario.failure_proved ? "does not fit: " : "no plan found: ") + scenario.failure;
  }
  const bool loses = scenario.lost_key_share() > kNegligibleKeyLoss;
  if (std::ranges::count(study.answers, std::optional(index), &Answer::best) > 0)
    return loses ? "the answer, but loses keys" : "the answer";
  return (loses                                     ? "fits, but loses keys"
          : scenario.pareto && !study.question.find ? "fits, Pareto front"
                                                    : "fits") +
         (scenario.plan_from ? fmt::format(", with the plan of #{}", *scenario.plan_from + 1) : "");
}

std::string csv_text(std::string_view text) {
  std::string safe = printable(text);
  const std::string_view visible = trimmed(safe);
  if (!visible.empty() && std::string_view("=+-@").find(visible[0]) != std::string_view::npos) {
    safe.insert(0, "'");
  }
  if (safe.find_first_of("\",; ") == std::string::npos) return safe;
  std::string quoted = "\"";
  for (char letter : safe) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

std::string csv_of(const Sheet& sheet) {
  std::vector<std::string> fields;
  for (const Column& column : sheet.columns) fields.push_back(csv_text(column.key));
  std::string text = fmt::format("{}\r\n", fmt::join(fields, ","));
  for (const std::vector<Cell>& row : sheet.rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const Cell& cell = row[i];
      fields[i] = cell.number ? fmt::format("{:.15g}", *cell.number) : csv_text(cell.text);
    }
    text += fmt::format("{}\r\n", fmt::join(fields, ","));
  }
  return text;
}

}  // namespace

Cell usd_cell(std::optional<double> usd) { return {usd ? format_usd(*usd) : "", usd}; }

bool Sheet::shows(std::size_t column) const {
  return !columns[column].heading.empty() &&
         std::ranges::any_of(rows, [&](const auto& row) { return !row[column].text.empty(); });
}

Sheet table_sheet(const Spec& spec, const Plan& plan, const Evaluation& evaluation) {
  Sheet sheet{{{"table", "table"},
               {"rows", "num_embeddings", true},
               {"width", "embedding_dim", true},
               {"sharding", "sharding_type"},
               {"shards", "shards", true},
               {"ranks", "ranks"},
               {"kernel", "compute_kernel"},
               {"cache", "cache_load_factor", true},
               {"misses", "miss_share", true},
               {"HBM", "hbm_bytes", true},
               {"host memory", "ddr_bytes", true},
               {"work", "work_ms", true},
               {"", "exchange"}}};
  const bool hashed =
      std::ranges::any_of(spec.tables, [](const Table& t) { return t.hashing.has_value(); });
  if (hashed) {
    sheet.columns.insert(sheet.columns.end(),
                         {{"keys", "expected_keys", true}, {"keys lost", "lost_key_share", true}});
  }
  const std::vector<std::size_t> order = table_order(spec);
  std::map<std::pair<std::string_view, std::string_view>, const TablePlan*> by_name;
  for (const TablePlan& table : plan.tables) by_name[{table.module, table.name}] = &table;
  const auto work = [](const TableEstimate& table) { return table.cost.total_ms(); };
  for (std::size_t index : largest(evaluation.tables, evaluation.tables.size(), work)) {
    const TableEstimate& rated = evaluation.tables[index];
    const Table& table = spec.tables[order[index]];
    const TablePlan& planned = *by_name.at({table.module, table.name});
    const bool pooled = planned.exchange == Exchange::kPooled;
    std::optional<double> miss_share;
    if (rated.misses) miss_share = *rated.misses / std::max(rated.unique_lookups.value_or(0), 1e-9);
    sheet.rows.push_back({{qualified_name(table)},
                          {format_count(table.num_embeddings), table.num_embeddings},
                          whole_cell(table.embedding_dim),
                          {std::string(name_of(planned.sharding_type))},
                          {fmt::format("{}{}{}", planned.shards.size(), pooled ? "" : ", ",
                                       pooled ? "" : name_of(planned.exchange)),
                           static_cast<double>(planned.shards.size())},
                          {ranks_in_words(planned)},
                          {std::string(name_of(planned.compute_kernel))},
                          share_cell(planned.cache_load_factor),
                          {miss_share ? percent(*miss_share, 1) : "", miss_share},
                          bytes_cell(rated.cost.memory.hbm.total()),
                          bytes_cell(rated.cost.memory.host.total()),
                          {format_ms(work(rated)), work(rated)},
                          {std::string(name_of(planned.exchange))}});
    std::vector<Cell>& row = sheet.rows.back();
    if (const auto& keys = rated.keys) {
      row.push_back({format_count(keys->expected_keys), keys->expected_keys});
      row.push_back(loss_cell(keys->lost_share));
    }
    row.resize(sheet.columns.size());
  }
  return sheet;
}

Sheet scenario_sheet(const Study& study) {
  const std::vector<std::string> paths = paths_of(study);
  const bool dense = std::ranges::any_of(study.scenarios, [](const Scenario& scenario) {
    return scenario.result.evaluation.step_ms > scenario.result.evaluation.cost_ms;
  });
  Sheet sheet{{{"#", "scenario", true}, {"name", "name"}}};
  for (const std::string& path : paths) sheet.columns.push_back({short_path(path), path});
  sheet.columns.insert(sheet.columns.end(), {{"", "feasible"},
                                             {"", "passes"},
                                             {"", "pareto"},
                                             {dense ? "embedding" : "step", "cost_ms", true},
                                             {dense ? "step" : "", "step_ms", true},
                                             {"", "lower_bound_ms", true},
                                             {"samples/s", "samples_per_s", true},
                                             {"per hour", "usd_per_hour", true},
                                             {"per B samples", "usd_per_billion_samples", true},
                                             {"HBM full", "fullest_hbm_share", true},
                                             {"host memory", "ddr_bytes", true},
                                             {"result", "result"},
                                             {"", "basis"}});
  const bool hashed = std::ranges::any_of(
      study.scenarios, [](const Scenario& s) { return s.lost_key_share().has_value(); });
  if (hashed) sheet.columns.insert(sheet.columns.end() - 2, {"keys lost", "lost_key_share", true});
  for (std::size_t index = 0; index < study.scenarios.size(); ++index) {
    const Scenario& scenario = study.scenarios[index];
    const Evaluation& evaluation = scenario.result.evaluation;
    std::vector<Cell> row{whole_cell(static_cast<std::int64_t>(index) + 1), {scenario.name}};
    row.resize(row.size() + paths.size());
    for (const std::string& setting : scenario.settings) {
      row[2 + (std::ranges::find(paths, setting_path(setting)) - paths.begin())].text =
          setting_value(setting);
    }
    for (bool flag : {scenario.feasible(), scenario.passes(), scenario.pareto}) {
      row.push_back({flag ? "true" : "false"});
    }
    const MemoryTotals memory = memory_totals(evaluation);
    const auto if_planned = [&](const Cell& cell) {
      return scenario.feasible() && !scenario.rough ? cell : Cell{};
    };
    row.insert(row.end(),
               {if_planned({format_ms(evaluation.cost_ms), evaluation.cost_ms}),
                if_planned({format_ms(evaluation.step_ms), evaluation.step_ms}),
                if_planned({"", scenario.result.plan.estimate.value_or(Estimate{}).lower_bound_ms}),
                if_planned({format_count(scenario.samples_per_s()), scenario.samples_per_s()}),
                usd_cell(scenario.usd_per_hour()),
                if_planned(usd_cell(scenario.usd_per_billion_samples())),
                if_planned({percent(memory.fullest_hbm, 1), memory.fullest_hbm}),
                if_planned(bytes_cell(memory.host)), Cell{outcome_of(study, index)},
                Cell{evaluation.basis}});
    if (hashed) row.insert(row.end() - 2, loss_cell(scenario.lost_key_share()));
    sheet.rows.push_back(std::move(row));
  }
  return sheet;
}

}  // namespace internal

std::string to_csv(const Spec& spec, const Plan& plan, const Evaluation& evaluation) {
  internal::Sheet sheet = internal::table_sheet(spec, plan, evaluation);
  sheet.columns.push_back({"", "basis"});
  for (auto& row : sheet.rows) row.push_back({evaluation.basis});
  return internal::csv_of(sheet);
}

std::string to_csv(const Study& study) { return internal::csv_of(internal::scenario_sheet(study)); }

}  // namespace rowstow
