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

// CUB.

void scan(const ops::Scan& op, cudaStream_t stream);
/// A stable sort of `op.max_count` keys and positions. Returns which of the two buffers holds them.
int sort_pairs(const ops::Deduplicate& op, int key_bits, cudaStream_t stream);

}  // namespace rowstow::ROWSTOW_GPU
