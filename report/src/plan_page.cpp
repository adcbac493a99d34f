#include <fmt/format.h>

#include "figures.hpp"
#include "page.hpp"
#include "rowstow/cost_model/step_time.hpp"
#include "summary_text.hpp"

namespace rowstow {
namespace internal {
namespace {

constexpr std::size_t kMaxFaults = 12;

std::string faults_html(std::vector<std::string> faults) {
  if (const std::size_t count = faults.size(); count > kMaxFaults) {
    faults.resize(kMaxFaults);
    faults.push_back(
        fmt::format("and {} more, which rowstow check --json lists", count - kMaxFaults));
  }
  return bullet_list(faults);
}

std::string plan_tiles(const Spec& spec, const Plan& plan, const Evaluation& evaluation) {
  const MemoryTotals memory = memory_totals(evaluation);
  const double step_ms = evaluation.step_ms;
  // The plan's bound holds only for the spec that it was made for.
  const bool bounded = evaluation.valid() && plan.estimate &&
                       std::abs(plan.estimate->cost_ms / evaluation.cost_ms - 1) < 1e-9 &&
                       plan.estimate->lower_bound_ms > 0;
  std::vector<Tile> figures{
      {"Embedding work per step", format_ms(evaluation.cost_ms),
       bounded ? fmt::format("{:.1f}% above the lower bound", 100 * plan.estimate->gap())
               : "predicted"},
      {"Samples per second", format_count(1e3 * static_cast<double>(global_batch(spec)) / step_ms),
       dense_ms_of(spec) > 0 ? format_ms(step_ms) + " a step, with the dense model"
                             : "embedding work alone"}};
  if (const auto stressed = evaluation.stressed_cost_ms) {
    figures.insert(figures.begin() + 1, {"Under stress", format_ms(*stressed),
                                         "flatter ids, longer bags, slower host link"});
  }
  if (memory.usable_hbm > 0) {
    figures.push_back({"HBM in use", percent(memory.hbm, memory.usable_hbm),
                       usage(memory.hbm, memory.usable_hbm)});
  }
  figures.push_back({"Host memory in use", percent(memory.host, memory.host_capacity),
                     usage(memory.host, memory.host_capacity)});
  return tiles(figures);
}

std::vector<std::string> plan_assumptions(const Spec& spec, const Evaluation& evaluation,
                                          const PageOptions& options) {
  std::vector<std::string> lines{
      fmt::format("Figures are predicted by the {} model.", name_of(spec.cost_model))};
  for (const auto& more : {basis_lines({&evaluation}), spec_assumptions(spec), evaluation.notes}) {
    lines.insert(lines.end(), more.begin(), more.end());
  }
  if (evaluation.stressed_cost_ms) lines.push_back("Under stress means " + stress_in_words() + ".");
  if (!options.defaults_used.empty()) {
    lines.push_back(
        fmt::format("Defaults used: {}.", fmt::join(to_lines(options.defaults_used), ", ")));
  }
  return lines;
}

}  // namespace

std::vector<std::string> spec_assumptions(const Spec& spec) {
  const Topology& topology = spec.topology;
  const Bandwidths& rates = topology.bandwidth;
  const std::string host_memory =
      fmt::format("{} of host memory per {}",
                  format_bytes(topology.ddr_per_host.value_or(topology.ddr_per_rank.value_or(0))),
                  topology.ddr_per_host ? "host" : "rank");
  const bool on_cpu = topology.compute_device == ComputeDevice::kCpu;
  const std::string memory =
      on_cpu
          ? host_memory
          : fmt::format("{} of HBM per device, {} of it usable on rank 0; {}",
                        format_bytes(topology.hbm), format_bytes(usable_hbm(spec, 0)), host_memory);
  std::vector<std::string> links;
  const auto add = [&](bool used, const char* name, BytesPerSecond rate) {
    if (used) links.push_back(fmt::format("{} {}", name, format_rate(rate)));
  };
  add(on_cpu, "host memory", rates.ddr);
  add(!on_cpu, "HBM", rates.hbm);
  add(!on_cpu, "host link", rates.host_link);
  const bool racks = topology.domain_size() > topology.local_world_size;
  add(topology.domain_size() > 1, racks ? "within an NVLink domain" : "within a host",
      rates.intra_host);
  add(topology.domain_count() > 1, racks ? "between domains" : "between hosts", rates.inter_host);
  return {fmt::format("Cluster: {}; {}{}.", cluster_in_words(topology), memory,
                      topology.devices.empty() ? "" : "; some ranks have figures of their own"),
          fmt::format("Rates per device: {}.", fmt::join(links, ", ")),
          fmt::format("Training: {} per rank and {} in all; optimizer {}; pipeline {}; {:.4g} ms "
                      "of dense work.",
                      counted(batch_per_rank(spec), "sample"), global_batch(spec),
                      name_of(spec.training.optimizer.type), name_of(pipeline_of(spec)),
                      dense_ms_of(spec))};
}

std::string plan_sections(const Spec& spec, const Plan& plan, const Explanation& explanation) {
  const Evaluation& evaluation = explanation.evaluation;
  std::string caches = miss_curve_figure(spec, plan, evaluation);
  if (const auto& tradeoff = explanation.tradeoff) {
    caches = element("p", another_gib_sentence(*tradeoff)) + caches + tradeoff_figure(*tradeoff);
  }
  std::string time = cost_parts_sentence(explanation.bottleneck.parts);
  if (explanation.pooled_cost_ms) time += " " + exchange_sentence(explanation);
  return section("Memory", memory_figures(evaluation)) +
         section("Time per rank", element("p", time) + time_figure(explanation)) +
         section("Placement", placement_figure(spec, plan, evaluation)) + section("Caches", caches);
}

}  // namespace internal

using namespace internal;

std::string to_html(const Spec& spec, const Plan& plan, const Explanation& explanation,
                    const PageOptions& options) {
  const Evaluation& evaluation = explanation.evaluation;
  std::string html;
  if (evaluation.valid()) {
    html = verdict_block(true,
                         fmt::format("Fits: {}, {}", counted(spec.tables.size(), "table"),
                                     cluster_in_words(spec.topology)),
                         element("p", bottleneck_sentence(explanation)));
  } else {
    html = verdict_block(false, "Invalid plan: " + counted(evaluation.faults.size(), "fault"),
                         faults_html(evaluation.faults));
  }
  if (!evaluation.ranks.empty()) {
    html += plan_tiles(spec, plan, evaluation) + plan_sections(spec, plan, explanation) +
            section("Tables", element("p",
                                      "Memory and work are summed over all ranks. Work includes "
                                      "prefetch, even where it is hidden.",
                                      "note") +
                                  sortable_table(table_sheet(spec, plan, evaluation),
                                                 {.bar_key = "work_ms"}));
  }
  return page("plan", html, plan_assumptions(spec, evaluation, options), options);
}

std::string to_html(const Spec& spec, const Plan& plan, const PageOptions& options) {
  return to_html(spec, plan, explain(spec, plan, {}, options.planning), options);
}

std::string to_html(const Spec& spec, const PlanResult& result, const PageOptions& options) {
  if (result.found()) return to_html(spec, result.plan, options);
  const Diagnosis& diagnosis = result.diagnosis;
  std::string why = element("p", "Why: " + diagnosis.reason + ".");
  if (!diagnosis.tables.empty()) {
    why += element("p", "Tables, largest first: " + listed(diagnosis.tables, 10) + ".", "note");
  }
  if (!diagnosis.constraints.empty()) {
    why += element("p", "Their constraints: " + listed(diagnosis.constraints, 7) + ".", "note");
  }
  return page("plan",
              verdict_block(false, failure_verdict(result), why) +
                  section("The shortage", shortage_figure(diagnosis)) +
                  section("What would help", fixes_html(diagnosis.fixes)),
              plan_assumptions(spec, result.evaluation, options), options);
}

}  // namespace rowstow
