// What NCCL asks of its callers, and how it is met:
// - Sends and receives that depend on each other are in one group: all of an exchange's are.
// - Those between two ranks match in order, with equal counts and types: all are bytes, and a
//   count is a size_t.
// - All ranks use a communicator in one order: the runtime has one stream of exchanges.
// - A failure may show only in ncclCommGetAsyncError, and only ncclCommAbort ends the kernels.
// - On a non-blocking communicator a call may return ncclInProgress, and has not enqueued its work
//   until that state ends.
// - On a blocking one, starting and the first message to or from a peer wait for that peer. They
//   run on a thread of their own, so that a rank that never comes is a time-out and not a hang.
// - One thread at a time uses a communicator: the caller and the watchdog share a mutex.

#include <fmt/format.h>
#include <nccl.h>

#include <cstring>
#include <future>
#include <optional>
#include <set>
#include <thread>

#include "cuda/watchdog.hpp"
#include "libraries.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::ROWSTOW_GPU {
namespace {

void check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw EnvironmentError(
      fmt::format("{} failed: {}", call, ROWSTOW_NCCL(ncclGetErrorString)(result)),
      "run with NCCL_DEBUG=WARN for the cause");
}

/// Returns nothing after the time-out, and then leaves `work` running, so it must own what it uses.
template <class Work>
auto within(Timeout timeout, int gpu, Work work) -> std::optional<decltype(work())> {
  std::packaged_task task([gpu, work = std::move(work)] {
    check(cudaSetDevice(gpu), "cudaSetDevice");
    return work();
  });
  auto result = task.get_future();
  std::thread thread(std::move(task));
  const bool ended = result.wait_for(timeout) == std::future_status::ready;
  ended ? thread.join() : thread.detach();
  return ended ? std::optional(result.get()) : std::nullopt;
}

ncclResult_t post(ncclComm_t communicator, cudaStream_t stream, std::span<const Message> sends,
                  std::span<const Message> receives) {
  ncclResult_t first_failure = ncclSuccess;
  const auto note = [&](ncclResult_t result) {
    if (first_failure == ncclSuccess && result != ncclInProgress) first_failure = result;
  };
  check_nccl(ROWSTOW_NCCL(ncclGroupStart)(), "ncclGroupStart");
  for (const Message& message : sends) {
    note(ROWSTOW_NCCL(ncclSend)(message.data, message.bytes, ncclUint8, message.peer, communicator,
                                stream));
  }
  for (const Message& message : receives) {
    note(ROWSTOW_NCCL(ncclRecv)(message.data, message.bytes, ncclUint8, message.peer, communicator,
                                stream));
  }
  // The group is closed even after a failure, or the thread's later calls would join it.
  const ncclResult_t ended = ROWSTOW_NCCL(ncclGroupEnd)();
  return first_failure != ncclSuccess ? first_failure : ended;
}

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(ncclComm_t communicator, bool owned, Timeout timeout)
      : communicator_(communicator), owned_(owned), timeout_(timeout) {
    await("starting NCCL");
    check_nccl(ROWSTOW_NCCL(ncclCommUserRank)(communicator, &rank_), "ncclCommUserRank");
    check_nccl(ROWSTOW_NCCL(ncclCommCount)(communicator, &world_size_), "ncclCommCount");
    check_nccl(ROWSTOW_NCCL(ncclCommCuDevice)(communicator, &gpu_), "ncclCommCuDevice");
  }
  NcclCollectives(const NcclCollectives&) = delete;
  NcclCollectives& operator=(const NcclCollectives&) = delete;
  ~NcclCollectives() override {
    watchdog_.reset();
    if (!owned_ || communicator_ == nullptr) return;
    try {
      complete(ROWSTOW_NCCL(ncclCommFinalize)(communicator_), "ncclCommFinalize");
      check_nccl(ROWSTOW_NCCL(ncclCommDestroy)(communicator_), "ncclCommDestroy");
    } catch (const Error&) {
      // It has been aborted, which frees it too.
    }
  }

  std::string name() const override { return "nccl"; }
  int rank() const override { return rank_; }
  int world_size() const override { return world_size_; }
  Timeout timeout() const override { return timeout_; }

  void exchange_async(Device& device, Stream stream, std::span<const Message> sends,
                      std::span<const Message> receives) override {
    if (device.is_host()) throw InputError("NCCL needs the cuda device");
    if (device.index() != gpu_) {
      throw InputError(
          fmt::format("the NCCL communicator is on GPU {}, but the runtime is on GPU {}", gpu_,
                      device.index()),
          fmt::format("set the runtime's device to make_cuda_device({})", gpu_));
    }
    const DeviceScope scope(device);
    const ProfileRange range(device, "NCCL exchange");
    const std::lock_guard lock(mutex_);
    if (!watchdog_) {
      watchdog_.emplace(gpu_, mutex_, timeout_, [this](Timeout waited) { check_stalled(waited); });
    }
    static_cast<void>(state("an NCCL exchange"));
    auto* queue = static_cast<cudaStream_t>(stream);
    complete(connects(sends, receives) ? connect(queue, sends, receives)
                                       : post(communicator_, queue, sends, receives),
             "an NCCL exchange");
    watchdog_->mark(queue);
  }

  void check() override {
    const std::lock_guard lock(mutex_);
    static_cast<void>(state("an NCCL exchange"));
  }

  void abort(const std::string& reason) noexcept override {
    const std::lock_guard lock(mutex_);
    give_up(reason);
  }

 private:
  /// Whether any message is the first in its direction.
  bool connects(std::span<const Message> sends, std::span<const Message> receives) {
    const std::size_t known = connected_.size();
    for (const Message& message : sends) connected_.insert(2 * message.peer);
    for (const Message& message : receives) connected_.insert(2 * message.peer + 1);
    return connected_.size() > known;
  }

  ncclResult_t connect(cudaStream_t stream, std::span<const Message> sends,
                       std::span<const Message> receives) {
    // Another thread would have another stream of that name.
    if (stream == cudaStreamPerThread) return post(communicator_, stream, sends, receives);
    const auto result =
        within(timeout_, gpu_,
               [communicator = communicator_, stream, out = std::vector(sends.begin(), sends.end()),
                in = std::vector(receives.begin(), receives.end())] {
                 return post(communicator, stream, out, in);
               });
    if (!result)
      give_up(fmt::format("rank {} waited {:g} s for the other ranks", rank_, timeout_.count()));
    return result ? *result : state("an NCCL exchange");
  }

  void give_up(const std::string& reason) noexcept {
    if (communicator_ == nullptr) return;
    reason_ = reason;
    // Nothing is left to try if this fails.
    static_cast<void>(ROWSTOW_NCCL(ncclCommAbort)(communicator_));
    communicator_ = nullptr;
  }

  void check_stalled(Timeout waited) {
    static_cast<void>(state("an NCCL exchange"));
    if (waited <= timeout_) return;
    give_up(fmt::format("rank {} waited {:g} s for the other ranks", rank_, timeout_.count()));
  }

  void require(ncclResult_t result, const char* call) {
    if (result == ncclSuccess || result == ncclInProgress) return;
    give_up(fmt::format("{} failed: {}", call, ROWSTOW_NCCL(ncclGetErrorString)(result)));
    check_nccl(result, call);
  }

  /// Throws if the communicator has failed.
  ncclResult_t state(const char* call) {
    if (communicator_ == nullptr) throw EnvironmentError("NCCL was aborted: " + reason_);
    ncclResult_t state = ncclSuccess;
    require(ROWSTOW_NCCL(ncclCommGetAsyncError)(communicator_, &state), "ncclCommGetAsyncError");
    require(state, call);
    return state;
  }

  void await(const char* call) {
    const auto start = std::chrono::steady_clock::now();
    while (state(call) == ncclInProgress) {
      if (std::chrono::steady_clock::now() - start > timeout_) {
        give_up(fmt::format("{} took more than {:g} s", call, timeout_.count()));
      }
      std::this_thread::yield();
    }
  }

  void complete(ncclResult_t result, const char* call) {
    require(result, call);
    if (result == ncclInProgress) await(call);
  }

  ncclComm_t communicator_;
  bool owned_;
  Timeout timeout_;
  int rank_ = 0, world_size_ = 1, gpu_ = 0;
  std::set<int> connected_;
  std::string reason_;
  std::mutex mutex_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::string make_nccl_id() {
  ncclUniqueId id{};
  check_nccl(ROWSTOW_NCCL(ncclGetUniqueId)(&id), "ncclGetUniqueId");
  return {reinterpret_cast<const char*>(&id), sizeof id};
}

