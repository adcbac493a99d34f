#include "rowstow/calibration/calibrate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "rowstow/base/internal/cores.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/internal/device_fields.hpp"
#include "trials.hpp"

namespace rowstow::calibration {
namespace {

using enum TimeTerm;
using DeviceMaker = std::function<std::shared_ptr<Device>(int rank)>;

constexpr int kMeasuredSteps = 9;
/// Each trial is run this often, far apart, because a shared machine has slow spells of seconds.
constexpr int kPasses = 5;
constexpr int kMinTrials = 4;

struct Machine {
  int ranks;
  DeviceMaker make_device;
};

void check_options(const Options& options) {
  const auto require = [](const char* name, double value, double low, double high) {
    if (value >= low && value <= high) return;
    throw InputError(fmt::format("{} is {}, and must be from {} to {}", name, value, low, high));
  };
  require("--trials", options.trials, kMinTrials, 10000);
  require("--ranks", options.ranks, 0, 64);
  require("--threads", options.threads, 0, 1024);
  require("--scale", options.scale.value_or(1), 0.01, 1000);
}

Machine machine_for(const Options& options) {
  if (options.make_device) return {std::max(options.ranks, 1), options.make_device};
  const int gpus = options.backend == driver::Backend::kCpu ? 0 : cuda_device_count();
  if (gpus > 0 || options.backend == driver::Backend::kCuda) {
    if (gpus > 0 && options.ranks > gpus) {
      throw InputError(fmt::format("--ranks is {}, but there are {} GPUs", options.ranks, gpus),
                       "ranks that share a GPU would slow each other");
    }
    return {options.ranks > 0 ? options.ranks : std::max(gpus, 1), make_cuda_device};
  }
  const int cores = internal::usable_cores();
  const int ranks = options.ranks > 0 ? options.ranks : std::min(cores, 2);
  const int threads = options.threads > 0 ? options.threads : std::max(cores / ranks, 1);
  return {ranks, [threads](int /*rank*/) { return make_cpu_device(threads); }};
}

/// To three digits, which is all that a timing can tell.
double rounded(double value) { return std::stod(fmt::format("{:.3g}", value)); }

/// The best of a few copies into the device's memory.
BytesPerSecond copy_rate(Device& device, MemoryKind from, Bytes bytes) {
  const Buffer source(device, bytes, from);
  const Buffer target(device, bytes);
  device.zero_async(target.data(), bytes, nullptr);
  device.copy_async(source.data(), target.data(), bytes, nullptr);  // maps every page
  device.finish(nullptr);
  BytesPerSecond best = 0;
  for (int repeat = 0; repeat < 4; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    device.copy_async(target.data(), source.data(), bytes, nullptr);
    device.finish(nullptr);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(bytes) / taken.count());
  }
  return best;
}

/// The built-in preset whose model is a word of the GPU's name.
std::string preset_like(const std::string& description) {
  std::string words = " " + internal::lower_case(description) + " ";
  std::ranges::replace(words, '-', ' ');
  std::string found;
  for (const std::string& name : preset_names()) {
    const std::size_t dash = name.find('-');
    if (words.find(" " + name.substr(0, dash) + " ") == std::string::npos) continue;
    if (found.empty() || words.find(name.substr(dash + 1)) != std::string::npos) found = name;
  }
  if (!found.empty()) return found;
  throw InputError(fmt::format("no preset is named like \"{}\"", description),
                   "give --hardware a preset file with its memory and its network's rate");
}

/// The cluster's capacities and rates, with the timing that the fit starts from.
Calibration measure_machine(const Options& options, Device& device, int ranks, double scale) {
  Calibration result;
  Topology& topology = result.topology;
  if (options.hardware.empty() && device.is_host()) {
    // The CPU's "HBM" is host memory too, so the two tiers get half each.
    const Bytes half = available_host_memory() / 2 / kMiB * kMiB;
    topology = {.hbm = half / ranks / kMiB * kMiB, .ddr_per_host = half};
    topology.bandwidth.inter_host = 1e9;
    result.sources.emplace_back(
        "The devices and the host are each given half of the memory that was free. The network's "
        "rate is an assumption.");
  } else {
    const std::string hardware =
        options.hardware.empty() ? preset_like(device.description()) : options.hardware;
    topology = make_topology(hardware, ranks);
    result.sources.push_back(
        fmt::format("Capacities and the network are those of preset {}.", topology.hardware));
  }
  topology.world_size = topology.local_world_size = ranks;
  topology.hardware.clear();
  topology.timing.overlaps = !device.is_host();

  const auto bytes = static_cast<Bytes>(std::min(scale, 4.0) * 128) * kMiB;
  Bandwidths& rate = topology.bandwidth;
  rate.hbm = rounded(2 * copy_rate(device, MemoryKind::kDevice, bytes));  // it reads and writes
  if (device.is_host()) {
    rate.host_link = rate.ddr = rate.intra_host = rate.hbm;
  } else {
    rate.host_link = rounded(copy_rate(device, MemoryKind::kPinned, bytes));
  }
  return result;
}

std::vector<Measurement> measure(const Observation& trial, const Machine& machine, bool on_host) {
  driver::RunOptions options{.steps = kMeasuredSteps,
                             .warmup = kWarmupSteps,
                             .backend = on_host ? driver::Backend::kCpu : driver::Backend::kCuda,
                             .make_device = machine.make_device,
                             .runtime = {.time_stages = true},
                             .checksum = false};
  const driver::RunReport staged = driver::run(trial.spec, trial.plan, options);
  // Timing the stages undoes a GPU's pipelining, so its step is timed in a run of its own.
  options.runtime.time_stages = false;
  std::vector<Measurement> measurements{
      {{}, on_host ? staged.step_ms : driver::run(trial.spec, trial.plan, options).step_ms}};
  const auto add = [&](Stage stage, std::vector<TimeTerm> terms) {
    const double ms = staged.stage_ms.value_or(driver::StageTimes{})[static_cast<int>(stage)];
    measurements.push_back({std::move(terms), ms});
  };
  add(Stage::kFetch, {kPrefetch});
  add(Stage::kLookup, {kLookup});
  add(Stage::kUpdate, {kUpdate});
  // With several ranks these two include the wait for the slowest.
  if (trial.spec.topology.world_size > 1) return measurements;
  add(Stage::kRoute, {kInput});
  add(Stage::kExchange, {kForwardComms, kBackwardComms});
  return measurements;
}

/// Gives each stage of each trial its fastest pass: other work on the machine only adds time.
void measure_all(std::vector<Observation>& trials, const Machine& machine, bool on_host,
                 const Options& options) {
  double done = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    for (Observation& trial : trials) {
      std::vector<Measurement> latest = measure(trial, machine, on_host);
      for (std::size_t m = 0; m < trial.measurements.size(); ++m) {
        latest[m].ms = std::min(latest[m].ms, trial.measurements[m].ms);
      }
      trial.measurements = std::move(latest);
      if (options.progress) options.progress(++done / (kPasses * options.trials));
    }
  }
  for (Observation& trial : trials) {
    std::erase_if(trial.measurements, [](const Measurement& each) { return each.ms <= 0; });
  }
}

}  // namespace

