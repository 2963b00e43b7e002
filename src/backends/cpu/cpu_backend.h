#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ops/backend.h"

namespace farspan {

// What the products of linear layers and attention are computed in. With float32, no matrix is rounded.
enum class Arithmetic : uint8_t { fixed16, float32 };

// When matrices are packed into the kernels' layout. One that is packed once stays in memory. The others are
// read from the checkpoint at each use, as quantised ones always are. The results have the same bits.
enum class Packing : uint8_t {
  at_load,
  at_first_use,  // but routed experts at each use
  at_each_use,
};

struct CpuOptions {
  Arithmetic arithmetic = Arithmetic::fixed16;
  int threads = 1;
  std::string instruction_set{};  // empty: the fastest that this processor runs
  Packing packing = Packing::at_load;
};

// Of "avx512zen", "avx512", "avx512bw", "avxvnni", "avx2", "neoni8mm", "neondot", "neon" and "baseline",
// those that this processor runs, fastest first.
std::vector<std::string> supported_instruction_sets();
// Returns one name for all the instruction sets that give the same bits as this one.
std::string rounding_of(std::string_view instruction_set);

// Pages lie alike on every instruction set.
PageRules cpu_page_rules();

// Refuses an instruction set that is unknown or absent.
std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options);

}  // namespace farspan