std::shared_ptr<Collectives> make_nccl(const std::string& id, int rank, int world_size,
                                       Device& device, Timeout timeout) {
  ncclUniqueId native_id{};
  if (id.size() != sizeof native_id) {
    throw InputError(fmt::format("an NCCL id has {} bytes, not {}", sizeof native_id, id.size()),
                     "pass what make_nccl_id returned");
  }
  if (rank < 0 || rank >= world_size) {
    throw InputError(fmt::format("there is no rank {} among {}", rank, world_size));
  }
  if (device.is_host()) throw InputError("NCCL needs the cuda device");
  std::memcpy(&native_id, id.data(), id.size());

  // Blocking, since a non-blocking communicator starts a thread for every group.
  const auto communicator = within(timeout, device.index(), [=] {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    ncclComm_t made = nullptr;
    check_nccl(ROWSTOW_NCCL(ncclCommInitRankConfig)(&made, world_size, native_id, rank, &config),
               "ncclCommInitRankConfig");
    return made;
  });
  if (!communicator) {
    throw EnvironmentError(fmt::format("starting NCCL took more than {:g} s", timeout.count()),
                           "a rank has died or hangs; look at each rank's output");
  }
  const DeviceScope scope(device);
  return std::make_shared<NcclCollectives>(*communicator, true, timeout);
}

std::shared_ptr<Collectives> make_nccl(Collectives& bootstrap, Device& device) {
  const bool first = bootstrap.rank() == 0;
  std::string id = first ? make_nccl_id() : std::string(sizeof(ncclUniqueId), '\0');
  std::vector<Message> sends, receives;
  for (int peer = 1; first && peer < bootstrap.world_size(); ++peer) {
    sends.push_back({peer, id.data(), std::ssize(id)});
  }
  if (!first) receives.push_back({0, id.data(), std::ssize(id)});
  bootstrap.exchange_async(*make_cpu_device(1), nullptr, sends, receives);
  return make_nccl(id, bootstrap.rank(), bootstrap.world_size(), device, bootstrap.timeout());
}

std::shared_ptr<Collectives> adopt_nccl(void* communicator, Timeout timeout) {
  if (communicator == nullptr) throw InputError("the NCCL communicator is null");
  return std::make_shared<NcclCollectives>(static_cast<ncclComm_t>(communicator), false, timeout);
}

}  // namespace rowstow::ROWSTOW_GPU
