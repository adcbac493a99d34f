// usage: runtime_child train-without WAIT   exits 0 only if every result is right all the same
//        runtime_child killed-save DIR N    trains a second step, and dies in the save's N-th call
//        runtime_child mpi-plans COUNT      under mpirun: random plans against the reference
//        runtime_child mpi-fault KIND       under mpirun: rank 1 dies, hangs or gets a bad id

#include "support/child.hpp"

#include <unistd.h>

#include <csignal>
#include <iostream>
#include <mutex>

#include "support/file_calls.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// Small caches that turn over all the time, or none; pruned or not; on one rank and on three.
Case busy_case(int variant) {
  const int ranks = variant % 2 == 0 ? 1 : 3;
  Spec spec = spec_of({small_table("a", 300, 4, 6), small_table("b", 40, 4)}, 4,
                      OptimizerType::kRowwiseAdagrad, ranks);
  spec.tables[1].pooling = Pooling::kNone;
  if (variant % 5 >= 3) {
    spec.tables[0].pruning = {100, 1 + variant % 3, 1, 0.5, EvictBy::kScores, true, 10};
  }
  spec.training.prefetch_depth = 1 + variant / 8 % 2;
  if (variant / 4 % 2 == 1) spec.training.lookahead = 4;
  Case problem{spec,
               {.tables = {grid_of(spec.tables[0], 2, {0, ranks - 1}),
                           grid_of(spec.tables[1], 1, {ranks / 2, 0})}}};
  if (variant / 2 % 2 == 1) return problem;
  problem.plan.tables[0].compute_kernel = ComputeKernel::kFusedUvmCaching;
  problem.plan.tables[0].cache_load_factor = 0.1;
  return problem;
}

/// Prints every wait that the runtime made.
int train_without(const std::string& dropped) {
  alarm(300);
  std::set<std::string> waits;
  for (int seed = 0; seed < (dropped == "nothing" ? 16 : 256); ++seed) {
    const Case problem = busy_case(seed);
    const Script script = plain_script(problem.spec, 10, seed);
    std::mutex mutex;
    std::vector<std::shared_ptr<SpyDevice>> spies;
    Setup setup{Machine::kEmulator, static_cast<std::uint64_t>(seed + seed / 4 + seed / 16)};
    setup.wrap_device = [&](std::shared_ptr<Device> inner) {
      const std::lock_guard lock(mutex);
      spies.push_back(std::make_shared<SpyDevice>(std::move(inner)));
      spies.back()->dropped_wait = dropped;
      return spies.back();
    };
    const Outcome found = train(problem, script, setup);
    const Outcome right = train(problem, script, {});
    if (found.weights() != right.weights() || found.outputs() != right.outputs() ||
        found.totals() != right.totals() || !found.mismatch().empty()) {
      return 1;
    }
    for (const auto& spy : spies) waits.merge(spy->waits);
  }
  for (const std::string& wait : waits) std::cout << wait << '\n';
  return 0;
}

int killed_save(const std::string& folder, int calls) {
  const Case problem = saved_by_child();
  file_calls.kill = true;
  file_calls.fail_after = calls;
  train(problem, {plain_script(problem.spec, 2)[1]}, {.load = folder, .save = folder});
  return 0;
}

int mpi_plans(int count) {
  const std::shared_ptr<Collectives> mpi = make_mpi_collectives(Timeout(120));
  int failures = 0;
  for (int seed = 0; seed < count; ++seed) {
    const Case problem = random_case(100 * mpi->world_size() + seed, mpi->world_size());
    const Script script = random_script(problem.spec, 8, seed);
    const Setup setup{.options = {.microbatches = 1 + seed % 3}};
    const RankOutcome own = train_rank(problem, script, setup, mpi);
    const bool same = mpi->rank() != 0 || own.weights == train(problem, script, setup).weights();
    if (same && own.deviation.within_rounding()) continue;
    std::cerr << "seed " << seed << ": " << (same ? own.deviation.where : "other bits") << '\n';
    ++failures;
  }
  if (mpi->rank() == 0) std::cout << count << " plans on " << mpi->world_size() << " ranks\n";
  return failures == 0 ? 0 : 1;
}

int mpi_fault(const std::string& kind) {
  const std::shared_ptr<Collectives> mpi = make_mpi_collectives(Timeout(5));
  const Case problem = saved_by_child();
  Trainer trainer(problem, Machine::kCpu, {.collectives = mpi});
  for (int step = 0; step < 4; ++step) {
    const bool now = step == 2 && mpi->rank() == 1;
    if (now && kind == "dies") std::raise(SIGKILL);
    if (now && kind == "hangs") sleep(600);
    trainer.step(batch_of({{now ? 300 : 1}}));
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  try {
    if (words.at(0) == "train-without") return train_without(words.at(1));
    if (words.at(0) == "killed-save") return killed_save(words.at(1), std::stoi(words.at(2)));
    if (words.at(0) == "mpi-plans") return mpi_plans(std::stoi(words.at(1)));
    if (words.at(0) == "mpi-fault") return mpi_fault(words.at(1));
  } catch (const Error& error) {
    std::cerr << std::string("error: ") + error.what() + '\n';
    return 1;
  }
  return 2;
}
