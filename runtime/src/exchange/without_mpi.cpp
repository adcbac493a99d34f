#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

[[noreturn]] void refuse() {
  throw EnvironmentError("this build has no MPI",
                         "install libopenmpi-dev and build again, or run without mpirun");
}

}  // namespace

std::shared_ptr<Collectives> make_mpi_collectives(Timeout) { refuse(); }
MpiHost mpi_host() { refuse(); }

}  // namespace rowstow
