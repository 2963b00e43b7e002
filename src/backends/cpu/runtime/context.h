#pragma once

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/runtime/kernel_table.h"
#include "backends/cpu/runtime/thread_pool.h"
#include "platform/memory.h"

namespace farspan::cpu {

// The rows of a prefill outgrow the second-level cache, and lie too far apart for the processor to foresee.
inline void prefetch(const float* row, int64_t width) { prefetch_lines(row, width * int64_t{sizeof(float)}); }

constexpr int bits_of(CacheFormat format) { return std::array{32, 16, 12, 8}[static_cast<size_t>(format)]; }

// What the op families of one back end share.
struct Context {
  explicit Context(const CpuOptions& options)
      : table(kernel_table(options.instruction_set)),
        products(table.of_bits(options.arithmetic == Arithmetic::fixed16 ? 16 : 32)),
        pool(options.threads) {}

  const ProductKernels& of_weights(WeightFormat format) const {
    return products.bits == 32 || is_coded(format) ? products : table.of_bits(format_info(format).bits);
  }
  const ProductKernels& of_pages(CacheFormat format) const {
    return format_info(format).packs ? table.of_bits(bits_of(format)) : products;
  }
  const ProductKernels& products_for(const Source& source) const {
    if (const auto* packed = std::get_if<PackedPages>(&source.pages)) return of_pages(packed->format);
    return source.exact ? table.of_bits(32) : products;
  }
  // One head's part of a track's balance. Null if there is none, or nothing is rounded.
  const float* balance_of(const Tensor& balance, int64_t head) const {
    return balance && products.bits < 32 ? balance.at<float>(head) : nullptr;
  }

  const KernelTable& table;
  const ProductKernels& products;  // for row pages and quantised weights
  ThreadPool pool;
  Arena weights;  // one run of huge pages, in the order of packing
  Arena scratch;  // for the calling thread; empty between ops
};

}  // namespace farspan::cpu
