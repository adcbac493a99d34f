#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <string>

#include "cuda/gpu.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::gpu {
namespace {

/// Calls CUB twice, as it asks: for the size of its workspace, and with it.
template <class Call>
void with_workspace(ops::SortWorkspace workspace, const char* name, Call call) {
  std::size_t needed = 0;
  check(call(nullptr, needed), name);
  if (static_cast<Bytes>(needed) > workspace.bytes) {
    throw EnvironmentError(std::string(name) + " needs " + std::to_string(needed) +
                           " bytes of workspace, but the layout allows " +
                           std::to_string(workspace.bytes));
  }
  check(call(workspace.data, needed), name);
}

}  // namespace

void scan(const ops::Scan& op, cudaStream_t stream) {
  with_workspace(op.workspace, "cub::DeviceScan", [&](void* data, std::size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(data, bytes, op.lengths, op.offsets,
                                         static_cast<int>(op.count), stream);
  });
}

template <class Key>
int sort_pairs(const ops::Deduplicate& op, Key* const (&buffers)[2], cudaStream_t stream) {
  cub::DoubleBuffer<Key> keys(buffers[0], buffers[1]);
  cub::DoubleBuffer<std::uint32_t> positions(op.positions[0], op.positions[1]);
  with_workspace(op.workspace, "cub::DeviceRadixSort", [&](void* data, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(data, bytes, keys, positions,
                                           static_cast<int>(op.max_count), 0,
                                           ops::bit_width(op.no_key | 1), stream);
  });
  return keys.selector;
}

template <class Key>
void count_heads(SortedKeys<Key> sorted, std::uint32_t* earlier, ops::SortWorkspace workspace,
                 cudaStream_t stream) {
  const auto heads = thrust::make_transform_iterator(thrust::make_counting_iterator(0), sorted);
  with_workspace(workspace, "cub::DeviceScan", [&](void* data, std::size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(data, bytes, heads, earlier,
                                         static_cast<int>(sorted.count), stream);
  });
}

ROWSTOW_FOR_KEYS(std::uint32_t);
ROWSTOW_FOR_KEYS(std::uint64_t);

}  // namespace rowstow::gpu
