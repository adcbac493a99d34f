#include "rowstow/driver/driver.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "host_checks.hpp"
#include "rank_run.hpp"
#include "rowstow/base/internal/cores.hpp"
#include "rowstow/runtime/internal/preflight.hpp"
#include "rowstow/runtime/internal/weights_file.hpp"

namespace rowstow::driver {
namespace {

void check_options(const RunOptions& options) {
  constexpr std::int64_t kMostSteps = std::int64_t{1} << 40;
  const auto require = [](const char* name, std::int64_t value, std::int64_t least) {
    if (value >= least && value <= kMostSteps) return;
    throw InputError(fmt::format("{} is {}, and must be from {} to 2^40", name, value, least));
  };
  if (!options.steps && options.source.traces.empty()) {
    throw InputError("the number of steps is missing", "give --steps N, or a trace to run through");
  }
  require("the number of steps", options.steps.value_or(1), 1);
  require("the warm-up", options.warmup, 0);
  require("the number of steps between saves", options.save_every.value_or(1), 1);
  const double timeout = options.peers.timeout.count();
  if (!(timeout > 0 && timeout <= 1e6)) {
    throw InputError(
        fmt::format("the time-out is {} s, and must be above 0 and at most 10^6", timeout));
  }
}

/// With the settings that follow from others, or from the checkpoint.
RunOptions completed(RunOptions options) {
  options.source.draw_missing = options.draw_missing || options.save.empty();
  // MPI's ranks must all read the same batches, whichever of them is asked to stop.
  for (Trace& trace : options.source.traces) {
    if (!options.mpi) trace.options.cancelled = options.stop_requested;
  }
  LoadOptions& loading = options.load_options;
  if (!options.load.empty() && runtime::is_weights_file(options.load)) loading.weights_only = true;
  if (options.load.empty() || loading.weights_only || loading.keep_seed) return options;
  if (const auto seed = read_checkpoint_info(options.load).seed) {
    options.runtime.seed = options.source.seed = *seed;
  }
  return options;
}

bool uses_cpu_by_choice(const Spec& spec, Backend backend) {
  return backend == Backend::kCpu ||
         (backend == Backend::kAuto && spec.topology.compute_device == ComputeDevice::kCpu);
}

bool uses_gpus(const Spec& spec, Backend backend) {
  return backend == Backend::kCuda ||
         (!uses_cpu_by_choice(spec, backend) && cuda_device_count() > 0);
}

std::shared_ptr<Device> device_for(const Spec& spec, const RunOptions& options, bool gpus,
                                   int local_rank, int local_ranks) {
  if (options.make_device) return options.make_device(local_rank);
  if (gpus) return make_cuda_device(local_rank % std::max(cuda_device_count(), 1));
  const int threads =
      options.threads != 0 ? options.threads : std::max(internal::usable_cores() / local_ranks, 1);
  // The default device says why it is the CPU.
  return uses_cpu_by_choice(spec, options.backend) ? make_cpu_device(threads)
                                                   : make_default_device(threads);
}

RunReport run_as_mpi_rank(const Spec& spec, const Plan& plan, const RunOptions& options, Feed& feed,
                          bool gpus) {
  const std::shared_ptr<Collectives> mpi = make_mpi_collectives(options.peers.timeout);
  if (mpi->world_size() != spec.topology.world_size) {
    throw InputError(fmt::format("topology.world_size is {}, but MPI started {} ranks",
                                 spec.topology.world_size, mpi->world_size()),
                     fmt::format("use mpirun -n {}", spec.topology.world_size));
  }
  try {
    const MpiHost host = mpi_host();
    const std::shared_ptr<Device> device = device_for(spec, options, gpus, host.rank, host.ranks);
    check_hosts(spec, plan, *device, *mpi, host.leader, available_host_memory());
    return run_rank(spec, plan, options, feed, device,
                    device->is_host() ? mpi : make_nccl_collectives(*mpi, *device));
  } catch (const InputError&) {
    throw;  // on all ranks alike, so MPI can end in order
  } catch (const std::exception& error) {
    mpi->abort(error.what());
    throw;
  }
}

}  // namespace

TableCounters Totals::all_tables() const {
  TableCounters sum;
  for (const TableCounters& table : tables) sum += table;
  return sum;
}

RunReport run(const Spec& spec, const Plan& plan, const RunOptions& given) {
  check_options(given);
  runtime::check_plan(spec, plan);
  const RunOptions options = completed(given);
  if (!options.save.empty()) runtime::check_save_folder(options.save);
  const bool gpus = uses_gpus(spec, options.backend);
  if (!options.mpi) check_host_memory(spec, plan, gpus);
  Feed feed(spec, options);
  if (options.mpi) return run_as_mpi_rank(spec, plan, options, feed, gpus);

  const int ranks = spec.topology.world_size;
  RunReport report;
  run_ranks(
      ranks,
      [&](const std::shared_ptr<Collectives>& group) {
        RunReport own = run_rank(spec, plan, options, feed,
                                 device_for(spec, options, gpus, group->rank(), ranks), group);
        if (group->rank() == 0) report = std::move(own);
      },
      options.peers);
  return report;
}

}  // namespace rowstow::driver
