#pragma once

#include <string_view>

#include "core/error.h"
#include "core/function_ref.h"
#include "ops/device.h"

namespace farspan {

// Runs `body` on the device, if there is one. If the device's memory runs out, the error ends with `advice`.
inline void on_device(Device* device, std::string_view advice, FunctionRef<void()> body) {
  if (device == nullptr) return body();
  try {
    device->enter(body);
  } catch (const OutOfDeviceMemory& error) {
    throw OutOfDeviceMemory(text("{}; {}", error.what(), advice));
  }
}

}  // namespace farspan
