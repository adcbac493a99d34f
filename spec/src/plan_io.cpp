#include <algorithm>

#include "plan_keys.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/json_node.hpp"

namespace rowstow {
namespace internal {
namespace {

/// A reader that ignored this feature would put rows in the wrong place.
constexpr std::string_view kScrambledRows = "scrambled_rows_v1";
/// One that ignored this would run a slower plan, in other memory than was planned.
constexpr std::string_view kExchange = "exchange";

Extent read_extent(const Node& node) {
  const auto pair = node.as<std::vector<std::int64_t>>();
  if (pair.size() != 2) node.fail("must be [rows, columns]");
  return {pair[0], pair[1]};
}

TablePlan read_table(const Node& node) {
  TablePlan table{.name = node.require("name").text(),
                  .sharding_type = node.require("sharding_type").as<ShardingType>(),
                  .compute_kernel = node.require("compute_kernel").as<ComputeKernel>()};
  node.read("module", table.module);
  node.read("cache_load_factor", table.cache_load_factor);
  node.read("row_order", table.row_order);
  node.read("exchange", table.exchange);
  for (const Node& shard : node.require("shards").elements()) {
    table.shards.push_back({shard.require("rank").small_count(),
                            read_extent(shard.require("offset")),
                            read_extent(shard.require("size"))});
  }
  return table;
}

SearchRecord read_search(const Node& node) {
  SearchRecord search;
  node.read("proposer", search.proposer);
  if (const auto probes = node.find("probes")) {
    for (const Node& entry : probes->elements()) {
      BudgetProbe& probe = search.probes.emplace_back();
      entry.read("budget_bytes", probe.budget);
      entry.read("cost_ms", probe.cost_ms);
    }
  }
  return search;
}

Plan read_plan(const Node& root) {
  if (root.find("topology") && root.find("training")) {
    throw InputError("this is a spec, where a plan was expected",
                     "make a plan with `rowstow plan`");
  }
  root.require("version");
  root.allow_version(kFormatVersion);
  if (const auto required = root.find("requires")) {
    for (const Node& feature : required->elements()) {
      if (feature.text() == kScrambledRows || feature.text() == kExchange) continue;
      feature.fail("the plan needs a feature that this rowstow does not know", "upgrade rowstow");
    }
  }
  Plan plan;
  root.read("cost_model", plan.cost_model);
  if (const auto estimate = root.find("estimate")) {
    plan.estimate = Estimate{};
    estimate->read("cost_ms", plan.estimate->cost_ms);
    estimate->read("lower_bound_ms", plan.estimate->lower_bound_ms);
  }
  // Other planners keep their own notes under this key.
  if (const auto search = root.find("search"); search && search->is_object()) {
    if (search->find("proposer")) plan.search = read_search(*search);
  }
  for (const Node& table : root.require("tables").elements()) {
    plan.tables.push_back(read_table(table));
  }
  return plan;
}

Json table_value(const TablePlan& table) {
  Json value{{"name", table.name}};
  if (!table.module.empty()) value["module"] = table.module;
  value["sharding_type"] = name_of(table.sharding_type);
  value["compute_kernel"] = name_of(table.compute_kernel);
  if (table.cache_load_factor) value["cache_load_factor"] = *table.cache_load_factor;
  if (table.row_order != RowOrder::kIdentity) value["row_order"] = name_of(table.row_order);
  if (table.exchange != Exchange::kPooled) value["exchange"] = name_of(table.exchange);
  Json& shards = value["shards"] = Json::array();
  for (const Shard& shard : table.shards) {
    Json& entry = shards.emplace_back(Json::object());
    entry.get_ref<Json::object_t&>().reserve(3);
    entry["rank"] = shard.rank;
    entry["offset"] = std::array{shard.offset.rows, shard.offset.columns};
    entry["size"] = std::array{shard.size.rows, shard.size.columns};
  }
  return value;
}

Json search_value(const SearchRecord& search) {
  Json value{{"proposer", search.proposer}};
  for (const BudgetProbe& probe : search.probes) {
    value["probes"].push_back({{"budget_bytes", probe.budget},
                               {"cost_ms", probe.cost_ms ? Json(*probe.cost_ms) : Json()}});
  }
  return value;
}

}  // namespace

Json plan_document(const Plan& plan) {
  Json document{{"version", kFormatVersion}};
  if (std::ranges::count(plan.tables, RowOrder::kScrambled, &TablePlan::row_order) > 0) {
    document["requires"].push_back(kScrambledRows);
  }
  if (std::ranges::count(plan.tables, Exchange::kPooled, &TablePlan::exchange) <
      std::ssize(plan.tables)) {
    document["requires"].push_back(kExchange);
  }
  if (plan.cost_model) document["cost_model"] = name_of(*plan.cost_model);
  if (plan.estimate) {
    document["estimate"] = {{"cost_ms", plan.estimate->cost_ms},
                            {"lower_bound_ms", plan.estimate->lower_bound_ms},
                            {"gap", plan.estimate->gap()},
                            {"optimal", plan.estimate->optimal()}};
  }
  if (plan.search) document["search"] = search_value(*plan.search);
  Json& tables = document["tables"] = Json::array();
  for (const TablePlan& table : plan.tables) tables.push_back(table_value(table));
  return document;
}

}  // namespace internal

Plan parse_plan(std::string_view text, const std::filesystem::path& source) {
  return internal::naming_source(internal::source_name(source), [&] {
    const internal::Json document = internal::parse_json(text);
    Plan plan = internal::read_plan(internal::Node(document));
    internal::refuse_slips_in_keys(document);
    return plan;
  });
}

Plan load_plan(const std::filesystem::path& path) {
  return parse_plan(internal::read_file(path, internal::kMaxPlanBytes), path);
}

std::string to_json(const Plan& plan) {
  return internal::dump_by_line(internal::plan_document(plan));
}

void save_plan(const Plan& plan, const std::filesystem::path& path) {
  internal::write_file(path, to_json(plan));
}

}  // namespace rowstow
