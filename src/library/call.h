#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "core/function_ref.h"
#include "core/memory.h"
#include "farspan/kernels.h"
#include "ops/backend.h"

namespace farspan::library {

// What calls share.
struct Context {
  explicit Context(const KernelOptions& options);

  int threads;
  std::unique_ptr<Backend> backend;
  Arena memory;
  std::mutex mutex;
};

// One call's turn with the context.
class Call {
 public:
  explicit Call(Context& context)
      : backend(*context.backend),
        memory(context.memory),
        least_run_(4 * int64_t{context.threads}),
        lock_(context.mutex),
        scope_(context.memory) {}

  // A dense f32 copy of a tensor of at most three axes.
  Tensor widened(const Tensor& x) const;
  // Calls body(begin, end) on runs of tokens, so that scratch memory does not grow with their number.
  void for_each_run(int64_t tokens, int64_t values_per_token, FunctionRef<void(int64_t, int64_t)> body) const;

  Backend& backend;
  Arena& memory;

 private:
  int64_t least_run_;  // each thread needs tokens of its own
  std::scoped_lock<std::mutex> lock_;
  Arena::Scope scope_;
};

}  // namespace farspan::library

struct farspan::Kernels::Impl : library::Context {
  using Context::Context;
};
