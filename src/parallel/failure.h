#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include "core/batch.h"
#include "parallel/wire.h"

namespace farspan {

// An exception on its way to another process.
struct RankFailure {
  enum class Kind : uint8_t { other, bad_argument, file, memory, pages_lost, no_room };

  static RankFailure of(const std::exception_ptr& thrown);
  [[noreturn]] void raise() const;

  Kind kind = Kind::other;
  std::string message{};
  std::vector<PageId> pages{};  // the lost pages, for Kind::pages_lost
};
FARSPAN_FIELDS(RankFailure, kind, message, pages)

}  // namespace farspan
