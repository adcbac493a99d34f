// usage: benchmark_tbe_workload [--shrink FACTOR]
// The workload on which NVIDIA timed FBGEMM's TBE on an H100 (NVIDIA/recsys-examples,
// corelib/dynamicemb/benchmark). It runs on the first GPU, or else on the CPU.

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <random>

#include "rowstow/runtime/runtime.hpp"
#include "shrink.hpp"
#include "whole_table.hpp"

using namespace rowstow;
using std::int64_t;
using Clock = std::chrono::steady_clock;

namespace {

constexpr int kTables = 10, kSteps = 100, kWidth = 128;
constexpr int64_t kIdsPerTable = 104'857, kHbmRows = 1'677'721, kCachedRows = 26'843'545;
constexpr double kAlpha = 1.05;

struct Case {
  OptimizerType optimizer;
  bool cached;
  double published_ms, target_ms;
  /// FBGEMM's cache held only weights. Ours holds their state too, so at equal HBM it has fewer
  /// rows.
  bool equal_hbm = false;
  /// Its tables take their ids as keys.
  bool hashed = false;
};
constexpr Case kCases[] = {{OptimizerType::kSgd, false, 0.9587, 0.8},
                           {OptimizerType::kSgd, true, 4.146, 1.6},
                           {OptimizerType::kAdam, true, 14.3699, 4},
                           {OptimizerType::kAdam, true, 14.3699, 4, true}};

struct Workload {
  int64_t per_table;
  /// By step, table and sample.
  std::vector<int64_t> ids;
  std::vector<int64_t> rows, distinct;
};

/// With `renumber`, the touched ids are scattered over a table of twice their number.
Workload draw(int64_t rows, int64_t per_table, bool renumber) {
  Workload load{per_table, std::vector<int64_t>(kSteps * kTables * per_table)};
  std::mt19937_64 random(0);
  const double power = 1 - kAlpha;
  const double span = std::pow(rows, power) - 1;
  for (int table = 0; table < kTables; ++table) {
    std::vector<int> number(rows, -1);
    int distinct = 0;
    const auto for_ids = [&](auto visit) {
      for (int step = 0; step < kSteps; ++step) {
        std::for_each_n(&load.ids[(step * kTables + table) * per_table], per_table, visit);
      }
    };
    for_ids([&](int64_t& id) {
      const double unit = static_cast<double>(random() >> 11) * 0x1p-53;
      id = std::min(static_cast<int64_t>(std::pow(unit * span + 1, 1 / power)), rows - 1);
      if (number[id] < 0) number[id] = distinct++;
    });
    load.distinct.push_back(distinct);
    load.rows.push_back(renumber ? 2 * distinct : rows);
    if (!renumber) continue;
    std::vector<int> places(load.rows.back());
    std::iota(places.begin(), places.end(), 0);
    std::shuffle(places.begin(), places.end(), random);
    for_ids([&](int64_t& id) { id = places[number[id]]; });
  }
  return load;
}

double ms_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

/// Of a large copy into HBM.
double copied_bytes_per_ms(Device& device, Bytes bytes, MemoryKind from) {
  const Buffer host(device, bytes, from), hbm(device, bytes);
  double ms = 0;
  for (int turn = 0; turn < 2; ++turn) {
    const Clock::time_point start = Clock::now();
    device.copy_async(hbm.data(), host.data(), bytes, nullptr);
    device.finish(nullptr);
    ms = ms_since(start);
  }
  return static_cast<double>(bytes) / ms;
}

Buffer upload(Device& device, const std::vector<int64_t>& values) {
  Buffer buffer(device, 8 * std::ssize(values));
  device.copy_async(buffer.data(), values.data(), buffer.size(), nullptr);
  device.finish(nullptr);
  return buffer;
}

/// A row's weights, and Adam's two moments.
int planes_of(const Case& setting) { return setting.optimizer == OptimizerType::kAdam ? 3 : 1; }

struct Result {
  double ms, synchronised_ms;
  /// Over the pipelined steps.
  TableCounters counted;
};

/// The same steps three times: to warm the caches, pipelined, and waiting for each as FBGEMM's did.
Result measure(const Case& setting, const Workload& load, const std::shared_ptr<Device>& device) {
  Spec spec{.topology = make_topology("h100-80gb", 1),
            .training = {
                .batch_size = load.per_table, .optimizer = {setting.optimizer}, .id_headroom = 1}};
  const int planes = setting.equal_hbm ? planes_of(setting) : 1;
  Plan plan;
  for (int t = 0; t < kTables; ++t) {
    spec.tables.push_back({std::to_string(t), load.rows[t], kWidth, {}, {}, {}, Pooling::kNone});
    if (setting.hashed) spec.tables[t].hashing.emplace();
    const double factor = 1.0 * load.distinct[t] / planes / load.rows[t];
    plan.tables.push_back(benchmark::whole_table(
        spec.tables[t], setting.cached ? std::optional(factor) : std::nullopt));
  }
  const std::size_t count = kTables * load.per_table;
  std::vector<int64_t> starts(count + 1);
  std::iota(starts.begin(), starts.end(), 0);
  const Buffer ids = upload(*device, load.ids), offsets = upload(*device, starts);
  const Buffer output(*device, batch_layout(spec).output_bytes), gradient(*device, output.size());
  device->zero_async(gradient.data(), gradient.size(), nullptr);
  Runtime runtime(spec, plan, {.device = device});

  Result result{};
  for (int pass = 0, next = 0; pass < 3; ++pass) {
    const Clock::time_point start = Clock::now();
    for (int step = 0; step < kSteps; ++step) {
      while (runtime.in_flight() < runtime.window()) {
        runtime.prefetch(
            {.ids = {static_cast<const int64_t*>(ids.data()) + next++ % kSteps * count, count},
             .offsets = {static_cast<const int64_t*>(offsets.data()), count + 1},
             .on_device = true});
      }
      runtime.forward(output.data());
      runtime.backward(gradient.data());
      if (pass == 2) runtime.synchronize();
    }
    runtime.synchronize();
    (pass == 2 ? result.synchronised_ms : result.ms) = ms_since(start) / kSteps;
    if (pass == 2) break;
    for (const TableCounters& table : runtime.counters().tables) {
      pass == 0 ? result.counted -= table : result.counted += table;
    }
  }
  return result;
}

void run(int64_t shrink) {
  const std::shared_ptr<Device> device = make_default_device();
  const double link = copied_bytes_per_ms(*device, 256 * kMiB / shrink, MemoryKind::kPinned);
  // A copy reads and writes.
  const double hbm = 2 * copied_bytes_per_ms(*device, kGiB / shrink, MemoryKind::kDevice);
  const int64_t per_table = kIdsPerTable / shrink;
  fmt::print(
      "On {} ({}): {} sequence tables, {} columns, {} ids a step, depth 1.\n"
      "The cached tables' touched ids are renumbered into tables of twice their number;\n"
      "the sequence of ids and the rows of cache are kept. Large copies measured {} in HBM\n"
      "and {} from host memory. The floor is the longer of two times at those rates: for the\n"
      "outputs, gradients and distinct rows in HBM, and for the link's busier direction.\n",
      device->backend(), device->description(), kTables, kWidth, kTables * per_table,
      format_rate(1e3 * hbm), format_rate(1e3 * link));
  if (device->is_host() || shrink > 1) fmt::print("These times say nothing about the targets.\n");
  fmt::print(
      "\n| Tables | Optimizer | Distinct rows | Misses | Floor, ms | Measured ms, pipelined |"
      " H100 target | Measured ms, synchronised | FBGEMM on an H100, published |\n"
      "|---|---|---|---|---|---|---|---|---|\n");
  const Workload loads[] = {draw(kHbmRows / shrink, per_table, false),
                            draw(kCachedRows / shrink, per_table, true)};
  double plain_ms = 0;
  for (const Case& setting : kCases) {
    const auto [ms, synchronised_ms, counted] = measure(setting, loads[setting.cached], device);
    if (!setting.cached) plain_ms = synchronised_ms;
    const int64_t distinct = counted.unique_lookups / kSteps;
    const int64_t rows = 2 * per_table * kTables + (1 + 2 * planes_of(setting)) * distinct;
    const double floor =
        std::max(4.0 * kWidth * rows / hbm,
                 std::max(counted.bytes_from_host, counted.bytes_to_host) / link / kSteps);
    fmt::print("| {}{} | {} | {} | {} | {:.3f} | {:.3f} | {} | {:.3f} | {:.2f} |\n",
               setting.cached ? "Cached" : "HBM", setting.equal_hbm ? ", at equal HBM" : "",
               name_of(setting.optimizer), distinct, counted.misses / kSteps, floor, ms,
               setting.equal_hbm ? "-" : fmt::to_string(setting.target_ms), synchronised_ms,
               setting.published_ms);
    std::fflush(stdout);
  }
  const Result hashed =
      measure({.optimizer = OptimizerType::kSgd, .hashed = true}, loads[0], device);
  fmt::print(
      "\nWith hashed tables in HBM, the SGD step measured {:.3f} ms pipelined and {:.3f} ms\n"
      "synchronised, which is {:.2f} times the plain one. dynamicemb's published step takes 1.6 "
      "to\n"
      "2 times FBGEMM's.\n",
      hashed.ms, hashed.synchronised_ms, hashed.synchronised_ms / plain_ms);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run(benchmark::shrink_factor(argc, argv, kIdsPerTable));
  } catch (const Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
