#include <fmt/format.h>

#include "rowstow/spec/internal/sharding_rules.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

using namespace rowstow;

namespace {

Spec one_table(const std::string& fields, const std::string& optimizer = R"("adagrad")",
               const std::vector<std::string>& settings = {}) {
  return parse_spec(fmt::format(R"({{"topology": {{"hardware": "h100-80gb", "world_size": 2}},
    "training": {{"batch_size": 8, "optimizer": {}}},
    "tables": [{{"name": "t", "num_embeddings": 100, "embedding_dim": 8 {}}}]}})",
                                optimizer, fields),
                    {settings});
}

constexpr const char* kMixed =
    R"(, "pooling": "mean", "features": [{"name": "bag"}, {"name": "history", "pooling": "none"}])";

std::string plan_with(const std::string& top, const std::string& table, const std::string& shard) {
  return fmt::format(R"({{{} "version": 1, "tables": [{{{} "name": "t",
    "sharding_type": "table_wise", "compute_kernel": "fused",
    "shards": [{{{} "rank": 0, "offset": [0, 0], "size": [100, 8]}}]}}]}})",
                     top, table, shard);
}

}  // namespace

TEST_CASE("a padding id counts from either end, and must be one of the table's") {
  CHECK_FALSE(padding_id(one_table("").tables[0]));
  CHECK(padding_id(one_table(R"(, "padding_idx": 0)").tables[0]) == 0);
  CHECK(padding_id(one_table(R"(, "padding_idx": -100)").tables[0]) == 0);
  const Spec last = one_table(R"(, "padding_idx": -1)");
  CHECK(padding_id(last.tables[0]) == 99);
  CHECK(parse_spec(to_json(last)) == last);
  CHECK_THROWS_WITH(one_table(R"(, "padding_idx": 100)"), mentions("must be at most 99"));
  CHECK_THROWS_WITH(one_table(R"(, "padding_idx": -101)"), mentions("must be at least -100"));
  CHECK_THROWS_WITH(one_table(R"(, "padding_idx": 0.5)"), mentions("padding_idx"));
}

TEST_CASE("a sheet may hold padding ids and tables with no lookups") {
  const testing::ScratchFolder folder;
  const std::string sheet =
      folder.write("tables.csv",
                   "name,rows,dim,Padding idx,pooling factor\na,10,4,0,2\nb,20,4,-1,0\nc,9,4,,1\n");
  const Spec spec = one_table("", R"("sgd")", {"tables=" + sheet});
  CHECK(spec.tables[0].padding_idx == 0);
  CHECK(padding_id(spec.tables[1]) == 19);
  CHECK(spec.tables[1].pooling_factor == 0);
  CHECK_FALSE(spec.tables[2].padding_idx);
}

TEST_CASE("an accumulator's start is inherited, overridden and saved") {
  const std::string optimizer = R"({"type": "adagrad", "initial_accumulator_value": 0.1})";
  const Spec inherited = one_table(R"(, "optimizer": "rowwise_adagrad")", optimizer);
  const Spec own = one_table(R"(, "optimizer": {"initial_accumulator_value": 0})", optimizer);
  CHECK(optimizer_of(inherited, inherited.tables[0]).initial_accumulator_value == 0.1);
  CHECK(optimizer_of(own, own.tables[0]).initial_accumulator_value == 0);
  CHECK(parse_spec(to_json(inherited)) == inherited);
  CHECK(parse_spec(to_json(own)) == own);
  CHECK_THROWS_WITH(one_table("", R"({"type": "adagrad", "initial_accumulator_value": -1})"),
                    mentions("must be at least 0"));
}

