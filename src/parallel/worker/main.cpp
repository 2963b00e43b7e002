// One rank of an engine. The library starts these by itself; docs/parallel.md says how.

#include <cstdio>
#include <cstdlib>
#include <exception>

#include "parallel/ranks/worker.h"
#include "parallel/worker/mpi_collectives.h"

#ifdef __SANITIZE_ADDRESS__
// MPI keeps much of what it allocates, and mpirun passes farspan-loopback.so on.
extern "C" const char* __asan_default_options() { return "detect_leaks=0:verify_asan_link_order=0"; }
#endif

int main(int argc, char** argv) {
  if (argc != 2 || argv[1][0] == '-') {
    std::fputs("farspan-worker is one rank of an engine. Set tensor_parallel_size, and Farspan starts it.\n",
               stderr);
    return 2;
  }
  const auto collectives = farspan::join_mpi();
  try {
    farspan::run_worker(*collectives, argv[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "farspan-worker: %s\n", error.what());
    std::_Exit(1);  // Finalising MPI would wait for the other ranks.
  }
}
