// usage: benchmark_pruning [--shrink FACTOR]
// How well pruning follows a drifting stream, and what it costs. It runs on the first GPU, or else
// on the CPU. At full size it exits 1 if the share of lookups with their own row is more than 5
// points below the best fixed choice, or if a reassignment costs the cache more than 2 points.

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>

#include "rowstow/driver/batch_source.hpp"
#include "rowstow/runtime/runtime.hpp"
#include "shrink.hpp"
#include "whole_table.hpp"

using namespace rowstow;
using std::int64_t;

namespace {

Spec spec_for(int tables, int64_t ids, int width, int64_t batch, double ids_per_sample,
              std::optional<Pruning> pruning) {
  Spec spec{.topology = make_topology("h100-80gb", 1),
            .training = {.batch_size = batch, .optimizer = {OptimizerType::kRowwiseAdagrad}}};
  for (int t = 0; t < tables; ++t) {
    spec.tables.push_back({.name = std::to_string(t),
                           .num_embeddings = ids,
                           .embedding_dim = width,
                           .pooling_factor = ids_per_sample,
                           .access = Access{.zipf = 1.05},
                           .pruning = pruning});
  }
  return spec;
}

/// Whole tables on one device, with zero gradients.
class Tables {
 public:
  Tables(const Spec& spec, const std::shared_ptr<Device>& device, std::optional<double> load_factor)
      : output_(*device, batch_layout(spec).output_bytes),
        gradient_(*device, output_.size()),
        runtime_(spec, plan_for(spec, load_factor), {.device = device}) {
    device->zero_async(gradient_.data(), gradient_.size(), nullptr);
  }

  Runtime* operator->() { return &runtime_; }

  /// `next` gives the batches.
  template <class Source>
  void step(Source next) {
    while (runtime_.in_flight() < runtime_.window()) runtime_.prefetch(next());
    runtime_.forward(output_.data());
    runtime_.backward(gradient_.data());
    runtime_.take_scores([](const ScoreBlock&) {});
  }

 private:
  static Plan plan_for(const Spec& spec, std::optional<double> load_factor) {
    Plan plan;
    for (const Table& table : spec.tables) {
      plan.tables.push_back(benchmark::whole_table(table, load_factor));
    }
    return plan;
  }

  Buffer output_, gradient_;
  Runtime runtime_;
};

double percent(int64_t part, int64_t whole) { return 100.0 * part / whole; }

/// A Zipf stream in which some of the ids trade places at the start of each period.
class DriftingStream {
 public:
  DriftingStream(const Spec& spec, int period, double drift)
      : source_(spec, {}),
        period_(period),
        drift_(drift),
        names_(spec.tables[0].num_embeddings),
        counts_(names_.size()),
        rows_(physical_rows(spec.tables[0])) {
    std::iota(names_.begin(), names_.end(), 0);
  }

  Batch next() {
    if (drawn_ % period_ == 0) move_ids();
    batch_ = source_.next()[0];
    for (int64_t& id : batch_.ids) ++counts_[id = names_[id]];
    if (++drawn_ % period_ == 0) {
      std::ranges::nth_element(counts_, counts_.begin() + rows_, std::greater());
      best_.push_back(std::reduce(counts_.begin(), counts_.begin() + rows_));
      std::ranges::fill(counts_, 0);
    }
    return batch_.view();
  }

  /// The lookups of a finished period's most frequent ids, with hindsight and no shared rows.
  int64_t best(int period) const { return best_[period]; }

 private:
  void move_ids() {
    std::vector<int*> moving;
    for (int& name : names_) {
      if (std::bernoulli_distribution(drift_)(random_)) moving.push_back(&name);
    }
    for (std::size_t i = 1; i < moving.size(); ++i)
      std::swap(*moving[i], *moving[random_() % (i + 1)]);
  }

