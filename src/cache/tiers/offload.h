#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/layout.h"
#include "cache/track_handle.h"
#include "core/batch.h"
#include "ops/device.h"
#include "platform/memory.h"

namespace farspan {

// Implements CPU offload: it lets a device read tracks that lie in pinned host memory. Ops write a few rows
// there directly, and pick single ones from there. Scans pass through a ring of slots, in whole segments, so
// the number of slots changes no bit.
class Offload final : public TrackReader {
 public:
  // A slot holds one segment of the widest track, or one page if that is longer.
  static int64_t slot_bytes(const CacheLayout& layout);

  // `below` reads what is not even in pinned memory, and may be null. The arguments must outlive this object.
  Offload(const CacheLayout& layout, Device& device, int64_t slots, TrackReader* below);

  // `table_below` gives a track's table where there is a tier below. The device's queue is empty.
  void begin_step(const Batch& batch, FunctionRef<Tensor(size_t)> table_below);
  // Returns when the device is idle, and all rows are in pinned memory.
  void end_step();
  void write(size_t track, const Source& whole, FunctionRef<void(const Source&)> visit) override;
  void scan(size_t track, const Source& whole, FunctionRef<void(const Source&)> visit) override;
  void gather(size_t track, const Source& whole, VisitTokens visit) override;

  int64_t device_bytes() const { return slots_ * slot_bytes_; }

 private:
  class Load;
  using Staged = std::unordered_map<const std::byte*, const std::byte*>;  // host page -> its staged copy

  void end_staging();
  Source on_host(size_t track, const Source& whole) const;
  Tensor uploaded(const Tensor& integers);
  void forget_uploads();
  void stream(size_t track, const Source& part, FunctionRef<void(const Source&)> visit);
  void pick(size_t track, const Source& host, const Source& whole, FunctionRef<void(const Source&)> visit);
  void show(const Load& load, const Source& host, const Tensor& indices,
            FunctionRef<void(const Source&)> visit);

  const CacheLayout& layout_;
  Device& device_;
  int64_t slots_;
  int64_t slot_bytes_;
  std::unique_ptr<SlotRing> ring_;
  TrackReader* below_;
  // A prefill writes one track's pages here, on the device. They go to the host while attention runs.
  std::optional<Reservation> staging_;
  Staged staged_;

  // The members below last for one step. Most layers are split alike, so equal integers are uploaded once.
  std::vector<std::vector<int32_t>> host_integers_;
  std::vector<TrackMetadata> metadata_;
  Arena device_integers_;
  std::optional<Arena::Scope> upload_scope_;
  std::map<std::vector<int32_t>, void*> uploaded_;
  int64_t uploaded_bytes_ = 0;
};

}  // namespace farspan
