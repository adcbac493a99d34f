// Counts a cache's misses on Zipf traces, under LRU and with lookahead, beside the offline optimum.
// Exits 1 unless lookahead 8 lies between the two.

#include <fmt/format.h>

#include <algorithm>

#include "rowstow/driver/driver.hpp"
#include "whole_table.hpp"

using namespace rowstow;
using std::int64_t;

namespace {

constexpr int64_t kRows = 1'000'000, kBatch = 8192;
constexpr int kWarmup = 100, kSteps = 200;

Spec spec_for(double exponent, int lookahead) {
  return {.topology = make_topology("h100-80gb", 1),
          .training = {.batch_size = kBatch, .lookahead = lookahead},
          .tables = {{.name = "t",
                      .num_embeddings = kRows,
                      .embedding_dim = 4,
                      .access = Access{.zipf = exponent}}}};
}

TableCounters counted(const Spec& spec, double load_factor) {
  const Plan plan{.tables = {benchmark::whole_table(spec.tables[0], load_factor)}};
  const driver::RunOptions options{
      .steps = kSteps, .warmup = kWarmup, .backend = driver::Backend::kCpu, .checksum = false};
  return driver::run(spec, plan, options).steady.tables[0];
}

/// Belady's rule, with no sets and no pins: after each batch, keep the rows that are next used
/// soonest. Of a row only that time matters, so the cache is a count for each step.
int64_t fewest_misses(const Spec& spec, int64_t lines) {
  constexpr int kAll = kWarmup + kSteps;
  driver::BatchSource source(spec, {});
  std::vector<int> last_use(kRows, -1);
  std::vector<int64_t> distinct(kAll);
  // By step, and by the step of the next use.
  std::vector<std::vector<int64_t>> reused(kAll, std::vector<int64_t>(kAll));
  for (int step = 0; step < kAll; ++step) {
    const std::vector<driver::HostBatch> batches = source.next();
    for (const int64_t id : batches[0].ids) {
      if (last_use[id] == step) continue;
      if (last_use[id] >= 0) ++reused[last_use[id]][step];
      last_use[id] = step;
      ++distinct[step];
    }
  }
  int64_t misses = 0;
  std::vector<int64_t> kept(kAll);
  for (int step = 0; step < kAll; ++step) {
    if (step >= kWarmup) misses += distinct[step] - kept[step];
    int64_t room = lines;
    for (int next = step + 1; next < kAll; ++next) {
      room -= kept[next] = std::min(room, kept[next] + reused[step][next]);
    }
  }
  return misses;
}

}  // namespace

int main() {
  fmt::print(
      "{} rows, {} ids a batch, depth 1; {} steps after {} of warm-up.\n"
      "Counted misses, as a share of each batch's distinct rows.\n\n"
      "| Zipf | Load factor | LRU | Lookahead 8 | Lookahead 32 | Offline optimum |\n"
      "|---|---|---|---|---|---|\n",
      kRows, kBatch, kSteps, kWarmup);
  bool sound = true;
  for (const double exponent : {0.8, 1.05, 1.3}) {
    for (const double load_factor : {0.02, 0.05}) {
      const TableCounters lru = counted(spec_for(exponent, 1), load_factor);
      const int64_t eight = counted(spec_for(exponent, 8), load_factor).misses;
      const int64_t fewest = fewest_misses(spec_for(exponent, 1), cache_slots(kRows, load_factor));
      fmt::print("| {} | {} |", exponent, load_factor);
      for (const int64_t misses :
           {lru.misses, eight, counted(spec_for(exponent, 32), load_factor).misses, fewest}) {
        fmt::print(" {:.1f}% |", 100.0 * misses / lru.unique_lookups);
      }
      fmt::print("\n");
      sound = sound && fewest <= eight && eight < lru.misses;
    }
  }
  return sound ? 0 : 1;
}
