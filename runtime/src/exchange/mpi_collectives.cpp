// What MPI asks of its callers, and how it is met:
// - Counts are ints, so a long message goes in parts.
// - Messages between two ranks with one tag and communicator match in the order of posting.
// - Receives are posted first and nothing blocks, so no order of ranks can deadlock.
// - A failure returns a code only under MPI_ERRORS_RETURN, which is set on a private communicator.
// - MPI_Finalize waits for all ranks, so after a failure the job is aborted instead.

#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <thread>

#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

constexpr Bytes kLongestPart = kGiB;
constexpr int kAbortStatus = 3;

void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(code, text, &length);
  throw EnvironmentError(fmt::format("{} failed: {}", call, std::string_view(text, length)));
}

/// MPI's lifetime in this process, if the program does not manage it.
struct Session {
  Session() {
    int initialized = 0;
    check_mpi(MPI_Initialized(&initialized), "MPI_Initialized");
    if (initialized != 0) return;
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided),
              "MPI_Init_thread");
    owned = true;
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (!owned) return;
    std::fflush(nullptr);
    if (failed) MPI_Abort(MPI_COMM_WORLD, kAbortStatus);
    MPI_Finalize();
  }

  bool owned = false;
  std::atomic<bool> failed = false;
};

Session& session() {
  static Session instance;
  return instance;
}

class MpiCollectives final : public Collectives {
 public:
  explicit MpiCollectives(Timeout timeout) : timeout_(timeout) {
    session();
    check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &world_size_), "MPI_Comm_size");
    check_mpi(MPI_Comm_idup(MPI_COMM_WORLD, &communicator_, add_request(-1, -1)), "MPI_Comm_idup");
    await_requests();
    check_mpi(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  }
  MpiCollectives(const MpiCollectives&) = delete;
  MpiCollectives& operator=(const MpiCollectives&) = delete;
  ~MpiCollectives() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0 && failure_.empty()) MPI_Comm_free(&communicator_);
  }

  std::string name() const override { return "mpi"; }
  int rank() const override { return rank_; }
  int world_size() const override { return world_size_; }
  Timeout timeout() const override { return timeout_; }

  void exchange_async(Device& device, Stream, std::span<const Message> sends,
                      std::span<const Message> receives) override {
    if (!device.is_host()) {
      throw InputError("MPI carries host memory only", "on GPUs, use make_nccl_collectives");
    }
    check();
    for_parts(receives, [&](void* data, int count, int peer) {
      return MPI_Irecv(data, count, MPI_BYTE, peer, 0, communicator_, add_request(peer, count));
    });
    for_parts(sends, [&](void* data, int count, int peer) {
      return MPI_Isend(data, count, MPI_BYTE, peer, 0, communicator_, add_request(peer, -1));
    });
    await_requests();
  }

  void check() override {
    if (!failure_.empty()) throw EnvironmentError(failure_);
  }

  void abort(const std::string& reason) noexcept override {
    if (failure_.empty()) failure_ = reason;
    session().failed = true;
  }

 private:
  struct Expected {
    int peer;
    /// -1 unless it is a receive.
    int bytes;
  };

  MPI_Request* add_request(int peer, int bytes) {
    expected_.push_back({peer, bytes});
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  template <class Post>
  void for_parts(std::span<const Message> messages, Post post) {
    for (const Message& message : messages) {
      for (Bytes done = 0; done < message.bytes; done += kLongestPart) {
        const auto count = static_cast<int>(std::min(kLongestPart, message.bytes - done));
        check_mpi(post(static_cast<std::byte*>(message.data) + done, count, message.peer),
                  "posting an MPI message");
      }
    }
  }

  [[noreturn]] void fail(const std::string& reason, const char* hint) {
    abort(reason);
    throw EnvironmentError(reason, hint);
  }

  void await_requests() {
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t i = 0; i < requests_.size();) {
      int done = 0;
      MPI_Status status;
      const int code = MPI_Test(&requests_[i], &done, &status);
      int bytes = -1;
      if (code == MPI_SUCCESS && done != 0 && expected_[i].bytes >= 0) {
        check_mpi(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
      }
      int kind = MPI_SUCCESS;
      MPI_Error_class(code, &kind);
      if (kind == MPI_ERR_TRUNCATE ||
          (code == MPI_SUCCESS && done != 0 && bytes != expected_[i].bytes)) {
        fail(fmt::format("the messages of ranks {} and {} do not match", rank_, expected_[i].peer),
             "all ranks must make the same calls in the same order");
      }
      check_mpi(code, "MPI_Test");
      if (done != 0) {
        ++i;
      } else if (std::chrono::steady_clock::now() - start > timeout_) {
        const int peer = expected_[i].peer;
        fail(fmt::format("rank {} waited {:g} s for {}", rank_, timeout_.count(),
                         peer < 0 ? "the other ranks" : fmt::format("rank {}", peer)),
             "a rank has died or hangs; look at each rank's output");
      } else {
        // Lets ranks that share a core take turns.
        std::this_thread::yield();
      }
    }
    requests_.clear();
    expected_.clear();
  }

  Timeout timeout_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0, world_size_ = 1;
  std::vector<MPI_Request> requests_;
  std::vector<Expected> expected_;
  std::string failure_;
};

}  // namespace

std::shared_ptr<Collectives> make_mpi_collectives(Timeout timeout) {
  return std::make_shared<MpiCollectives>(timeout);
}

MpiHost mpi_host() {
  session();
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
            "MPI_Comm_split_type");
  MpiHost place;
  check_mpi(MPI_Comm_rank(host, &place.rank), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(host, &place.ranks), "MPI_Comm_size");
  check_mpi(MPI_Comm_free(&host), "MPI_Comm_free");
  return place;
}

}  // namespace rowstow