  driver::BatchSource source_;
  int period_, drawn_ = 0;
  double drift_;
  std::vector<int> names_;
  std::vector<int64_t> counts_, best_;
  int64_t rows_;
  std::mt19937_64 random_;
  driver::HostBatch batch_;
};

bool follows_drift(const std::shared_ptr<Device>& device, int shrink) {
  constexpr int kPeriods = 3, kPeriod = 1500;
  const int64_t ids = 500'000 / shrink;
  const Pruning pruning{
      .physical_rows = ids / 10, .interval = 25, .sample_interval = 1, .decay = 0.9};
  const Spec spec = spec_for(1, ids, 4, 4096 / shrink, 1, pruning);
  fmt::print(
      "{} ids share {} rows; Zipf 1.05, {} ids a step, periods of {} steps.\n"
      "Interval {}, sample interval {}, decay {}; the cache holds 30% of the rows. All counted.\n\n"
      "| Ids that move each period | Period | Own row | Best fixed choice | Hit rate before a "
      "reassignment | After |\n|---|---|---|---|---|---|\n",
      ids, pruning.physical_rows, batch_per_rank(spec), kPeriod, pruning.interval,
      pruning.sample_interval, pruning.decay);
  bool sound = true;
  for (const double drift : {0.2, 1.0}) {
    Tables tables(spec, device, 0.3);
    DriftingStream stream(spec, kPeriod, drift);
    TableCounters earlier;
    for (int period = 0; period < kPeriods; ++period) {
      // Of the period, and of the single steps on either side of its reassignments.
      TableCounters all, before, after;
      for (int step = 0; step < kPeriod; ++step) {
        tables.step([&] { return stream.next(); });
        tables->synchronize();
        TableCounters last = tables->counters().tables[0];
        last -= earlier;
        earlier += last;
        all += last;
        if (step + 1 < kPeriod && (step + 1) % pruning.interval == 0) before += last;
        if (step > 0 && step % pruning.interval == 0) after += last;
      }
      const double own = 100 - percent(all.shared_lookups, all.lookups);
      const double best = percent(stream.best(period), all.lookups);
      const double hits_before = 100 - percent(before.misses, before.unique_lookups);
      const double hits_after = 100 - percent(after.misses, after.unique_lookups);
      fmt::print("| {:.0f}% | {} | {:.1f}% | {:.1f}% | {:.1f}% | {:.1f}% |\n", 100 * drift,
                 period + 1, own, best, hits_before, hits_after);
      sound = sound && own >= best - 5 && hits_after >= hits_before - 2;
    }
  }
  return sound;
}

void measure_cost(const std::shared_ptr<Device>& device, int shrink) {
  constexpr int kTables = 4, kWidth = 128, kTurns = 10, kSteps = 100;
  const int64_t ids = (device->is_host() ? 1'000'000 : 20'000'000) / shrink;
  const int64_t batch = (device->is_host() ? 1024 : 16384) / shrink;
  const Pruning counted{ids / 10};
  Pruning scored = counted;
  scored.evict_by = EvictBy::kScores;
  const Spec whole = spec_for(kTables, ids, kWidth, batch, 16, {});
  fmt::print(
      "\n{} tables of {} ids by {} in device memory, {} ids a step, row-wise Adagrad; {} steps "
      "each,\n"
      "in turns, with the default intervals and so one reassignment.\n\n"
      "| Tables | Measured ms a step | Against unpruned | Against as many rows "
      "|\n|---|---|---|---|\n",
      kTables, ids, kWidth, kTables * batch * 16, kTurns * kSteps);

  driver::BatchSource source(whole, {});
  std::vector<driver::HostBatch> batches(25);
  for (driver::HostBatch& each : batches) each = source.next()[0];
  // The same work without a map: each id goes straight to the row that pruning gives it.
  std::vector<driver::HostBatch> mapped = batches;
  std::array<Tables, 4> contenders{
      {{whole, device, {}},
       {spec_for(kTables, ids / 10, kWidth, batch, 16, {}), device, {}},
       {spec_for(kTables, ids, kWidth, batch, 16, counted), device, {}},
       {spec_for(kTables, ids, kWidth, batch, 16, scored), device, {}}}};
  const auto run = [&](std::size_t c, int steps) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < steps; ++step) {
      contenders[c].step([&] {
        const int64_t next = contenders[c]->step() + contenders[c]->in_flight();
        return (c == 1 ? mapped : batches)[next % std::ssize(batches)].view();
      });
    }
    contenders[c]->synchronize();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
        .count();
  };
  // Until the first reassignment most ids share rows, which is less work than the steady state.
  for (const std::size_t c : {2, 3}) run(c, static_cast<int>(counted.interval));
  for (driver::HostBatch& each : mapped) {
    for (int t = 0; t < kTables; ++t) {
      const std::span own = std::span(each.ids).subspan(t * batch * 16, batch * 16);
      std::ranges::copy(contenders[3]->rows_of(std::to_string(t), own), own.begin());
    }
  }
  std::array<double, 4> ms{};
  for (int turn = 0; turn < kTurns * 4; ++turn)
    ms[turn % 4] += run(turn % 4, kSteps) / (kTurns * kSteps);
  const char* const names[] = {"Unpruned", "A tenth of the rows, ids mapped beforehand", "Pruned",
                               "Pruned by scores, with their export"};
  for (std::size_t c = 0; c < ms.size(); ++c) {
    fmt::print("| {} | {:.3f} | {:+.1f}% | {:+.1f}% |\n", names[c], ms[c],
               100 * (ms[c] / ms[0] - 1), 100 * (ms[c] / ms[1] - 1));
  }
  if (!device->is_host()) fmt::print("\nThe target on a GPU is under +3%.\n");
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const auto shrink = static_cast<int>(benchmark::shrink_factor(argc, argv, 1024));
    const std::shared_ptr<Device> device = make_default_device();
    fmt::print("On {} ({}).\n", device->backend(), device->description());
    const bool sound = follows_drift(device, shrink);
    measure_cost(device, shrink);
    return sound || shrink > 1 ? 0 : 1;
  } catch (const Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
