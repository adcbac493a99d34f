#pragma once

// The `cuda` device is compiled twice, each time into a namespace of its own: by nvcc, and for the
// tests against an emulator's <cuda_runtime.h>, <nccl.h>, "libraries.hpp" and "warp.cuh".

#include <cuda_runtime.h>

#include <memory>

#include "cuda/found_gpus.hpp"
#include "ops/operation.hpp"
#include "rowstow/runtime/collectives.hpp"

#if !defined(ROWSTOW_GPU)
#define ROWSTOW_GPU gpu
#endif

namespace rowstow::ROWSTOW_GPU {

runtime::FoundGpus find_gpus();
std::shared_ptr<Device> make_device(int index);

std::string make_nccl_id();
std::shared_ptr<Collectives> make_nccl(const std::string& id, int rank, int world_size,
                                       Device& device, Timeout timeout);
std::shared_ptr<Collectives> make_nccl(Collectives& bootstrap, Device& device);
std::shared_ptr<Collectives> adopt_nccl(void* communicator, Timeout timeout);

/// Throws EnvironmentError unless the call succeeded.
void check(cudaError_t status, const char* call);
/// For a failure that is not reported: keeps it from being blamed on a later launch.
void forget(cudaError_t status);

struct Queue {
  cudaStream_t stream;
  int multiprocessors;
};
void launch(const ops::Operation& operation, Queue queue);

/// A de-duplication's keys, in 32 bits where they fit.
template <class Key>
struct SortedKeys {
  const Key* keys;
  std::int64_t count;
  Key no_key;

  ROWSTOW_HOST_DEVICE Key at(std::int64_t i) const { return i < count ? keys[i] : no_key; }
  /// 1 for the first of each key.
  ROWSTOW_HOST_DEVICE std::uint32_t operator()(std::int64_t i) const {
    return i == 0 || at(i) != keys[i - 1];
  }
};

// CUB. The templates exist for keys of 32 and 64 bits.

void scan(const ops::Scan& op, cudaStream_t stream);
/// A stable sort of `op.max_count` of the first `keys` and of `op.positions`. Returns which of the
/// two buffers holds them.
template <class Key>
int sort_pairs(const ops::Deduplicate& op, Key* const (&keys)[2], cudaStream_t stream);
/// For each position: how many keys begin before it.
template <class Key>
void count_heads(SortedKeys<Key> sorted, std::uint32_t* earlier, ops::SortWorkspace workspace,
                 cudaStream_t stream);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define ROWSTOW_FOR_KEYS(Key)                                                       \
  template int sort_pairs(const ops::Deduplicate&, Key* const(&)[2], cudaStream_t); \
  template void count_heads(SortedKeys<Key>, std::uint32_t*, ops::SortWorkspace, cudaStream_t)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace rowstow::ROWSTOW_GPU
