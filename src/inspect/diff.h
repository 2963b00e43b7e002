#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "inspect/report.h"

namespace farspan {

struct DiffOptions {
  std::optional<int64_t> layer{};  // that a raw folder holds; of traces, the only one to compare
  std::string precision{};         // empty: the coarser of the two
  bool partial = false;            // a raw folder may lack stages
};

// Compares the stages that two dumps have in common; `a` is the reference. Refuses dumps of different tokens
// or shapes.
Report diff(const std::filesystem::path& a, const std::filesystem::path& b, const DiffOptions& options);

}  // namespace farspan
