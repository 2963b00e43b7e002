#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cache/layout.h"
#include "cache/track_handle.h"
#include "core/batch.h"
#include "ops/device.h"
#include "platform/memory.h"

namespace farspan {

// Shows a device the tracks that lie in pinned memory. Ops write rows there directly, and pick single ones
// from there. Scans pass through a ring of slots, in whole segments, so the number of slots changes no bit.
class Offload final : public TrackReader {
 public:
  // One segment, or one page if that is longer, of the widest track.
  static int64_t slot_bytes(const CacheLayout& layout);

  // `below` reads what is not even in pinned memory, and may be null. All of these outlive it.
  Offload(const CacheLayout& layout, Device& device, int64_t slots, TrackReader* below);

  // `table_below` gives a track's table where there is a tier below. The device's queue is empty.
  void begin_step(const Batch& batch, FunctionRef<Tensor(size_t)> table_below);
  void scan(size_t track, const Source& whole, FunctionRef<void(const Source&)> visit) override;
  void gather(size_t track, const Source& whole, VisitTokens visit) override;

  int64_t device_bytes() const { return slots_ * slot_bytes_; }

 private:
  class Load;

  Source on_host(size_t track, const Source& whole) const;
  Tensor sent(const Tensor& integers);
  void forget_sent();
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

  // Of the step. Most layers are cut alike, so a piece's integers are sent once.
  std::vector<std::vector<int32_t>> host_integers_;
  std::vector<TrackMetadata> places_;
  Arena device_integers_;
  std::optional<Arena::Scope> sent_scope_;
  std::map<std::vector<int32_t>, void*> sent_;
  int64_t sent_bytes_ = 0;
};

}  // namespace farspan
