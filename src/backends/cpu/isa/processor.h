#pragma once

// A sanitizer takes minutes over each instruction set, so its builds leave out the derived tables.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define FARSPAN_SANITIZED
#endif

namespace farspan::cpu {

// What the choice of kernels depends on.
struct Processor {
  bool avx2 = false;  // with FMA and F16C
  bool avx_vnni = false;
  bool avx512 = false;  // F, BW, DQ and VL
  bool avx512_vnni = false;
  bool is_amd = false;
  bool sdot = false;
  bool i8mm = false;
};

Processor this_processor();

}  // namespace farspan::cpu
