#pragma once

// Trains a spec under a plan with made-up gradients, and measures it.

#include <array>
#include <functional>
#include <optional>

#include "rowstow/driver/batch_source.hpp"
#include "rowstow/driver/reference.hpp"

namespace rowstow::driver {

enum class Backend { kAuto, kCpu, kCuda };
constexpr auto names_of(Backend) { return name_list("auto", "cpu", "cuda"); }

struct RunOptions {
  /// Measured steps, which follow the warm-up. If absent, as many as the traces have.
  std::optional<std::int64_t> steps;
  std::int64_t warmup = 0;
  SourceOptions source;

  /// `kAuto` is the GPUs, unless there is none or the topology is of CPUs.
  Backend backend = Backend::kAuto;
  /// For each rank on the CPU; 0 shares the cores between the ranks.
  int threads = 0;
  /// If set, makes each rank's device instead.
  std::function<std::shared_ptr<Device>(int rank)> make_device;
  /// This process is one rank of an MPI job. Otherwise all ranks run in it, a thread each.
  bool mpi = false;
  PeerOptions peers;
  /// For every rank, but for its device, collectives and allocator. Stages are always timed on
  /// the CPU, where that costs nothing.
  RuntimeOptions runtime;

  /// Compares outputs and weights with the reference's.
  bool verify = false;
  /// Reads every weight once more.
  bool checksum = true;
  /// If not empty, checkpoints. After a load the seed is the checkpoint's, and drawn ids and the
  /// same trace go on where the saved run stopped; another trace is read from its start. A run that
  /// meets bad input or is stopped saves its last good step. `load` may also be a safetensors file.
  std::filesystem::path load, save;
  /// Also saves after each step whose number is a multiple of this.
  std::optional<std::int64_t> save_every;
  /// As in SaveOptions.
  bool overwrite = false;
  /// After a load, reads the traces from their start although the checkpoint has a place in them.
  bool from_start = false;
  /// Lets a run that saves draw ids for what its traces lack. Other runs always may.
  bool draw_missing = false;
  /// Called now and then on one rank with the steps done, and their share of all if it is known.
  std::function<void(std::int64_t, std::optional<double>)> progress;
  /// Called on every rank, once nothing is left to do before the first step.
  std::function<void()> before_training;
  /// Asked now and then on every rank. Once it is true on any, the run ends as `stopped`.
  std::function<bool()> stop_requested;
  /// Reports the spec with the statistics of the measured steps.
  bool observe = false;
  LoadOptions load_options;
};

/// Sums over a number of steps and over all ranks.
struct Totals {
  std::int64_t steps = 0;
  /// By index into `spec.tables`.
  std::vector<TableCounters> tables;

  TableCounters all_tables() const;
};

/// Milliseconds, by Stage.
using StageTimes = std::array<double, names_of(Stage{}).size()>;

/// Times and counts cover the measured steps.
struct RankReport {
  /// The peaks that its allocator saw.
  Bytes hbm_bytes = 0, host_bytes = 0;
  /// What the runtime's arrays take of those.
  Bytes carved_hbm_bytes = 0, carved_host_bytes = 0;
  Bytes bytes_sent = 0, bytes_sent_across_hosts = 0;
  std::int64_t spilled_batches = 0;
  std::int64_t host_waits = 0, back_pressure_waits = 0;
  double seconds = 0;
  /// Medians over the steps. An exchange includes the wait for slower ranks.
  double step_ms = 0;
  StageTimes stage_ms{};
};

struct RunReport {
  /// If set, the run ended early, and only `last_step` and `saved` are filled in.
  bool stopped = false;
  /// Whether it has written a checkpoint of `last_step`.
  bool saved = false;

  std::string backend, device, collectives;
  /// After the warm-up; and from the first step, with the misses of cold caches.
  Totals steady, whole;
  /// The slowest rank's medians, without the time to draw or read ids.
  double step_ms = 0;
  std::optional<StageTimes> stage_ms;
  /// Over all measured steps.
  double samples_per_s = 0;
  std::vector<RankReport> ranks;

  /// Updates applied, with those of a loaded checkpoint.
  std::int64_t last_step = 0;
  /// Those of them that loss scaling skipped.
  std::int64_t skipped_steps = 0;
  std::optional<std::uint64_t> weights_checksum;
  std::optional<Deviation> deviation;
  std::vector<std::string> notes;
  std::optional<Spec> observed;
};

/// Under MPI every rank returns the same report. Throws InputError or EnvironmentError.
RunReport run(const Spec& spec, const Plan& plan, const RunOptions& options);

}  // namespace rowstow::driver
