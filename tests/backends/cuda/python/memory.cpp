// The memory and one stream of the simulator's GPU 0, which Python tests reach through ctypes.

#include "backends/cuda/runtime/runtime.h"

namespace runtime = farspan::cuda::runtime;

#pragma GCC visibility push(default)
extern "C" {

farspan::cuda::Stream simulated_stream() {
  static CUstream_st* const only = [] {
    const int earlier = runtime::select(0);
    runtime::OwnStream stream = runtime::make_stream();
    runtime::select(earlier);
    return stream.release();
  }();
  return only;
}

std::byte* simulated_allocate(int64_t bytes) { return runtime::allocate(runtime::Memory::device, bytes); }

void simulated_release(std::byte* data) { runtime::release(runtime::Memory::device, data); }

// In that stream, and waits for it.
void simulated_copy(void* to, const void* from, int64_t bytes) {
  runtime::copy(to, from, bytes, simulated_stream());
  runtime::wait(simulated_stream());
}
}
#pragma GCC visibility pop
