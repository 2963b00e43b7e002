#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "farspan/engine.h"

namespace farspan {

class TraceWriter;

// Records the taps that match a pattern while it is open, for `farspan diff`. Rows go to the disk as they
// come. docs/inspecting.md has the format.
class Trace {
 public:
  // The engine outlives it. Throws FileError if `path` cannot be written, or is a file with anything but an
  // earlier trace in it. Only its owner can read the new file.
  Trace(Engine& engine, const std::filesystem::path& path, std::string_view pattern = "*");
  // Unless it was closed, this leaves `path` as it was.
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  // Puts the file in place. Later calls do nothing.
  void close();

 private:
  void stop();

  Engine& engine_;
  std::shared_ptr<TraceWriter> writer_;
  std::vector<HookId> hooks_;
};

}  // namespace farspan
