#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

[[noreturn]] void refuse_nccl() {
  throw EnvironmentError("this build has no NCCL", "install CUDA and NCCL, and build again");
}

}  // namespace

std::string make_nccl_id() { refuse_nccl(); }
std::shared_ptr<Collectives> make_nccl_collectives(const std::string&, int, int, Device&, Timeout) {
  refuse_nccl();
}
std::shared_ptr<Collectives> make_nccl_collectives(Collectives&, Device&) { refuse_nccl(); }
std::shared_ptr<Collectives> adopt_nccl_communicator(void*, Timeout) { refuse_nccl(); }

}  // namespace rowstow
