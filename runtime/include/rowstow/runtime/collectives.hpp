#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rowstow/runtime/device.hpp"

namespace rowstow {

/// How long a rank waits for the others before it gives up.
using Timeout = std::chrono::duration<double>;
inline constexpr Timeout kDefaultTimeout{300};

/// Bytes in device memory, for or from another rank.
struct Message {
  int peer = 0;
  void* data = nullptr;
  Bytes bytes = 0;
};

/// How ranks talk. All-to-all, all-gather and all-reduce are all built from `exchange_async`, so
/// that sums have one order whatever carries them. A failure throws EnvironmentError.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// "peers", "mpi", "nccl", or what `make_host_collectives` was given.
  virtual std::string name() const = 0;
  virtual int rank() const = 0;
  virtual int world_size() const = 0;
  virtual Timeout timeout() const = 0;

  /// Every rank calls this, in the same order of calls. The messages between two ranks match in
  /// the order listed; none is empty or addressed to the caller. Later work on the stream sees
  /// what was received and may overwrite what was sent.
  virtual void exchange_async(Device& device, Stream stream, std::span<const Message> sends,
                              std::span<const Message> receives) = 0;
  /// Throws if an exchange has failed in the background.
  virtual void check() {}
  /// Gives up, so that neither this rank's streams nor the other ranks wait for ever.
  virtual void abort(const std::string& reason) noexcept = 0;
};

/// One copy between two ranks of a process.
struct PeerCopy {
  int from = 0;
  int to = 0;
  Bytes bytes = 0;
  /// Whose queue runs it: `from` pushes, `to` pulls.
  int queue = 0;
};

struct PeerOptions {
  Timeout timeout = kDefaultTimeout;
  /// If set, is shown the copies of each exchange.
  std::function<void(std::span<const PeerCopy>)> observer;
};

/// Ranks in one process, joined by peer copies. Each is driven by a thread of its own, and by
/// a device of its own, though several devices may stand for one GPU.
std::vector<std::shared_ptr<Collectives>> make_peer_group(int world_size, PeerOptions options = {});

/// Runs `body` for each rank of a new peer group, a thread each. If one throws, the others'
/// exchanges fail; the first exception is thrown again here.
void run_ranks(int world_size, const std::function<void(const std::shared_ptr<Collectives>&)>& body,
               PeerOptions options = {});

/// Carries host memory between ranks, as MPI or gloo does. It is called only on the thread that
/// calls the runtime.
class HostExchange {
 public:
  virtual ~HostExchange() = default;

  /// Returns when all messages have been sent and received. It must start all before it waits for
  /// any. Those between two ranks match in the order listed; none is empty or addressed to the
  /// caller, and a rank that has none is not called. Throws on a failure or after `timeout`.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives,
                        Timeout timeout) = 0;
  /// This rank has given up, and makes no more exchanges.
  virtual void abort() noexcept {}
};

/// Collectives over `exchange`. A GPU's messages are staged in pinned memory, outside the plan's
/// budget, and the host waits for each exchange.
std::shared_ptr<Collectives> make_host_collectives(std::string name, int rank, int world_size,
                                                   std::shared_ptr<HostExchange> exchange,
                                                   Timeout timeout = kDefaultTimeout);

/// This process's rank, if `mpirun` or a like launcher started it. Does not initialise MPI.
std::optional<int> mpi_launch_rank();

/// The ranks of MPI_COMM_WORLD, as host collectives. Loads MPI, and initialises it unless the
/// program has; it then also finalises it at exit, or ends the job if a rank gave up.
std::shared_ptr<Collectives> make_mpi_collectives(Timeout timeout = kDefaultTimeout);

/// This process's place among the ranks on its host, which picks its GPU.
struct MpiHost {
  int rank = 0;
  int ranks = 1;
  /// The world rank of the host's first process, which tells hosts apart.
  int leader = 0;
};
/// All ranks call it together.
MpiHost mpi_host();

/// Names a new NCCL communicator. One rank makes it, and sends it to the others.
std::string make_nccl_id();
/// NCCL between the ranks that were given `id`, which all call this together. `device` is this
/// rank's GPU; NCCL refuses two ranks on one. NCCL is loaded on first use.
std::shared_ptr<Collectives> make_nccl_collectives(const std::string& id, int rank, int world_size,
                                                   Device& device,
                                                   Timeout timeout = kDefaultTimeout);
/// The same between the ranks of `bootstrap`, which must work on host memory, as MPI's does.
std::shared_ptr<Collectives> make_nccl_collectives(Collectives& bootstrap, Device& device);
/// Over the trainer's own `ncclComm_t`, which is never destroyed here. It is aborted, which frees
/// it, after a time-out or a failed CUDA or NCCL call, since nothing else stops NCCL's kernels.
std::shared_ptr<Collectives> adopt_nccl_communicator(void* communicator,
                                                     Timeout timeout = kDefaultTimeout);

}  // namespace rowstow
