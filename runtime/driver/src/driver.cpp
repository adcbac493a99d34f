#include "rowstow/driver/driver.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/checkpointer.hpp"
#include "cpu/thread_pool.hpp"
#include "model.hpp"
#include "rank_run.hpp"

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
  const LoadOptions& loading = options.load_options;
  if (options.load.empty() || loading.weights_only || loading.keep_seed) return options;
  if (const auto seed = read_checkpoint_info(options.load).seed) {
    options.runtime.seed = options.source.seed = *seed;
  }
  return options;
}

bool uses_gpus(const Spec& spec, Backend backend) {
  if (backend != Backend::kAuto) return backend == Backend::kCuda;
  return spec.topology.compute_device == ComputeDevice::kCuda && cuda_device_count() > 0;
}

/// Each rank checks only its own share, and before the others have touched theirs.
void check_host_memory(const Spec& spec, const Plan& plan, bool gpus) {
  const Bytes matrices = batch_layout(spec).output_bytes;
  Bytes needed = 0;
  for (const MemoryBytes& rank : plan_bytes(spec, plan)) {
    needed += rank.host.total() + matrices + (gpus ? 0 : rank.hbm.total() + 2 * matrices);
  }
  const Bytes available = available_host_memory();
  if (needed <= available) return;
  throw EnvironmentError(
      fmt::format("too little host memory: the ranks need {}{}, and {} are free",
                  format_bytes(needed), gpus ? "" : " with their HBM", format_bytes(available)),
      "plan and run smaller tables, as with --set 'tables[*].num_embeddings=x0.01'");
}

std::shared_ptr<Device> device_for(const RunOptions& options, bool gpus, int local_rank,
                                   int local_ranks) {
  if (options.make_device) return options.make_device(local_rank);
  if (gpus) return make_cuda_device(local_rank % std::max(cuda_device_count(), 1));
  return make_cpu_device(options.threads != 0 ? options.threads
                                              : std::max(cpu::usable_cores() / local_ranks, 1));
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
    const std::shared_ptr<Device> device = device_for(options, gpus, host.rank, host.ranks);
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
                                 device_for(options, gpus, group->rank(), ranks), group);
        if (group->rank() == 0) report = std::move(own);
      },
      options.peers);
  return report;
}

}  // namespace rowstow::driver
