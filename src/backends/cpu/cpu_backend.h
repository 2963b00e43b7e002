#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace farspan {

// What the products of linear layers and attention are computed in.
enum class Arithmetic : uint8_t { fixed16, float32 };

struct CpuOptions {
  Arithmetic arithmetic = Arithmetic::fixed16;
  int threads = 1;
  std::string instruction_set{};  // empty: the fastest that this processor runs
  // Pack weights once, taking 2 bytes a value (4 in float32), or tile by tile from the checkpoint at each
  // use, taking none. The bits are the same.
  bool pack_at_load = true;
};

// Of "avx512", "avx2", "neon" and "baseline", those that this processor runs, fastest first.
std::vector<std::string> supported_instruction_sets();

// Refuses an instruction set that is unknown or absent.
std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options);

}  // namespace farspan
