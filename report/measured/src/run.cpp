#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/cost_model/wire_bytes.hpp"
#include "rowstow/planner/check.hpp"
#include "rowstow/report/internal/format.hpp"
#include "rowstow/report/internal/text_table.hpp"
#include "rowstow/report/measured.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow {
namespace {

using driver::RankReport;
using driver::RunReport;
using namespace internal;

/// Rows of the text report; the document has all.
constexpr std::size_t kMaxRows = 16;

struct Prediction {
  /// Per step, by index into `spec.tables`; absent without a cache.
  std::vector<std::optional<double>> misses;
  std::vector<MemoryBytes> ranks;
  std::vector<WireBytes> wire;
};

Prediction predict(const Spec& spec, const Plan& plan) {
  Prediction prediction{std::vector<std::optional<double>>(spec.tables.size()),
                        plan_bytes(spec, plan), wire_bytes(spec, plan)};
  const std::vector<std::size_t> order = table_order(spec);
  const Evaluation evaluation = check(spec, plan);
  for (std::size_t i = 0; i < evaluation.tables.size(); ++i) {
    prediction.misses[order[i]] = evaluation.tables[i].misses;
  }
  return prediction;
}

double per_step(std::int64_t sum, const RunReport& report) {
  return static_cast<double>(sum) / static_cast<double>(report.steady.steps);
}

std::int64_t over_ranks(const RunReport& report, std::int64_t RankReport::*count) {
  std::int64_t sum = 0;
  for (const RankReport& rank : report.ranks) sum += rank.*count;
  return sum;
}

Json totals_document(const TableCounters& counters) {
  return {{"lookups", counters.lookups},
          {"unique_lookups", counters.unique_lookups},
          {"misses", counters.misses},
          {"evictions", counters.evictions},
          {"overflows", counters.overflows},
          {"bytes_from_host", counters.bytes_from_host},
          {"bytes_to_host", counters.bytes_to_host},
          {"shared_lookups", counters.shared_lookups},
          {"reassigned_rows", counters.reassigned_rows},
          {"admitted_keys", counters.admitted_keys},
          {"evicted_keys", counters.evicted_keys},
          {"rowless_keys", counters.rowless_keys},
          {"rejected_values", counters.rejected_values}};
}

void add_means(Json& document, const TableCounters& counters, const RunReport& report) {
  const Json totals = totals_document(counters);
  for (const auto& entry : totals.items()) document[entry.key()] = per_step(entry.value(), report);
}

Json stages_document(const driver::StageTimes& times) {
  Json stages;
  for (const Stage stage : all_values<Stage>()) {
    stages[std::string(name_of(stage))] = times[static_cast<std::size_t>(stage)];
  }
  return stages;
}

Json run_document(const Spec& spec, const RunReport& report, const Prediction& prediction) {
  Json document{
      {"backend", report.backend},
      {"device", report.device},
      {"collectives", report.collectives},
      {"steps", report.steady.steps},
      {"warmup", report.whole.steps - report.steady.steps},
      {"last_step", report.last_step},
      {"skipped_steps", report.skipped_steps},
      {"step_ms", report.step_ms},
      {"stage_ms", report.stage_ms ? stages_document(*report.stage_ms) : Json()},
      {"samples_per_s", report.samples_per_s},
      {"host_waits", over_ranks(report, &RankReport::host_waits)},
      {"weights_checksum", fmt::format("{:016x}", report.weights_checksum.value_or(0))},
      {"verified", report.deviation ? Json(report.deviation->within_rounding()) : Json()}};
  if (report.deviation) {
    document["verification"] = {{"values", report.deviation->values},
                                {"worst_share_of_tolerance", report.deviation->ratio},
                                {"worst", report.deviation->where}};
  }
  add_means(document, report.steady.all_tables(), report);
  document["whole_run"] = totals_document(report.whole.all_tables());
  document["whole_run"]["steps"] = report.whole.steps;

  for (const std::size_t t : table_order(spec)) {
    Json table{{"name", spec.tables[t].name}};
    if (!spec.tables[t].module.empty()) table["module"] = spec.tables[t].module;
    add_means(table, report.steady.tables[t], report);
    table["predicted_misses"] = prediction.misses[t].value_or(0);
    table["whole_run"] = totals_document(report.whole.tables[t]);
    document["tables"].push_back(std::move(table));
  }
  for (std::size_t r = 0; r < report.ranks.size(); ++r) {
    const RankReport& rank = report.ranks[r];
    document["ranks"].push_back(
        {{"rank", r},
         {"hbm_bytes", rank.hbm_bytes},
         {"planned_hbm_bytes", prediction.ranks[r].hbm.total()},
         {"carved_hbm_bytes", rank.carved_hbm_bytes},
         {"host_bytes", rank.host_bytes},
         {"planned_host_bytes", prediction.ranks[r].host.total()},
         {"carved_host_bytes", rank.carved_host_bytes},
         {"bytes_sent", per_step(rank.bytes_sent, report)},
         {"predicted_bytes_sent", prediction.wire[r].sent},
         {"bytes_sent_across_hosts", per_step(rank.bytes_sent_across_hosts, report)},
         {"predicted_bytes_sent_across_hosts", prediction.wire[r].across_hosts},
         {"spilled_batches", rank.spilled_batches},
         {"host_waits", rank.host_waits},
         {"back_pressure_waits", rank.back_pressure_waits},
         {"step_ms", rank.step_ms},
         {"stage_ms", report.stage_ms ? stages_document(rank.stage_ms) : Json()}});
  }
  return document;
}

std::string bytes_per_step(Bytes sum, const RunReport& report) {
  return format_bytes(std::llround(per_step(sum, report)));
}

std::string more_than_shown(std::size_t count) {
  return count > kMaxRows ? fmt::format("  and {} more; --json lists all\n", count - kMaxRows) : "";
}

std::string table_rows(const Spec& spec, const RunReport& report, const Prediction& prediction) {
  std::vector<std::size_t> order = table_order(spec);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t t) {
    return std::pair(report.steady.tables[t].bytes_from_host, report.steady.tables[t].lookups);
  });
  order.resize(std::min(order.size(), kMaxRows));
  TextTable rows(
      {"Table, per step", ">Ids", ">Distinct", ">Misses", ">Predicted", ">From host", ">To host"});
  const auto count = [&](std::int64_t sum) { return fmt::format("{:.0f}", per_step(sum, report)); };
  for (const std::size_t t : order) {
    const TableCounters& table = report.steady.tables[t];
    const std::optional<double> predicted = prediction.misses[t];
    rows.add_row({qualified_name(spec.tables[t]), count(table.lookups), count(table.unique_lookups),
                  predicted ? count(table.misses) : "-",
                  predicted ? fmt::format("{:.0f}", *predicted) : "-",
                  bytes_per_step(table.bytes_from_host, report),
                  bytes_per_step(table.bytes_to_host, report)});
  }
  return rows.render() + more_than_shown(spec.tables.size());
}

