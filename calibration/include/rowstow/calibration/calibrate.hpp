#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/driver/driver.hpp"

namespace rowstow::calibration {

struct Options {
  driver::Backend backend = driver::Backend::kAuto;
  /// If set, makes each rank's device instead.
  std::function<std::shared_ptr<Device>(int rank)> make_device;
  /// The preset, by name or file, for what one host cannot measure: capacities and the network.
  /// If empty, the one named like the GPU, or this machine's memory for the CPU.
  std::string hardware;
  /// The most ranks in a trial. 0 is every GPU, or two on a CPU with more than one core.
  int ranks = 0;
  /// For each rank on the CPU; 0 shares the cores between the ranks.
  int threads = 0;
  int trials = 80;
  /// Multiplies the trials' rows and batches; 1 on the CPU and 16 on a GPU if absent.
  std::optional<double> scale;
  std::uint64_t seed = 0;
  /// Receives the share of the trials that are done.
  std::function<void(double)> progress;
};

struct Calibration {
  /// Of one host.
  Topology topology;
  /// Where each figure comes from.
  std::vector<std::string> sources;
  /// Relative errors in the trials' step times, increasing.
  std::vector<double> errors;
};

/// Trains seeded random plans on the device at hand, and fits the `native` model to their times.
/// Throws InputError or EnvironmentError.
Calibration calibrate(const Options& options);

}  // namespace rowstow::calibration
