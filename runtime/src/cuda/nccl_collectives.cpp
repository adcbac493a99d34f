// What NCCL asks of its callers, and how it is met:
// - Sends and receives that depend on each other are in one group: all of an exchange's are.
// - Those between two ranks match in order, with equal counts and types: all are bytes, and a
//   count is a size_t.
// - All ranks use a communicator in one order: the runtime has one stream of exchanges.
// - A failure may show only in ncclCommGetAsyncError, and only ncclCommAbort ends the kernels.
// - On a non-blocking communicator a call may return ncclInProgress, and has not enqueued its work
//   until that state ends.

#include <fmt/format.h>
#include <nccl.h>

#include <thread>

#include "cuda/gpu.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::ROWSTOW_GPU {
namespace {

void check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw EnvironmentError(fmt::format("{} failed: {}", call, ncclGetErrorString(result)),
                         "run with NCCL_DEBUG=WARN for the cause");
}

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(ncclComm_t communicator, bool owned, Timeout timeout)
      : communicator_(communicator), owned_(owned), timeout_(timeout) {
    await("starting NCCL");
    check_nccl(ncclCommUserRank(communicator, &rank_), "ncclCommUserRank");
    check_nccl(ncclCommCount(communicator, &world_size_), "ncclCommCount");
  }
  NcclCollectives(const NcclCollectives&) = delete;
  NcclCollectives& operator=(const NcclCollectives&) = delete;
  ~NcclCollectives() override {
    if (!owned_ || communicator_ == nullptr) return;
    try {
      complete(ncclCommFinalize(communicator_), "ncclCommFinalize");
      check_nccl(ncclCommDestroy(communicator_), "ncclCommDestroy");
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
    check();
    auto* queue = static_cast<cudaStream_t>(stream);
    ncclResult_t first_failure = ncclSuccess;
    const auto note = [&](ncclResult_t result) {
      if (first_failure == ncclSuccess && result != ncclInProgress) first_failure = result;
    };
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    for (const Message& message : sends) {
      note(ncclSend(message.data, message.bytes, ncclUint8, message.peer, communicator_, queue));
    }
    for (const Message& message : receives) {
      note(ncclRecv(message.data, message.bytes, ncclUint8, message.peer, communicator_, queue));
    }
    // The group is closed even after a failure, or the thread's later calls would join it.
    const ncclResult_t ended = ncclGroupEnd();
    complete(first_failure != ncclSuccess ? first_failure : ended, "an NCCL exchange");
  }

  void check() override { static_cast<void>(state("an NCCL exchange")); }

  void abort(const std::string& reason) noexcept override {
    if (communicator_ == nullptr) return;
    reason_ = reason;
    // Nothing is left to try if this fails.
    static_cast<void>(ncclCommAbort(communicator_));
    communicator_ = nullptr;
  }

 private:
  void require(ncclResult_t result, const char* call) {
    if (result == ncclSuccess || result == ncclInProgress) return;
    abort(fmt::format("{} failed: {}", call, ncclGetErrorString(result)));
    check_nccl(result, call);
  }

  ncclResult_t state(const char* call) {
    if (communicator_ == nullptr) throw EnvironmentError("NCCL was aborted: " + reason_);
    ncclResult_t state = ncclSuccess;
    require(ncclCommGetAsyncError(communicator_, &state), "ncclCommGetAsyncError");
    require(state, call);
    return state;
  }

  void await(const char* call) {
    const auto start = std::chrono::steady_clock::now();
    while (state(call) == ncclInProgress) {
      if (std::chrono::steady_clock::now() - start > timeout_) {
        abort(fmt::format("{} took more than {:g} s", call, timeout_.count()));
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
  int rank_ = 0, world_size_ = 1;
  std::string reason_;
};

}  // namespace

std::shared_ptr<Collectives> make_nccl(Collectives& bootstrap, Device& device) {
  ncclUniqueId id{};
  std::vector<Message> sends, receives;
  if (bootstrap.rank() == 0) {
    check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    for (int peer = 1; peer < bootstrap.world_size(); ++peer)
      sends.push_back({peer, &id, sizeof id});
  } else {
    receives.push_back({0, &id, sizeof id});
  }
  bootstrap.exchange_async(*make_cpu_device(1), nullptr, sends, receives);

  device.activate();
  // Non-blocking, so that a rank that never connects is a time-out and not a hang.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t communicator = nullptr;
  check_nccl(
      ncclCommInitRankConfig(&communicator, bootstrap.world_size(), id, bootstrap.rank(), &config),
      "ncclCommInitRankConfig");
  return std::make_shared<NcclCollectives>(communicator, true, bootstrap.timeout());
}

std::shared_ptr<Collectives> adopt_nccl(void* communicator, Timeout timeout) {
  if (communicator == nullptr) throw InputError("the NCCL communicator is null");
  return std::make_shared<NcclCollectives>(static_cast<ncclComm_t>(communicator), false, timeout);
}

}  // namespace rowstow::ROWSTOW_GPU
