#pragma once

// Drives the runtime as a trainer would, and checks it against the reference.

#include "cases.hpp"
#include "machines.hpp"
#include "rowstow/driver/reference.hpp"

namespace rowstow::testing {

/// One rank with buffers of its own, on the default stream.
class Trainer {
 public:
  Trainer(const Case& problem, std::shared_ptr<Device> device, RuntimeOptions options = {});
  Trainer(const Case& problem, Machine machine, RuntimeOptions options = {})
      : Trainer(problem, make_device(machine), std::move(options)) {}

  Runtime* operator->() { return &runtime_; }

  void prefetch(const HostBatch& batch) { runtime_.prefetch(batch.view()); }
  void forward() { runtime_.forward(output_.data()); }
  /// Every element of the gradient is 1.
  void backward(const StepOptions& options = {}) { runtime_.backward(ones_.data(), options); }
  /// All three.
  void step(const HostBatch& batch, const StepOptions& options = {});

  /// These wait.
  driver::HostMatrix output();
  std::vector<float> row(const std::string& table, std::int64_t id);

 private:
  Spec spec_;
  std::shared_ptr<Device> device_;
  Buffer output_, ones_;
  Runtime runtime_;
};

struct Setup {
  Machine machine = Machine::kCpu;
  /// Chooses the emulator's schedule, and for each step the width of the ids, whether they are on
  /// the device, and the streams.
  std::uint64_t seed = 0;
  int threads = 1;
  RuntimeOptions options;
  PeerOptions peers;
  bool nccl = false;
  /// Hands over later batches between `forward` and `backward`, instead of before both.
  bool prefetch_after_forward = false;
  /// Gives some batches, outputs and gradients by feature, as a prepended step always does.
  bool by_feature = false;
  /// Waits for all enqueued work between some forward and backward passes.
  bool settles = false;
  /// The spec that the runtime is made for, if it expects smaller batches than it gets.
  std::optional<Spec> planned_for;
  std::function<std::shared_ptr<Device>(std::shared_ptr<Device>)> wrap_device;
  /// Called on each rank between step i's passes with 2i, and after the step with 2i + 1.
  std::function<void(Runtime&, std::size_t)> at_moment;

  std::filesystem::path load, save;
  /// The steps that led to the loaded checkpoint, for the reference.
  Script earlier;
};

struct RankOutcome {
  std::uint64_t weights = 0, outputs = 0;
  driver::Deviation deviation;
  Counters counters;
  Bytes hbm_peak = 0, host_peak = 0;
  std::int64_t step = 0;
};

/// Comparing with it, unlike `empty()`, prints a mismatch.
inline constexpr const char* kNoMismatch = "";

struct Outcome {
  std::vector<RankOutcome> ranks;

  std::uint64_t weights() const { return ranks[0].weights; }
  std::uint64_t outputs() const;
  /// Empty if outputs, gradients, weights and exported scores are the reference's to rounding.
  std::string mismatch() const;
  /// Over all ranks and tables.
  TableCounters totals() const;
};

/// With the pipeline full and no host wait, and overwriting each input as early as is allowed.
RankOutcome train_rank(const Case& problem, const Script& script, const Setup& setup,
                       std::shared_ptr<Collectives> collectives);
/// All ranks in this process.
Outcome train(const Case& problem, const Script& script, const Setup& setup);

}  // namespace rowstow::testing