TEST_CASE("a feature's pooling overrides its table's") {
  const Spec spec = one_table(kMixed);
  const Table& table = spec.tables[0];
  CHECK(pooling_of(table, table.features[0]) == Pooling::kMean);
  CHECK(pooling_of(table, table.features[1]) == Pooling::kNone);
  CHECK(parse_spec(to_json(spec)) == spec);
  CHECK_THROWS_WITH(with_settings(spec, {"cost_model=torchrec"}),
                    mentions(R"(a pooled feature ("bag") and a sequence feature ("history"))"));

  const Table summed = with_settings(spec, {"tables.pooling=sum"}).tables[0];
  CHECK(pooling_of(summed, summed.features[1]) == Pooling::kSum);

  const Spec sequences = one_table(R"(, "features": [{"name": "history", "pooling": "none"}])",
                                   R"("sgd")", {"cost_model=torchrec"});
  CHECK(internal::rule_against(sequences, sequences.tables[0], ShardingType::kTableRowWise));
}

TEST_CASE("changing an optimizer's type keeps its other keys") {
  const std::string adam = R"({"type": "adam", "learning_rate": 0.5, "beta1": 0.8})";
  const Optimizer expected{.type = OptimizerType::kAdagrad, .learning_rate = 0.5, .beta1 = 0.8};
  for (const char* setting : {"training.optimizer=adagrad", "training.optimizer.type=adagrad",
                              R"(training.optimizer={"type": "adagrad"})"}) {
    const Spec spec = one_table("", adam, {setting});
    CHECK(spec.training.optimizer == expected);
    CHECK(with_settings(one_table("", adam), {setting}) == spec);
    CHECK(parse_spec(to_json(spec)) == spec);
  }
  const Spec own = one_table(R"(, "optimizer": )" + adam, R"("sgd")", {"tables.optimizer=adagrad"});
  CHECK(own.tables[0].optimizer == expected);
  const Spec doubled = one_table("", adam, {"tables.optimizer.learning_rate=x2"});
  CHECK(optimizer_of(doubled, doubled.tables[0]).learning_rate == 1);
}

TEST_CASE("an optimizer's key that would do nothing is refused") {
  for (const char* idle : {R"("sgd", "beta1": 0.5)", R"("adagrad", "beta2": 0.5)",
                           R"("adam", "initial_accumulator_value": 1)",
                           R"("adam", "weight_decay": 0.1, "weight_decay_mode": "l2")",
                           R"("adagrad", "weight_decay": 0.1, "weight_decay_mode": "decoupled")"}) {
    const std::string optimizer = fmt::format(R"({{"type": {}}})", idle);
    CAPTURE(optimizer);
    CHECK_THROWS_WITH(one_table("", optimizer), mentions("would have no effect"));
    CHECK_THROWS_WITH(one_table(R"(, "optimizer": )" + optimizer), mentions("tables[0].optimizer"));
  }
  const Spec saved = one_table("", R"({"type": "sgd", "learning_rate": 0.5})");
  CHECK_THROWS_WITH(with_settings(saved, {"training.optimizer.beta1=0.5"}),
                    mentions("would have no effect on sgd"));
  const Spec inherited = one_table(R"(, "optimizer": "adam")", R"({"type": "sgd", "beta1": 0.5})");
  CHECK(optimizer_of(inherited, inherited.tables[0]).beta1 == 0.5);
}

TEST_CASE("a near miss of a plan's key is refused, and other programs' keys are not") {
  for (const char* key : {"row_ordr", "rowOrder", "row-order", "Row_Order", "row_orders", "moduel",
                          "cache_load_facter", "load_factor"}) {
    CHECK_THROWS_WITH(parse_plan(plan_with("", fmt::format(R"("{}": 1,)", key), "")),
                      mentions(fmt::format("tables[0].{}", key)));
  }
  CHECK_THROWS_WITH(parse_plan(plan_with(R"("require": ["x"],)", "", "")), mentions("require"));
  CHECK_THROWS_WITH(parse_plan(plan_with(R"("estimate": {"costms": 1},)", "", "")),
                    mentions("estimate.costms"));
  CHECK_THROWS_WITH(parse_plan(plan_with("", "", R"("row_order": "scrambled",)")),
                    mentions("tables[0].shards[0].row_order"));
  CHECK(parse_plan(plan_with(R"("model": "dlrm", "author": "me",)",
                             R"("ranks": [0], "model": 1, "note": "",)",
                             R"("device": "cuda:0",)")) == parse_plan(plan_with("", "", "")));
}
