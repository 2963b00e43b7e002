#pragma once

#include <filesystem>
#include <memory>

#include "engine/service.h"
#include "farspan/engine.h"

namespace farspan {

// What the library's own code may do with an Engine beyond its public methods.
struct EngineAccess {
  static std::unique_ptr<Engine> open(const std::filesystem::path& folder, const EngineOptions& options,
                                      const ModelSlice& model_slice, const Interrupt& interrupt);
  static Service& service_of(Engine& engine);
};

}  // namespace farspan
