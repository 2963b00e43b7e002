#include "ops/host_copy.h"

namespace farspan {

HostCopy::HostCopy(Device* device, const Tensor& original)
    : device_(device), original_(original.data), copy_(original) {
  if (device == nullptr || !original || original.shape.elements() == 0) return;
  int64_t last = 0;
  for (int axis = 0; axis < original.rank(); ++axis)
    last += (original.shape[axis] - 1) * original.strides[axis];
  bytes_ = (last + 1) * size_of(original.dtype);
  memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes_);
  copy_.data = memory_.get();
  device->download(copy_.data, original_, bytes_);
}

void HostCopy::write_back() const {
  if (memory_) device_->upload(original_, copy_.data, bytes_);
}

}  // namespace farspan
