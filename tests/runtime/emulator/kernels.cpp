// The kernels' own source, and the standard library's twins of CUB's scan and sort.

#include "cuda/kernels.cu"  // NOLINT(bugprone-suspicious-include)

#include <array>
#include <cstring>
#include <tuple>
#include <utility>
#include <vector>

#include "scheduler.hpp"

namespace rowstow::emulated {

namespace {

void enqueue_twin(cudaStream_t stream, int sorted_bits, std::function<void()> work) {
  const Scheduler::Access machine;
  if (Tracer* tracer = machine->settings.tracer) tracer->launch("CUB", true, sorted_bits);
  machine->enqueue(stream, {.work = std::move(work)});
}

}  // namespace

void scan(const ops::Scan& op, cudaStream_t stream) {
  const auto work = [=] {
    std::memset(op.workspace.data, 0xFF, 256);
    uint32_t sum = 0;
    for (int64_t i = 0; i < op.count; ++i) sum += std::exchange(op.offsets[i] = op.lengths[i], sum);
  };
  enqueue_twin(stream, 0, work);
}

template <class Key>
int sort_pairs(const ops::Deduplicate& op, Key* const (&buffers)[2], cudaStream_t stream) {
  const std::array keys{buffers[0], buffers[1]};
  const int key_bits = ops::bit_width(op.no_key | 1);
  // CUB ends in either buffer, and leaves rubbish in the other.
  const int side = static_cast<int>(op.max_count % 2);
  const auto work = [=] {
    std::vector<std::pair<Key, uint32_t>> pairs(op.max_count);
    for (int64_t i = 0; i < op.max_count; ++i) pairs[i] = {keys[0][i], op.positions[0][i]};
    const uint64_t mask = (uint64_t{1} << key_bits) - 1;
    std::ranges::stable_sort(pairs, {}, [&](const auto& pair) { return pair.first & mask; });
    for (int64_t i = 0; i < op.max_count; ++i) {
      std::tie(keys[side][i], op.positions[side][i]) = pairs[i];
      keys[1 - side][i] = op.positions[1 - side][i] = ~0U;
    }
    std::memset(op.workspace.data, 0xFF, 256);
  };
  enqueue_twin(stream, key_bits, work);
  return side;
}

template <class Key>
void count_heads(SortedKeys<Key> sorted, uint32_t* earlier, ops::SortWorkspace workspace,
                 cudaStream_t stream) {
  enqueue_twin(stream, 0, [=] {
    std::memset(workspace.data, 0xFF, 256);
    uint32_t heads = 0;
    for (int64_t i = 0; i < sorted.count; ++i) earlier[i] = std::exchange(heads, heads + sorted(i));
  });
}

}  // namespace rowstow::emulated
