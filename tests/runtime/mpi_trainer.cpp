// usage: mpi_trainer single|funneled|serialized main|thread
// Under mpirun: starts MPI itself at that level, and then has the runtime use it from that thread.

#include <mpi.h>

#include <array>
#include <future>
#include <iostream>
#include <map>
#include <string>

#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/error.hpp"

using namespace rowstow;

namespace {

/// Each rank passes its number to the next.
int pass_ranks_on() {
  try {
    const std::shared_ptr<Collectives> mpi = make_mpi_collectives(Timeout(60));
    int own = 0;
    int received = -1;
    MPI_Comm_rank(MPI_COMM_WORLD, &own);
    const int ranks = mpi->world_size();
    mpi->exchange_async(*make_cpu_device(1), nullptr,
                        std::array{Message{(own + 1) % ranks, &own, sizeof own}},
                        std::array{Message{(own + ranks - 1) % ranks, &received, sizeof own}});
    std::cout << "rank " + std::to_string(own) + " received " + std::to_string(received) + '\n';
    return 0;
  } catch (const Error& error) {
    std::cerr << std::string("error: ") + error.what() + '\n';
    return 1;
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::map<std::string, int> levels{{"single", MPI_THREAD_SINGLE},
                                          {"funneled", MPI_THREAD_FUNNELED},
                                          {"serialized", MPI_THREAD_SERIALIZED}};
  const std::string caller = argv[2];
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, levels.at(argv[1]), &granted);
  const int status =
      caller == "main" ? pass_ranks_on() : std::async(std::launch::async, pass_ranks_on).get();
  MPI_Finalize();
  return status;
}
