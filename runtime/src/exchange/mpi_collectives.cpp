// What MPI asks of its callers, and how it is met:
// - Counts are ints, so a long message goes in parts.
// - Messages between two ranks with one tag and communicator match in the order of posting.
// - Receives are posted first and nothing blocks, so no order of ranks can deadlock.
// - A failure returns a code only under MPI_ERRORS_RETURN, which is set on a private communicator.
// - Threads may call it only as far as the granted level allows, which is checked.
// - MPI_Finalize waits for all ranks, so after a failure the job is aborted instead.

#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <thread>

#include "exchange/shared_library.hpp"
#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

constexpr Bytes kLongestPart = kGiB;
constexpr int kAbortStatus = 3;

const runtime::SharedLibrary& mpi_library() {
  // Global, because Open MPI's own plug-ins look for its symbols there.
  static const runtime::SharedLibrary library(
      ROWSTOW_MPI_SONAME, runtime::SharedLibrary::Symbols::kGlobal,
      "install the MPI that rowstow was built with and add its folder to LD_LIBRARY_PATH, or run "
      "without mpirun");
  return library;
}

#define MPI(name) ROWSTOW_LOADED(mpi_library(), MPI_##name)

// Open MPI's handles, such as MPI_COMM_WORLD, are the addresses of its variables.
#if defined(OMPI_PREDEFINED_GLOBAL)
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, name) \
  reinterpret_cast<type>(ROWSTOW_LOADED(mpi_library(), name))
#endif

void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI(Error_string)(code, text, &length);
  throw EnvironmentError(fmt::format("{} failed: {}", call, std::string_view(text, length)));
}

/// MPI's lifetime in this process, if the program does not manage it.
struct Session {
  Session() {
    int initialized = 0;
    check_mpi(MPI(Initialized)(&initialized), "MPI_Initialized");
    if (initialized != 0) return;
    int provided = 0;
    check_mpi(MPI(Init_thread)(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided),
              "MPI_Init_thread");
    owned = true;
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (!owned) return;
    std::fflush(nullptr);
    if (failed) MPI(Abort)(MPI_COMM_WORLD, kAbortStatus);
    MPI(Finalize)();
  }

  bool owned = false;
  std::atomic<bool> failed = false;
};

Session& session() {
  static Session instance;
  return instance;
}

/// Throws unless MPI runs, and this thread may call it.
void require_session() {
  session();
  int level = 0;
  int is_main = 0;
  check_mpi(MPI(Query_thread)(&level), "MPI_Query_thread");
  check_mpi(MPI(Is_thread_main)(&is_main), "MPI_Is_thread_main");
  if (level >= MPI_THREAD_SERIALIZED || is_main != 0) return;
  throw EnvironmentError(
      fmt::format("MPI granted only {}, and this is not the thread that initialised it",
                  level == MPI_THREAD_SINGLE ? "MPI_THREAD_SINGLE" : "MPI_THREAD_FUNNELED"),
      "call MPI_Init_thread with MPI_THREAD_SERIALIZED or more");
}

int rank_in(MPI_Comm communicator) {
  int rank = 0;
  check_mpi(MPI(Comm_rank)(communicator, &rank), "MPI_Comm_rank");
  return rank;
}

int size_of_group(MPI_Comm communicator) {
  int size = 0;
  check_mpi(MPI(Comm_size)(communicator, &size), "MPI_Comm_size");
  return size;
}

class MpiExchange final : public HostExchange {
 public:
  explicit MpiExchange(Timeout timeout) : rank_(rank_in(MPI_COMM_WORLD)) {
    check_mpi(MPI(Comm_idup)(MPI_COMM_WORLD, &communicator_, add_request(-1, -1)), "MPI_Comm_idup");
    await_requests(timeout);
    check_mpi(MPI(Comm_set_errhandler)(communicator_, MPI_ERRORS_RETURN),
              "MPI_Comm_set_errhandler");
  }
  MpiExchange(const MpiExchange&) = delete;
  MpiExchange& operator=(const MpiExchange&) = delete;
  ~MpiExchange() override {
    int finalized = 0;
    MPI(Finalized)(&finalized);
    if (finalized == 0 && !session().failed) MPI(Comm_free)(&communicator_);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                Timeout timeout) override {
    require_session();
    for_parts(receives, [&](void* data, int count, int peer) {
      return MPI(Irecv)(data, count, MPI_BYTE, peer, 0, communicator_, add_request(peer, count));
    });
    for_parts(sends, [&](void* data, int count, int peer) {
      return MPI(Isend)(data, count, MPI_BYTE, peer, 0, communicator_, add_request(peer, -1));
    });
    await_requests(timeout);
  }

  void abort() noexcept override { session().failed = true; }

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
    abort();
    throw EnvironmentError(reason, hint);
  }

  void await_requests(Timeout timeout) {
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t i = 0; i < requests_.size();) {
      int done = 0;
      MPI_Status status;
      const int code = MPI(Test)(&requests_[i], &done, &status);
      int bytes = -1;
      if (code == MPI_SUCCESS && done != 0 && expected_[i].bytes >= 0) {
        check_mpi(MPI(Get_count)(&status, MPI_BYTE, &bytes), "MPI_Get_count");
      }
      int kind = MPI_SUCCESS;
      MPI(Error_class)(code, &kind);
      if (kind == MPI_ERR_TRUNCATE ||
          (code == MPI_SUCCESS && done != 0 && bytes != expected_[i].bytes)) {
        fail(fmt::format("the messages of ranks {} and {} do not match", rank_, expected_[i].peer),
             "all ranks must make the same calls in the same order");
      }
      check_mpi(code, "MPI_Test");
      if (done != 0) {
        ++i;
      } else if (std::chrono::steady_clock::now() - start > timeout) {
        const int peer = expected_[i].peer;
        fail(fmt::format("rank {} waited {:g} s for {}", rank_, timeout.count(),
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

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_;
  std::vector<MPI_Request> requests_;
  std::vector<Expected> expected_;
};

}  // namespace

std::shared_ptr<Collectives> make_mpi_collectives(Timeout timeout) {
  require_session();
  return make_host_collectives("mpi", rank_in(MPI_COMM_WORLD), size_of_group(MPI_COMM_WORLD),
                               std::make_shared<MpiExchange>(timeout), timeout);
}

MpiHost mpi_host() {
  require_session();
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI(Comm_split_type)(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
            "MPI_Comm_split_type");
  MpiHost place{rank_in(host), size_of_group(host), rank_in(MPI_COMM_WORLD)};
  check_mpi(MPI(Bcast)(&place.leader, 1, MPI_INT, 0, host), "MPI_Bcast");
  check_mpi(MPI(Comm_free)(&host), "MPI_Comm_free");
  return place;
}

}  // namespace rowstow
