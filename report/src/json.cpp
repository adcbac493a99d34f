#include "rowstow/spec/internal/json.hpp"

#include "answer_text.hpp"
#include "rowstow/cost_model/step_time.hpp"
#include "rowstow/report/data.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/settings.hpp"
#include "summary_text.hpp"

namespace rowstow {
namespace {

using namespace internal;

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json items_value(const TierBytes& bytes) {
  Json value;
  for (const auto& [name, item] : kMemoryItems) value[name] = bytes.*item;
  return value;
}

Json times_value(const Cost& cost) {
  Json value;
  for (TimeTerm term : all_values<TimeTerm>()) value[std::string(name_of(term))] = cost[term];
  return value;
}

void put_hashed_tables(Json& object, const Evaluation& evaluation) {
  for (const TableEstimate& table : evaluation.tables) {
    if (!table.keys) continue;
    object["hashed_tables"].push_back({{"name", qualified_name(table.module, table.name)},
                                       {"capacity", table.keys->capacity},
                                       {"expected_keys", table.keys->expected_keys},
                                       {"lost_key_share", table.keys->lost_share},
                                       {"lost_share_of_batch", table.keys->lost_share_of_batch},
                                       {"suggested_capacity", table.keys->suggested_capacity}});
  }
}

Json evaluation_document(const Evaluation& evaluation) {
  Json document{{"valid", evaluation.valid()},
                {"faults", evaluation.faults},
                {"cost_ms", nullptr},
                {"step_ms", nullptr}};
  if (evaluation.ranks.empty()) return document;
  document["cost_ms"] = evaluation.cost_ms;
  document["step_ms"] = evaluation.step_ms;
  document["stressed_cost_ms"] = or_null(evaluation.stressed_cost_ms);
  document["slowest_rank"] = evaluation.slowest_rank;
  document["prefetch_delay_ms"] = evaluation.prefetch_delay_ms;
  document["basis"] = evaluation.basis;
  document["notes"] = evaluation.notes;
  for (const RankEstimate& rank : evaluation.ranks) {
    document["ranks"].push_back({{"rank", &rank - evaluation.ranks.data()},
                                 {"cost_ms", rank.ms},
                                 {"shards", rank.shards},
                                 {"hbm_bytes", rank.cost.memory.hbm.total()},
                                 {"usable_hbm_bytes", rank.usable_hbm},
                                 {"ddr_bytes", rank.cost.memory.host.total()},
                                 {"time_ms", times_value(rank.cost)},
                                 {"hbm", items_value(rank.cost.memory.hbm)},
                                 {"ddr", items_value(rank.cost.memory.host)}});
  }
  for (const PoolEstimate& pool : evaluation.pools) {
    document["host_memory"].push_back({{"first_rank", pool.first_rank},
                                       {"ranks", pool.ranks},
                                       {"ddr_bytes", pool.used.total()},
                                       {"capacity_bytes", pool.capacity},
                                       {"ddr", items_value(pool.used)}});
  }
  put_hashed_tables(document, evaluation);
  return document;
}

Json result_document(const PlanResult& result) {
  Json document{{"status", name_of(result.status)}};
  if (result.found()) {
    document["stressed_cost_ms"] = or_null(result.evaluation.stressed_cost_ms);
    document["basis"] = result.evaluation.basis;
    document["notes"] = result.evaluation.notes;
    document.update(plan_document(result.plan));
    return document;
  }
  const Diagnosis& diagnosis = result.diagnosis;
  document["reason"] = diagnosis.reason;
  if (diagnosis.shortfall() > 0) {
    document["resource"] = name_of(diagnosis.resource);
    document["needed_bytes"] = diagnosis.needed;
    document["available_bytes"] = diagnosis.available;
    document["shortfall_bytes"] = diagnosis.shortfall();
  }
  document["conflict"] = {{"tables", diagnosis.tables}, {"constraints", diagnosis.constraints}};
  document["fixes"] = Json::array();
  for (const Fix& fix : diagnosis.fixes) {
    document["fixes"].push_back(
        {{"description", fix.description}, {"settings", fix.settings}, {"cost_ms", fix.cost_ms}});
  }
  return document;
}

Json table_value(const std::optional<TablePlan>& table) {
  return table ? plan_document({.tables = {*table}})["tables"][0] : Json();
}

void put_movement(Json& object, const Movement& movement) {
  object["moved_bytes"] = movement.moved;
  object["retiered_bytes"] = movement.retiered;
  object["created_bytes"] = movement.created;
  object["moved_is_estimate"] = movement.estimated;
}

void put_parts(Json& object, const CostParts& parts) {
  object["cost_ms"] = parts.cost_ms();
  object["even_ms"] = parts.even_ms;
  object["imbalance_ms"] = parts.imbalance_ms;
  object["prefetch_delay_ms"] = parts.prefetch_delay_ms;
}

void put_totals(Json& object, const Evaluation& evaluation) {
  const MemoryTotals memory = memory_totals(evaluation);
  object["cost_ms"] = evaluation.cost_ms;
  object["step_ms"] = evaluation.step_ms;
  object["stressed_cost_ms"] = or_null(evaluation.stressed_cost_ms);
  object["prefetch_delay_ms"] = evaluation.prefetch_delay_ms;
  object["hbm_bytes"] = memory.hbm;
  object["fullest_hbm_share"] = memory.fullest_hbm;
  object["ddr_bytes"] = memory.host;
  object["basis"] = evaluation.basis;
  object["notes"] = evaluation.notes;
  put_hashed_tables(object, evaluation);
}

Json totals_value(const Evaluation& evaluation) {
  Json value{{"valid", evaluation.valid()}, {"faults", evaluation.faults}, {"cost_ms", nullptr}};
  if (!evaluation.ranks.empty()) put_totals(value, evaluation);
  return value;
}

Json bottleneck_value(const Bottleneck& bottleneck) {
  Json value{{"term", name_of(bottleneck.term)}, {"reason", bottleneck.reason}};
  put_parts(value, bottleneck.parts);
  for (const PhaseBound& phase : bottleneck.phases) {
    Json terms;
    for (TimeTerm term : phase.terms) terms.push_back(name_of(term));
    value["phases"].push_back({{"terms", terms},
                               {"overlapped", phase.overlapped},
                               {"slowest_rank", phase.slowest_rank},
                               {"slowest_ms", phase.slowest_ms},
                               {"mean_ms", phase.mean_ms}});
  }
  return value;
}

Json tradeoff_value(const CacheTradeoff& tradeoff) {
  Json value{{"saving_per_gib_ms", tradeoff.saving_per_gib_ms}};
  value["chosen"]["budget_bytes"] = tradeoff.chosen_budget;
  put_parts(value["chosen"], tradeoff.chosen);
  value["curve"] = Json::array();
  value["probes"] = Json::array();
  for (const CachePoint& point : tradeoff.curve) {
    Json entry{{"budget_bytes", point.budget},
               {"fits", point.fits},
               {"stressed_cost_ms", or_null(point.stressed_ms)}};
    put_parts(entry, point.parts);
    value["curve"].push_back(entry);
  }
  for (const BudgetProbe& probe : tradeoff.probes) {
    value["probes"].push_back(
        {{"budget_bytes", probe.budget}, {"cost_ms", or_null(probe.cost_ms)}});
  }
  return value;
}

Json alternative_value(const Alternative& option) {
  Json value{{"fits", option.fits},
             {"cost_ms", option.cost_ms},
             {"work_ms", option.cost.total_ms()},
             {"hbm_bytes", option.cost.memory.hbm.total()},
             {"ddr_bytes", option.cost.memory.host.total()}};
  if (!option.reason.empty()) value["reason"] = option.reason;
  value.update(table_value(option.table));
  return value;
}

/// By path. A value that is JSON keeps its type.
Json settings_value(const std::vector<std::string>& settings) {
  Json object = Json::object();
  for (const std::string& setting : settings) {
    const std::string text = setting_value(setting);
    const Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    object[setting_path(setting)] = value.is_discarded() ? Json(text) : value;
  }
  return object;
}

Json confidence_value(const Confidence& confidence) {
  const auto outcome_value = [](const Outcome& outcome) {
    return Json{{"value", or_null(outcome.value)}, {"summary", outcome.summary}};
  };
  Json value{{"level", name_of(confidence.level)},
             {"least_move", confidence.least_move},
             {"range",
              {{"optimistic", outcome_value(confidence.optimistic)},
               {"pessimistic", outcome_value(confidence.pessimistic)}}}};
  for (const Sensitivity& each : confidence.sensitivities) {
    value["sensitivities"].push_back({{"assumption", name_of(each.assumption)},
                                      {"doubt", each.doubt},
                                      {"worse", or_null(each.worse)},
                                      {"better", or_null(each.better)}});
  }
  return value;
}

Json scenario_value(const Study& study, std::size_t index) {
  const Scenario& scenario = study.scenarios[index];
  const PlanResult& result = scenario.result;
  Json value{{"scenario", index + 1}};
  if (!scenario.name.empty()) value["name"] = scenario.name;
  value["settings"] = settings_value(scenario.settings);
  value["feasible"] = scenario.feasible();
  value["passes"] = scenario.passes();
  value["status"] = name_of(result.status);
  value["cost_ms"] = nullptr;
  value["step_ms"] = nullptr;
  value["samples_per_s"] = scenario.feasible() ? Json(scenario.samples_per_s()) : Json();
  if (scenario.has_spec) {
    value["world_size"] = scenario.spec.topology.world_size;
    value["global_batch_size"] = global_batch(scenario.spec);
    value["dense_ms"] = dense_ms_of(scenario.spec);
    value["all_reduce_ms"] = all_reduce_ms_of(scenario.spec);
  }
  if (scenario.has_spec) value["devices_paid_for"] = scenario.devices_paid_for();
  value["usd_per_hour"] = or_null(scenario.usd_per_hour());
  value["usd_per_billion_samples"] = or_null(scenario.usd_per_billion_samples());
  value["pareto"] = scenario.pareto;
  if (const auto lost = scenario.lost_key_share()) value["lost_key_share"] = *lost;
  if (result.plan.estimate) {
    value["lower_bound_ms"] = result.plan.estimate->lower_bound_ms;
    put_totals(value, result.evaluation);
  } else {
    value.update(result_document(result));
  }
  if (scenario.plan_from) value["plan_from"] = *scenario.plan_from + 1;
  if (scenario.rough) {
    value["rough"] = true;
    for (const char* key : {"cost_ms", "step_ms", "samples_per_s", "usd_per_billion_samples"})
      value[key] = nullptr;
  }
  if (!scenario.passes()) {
    value["reason"] = scenario.failure;
    value["failure_proved"] = scenario.failure_proved;
  }
  return value;
}

}  // namespace

std::string to_json(const PlanResult& result) { return dump_by_line(result_document(result)); }

std::string to_json(const Evaluation& evaluation) {
  return dump_by_line(evaluation_document(evaluation));
}

std::string to_json(const ReplanResult& result) {
  if (!result.result.found()) return to_json(result.result);
  Json document{{"status", name_of(result.result.status)}};
  put_movement(document, result.movement);
  document["tolerance"] = result.tolerance;
  document["fresh"]["cost_ms"] = result.fresh_cost_ms;
  put_movement(document["fresh"], result.fresh_movement);
  document.update(result_document(result.result));
  return dump_by_line(document);
}

std::string to_json(const Explanation& explanation) {
  Json document = evaluation_document(explanation.evaluation);
  if (explanation.evaluation.ranks.empty()) return dump_by_line(document);
  document["bottleneck"] = bottleneck_value(explanation.bottleneck);
  if (explanation.pooled_cost_ms) document["pooled_cost_ms"] = *explanation.pooled_cost_ms;
  if (explanation.tradeoff) document["cache_tradeoff"] = tradeoff_value(*explanation.tradeoff);
  if (explanation.table) {
    document["chosen"] = alternative_value(explanation.table->chosen);
    document["constraints"] = explanation.table->constraints;
    document["runners_up"] = Json::array();
    for (const Alternative& option : explanation.table->runners_up) {
      document["runners_up"].push_back(alternative_value(option));
    }
  }
  return dump_by_line(document);
}

std::string to_json(const PlanDiff& diff) {
  Json document{
      {"valid", diff.after.valid()}, {"faults", diff.after.faults}, {"moved_bytes", nullptr}};
  if (diff.after.ranks.empty()) return dump_by_line(document);
  put_movement(document, diff.movement);
  document["total_bytes"] = diff.total_bytes;
  document["before"] = totals_value(diff.before);
  document["after"] = totals_value(diff.after);
  document["unchanged_tables"] = diff.unchanged_tables;
  document["tables"] = Json::array();
  for (const TableChange& change : diff.tables) {
    Json entry{{"name", change.name}};
    put_movement(entry, change.movement);
    entry["before"] = table_value(change.before);
    entry["after"] = table_value(change.after);
    document["tables"].push_back(entry);
  }
  return dump_by_line(document);
}

std::string to_json(const Study& study) {
  const Question& question = study.question;
  Json document{{"find", question.find ? Json(name_of(*question.find)) : Json()},
                {"max_cost_ms", or_null(question.max_cost_ms)},
                {"min_samples_per_s", or_null(question.min_samples_per_s)},
                {"max_lost_keys", or_null(question.max_lost_keys)},
                {"effort", study.effort},
                {"premises", premise_sentences(study)},
                {"warnings", study.warnings},
                {"answers", Json::array()}};
  const auto scenario_at = [&](std::optional<std::size_t> index) {
    return index ? scenario_value(study, *index) : Json();
  };
  for (const Answer& answer : study.answers) {
    Json entry{{"summary", answer.summary}, {"given", settings_value(answer.given.settings)}};
    if (!answer.given.name.empty()) entry["name"] = answer.given.name;
    entry["headline"] = answer.headline;
    entry["value"] = or_null(answer.value);
    entry["confidence"] = answer.confidence ? confidence_value(*answer.confidence) : Json();
    entry["runners_up"] = Json::array();
    for (std::size_t index : answer.runners_up) entry["runners_up"].push_back(index + 1);
    entry["best"] = scenario_at(answer.best);
    entry["nearest_failure"] = scenario_at(answer.nearest_failure);
    entry["nearest_impossible"] = scenario_at(answer.nearest_impossible);
    document["answers"].push_back(entry);
  }
  for (std::size_t i = 0; i < study.scenarios.size(); ++i) {
    document["scenarios"].push_back(scenario_value(study, i));
  }
  return dump_by_line(document);
}

}  // namespace rowstow
