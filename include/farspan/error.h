#pragma once

#include <stdexcept>

namespace farspan {

// Bad arguments and configurations throw std::invalid_argument. This one is for a file that is missing,
// unreadable or damaged.
class FileError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace farspan
