// Sends each call to the context of its device.

#include "farspan/kernels.h"

#include <map>
#include <mutex>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/reference/reference_backend.h"
#include "core/error.h"
#include "farspan/system.h"
#include "library/functions.h"

namespace farspan {

using library::Call;
using library::Context;

class Kernels::Impl {
 public:
  Impl(const KernelOptions& options, const SystemInfo& system)
      : threads(options.threads.value_or(system.threads)), cpu_(host_backend(threads, system), threads) {}

  void run(const std::optional<CudaStream>& stream, FunctionRef<void(const Call&)> body) {
    if (!stream) return Call::run(cpu_, nullptr, body);
    // A replay would take its ranges and tables from buffers that later calls have overwritten.
    require(!cuda_is_capturing(stream->gpu, stream->handle),
            "the stream is being captured, but a CUDA graph cannot hold these kernels: their lengths and "
            "tables are checked on the host");
    Call::run(context_of(stream->gpu), stream->handle, body);
  }

  const int threads;

 private:
  static std::unique_ptr<Backend> host_backend(int threads, const SystemInfo& system) {
    constexpr int kMaxThreads = 1024;
    require(threads >= 1 && threads <= kMaxThreads, "threads: expected 1 to {}, got {}", kMaxThreads,
            threads);
    if (system.instruction_set == "reference") return make_reference_backend();
    return make_cpu_backend({.threads = threads, .instruction_set = system.instruction_set});
  }

  Context& context_of(int gpu) {
    const std::scoped_lock lock(mutex_);
    if (!gpus_.contains(gpu)) gpus_.try_emplace(gpu, make_cuda_backend({.gpu = gpu}), gpu);
    return gpus_.at(gpu);
  }

  Context cpu_;
  std::mutex mutex_;
  std::map<int, Context> gpus_;
};

Kernels::Kernels(const KernelOptions& options) : impl_(std::make_unique<Impl>(options, system_info())) {}
Kernels::~Kernels() = default;

int Kernels::threads() const { return impl_->threads; }

void Kernels::paged_attention(const PagedAttentionArguments& arguments, const AttentionResult& result,
                              const std::optional<CudaStream>& stream) {
  impl_->run(stream, [&](const Call& call) { library::paged_attention(call, arguments, result); });
}

void Kernels::mla_attention(const MlaAttentionArguments& arguments, const AttentionResult& result,
                            const std::optional<CudaStream>& stream) {
  impl_->run(stream, [&](const Call& call) { library::mla_attention(call, arguments, result); });
}

void Kernels::compressed_attention(const CompressedAttentionArguments& arguments,
                                   const AttentionResult& result, const std::optional<CudaStream>& stream) {
  impl_->run(stream, [&](const Call& call) { library::compressed_attention(call, arguments, result); });
}

void Kernels::merge(std::span<const AttentionResult> parts, const AttentionResult& result, const Tensor& sink,
                    const std::optional<CudaStream>& stream) {
  impl_->run(stream, [&](const Call& call) { library::merge(call, parts, result, sink); });
}

void Kernels::index_topk(const IndexTopkArguments& arguments, const Tensor& out,
                         const std::optional<CudaStream>& stream) {
  impl_->run(stream, [&](const Call& call) { library::index_topk(call, arguments, out); });
}

void Kernels::write_rows(const PagedRows& pages, const PagedBatch& batch, const Tensor& rows,
                         const std::optional<CudaStream>& stream) {
  impl_->run(stream, [&](const Call& call) { library::write_rows(call, pages, batch, rows); });
}

void Kernels::gather(const PagedRows& pages, const Tensor& block_table, const Tensor& indices,
                     const Tensor& out, const std::optional<CudaStream>& stream) {
  impl_->run(stream, [&](const Call& call) { library::gather(call, pages, block_table, indices, out); });
}

}  // namespace farspan
