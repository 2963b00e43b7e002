#include "library/call.h"

#include <algorithm>

#include "backends/cpu/cpu_backend.h"
#include "backends/reference/reference_backend.h"
#include "core/error.h"
#include "core/numbers.h"
#include "farspan/system.h"
#include "library/arguments.h"

namespace farspan {
namespace library {
namespace {

constexpr int64_t kRunValues = int64_t{4} << 20;
constexpr int kMostThreads = 1024;

}  // namespace

Context::Context(const KernelOptions& options) {
  const SystemInfo system = system_info();
  threads = options.threads.value_or(system.threads);
  require(threads >= 1 && threads <= kMostThreads, "threads: expected 1 to {}, got {}", kMostThreads,
          threads);
  backend = system.instruction_set == "reference"
                ? make_reference_backend()
                : make_cpu_backend({.threads = threads, .instruction_set = system.instruction_set});
}

Tensor Call::widened(const Tensor& x) const {
  const auto by_head = [](Tensor tensor) {
    while (tensor.rank() < 3) tensor = with_axis(tensor, tensor.rank() - 1);
    return tensor;
  };
  const Tensor out = memory.tensor(x.shape);
  backend.convert(by_head(x), by_head(out));
  return out;
}

void Call::for_each_run(int64_t tokens, int64_t values_per_token,
                        FunctionRef<void(int64_t, int64_t)> body) const {
  const int64_t longest = std::max(kRunValues / std::max<int64_t>(values_per_token, 1), least_run_);
  const int64_t runs = ceil_div(tokens, longest);
  for (int64_t run = 0; run < runs; ++run) {
    const Arena::Scope scope(memory);
    body(tokens * run / runs, tokens * (run + 1) / runs);
  }
}

}  // namespace library

Kernels::Kernels(const KernelOptions& options) : impl_(std::make_unique<Impl>(options)) {}
Kernels::~Kernels() = default;

int Kernels::threads() const { return impl_->threads; }

}  // namespace farspan
