#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "inspect/report.h"

namespace farspan {

struct CheckOptions {
  std::optional<int64_t> start_position{};  // overrides the one in shape.txt
  bool partial = false;                     // files may be missing
};

// Computes each stage of a raw folder again from that folder's own earlier stages, so that a wrong op is
// blamed alone, and tries the usual causes on it.
Report check_raw(const std::filesystem::path& folder, const CheckOptions& options);

}  // namespace farspan
