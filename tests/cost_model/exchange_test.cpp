#include <algorithm>

#include "rowstow/planner/explain.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/specs.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// One sequence table on two hosts of four.
Spec sequences(const std::vector<std::string>& settings = {}) {
  return with_settings(parse_spec(R"({
    "topology": {"hardware": "h100-80gb", "world_size": 8, "local_world_size": 4,
                 "inter_host_bandwidth": "25 GB/s"},
    "training": {"batch_size": 1024, "optimizer": "sgd"},
    "tables": [{"name": "t", "num_embeddings": "8M", "embedding_dim": 128, "pooling": "none",
                "pooling_factor": 200, "access": {"zipf": 1.2}}]})"),
                       settings);
}

PlanResult best_for(const Spec& spec) {
  PlanResult result = plan(spec, {.search = {.effort = 0.05}});
  REQUIRE(result.found());
  return result;
}

Exchange chosen_exchange(const std::vector<std::string>& settings) {
  return best_for(sequences(settings)).plan.tables.at(0).exchange;
}

double distinct_in_a_rank(const Spec& spec) { return Layout(spec).table(0).distinct().of_rank; }

}  // namespace

TEST_CASE("the planner sends rows where ids repeat, and outputs where they do not") {
  CHECK(chosen_exchange({}) == Exchange::kHostRows);
  CHECK(chosen_exchange({"topology.world_size=4"}) == Exchange::kRows);
  CHECK(chosen_exchange({"tables.access=null", "tables.num_embeddings=2e8"}) == Exchange::kPooled);
  CHECK(chosen_exchange({R"(tables.constraints.exchanges=["pooled","rows"])"}) == Exchange::kRows);
  CHECK(chosen_exchange({"topology.world_size=1", "tables.constraints.exchanges=host_rows"}) ==
        Exchange::kHostRows);
}

TEST_CASE("exchanges that cannot be honoured are refused") {
  const std::string rows = "tables.constraints.exchanges=rows";
  CHECK_THROWS_WITH(sequences({rows, "cost_model=torchrec"}), mentions("own runtime"));
  CHECK_THROWS_WITH(sequences({rows, "tables.constraints.sharding_types=data_parallel"}),
                    mentions("only the exchange pooled"));
  const Plan relayed = best_for(sequences()).plan;
  CHECK_THAT(check(sequences({rows}), relayed).faults.at(0), mentions("not among its exchanges"));
  CHECK(std::ranges::count(check(sequences({"cost_model=torchrec"}), relayed).faults,
                           "t: TorchRec supports only exchange pooled") == 1);
}

TEST_CASE("under rows an owner sends each source its distinct rows, and no shard is hot") {
  const Spec spec = sequences({"topology.world_size=4", "tables.constraints.exchanges=rows",
                               "topology.timing.merge=0", "topology.timing.collective_us=0",
                               "topology.timing.message_us=0"});
  const Evaluation rated = best_for(spec).evaluation;
  const double bytes = 3 * distinct_in_a_rank(spec) / 4 * 512;
  for (const RankEstimate& rank : rated.ranks) {
    CHECK(rank.cost[TimeTerm::kForwardComms] ==
          Approx(1e3 * spec.topology.timing.wire * bytes / spec.topology.bandwidth.intra_host));
    CHECK(rank.ms == Approx(rated.cost_ms));
  }
}

TEST_CASE("explain says what the exchange saves") {
  const Spec spec = sequences({"tables.constraints.exchanges=host_rows"});
  Plan pooled = best_for(spec).plan;
  const auto stated = explain(spec, pooled).pooled_cost_ms;
  pooled.tables.at(0).exchange = Exchange::kPooled;
  const Explanation plain = explain(sequences(), pooled);
  CHECK(stated == plain.evaluation.cost_ms);
  CHECK(!plain.pooled_cost_ms);
}

TEST_CASE("measured distinct ids overrule the law, and move with the table") {
  const Spec by_law = sequences();
  const Spec measured = sequences({"tables.access.distinct_ids=[[102400,1000],[409600,4000]]"});
  CHECK(distinct_in_a_rank(measured) == Approx(2000));
  CHECK(parse_spec(to_json(measured)) == measured);
  for (const char* change : {"tables.num_embeddings=x0.01", "tables.pooling_factor=x2"}) {
    const Spec changed = with_settings(measured, {change});
    CHECK(distinct_in_a_rank(changed) / 2000 ==
          Approx(distinct_in_a_rank(sequences({change})) / distinct_in_a_rank(by_law)));
    CHECK(parse_spec(to_json(changed)) == changed);
  }
  CHECK(with_settings(measured, {"tables.access.zipf=0.5"}) ==
        sequences({"tables.access.zipf=0.5"}));
  CHECK_THROWS_WITH(sequences({"tables.access.distinct_ids=[[10,11]]"}), mentions("than lookups"));
  CHECK_THROWS_WITH(sequences({"tables.access.distinct_ids=[[10,5],[10,6]]"}),
                    mentions("increase"));
}

TEST_CASE("TorchRec's index_dedup times the distinct ids") {
  const auto sent_ms = [](const char* dedup) {
    const Spec spec =
        sequences({"cost_model=torchrec", "tables.constraints.sharding_types=row_wise", dedup});
    return best_for(spec).evaluation.ranks[0].cost[TimeTerm::kForwardComms];
  };
  CHECK(sent_ms("tables.torchrec.index_dedup=true") /
            sent_ms("tables.torchrec.index_dedup=false") ==
        Approx(distinct_in_a_rank(sequences()) / (1024 * 200)));
}

TEST_CASE("DLRMv4 costs under an eighth of what it does with every exchange pooled") {
  const Spec spec = load_spec(source_path("configs/examples/dlrm_v4.json"));
  CHECK(8 * best_for(spec).evaluation.cost_ms <
        best_for(with_settings(spec, {"tables.constraints.exchanges=pooled"})).evaluation.cost_ms);
}
