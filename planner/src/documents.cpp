#include "rowstow/planner/internal/documents.hpp"

#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow::internal {
namespace {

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

}  // namespace

Json evaluation_document(const Evaluation& evaluation) {
  Json document{{"valid", evaluation.valid()}, {"faults", evaluation.faults}, {"cost_ms", nullptr}};
  if (evaluation.ranks.empty()) return document;
  document["cost_ms"] = evaluation.cost_ms;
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
  return document;
}

Json result_document(const PlanResult& result) {
  Json document{{"status", name_of(result.status)}};
  if (result.found()) {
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

}  // namespace rowstow::internal
