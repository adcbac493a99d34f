// Learns to predict clicks from the dot product of a user's row and an item's row. The clicks are
// made up from hidden tastes. It runs on a GPU if there is one, with the loss on the host.

#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

#include "rowstow/planner/planner.hpp"
#include "rowstow/runtime/runtime.hpp"
#include "rowstow/spec/io.hpp"

namespace {

constexpr int kBatch = 1024, kWidth = 16, kUsers = 20000, kItems = 2000, kSteps = 600;

constexpr const char* kSpec = R"({
  "cost_model": "torchrec",
  "topology": {"hardware": "a10-24gb", "world_size": 1},
  "training": {"batch_size": 1024, "pipeline": "prefetch", "lookahead": 4,
               "optimizer": {"type": "rowwise_adagrad", "learning_rate": 0.2}},
  "defaults": {"embedding_dim": 16},
  "tables": [
    {"name": "item", "num_embeddings": 2000},
    {"name": "user", "num_embeddings": 20000,
     "constraints": {"compute_kernels": ["fused_uvm_caching"], "cache_load_factor": 0.25}}
  ]})";

struct Samples {
  /// Feature by feature, in the order of the tables' names: all items, then all users.
  std::vector<std::int64_t> ids, offsets;
  std::vector<float> clicks;
};

/// Users click on most items of their own taste, and on few others.
Samples draw_samples(std::mt19937& random) {
  Samples samples{.ids = std::vector<std::int64_t>(2 * kBatch)};
  for (int i = 0; i < kBatch; ++i) {
    const std::int64_t item = samples.ids[i] = random() % kItems;
    const std::int64_t user = samples.ids[kBatch + i] = random() % (1 + random() % kUsers);
    samples.clicks.push_back(random() % 100 < (user % 3 == item % 3 ? 95 : 5) ? 1 : 0);
  }
  for (int bag = 0; bag <= 2 * kBatch; ++bag) samples.offsets.push_back(bag);
  return samples;
}

/// Returns the mean log loss, and replaces the embeddings by their gradients.
double loss_and_gradient(const rowstow::BatchLayout& layout, const Samples& samples,
                         float* matrix) {
  double loss = 0;
  for (int i = 0; i < kBatch; ++i) {
    const auto row = [&](const rowstow::FeatureLayout& feature) {
      return matrix + (feature.offset + i * feature.stride) / sizeof(float);
    };
    float* item = row(layout.features[0]);
    float* user = row(layout.features[1]);
    float score = 0;
    for (int c = 0; c < kWidth; ++c) score += item[c] * user[c];
    const float chance = 1 / (1 + std::exp(-score));
    loss -= std::log(samples.clicks[i] > 0 ? chance : 1 - chance);
    const float slope = (chance - samples.clicks[i]) / kBatch;
    for (int c = 0; c < kWidth; ++c) {
      std::swap(item[c], user[c]);
      item[c] *= slope;
      user[c] *= slope;
    }
  }
  return loss / kBatch;
}

}  // namespace

int main() {
  const rowstow::Spec spec = rowstow::parse_spec(kSpec);
  const rowstow::TableOptions small{rowstow::Initializer::normal(0, 0.1F)};
  rowstow::Runtime runtime(spec, rowstow::plan(spec).plan,
                           {.tables = {{"item", small}, {"user", small}}});
  rowstow::Device& device = runtime.device();
  const rowstow::Bytes bytes = runtime.layout().output_bytes;
  const rowstow::Buffer on_device(device, bytes);
  const rowstow::Buffer on_host(device, bytes, rowstow::MemoryKind::kPinned);
  std::printf("Training on %s (%s)\n", device.backend().c_str(), device.description().c_str());

  std::mt19937 random(1);
  std::deque<Samples> in_flight;
  double first_loss = 0;
  double loss = 0;
  for (int step = 0; step <= kSteps; ++step, in_flight.pop_front()) {
    while (runtime.in_flight() < runtime.window()) {
      const Samples& next = in_flight.emplace_back(draw_samples(random));
      runtime.prefetch({.ids = next.ids, .offsets = next.offsets});
    }
    runtime.forward(on_device.data());

    // A real dense model stays on the device and on the stream, so that the host never waits.
    device.copy_async(on_host.data(), on_device.data(), bytes, nullptr);
    device.finish(nullptr);
    loss =
        loss_and_gradient(runtime.layout(), in_flight.front(), static_cast<float*>(on_host.data()));
    device.copy_async(on_device.data(), on_host.data(), bytes, nullptr);

    runtime.backward(on_device.data());
    if (step == 0) first_loss = loss;
    if (step % 100 == 0)
      std::printf("step %3d: loss %.3f on samples not seen before\n", step, loss);
  }
  runtime.synchronize();
  const rowstow::TableCounters users = runtime.counters().tables[1];
  std::printf("The users' cache missed %.0f%% of rows\n",
              100.0 * users.misses / users.unique_lookups);
  return loss < 0.6 * first_loss ? 0 : 1;
}
