#include "backends/cpu/isa/processor.h"

#include <gmock/gmock.h>

#include "backends/cpu/cpu_backend.h"

namespace farspan::cpu {

Processor this_processor() {
  const bool emulates = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return {.avx2 = emulates, .avx_vnni = emulates, .avx512 = emulates, .avx512_vnni = emulates};
}

TEST(StandIn, RunsEveryInstructionSetOfX86) {
  if (!this_processor().avx2) GTEST_SKIP() << "the stand-in needs AVX2";
  EXPECT_THAT(supported_instruction_sets(),
              testing::ElementsAre("avx512", "avx512zen", "avx512bw", "avxvnni", "avx2", "baseline"));
}

}  // namespace farspan::cpu
