#include <cstdlib>

#include "rowstow/runtime/collectives.hpp"

namespace rowstow {

std::optional<int> mpi_launch_rank() {
  // Open MPI's, any PMIx launcher's, and MPICH's.
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (const char* rank = std::getenv(name)) return std::atoi(rank);
  }
  return std::nullopt;
}

}  // namespace rowstow
