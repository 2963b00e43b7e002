#pragma once

#include <cstddef>
#include <memory>

#include "farspan/tensor.h"
#include "ops/device.h"

namespace farspan {

// An op's tensor where the host can read it, with the same strides. With a device this waits for its queue.
// With none it is the tensor itself.
class HostCopy {
 public:
  HostCopy(Device* device, const Tensor& original);

  const Tensor& operator*() const { return copy_; }
  const Tensor* operator->() const { return &copy_; }
  // Copies the tensor back to the device, with the gaps between its rows.
  void write_back() const;

 private:
  Device* device_;
  void* original_;
  Tensor copy_;
  int64_t bytes_ = 0;
  std::unique_ptr<std::byte[]> memory_;
};

}  // namespace farspan