std::string pruned_rows(const Spec& spec, const RunReport& report) {
  TextTable rows(
      {"Pruned table", ">Ids", ">Rows", ">Lookups with their own row", ">Rows reassigned"});
  std::size_t count = 0;
  for (const std::size_t t : table_order(spec)) {
    const Table& table = spec.tables[t];
    if (!table.pruning || ++count > kMaxRows) continue;
    const TableCounters& counts = report.steady.tables[t];
    const auto own = static_cast<double>(counts.lookups - counts.shared_lookups);
    rows.add_row({qualified_name(table), std::to_string(table.num_embeddings),
                  std::to_string(physical_rows(table)),
                  counts.lookups == 0
                      ? "-"
                      : fmt::format("{:.1f}%", 100 * own / static_cast<double>(counts.lookups)),
                  std::to_string(counts.reassigned_rows)});
  }
  return count == 0 ? "" : rows.render() + more_than_shown(count) + "\n";
}

/// Over the whole run, as most keys are admitted while it warms up.
std::string hashed_rows(const Spec& spec, const RunReport& report) {
  TextTable rows({"Hashed table, whole run", ">Capacity", ">Keys admitted", ">Evicted",
                  ">Keys of a batch without a row"});
  std::size_t count = 0;
  for (const std::size_t t : table_order(spec)) {
    const Table& table = spec.tables[t];
    if (!table.hashing || ++count > kMaxRows) continue;
    const TableCounters& counts = report.whole.tables[t];
    const auto keys = static_cast<double>(std::max<std::int64_t>(1, counts.unique_lookups));
    rows.add_row({qualified_name(table), std::to_string(table.num_embeddings),
                  std::to_string(counts.admitted_keys), std::to_string(counts.evicted_keys),
                  fmt::format("{:.1f}%", 100 * static_cast<double>(counts.rowless_keys) / keys)});
  }
  return count == 0 ? "" : rows.render() + more_than_shown(count) + "\n";
}

std::string rank_rows(const RunReport& report, const Prediction& prediction) {
  TextTable rows({">Rank", ">HBM in use", ">Planned", ">Host memory in use", ">Planned"});
  for (std::size_t r = 0; r < std::min(report.ranks.size(), kMaxRows); ++r) {
    const RankReport& rank = report.ranks[r];
    rows.add_row({std::to_string(r), format_bytes(rank.carved_hbm_bytes),
                  format_bytes(prediction.ranks[r].hbm.total()),
                  format_bytes(rank.carved_host_bytes),
                  format_bytes(prediction.ranks[r].host.total())});
  }
  return rows.render() + more_than_shown(report.ranks.size());
}

