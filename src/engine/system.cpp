#include "farspan/system.h"

#include "backends/cpu/cpu_backend.h"
#include "ops/arithmetic_version.h"
#include "plan/machine.h"
#include "platform/host_limits.h"

namespace farspan {

SystemInfo system_info() {
  return {.version = FARSPAN_VERSION,
          .arithmetic_version = kArithmeticVersion,
          .instruction_set = chosen_instruction_set(),
          .instruction_sets = supported_instruction_sets(),
          .threads = usable_threads(),
          .available_memory = available_memory()};
}

}  // namespace farspan
