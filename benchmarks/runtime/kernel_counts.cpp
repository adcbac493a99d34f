// usage: benchmark_kernel_counts [--kernels]
// Counts what decides the CUDA kernels' speed, by running their own source on the emulator. Exits 1
// if a count misses its target. With --kernels it also lists each kernel's counts.

#include <fmt/format.h>

#include <barrier>
#include <bit>
#include <set>

#include "kernel_tracer.hpp"
#include "rowstow/driver/batch_source.hpp"
#include "rowstow/runtime/runtime.hpp"
#include "whole_table.hpp"

using namespace rowstow;
using namespace rowstow::benchmark;
using std::int64_t;

namespace {

/// Caches are full after the first.
constexpr int kWarmSteps = 36, kCountedSteps = 2;

struct Workload {
  std::string name;
  Spec spec;
  Plan plan;
  /// How many times as many rows it has at full size.
  unsigned shrink = 1;
  /// Every batch; if empty, they are drawn.
  std::vector<driver::HostBatch> batch;
};

Workload on_ranks(std::string name, int ranks, int64_t batch, OptimizerType optimizer,
                  unsigned shrink) {
  return {std::move(name),
          {.topology = make_topology("h100-80gb", ranks),
           .training = {.batch_size = batch, .optimizer = {optimizer}}},
          {},
          shrink};
}

/// Whole on a rank, or with `blocks` spread by rows.
TablePlan& add_table(Workload& load, int64_t rows, int64_t width, double ids, double zipf,
                     int blocks = 1) {
  const auto index = static_cast<int>(load.spec.tables.size());
  const int ranks = load.spec.topology.world_size;
  rows = std::max<int64_t>(rows / load.shrink, std::min<int64_t>(rows, 1000));
  load.spec.tables.push_back({.name = std::to_string(100 + index),
                              .num_embeddings = rows,
                              .embedding_dim = width,
                              .pooling_factor = ids,
                              .access = Access{.zipf = zipf}});
  TablePlan& plan =
      load.plan.tables.emplace_back(whole_table(load.spec.tables.back(), {}, index % ranks));
  if (blocks == 1) return plan;
  plan = {.name = plan.name,
          .sharding_type = ShardingType::kRowWise,
          .row_order = RowOrder::kScrambled};
  for (int i = 0; i < blocks; ++i) {
    const int64_t first = rows * i / blocks;
    plan.shards.push_back({i % ranks, {first, 0}, {rows * (i + 1) / blocks - first, width}});
  }
  return plan;
}

Workload fbgemm(const char* name, OptimizerType optimizer, bool cached) {
  Workload load = on_ranks(name, 1, 104'857 / (cached ? 512 : 64), optimizer, cached ? 4096 : 128);
  for (int t = 0; t < 10; ++t) {
    TablePlan& plan = add_table(load, cached ? 26'843'545 : 1'677'721, 128, 1, 1.05);
    load.spec.tables.back().pooling = Pooling::kNone;
    if (cached) plan = whole_table(load.spec.tables.back(), 0.2);
  }
  return load;
}

Workload dcnv2() {
  Workload load = on_ranks("DCNv2, 2 ranks", 2, 128, OptimizerType::kAdagrad, 2048);
  constexpr int64_t kLarge = 40'000'000;
  constexpr std::pair<int64_t, double> kTables[] = {
      {kLarge, 3}, {39060, 2},   {17295, 1},    {7424, 2},    {20265, 6},   {3, 1},
      {7122, 1},   {1543, 1},    {63, 1},       {kLarge, 7},  {3067956, 3}, {405282, 8},
      {10, 1},     {2209, 6},    {11938, 9},    {155, 5},     {4, 1},       {976, 1},
      {14, 1},     {kLarge, 12}, {kLarge, 100}, {kLarge, 27}, {590152, 10}, {12973, 3},
      {108, 1},    {36, 1}};
  for (const auto& [rows, ids] : kTables) add_table(load, rows, 128, ids, 1.05, ids > 20 ? 2 : 1);
  return load;
}

Workload dlrm_v4() {
  Workload load = on_ranks("DLRMv4, 2 ranks", 2, 2, OptimizerType::kRowwiseAdagrad, 1024);
  load.spec.training.comms = {DataType::kFp16, DataType::kFp16};
  for (const auto& [rows, zipf] :
       {std::pair{9'390'624, 1.37}, {1'293'395, 1.58}, {3'367'692, 1.43}}) {
    add_table(load, rows, 512, 2630, zipf, 2).exchange = Exchange::kRows;
    load.spec.tables.back().max_pooling_factor = 4096;
  }
  for (int t = 0; t < 8; ++t) add_table(load, 35'000'000 / 8, 512, 1, 0);
  for (Table& table : load.spec.tables) table.pooling = Pooling::kNone;
  return load;
}

Workload of_widths(const char* name, const std::vector<int>& widths) {
  Workload load = on_ranks(name, 1, 256, OptimizerType::kRowwiseAdagrad, 256);
  for (const int width : widths) {
    for (const double ids : {1.5, 12.5}) add_table(load, 2'000'000, width, ids, 1.05);
  }
  return load;
}

/// One bag holds all the ids, and half of them are one row's. Its table is split, so they are
/// sorted by block.
Workload skewed(int64_t ids) {
  Workload load = on_ranks("", 1, 1, OptimizerType::kSgd, 1);
  add_table(load, 2000, 16, static_cast<double>(ids), 0, 2);
  load.spec.tables[0].max_pooling_factor = ids;
  load.batch = {{.offsets = {0, ids}, .samples = {1}}};
  for (int64_t i = 0; i < ids; ++i) load.batch[0].ids.push_back(i % 2 * (i % 2000));
  return load;
}

/// Lets the tracer see a rank's memory, and counts its exchanges.
class Watched final : public Allocator, public Collectives {
 public:
  Watched(Device& device, Collectives& ranks, KernelTracer& tracer)
      : device_(device), ranks_(ranks), tracer_(tracer) {}

  void* allocate(Bytes bytes, MemoryKind kind) override {
    void* data = device_.allocate(bytes, kind);
    tracer_.watch(data, bytes);
    return data;
  }
  void deallocate(void* data, Bytes bytes, MemoryKind kind) noexcept override {
    device_.deallocate(data, bytes, kind);
  }

  std::string name() const override { return ranks_.name(); }
  int rank() const override { return ranks_.rank(); }
  int world_size() const override { return ranks_.world_size(); }
  Timeout timeout() const override { return ranks_.timeout(); }
  void abort(const std::string& reason) noexcept override { ranks_.abort(reason); }
  void exchange_async(Device& device, Stream stream, std::span<const Message> sends,
                      std::span<const Message> receives) override {
    groups += sends.empty() && receives.empty() ? 0 : 1;
    ranks_.exchange_async(device, stream, sends, receives);
  }

  int groups = 0;

 private:
  Device& device_;
  Collectives& ranks_;
  KernelTracer& tracer_;
};

/// Over the counted steps and all ranks.
struct Counted {
  std::map<std::string, KernelCounts> kernels;
  /// These two cover the whole run, since batches are fetched ahead of their steps.
  TableCounters tables;
  KernelCounts fills, probes;
  int groups = 0;
  /// The bytes that lookups and updates cannot do without.
  double lookup_bytes = 0, update_bytes = 0;
};

void add_least_bytes(const Workload& load, const std::vector<driver::HostBatch>& batches,
                     Counted& counted) {
  const int64_t samples = batch_per_rank(load.spec);
  for (int64_t t = 0; t < std::ssize(load.spec.tables); ++t) {
    const Table& table = load.spec.tables[t];
    const TablePlan& plan = load.plan.tables[t];
    std::set<int64_t> distinct;
    Bytes ids = 0, requests = 0;
    for (const driver::HostBatch& batch : batches) {
      const auto own = std::span(batch.ids)
                           .first(batch.offsets[(t + 1) * samples])
                           .subspan(batch.offsets[t * samples]);
      distinct.insert(own.begin(), own.end());
      ids += std::ssize(own);
      requests += std::ssize(std::set(own.begin(), own.end()));
    }
    const Bytes row = 4 * table.embedding_dim;
    const Bytes outputs = table.pooling == Pooling::kNone
                              ? ids
                              : samples * std::ssize(batches) * std::ssize(plan.shards);
    const Layout layout(load.spec);
    const Bytes on_wire =
        plan.exchange == Exchange::kPooled
            ? 0
            : 2 * requests * layout.table(t).row_format().row_bytes(table.embedding_dim);
    const Bytes both = 8 * ids + outputs * row + on_wire;
    counted.lookup_bytes += static_cast<double>(both + std::ssize(distinct) * row);
    counted.update_bytes += static_cast<double>(
        both + 2 * std::ssize(distinct) * layout.table(t).line_bytes(table.embedding_dim));
  }
}

Counted count(const Workload& load) {
  const int ranks = load.spec.topology.world_size;
  const int warm = load.plan.tables[0].cache_load_factor ? kWarmSteps : 0;
  const int steps = warm + kCountedSteps;
  driver::BatchSource source(load.spec, {});
  std::vector<std::vector<driver::HostBatch>> script(steps + pipeline_shape(load.spec).window);
  for (auto& batches : script) batches = load.batch.empty() ? source.next() : load.batch;

  Counted counted;
  KernelTracer tracer(std::countr_zero(load.shrink));
  std::barrier all(ranks);
  run_ranks(ranks, [&](const std::shared_ptr<Collectives>& group) {
    const std::shared_ptr<Device> device = emulated::make_device(group->rank());
    const auto watched = std::make_shared<Watched>(*device, *group, tracer);
    const Buffer output(*watched, batch_layout(load.spec).output_bytes),
        gradient(*watched, output.size());
    device->zero_async(gradient.data(), gradient.size(), nullptr);
    Runtime runtime(load.spec, load.plan,
                    {.device = device, .collectives = watched, .allocator = watched.get()});
    // All ranks are idle while the first reads the tracer.
    const auto at_rest = [&](auto read) {
      runtime.synchronize();
      all.arrive_and_wait();
      if (group->rank() == 0) read();
      all.arrive_and_wait();
    };
    const auto note = [&](int sign) {
      for (const auto& [name, counts] : tracer.kernels) counted.kernels[name].add(counts, sign);
      counted.groups += sign * watched->groups;
    };
    std::size_t next = 0;
    const auto fill = [&] {
      while (runtime.in_flight() < runtime.window())
        runtime.prefetch(script[next++][group->rank()].view());
    };
    fill();
    for (int step = 0; step < steps; ++step) {
      if (step == warm) at_rest([&] { note(-1); });
      runtime.forward(output.data());
      runtime.backward(gradient.data());
      fill();
    }
    at_rest([&] { note(1); });
    while (runtime.in_flight() > 0) runtime.skip();
    at_rest([&] {
      for (const TableCounters& table : runtime.counters().tables) counted.tables += table;
      counted.fills = tracer.kernels["MoveLines"];
      counted.fills.add(tracer.kernels["FillLate"]);
      counted.probes = tracer.kernels["Probe"];
    });
  });
  for (int step = warm; step < steps; ++step) add_least_bytes(load, script[step], counted);
  return counted;
}

using Names = std::set<std::string>;
const Names kLookup{"Pool", "Gather", "SumBagGroups", "CollectRows"};
const Names kUpdate{"SumGroups", "Update", "SendGradients"};
/// The other kernels that are not the input's.
const Names kOthers{"MarkLookahead", "Probe",          "Reserve",       "MoveLines",
                    "FillLate",      "PointAtLines",   "PlaceInMatrix", "PlaceSegments",
                    "MergeBags",     "MergeSequences", "PrepareRates",  "ReadScales"};

KernelCounts sum_of(const Counted& counted, const Names& names = {}) {
  KernelCounts sum;
  for (const auto& [name, counts] : counted.kernels) {
    if (names.empty() || names.contains(name)) sum.add(counts);
  }
  return sum;
}

bool all_met = true;

/// Marks a figure that is not within its target. One that is not a number does not apply.
std::string cell(double figure, double low, double high, int decimals) {
  if (std::isnan(figure)) return "-";
  const bool met = figure >= low && figure <= high;
  all_met = all_met && met;
  return fmt::format("{:.{}f}{}", figure, decimals, met ? "" : " MISSED");
}

void print_row(const Workload& load, bool lists_kernels) {
  const Counted counted = count(load);
  const KernelCounts lookup = sum_of(counted, kLookup), update = sum_of(counted, kUpdate);
  const auto lanes = [](const KernelCounts& counts) {
    return cell(100 * counts.lanes / counts.requests / 32, 75, 100, 0);
  };
  const auto sectors = [](const KernelCounts& counts, double least) {
    return cell(32 * counts.sectors / least, 0, 1.3, 2);
  };
  const KernelCounts probe = counted.probes;
  const double inputs = sum_of(counted).launches - lookup.launches - update.launches -
                        sum_of(counted, kOthers).launches;
  fmt::print(
      "| {} | {} | {} | {} | {} | {} | {} | {} | {} |\n", load.name, lanes(lookup), lanes(update),
      sectors(lookup, counted.lookup_bytes), sectors(update, counted.update_bytes),
      sectors(counted.fills, 2.0 * static_cast<double>(counted.tables.bytes_from_host +
                                                       counted.tables.bytes_to_host)),
      cell(probe.launches > 0 ? probe.lines / static_cast<double>(counted.tables.unique_lookups)
                              : NAN,
           0, 3, 1),
      cell(inputs / kCountedSteps / load.spec.topology.world_size, 0, 12, 0),
      cell(counted.groups > 0 ? static_cast<double>(counted.groups) / kCountedSteps : NAN, 0, 4,
           0));
  for (const auto& [name, counts] : lists_kernels ? counted.kernels : decltype(counted.kernels){}) {
    fmt::print(
        "    {:22} {:3} launches {:9.0f} requests {:4.0f}% of lanes {:9.0f} sectors {:7.0f} in the "
        "longest warps\n",
        name, counts.launches, counts.requests,
        counts.lanes / std::max(counts.requests, 1.0) / 0.32, counts.sectors, counts.longest_warp);
  }
  std::fflush(stdout);
}

void print_growth() {
  fmt::print(
      "\n| Ids in the longest bag; half are one row's | Requests of each kernel's longest warp, "
      "added up | Target |\n|---|---|---|\n");
  double allowed = INFINITY;
  for (const int bits : {12, 15, 18}) {
    const double requests = sum_of(count(skewed(int64_t{1} << bits))).longest_warp / kCountedSteps;
    if (bits == 12) allowed = requests / bits;
    fmt::print("| {} | {} | {:.0f} |\n", 1 << bits, cell(requests, 0, allowed * bits + 0.5, 0),
               allowed * bits);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const bool lists_kernels = argc > 1 && std::string_view(argv[1]) == "--kernels";
  fmt::print(
      "Counted on the emulator, in {} steps of scaled-down workloads.\n\n"
      "| Workload | Lookup lanes, % | Update lanes, % | Lookup sectors | Update sectors | Fill "
      "sectors |"
      " Requests a probe | Input launches | NCCL groups |\n|---|---|---|---|---|---|---|---|---|\n"
      "| Target | 75 | 75 | 1.3 | 1.3 | 1.3 | 3 | 12 | 4 |\n",
      kCountedSteps);
  try {
    for (const Workload& load :
         {fbgemm("FBGEMM's, in HBM", OptimizerType::kSgd, false),
          fbgemm("FBGEMM's, cached", OptimizerType::kSgd, true),
          fbgemm("FBGEMM's, cached, Adam", OptimizerType::kAdam, true), dcnv2(), dlrm_v4(),
          of_widths("Widths 16 to 512", {16, 32, 64, 128, 256, 512}),
          of_widths("Width 16 beside 128", {16, 16, 16, 16, 128}), of_widths("Width 16", {16, 16}),
          of_widths("Widths 20 to 160", {20, 48, 72, 96, 160})}) {
      print_row(load, lists_kernels);
    }
    print_growth();
  } catch (const Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 2;
  }
  return all_met ? 0 : 1;
}
