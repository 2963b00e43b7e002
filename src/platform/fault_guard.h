#pragma once

#include <string_view>

namespace farspan {

// Reading a mapped file past a cut, or from a disk that fails, raises SIGBUS. While this lives, such a read
// of the mapping turns all of it into zeros instead, and is noted. Any other SIGBUS goes to the handler that
// the process had.
class FaultGuard {
 public:
  explicit FaultGuard(std::string_view mapping);
  ~FaultGuard();
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;

  // Puts our handler first again if the process has set another since, as Python's faulthandler does.
  static void take_signal();
  bool has_faulted() const;

  struct Range;

 private:
  Range* range_;
};

}  // namespace farspan
