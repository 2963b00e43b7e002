#pragma once

#include <map>
#include <vector>

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/kernel_table.h"
#include "backends/cpu/thread_pool.h"
#include "core/memory.h"

namespace farspan::cpu {

// What the op families of one back end share.
struct Machine {
  explicit Machine(const CpuOptions& options)
      : table(kernel_table(options.instruction_set)),
        products(options.arithmetic == Arithmetic::fixed16 ? table.fixed16 : table.float32),
        pool(options.threads) {}

  const ProductKernels& products_for(const Source& source) const {
    return source.exact ? table.float32 : products;
  }

  const KernelTable& table;
  const ProductKernels& products;
  ThreadPool pool;
  // The factors that balance inputs, and their inverses. Hundreds of experts share each.
  std::map<std::vector<float>, std::vector<float>> balances;
  Arena weights;  // one run of huge pages, in the order of packing
  Arena scratch;  // for the calling thread; empty between ops
};

}  // namespace farspan::cpu