std::string wire_rows(const RunReport& report, const Prediction& prediction) {
  if (report.ranks.size() == 1) return {};
  TextTable rows({">Rank", ">Sent per step", ">Predicted", ">Across hosts", ">Predicted"});
  for (std::size_t r = 0; r < std::min(report.ranks.size(), kMaxRows); ++r) {
    const RankReport& rank = report.ranks[r];
    rows.add_row({std::to_string(r), bytes_per_step(rank.bytes_sent, report),
                  format_bytes(std::llround(prediction.wire[r].sent)),
                  bytes_per_step(rank.bytes_sent_across_hosts, report),
                  format_bytes(std::llround(prediction.wire[r].across_hosts))});
  }
  return "\n" + rows.render() + more_than_shown(report.ranks.size());
}

}  // namespace

std::string to_text(const Spec& spec, const Plan& plan, const RunReport& report,
                    const TextOptions& options) {
  const Prediction prediction = predict(spec, plan);
  const std::size_t ranks = report.ranks.size();
  std::string text =
      fmt::format("{} {} after {} to warm up, on {} ({}), {}{}\n",
                  toned("Ran", Tone::kStrong, options.color), counted(report.steady.steps, "step"),
                  report.whole.steps - report.steady.steps, report.backend, report.device,
                  counted(ranks, "rank"), ranks > 1 ? " joined by " + report.collectives : "");
  text += fmt::format("Measured {:.3f} ms a step (median), {:.0f} samples/s, {}\n", report.step_ms,
                      report.samples_per_s,
                      counted(over_ranks(report, &RankReport::host_waits), "host wait"));
  if (report.stage_ms) {
    std::vector<std::string> stages;
    for (const Stage stage : all_values<Stage>()) {
      stages.push_back(fmt::format("{} {:.3f}", name_of(stage),
                                   (*report.stage_ms)[static_cast<std::size_t>(stage)]));
    }
    text +=
        fmt::format("Time of each stage on its slowest rank, in ms: {}\n", fmt::join(stages, ", "));
  }
  text += "\n" + table_rows(spec, report, prediction) + "\n" + pruned_rows(spec, report) +
          hashed_rows(spec, report) + rank_rows(report, prediction) + wire_rows(report, prediction);
  text += fmt::format("\nWeights checksum {:016x} at step {}\n",
                      report.weights_checksum.value_or(0), report.last_step);
  text += fmt::format(
      "Overflow guards: {} rejected as NaN or infinite, and {} skipped by loss scaling\n",
      counted(report.whole.all_tables().rejected_values, "value"),
      counted(report.skipped_steps, "step"));
  if (const auto& deviation = report.deviation; deviation && deviation->within_rounding()) {
    text += fmt::format("{} {} values agree with the reference to rounding\n",
                        toned("Verified:", Tone::kGood, options.color), deviation->values);
  } else if (deviation) {
    text += fmt::format("{} {}\n", toned("Not verified:", Tone::kBad, options.color),
                        printable(deviation->where));
  }
  return text;
}

std::vector<std::string> warnings_of(const Spec& spec, const RunReport& report) {
  std::vector<std::string> tables;
  for (const std::size_t t : table_order(spec)) {
    const std::int64_t count = report.whole.tables[t].rejected_values;
    if (count > 0) tables.push_back(fmt::format("{} in {}", count, qualified_name(spec.tables[t])));
  }
  std::vector<std::string> warnings;
  if (!tables.empty()) {
    warnings.push_back("updates that would have been NaN or infinite were skipped: " +
                       listed(tables));
  }
  std::vector<std::string> crowded;
  for (const std::size_t t : table_order(spec)) {
    const Table& table = spec.tables[t];
    const std::int64_t count = report.whole.tables[t].rowless_keys;
    if (count > 0 && !table.hashing.value_or(Hashing{}).has_candidates() &&
        optimizer_of(spec, table).type != OptimizerType::kNone) {
      crowded.push_back(fmt::format("{} in {}", count, qualified_name(table)));
    }
  }
  if (!crowded.empty()) {
    warnings.push_back(fmt::format(
        "keys read zeros and were not trained, as their own batch took all the rows that they may "
        "use: {}; raise num_embeddings",
        listed(crowded)));
  }
  if (const auto spilled = over_ranks(report, &RankReport::spilled_batches); spilled > 0) {
    warnings.push_back(fmt::format(
        "{} of the ranks' batches had more distinct rows than the spec's \"access\" expects, and "
        "went through host memory, which is slower; profile the ids, or raise training.id_headroom",
        spilled));
  }
  return warnings;
}

std::string to_json(const Spec& spec, const Plan& plan, const RunReport& report) {
  return dump_by_line(run_document(spec, report, predict(spec, plan)));
}

}  // namespace rowstow
