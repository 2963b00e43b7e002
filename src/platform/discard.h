#pragma once

#include <cstddef>
#include <span>

namespace farspan {

// Gives the system the memory of a part of a Reservation on the host. Its contents are then unspecified.
void discard_memory(std::span<std::byte> part);

}  // namespace farspan
