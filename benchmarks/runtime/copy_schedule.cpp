// Replays the peer copies of real training steps on modelled queues, one per device, beside pushing
// and pulling every copy. Exits 1 if either of those is more than 5% faster than the schedule.

#include <fmt/format.h>

#include <algorithm>

#include "rowstow/driver/driver.hpp"
#include "whole_table.hpp"

using namespace rowstow;

namespace {

constexpr int kRanks = 9;
constexpr double kStartUs = 3;

struct Cost {
  /// Of the longest queue.
  int turns = 0;
  double us = 0;
};
using Copies = std::vector<PeerCopy>;

/// `queue` picks the side that runs a copy.
Cost replay(const Copies& copies, int PeerCopy::*queue, double bytes_per_us) {
  std::array<Cost, kRanks> queues{};
  Cost longest;
  for (const PeerCopy& copy : copies) {
    Cost& own = queues[copy.*queue];
    own.us += kStartUs + static_cast<double>(copy.bytes) / bytes_per_us;
    longest = {std::max(longest.turns, ++own.turns), std::max(longest.us, own.us)};
  }
  return longest;
}

/// No schedule beats the busiest link.
double link_floor_us(const Copies& copies, double bytes_per_us) {
  std::array<Bytes, kRanks> sent{}, received{};
  Bytes most = 0;
  for (const PeerCopy& copy : copies) {
    most = std::max({most, sent[copy.from] += copy.bytes, received[copy.to] += copy.bytes});
  }
  return static_cast<double>(most) / bytes_per_us;
}

/// The exchanges of one step, from its `prefetch` to the end of its `backward`.
std::vector<Copies> record_step(const Spec& spec, const Plan& plan) {
  const std::vector<driver::HostBatch> batches = driver::BatchSource(spec, {}).next();
  std::vector<Copies> exchanges;
  const auto rank_body = [&](const std::shared_ptr<Collectives>& group) {
    Runtime runtime(spec, plan, {.device = make_cpu_device(1), .collectives = group});
    // No exchange can end before this rank has joined it.
    if (runtime.rank() == 0) exchanges.clear();
    driver::HostMatrix matrix(runtime.layout());
    runtime.prefetch(batches[runtime.rank()].view());
    runtime.forward(matrix.data());
    runtime.backward(matrix.data());
  };
  run_ranks(kRanks, rank_body, {.observer = [&](std::span<const PeerCopy> copies) {
              exchanges.emplace_back(copies.begin(), copies.end());
            }});
  return exchanges;
}

bool print_row(const std::string& name, std::span<const Copies> exchanges, double bytes_per_us) {
  fmt::print("| {} |", name);
  std::vector<double> times;
  for (const auto queue : {&PeerCopy::queue, &PeerCopy::from, &PeerCopy::to}) {
    Cost sum;
    for (const Copies& exchange : exchanges) {
      const Cost cost = replay(exchange, queue, bytes_per_us);
      sum = {sum.turns + cost.turns, sum.us + cost.us};
    }
    fmt::print(" {} / {:.0f} |", sum.turns, sum.us);
    times.push_back(sum.us);
  }
  double floor = 0;
  for (const Copies& exchange : exchanges) floor += link_floor_us(exchange, bytes_per_us);
  fmt::print(" {:.0f} |\n", floor);
  return times[0] <= 1.05 * std::min(times[1], times[2]);
}

}  // namespace

int main() {
  Spec spec{.topology = make_topology("h100-80gb", 1),
            .training = {.batch_size = 512, .pipeline = Pipeline::kNone}};
  spec.topology.world_size = spec.topology.local_world_size = kRanks;
  const double rate = spec.topology.bandwidth.intra_host / 1e6;
  fmt::print(
      "Modelled: {} ranks; a copy holds its queue for {} us plus its bytes at {}.\n"
      "Turns on the longest queue / microseconds.\n\n"
      "| Copies | Schedule | All pushed | All pulled | Busiest link, us |\n"
      "|---|---|---|---|---|\n",
      kRanks, kStartUs, format_rate(spec.topology.bandwidth.intra_host));
  bool sound = true;
  Plan plan;
  for (int owners = 1; owners <= kRanks; ++owners) {
    spec.tables.push_back(
        {.name = std::to_string(owners), .num_embeddings = 1000, .embedding_dim = 64});
    plan.tables.push_back(benchmark::whole_table(spec.tables.back(), {}, owners - 1));
    if (owners != 1 && owners != 3 && owners != kRanks) continue;
    const std::vector<Copies> step = record_step(spec, plan);
    if (owners == 1) {
      const std::span<const Copies> rows = std::span(step).last(2);
      sound &= print_row("Outputs from 1 rank to 8", rows.first(1), rate);
      sound &= print_row("Gradients from 8 ranks to 1", rows.last(1), rate);
      sound &= rows[0].size() == 8 && replay(rows[0], &PeerCopy::queue, rate).turns == 1;
    }
    sound &= print_row(fmt::format("A step with tables on {} of the ranks", owners), step, rate);
  }
  return sound ? 0 : 1;
}
