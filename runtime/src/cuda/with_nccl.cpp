#include "cuda/gpu.hpp"

namespace rowstow {

std::string make_nccl_id() { return gpu::make_nccl_id(); }

std::shared_ptr<Collectives> make_nccl_collectives(const std::string& id, int rank, int world_size,
                                                   Device& device, Timeout timeout) {
  return gpu::make_nccl(id, rank, world_size, device, timeout);
}

std::shared_ptr<Collectives> make_nccl_collectives(Collectives& bootstrap, Device& device) {
  return gpu::make_nccl(bootstrap, device);
}

std::shared_ptr<Collectives> adopt_nccl_communicator(void* communicator, Timeout timeout) {
  return gpu::adopt_nccl(communicator, timeout);
}

}  // namespace rowstow
