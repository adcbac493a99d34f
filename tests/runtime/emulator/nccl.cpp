// A stand-in for NCCL that moves the bytes. The k-th send to a rank meets that rank's k-th receive;
// unequal counts are an asynchronous error. A group holds its stream until all of it is done, so
// ranks that disagree on the order hang until they are aborted, as they would on GPUs. A
// non-blocking communicator enqueues nothing until it has been polled twice.

#include "nccl.h"

#include <cstring>
#include <utility>

#include "scheduler.hpp"

namespace emulator {
namespace {

using Access = Scheduler::Access;

struct Transfer {
  const void* from = nullptr;
  std::size_t sent = 0, expected = 0;
  bool cancelled = false;
  std::shared_ptr<Signal> posted = std::make_shared<Signal>(), taken = std::make_shared<Signal>();
};

struct Clique {
  /// By sender and receiver: the transfers that only one of them has asked for.
  struct Channel {
    std::deque<std::shared_ptr<Transfer>> sends, receives;
  };
  std::map<std::pair<int, int>, Channel> channels;
  bool broken = false;
};

struct Call {
  Communicator* communicator;
  cudaStream_t stream;
  void* data;
  std::size_t count;
  int peer;
  bool send;
};

thread_local std::vector<Call> group;
thread_local bool grouping = false;
std::map<int, std::weak_ptr<Clique>> cliques;
int last_id = 0;

}  // namespace

struct Communicator {
  std::shared_ptr<Clique> clique;
  int rank, ranks;
  bool blocking;
  int device = current_device();
  int polls_left = 0;
  std::vector<Call> pending;
  std::vector<std::shared_ptr<Transfer>> transfers;

  ncclResult_t begin(Access& machine) {
    if (!blocking) polls_left = 2;
    if (blocking) enqueue(machine);
    return blocking ? ncclSuccess : ncclInProgress;
  }

  std::shared_ptr<Transfer> meet(const Call& call) {
    auto& channel =
        clique->channels[call.send ? std::pair(rank, call.peer) : std::pair(call.peer, rank)];
    auto& theirs = call.send ? channel.receives : channel.sends;
    const bool second = !theirs.empty();
    auto transfer = second ? theirs.front() : std::make_shared<Transfer>();
    second ? theirs.pop_front()
           : (call.send ? channel.sends : channel.receives).push_back(transfer);
    (call.send ? transfer->sent : transfer->expected) = call.count;
    if (call.send) transfer->from = call.data;
    if (second && transfer->sent != transfer->expected) clique->broken = transfer->cancelled = true;
    return transfers.emplace_back(transfer);
  }

  void enqueue(Access& machine) {
    std::erase_if(transfers, [](const auto& transfer) { return transfer->taken->fired; });
    std::vector<Task> receives, completions;
    for (const Call& call : pending) {
      const std::shared_ptr<Transfer> transfer = meet(call);
      if (call.send) {
        machine->enqueue(call.stream, {.fires = transfer->posted});
        completions.push_back({.awaited = transfer->taken});
        continue;
      }
      const auto copy = [transfer, to = call.data] {
        if (!transfer->cancelled) std::memcpy(to, transfer->from, transfer->sent);
      };
      receives.push_back({.awaited = transfer->posted, .work = copy, .fires = transfer->taken});
    }
    for (Task& task : receives) machine->enqueue(pending[0].stream, std::move(task));
    for (Task& task : completions) machine->enqueue(pending[0].stream, std::move(task));
    pending.clear();
  }
};

const char* ncclGetErrorString(ncclResult_t) { return "invalid usage"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Access machine;
  id->number = ++last_id;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Access machine;
  if (id.number < 1 || id.number > last_id) return ncclInvalidUsage;
  std::shared_ptr<Clique> clique = cliques[id.number].lock();
  if (!clique) cliques[id.number] = clique = std::make_shared<Clique>();
  *communicator = new Communicator{clique, rank, ranks, config->blocking != 0};
  return (*communicator)->begin(machine);
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
  *rank = communicator->rank;
  return communicator->polls_left > 0 ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* ranks) {
  *ranks = communicator->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t communicator, int* device) {
  *device = communicator->device;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  Access machine;
  if (communicator->polls_left > 0 && --communicator->polls_left == 0)
    communicator->enqueue(machine);
  *state = communicator->clique->broken   ? ncclInvalidUsage
           : communicator->polls_left > 0 ? ncclInProgress
                                          : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  Access machine;
  return communicator->begin(machine);
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  const Access machine;
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  const Access machine;
  // The ranks that were part of an unfinished transfer hear of it as an error.
  for (const auto& transfer : communicator->transfers) {
    if (transfer->taken->fired) continue;
    transfer->cancelled = true;
    machine->fire(*transfer->posted);
    machine->fire(*transfer->taken);
    communicator->clique->broken = true;
  }
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  return std::exchange(grouping, true) ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Access machine;
  if (!std::exchange(grouping, false)) return ncclInvalidUsage;
  if (group.empty()) return ncclSuccess;
  Communicator* communicator = group[0].communicator;
  communicator->pending = std::exchange(group, {});
  return communicator->begin(machine);
}

namespace {

ncclResult_t add_to_group(const Call& call) {
  const Access machine;
  const bool alike = group.empty() ||
                     (group[0].communicator == call.communicator && group[0].stream == call.stream);
  if (!grouping || !alike || call.communicator->polls_left > 0 || call.peer < 0 ||
      call.peer >= call.communicator->ranks) {
    return ncclInvalidUsage;
  }
  group.push_back(call);
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return add_to_group({communicator, stream, const_cast<void*>(data), count, peer, true});
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return add_to_group({communicator, stream, data, count, peer, false});
}

}  // namespace emulator
