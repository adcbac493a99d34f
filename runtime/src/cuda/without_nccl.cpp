#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {

std::shared_ptr<Collectives> make_nccl_collectives(Collectives&, Device&) {
  return adopt_nccl_communicator(nullptr);
}

std::shared_ptr<Collectives> adopt_nccl_communicator(void*, Timeout) {
  throw EnvironmentError("this build has no NCCL", "install CUDA and NCCL, and build again");
}

}  // namespace rowstow
