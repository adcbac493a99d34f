#include "cuda/gpu.hpp"

namespace rowstow {

std::shared_ptr<Collectives> make_nccl_collectives(Collectives& bootstrap, Device& device) {
  return gpu::make_nccl(bootstrap, device);
}

std::shared_ptr<Collectives> adopt_nccl_communicator(void* communicator, Timeout timeout) {
  return gpu::adopt_nccl(communicator, timeout);
}

}  // namespace rowstow
