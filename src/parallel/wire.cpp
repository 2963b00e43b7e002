#include "parallel/wire.h"

namespace farspan::wire {

void put_bytes(Message& message, const void* data, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  message.insert(message.end(), first, first + bytes);
}

}  // namespace farspan::wire