Calibration calibrate(const Options& options) {
  check_options(options);
  const Machine machine = machine_for(options);
  const std::shared_ptr<Device> device = machine.make_device(0);
  const double scale = options.scale.value_or(device->is_host() ? 1 : 16);
  Calibration result = measure_machine(options, *device, machine.ranks, scale);

  std::vector<Observation> trials;
  for (int i = 0; i < options.trials; ++i) {
    Topology topology = result.topology;
    topology.world_size = topology.local_world_size =
        i % 2 == 0 ? 1 : std::max(machine.ranks - i / 2 % std::max(machine.ranks - 1, 1), 1);
    trials.push_back(random_trial(topology, scale, options.seed * 10007 + i));
  }
  measure_all(trials, machine, device->is_host(), options);

  const Fit fit = fit_timing(trials, result.topology.timing);
  std::size_t first = 0;  // each trial's first measurement is its step
  for (const Observation& trial : trials) {
    result.errors.push_back(std::abs(fit.errors[first]));
    first += trial.measurements.size();
  }
  std::ranges::sort(result.errors);

  Timing& timing = result.topology.timing = fit.timing;
  for (const auto& field : internal::kTimingFields) {
    timing.*field.coefficient = rounded(timing.*field.coefficient);
  }
  timing.calibrated_on = (device->is_host() ? "a CPU with " : "") + device->description();
  timing.fit_error = rounded(result.errors[result.errors.size() / 2]);
  result.sources.push_back(fmt::format(
      "Memory rates come from timing copies. The timing is fitted to {} random plans on up to {}.",
      options.trials, internal::counted(machine.ranks, "rank")));
  if (machine.ranks == 1) {
    result.sources.emplace_back("With one rank, nothing about the exchange was measured.");
  }
  return result;
}

}  // namespace rowstow::calibration
