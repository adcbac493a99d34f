// Turns the operations into kernels.

#include "cuda/cache.cuh"
#include "cuda/input.cuh"
#include "cuda/lookup.cuh"
#include "cuda/runs.cuh"
#include "cuda/update.cuh"

namespace rowstow::ROWSTOW_GPU {

void launch(const ops::Operation& operation, Queue queue) {
  std::visit([&](const auto& op) { run(op, queue); }, operation.value);
}

}  // namespace rowstow::ROWSTOW_GPU
