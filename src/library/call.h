#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "backends/cuda/cuda_backend.h"
#include "core/function_ref.h"
#include "farspan/kernels.h"
#include "ops/backend.h"
#include "platform/memory.h"

namespace farspan::library {

// The back end and scratch memory of one device: the CPU or a GPU. Calls take turns with it.
struct Context {
  Context(std::unique_ptr<Backend> host_backend, int threads);
  Context(std::unique_ptr<CudaBackend> cuda_backend, int gpu_index);

  CudaBackend* cuda = nullptr;  // the back end, if it is a GPU's
  int gpu = -1;
  std::unique_ptr<Backend> backend;
  int64_t chunk_values;          // the floats of scratch memory that a chunk of tokens may take
  int64_t min_chunk_tokens = 1;  // a chunk may have this many tokens even if they exceed `chunk_values`
  Arena host_memory;
  std::optional<Arena> gpu_memory;
  std::mutex mutex;
};

// One kernel call, which holds its context's lock. Floats lie where the back end reads them. Integers are
// checked on the host, and may lie on either side.
class Call {
 public:
  // `stream` is a cudaStream_t.
  static void run(Context& context, void* stream, FunctionRef<void(const Call&)> body);

  // Checks that a tensor lies where the back end can read it, unless it is absent or empty.
  void check_device(std::string_view name, const PagedRows& argument) const;
  // Whether a tensor is in GPU memory. Refuses one that the call's GPU cannot read either.
  bool is_on_gpu(std::string_view name, const Tensor& tensor) const;

  // Returns `integers`, of one or two axes, as i32 with a contiguous last axis on the same device. It copies
  // if need be, and clamps values to that range.
  Tensor as_int32(std::string_view name, const Tensor& integers) const;
  // Does as as_int32, but into host memory. It waits for the stream if they lie on the GPU.
  Tensor read_int32(std::string_view name, const Tensor& integers) const;
  // Reads one element as the caller gave it, for an error message.
  int64_t integer_at(const Tensor& integers, int64_t row, int64_t column) const;
  // Points results of as_int32, and slices of them, at memory that the back end reads. Some may be absent.
  void to_device(std::initializer_list<Tensor*> tensors) const;

  // A dense f32 copy of a tensor of at most three axes.
  Tensor as_float32(const Tensor& x) const;
  // Calls body(begin, end) on chunks of tokens, so that scratch memory does not grow with their number.
  void for_each_chunk(int64_t tokens, int64_t values_per_token,
                      FunctionRef<void(int64_t, int64_t)> body) const;

  Backend& backend;
  CudaBackend* const cuda;  // null on the CPU
  Arena& memory;            // the back end's
  Arena& host_memory;       // the same arena as `memory` if the back end is the CPU's

 private:
  explicit Call(Context& context);

  std::optional<int> gpu_holding(const Tensor& tensor) const;

  const Context& context_;
  Arena::Scope scope_;
  Arena::Scope host_scope_;
};

}  // namespace farspan::library
