// Builds a spec in code, plans it, and lists what one rank must allocate.

#include <iostream>
#include <rowstow/planner/planner.hpp>

int main() {
  using namespace rowstow;
  const Spec spec{.cost_model = CostModelKind::kTorchRec,
                  .topology = make_topology("h100-80gb", 8),
                  .training = {.batch_size = 8192,
                               .optimizer = {.type = OptimizerType::kRowwiseAdagrad},
                               .pipeline = Pipeline::kPrefetch},
                  .tables = {{.name = "user",
                              .num_embeddings = 2'000'000'000,
                              .embedding_dim = 128,
                              .pooling_factor = 20,
                              .access = Access{.zipf = 1.05}},
                             {.name = "item", .num_embeddings = 40'000'000, .embedding_dim = 128}}};

  const PlanResult result = plan(spec);
  if (!result.found()) {
    std::cerr << result.diagnosis.reason << '\n';
    return 1;
  }
  // A plan that was saved and loaded again can be checked against the spec at start-up.
  const Plan loaded = parse_plan(to_json(result.plan));
  const Evaluation evaluation = check(spec, loaded);
  std::cout << "predicted cost: " << evaluation.cost_ms << " ms per step\n";

  for (const auto& [table, shard] : shards_on_rank(loaded, 0)) {
    std::cout << table->name << ": " << shard->size.rows << " x " << shard->size.columns
              << " from row " << shard->offset.rows << ", " << name_of(table->compute_kernel)
              << '\n';
  }
  return evaluation.valid() ? 0 : 1;
}
