#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cache/layout.h"
#include "cache/page_manager.h"
#include "cache/tiers/offload.h"
#include "cache/tiers/tiers.h"
#include "cache/track_handle.h"
#include "cache/track_metadata.h"
#include "core/batch.h"
#include "platform/memory.h"

namespace farspan {

// The device above a page store's memory and the disk below it. All of these must outlive the store.
struct Placement {
  Device* device = nullptr;  // This runs the ops, unless it is null.
  // With slots, the pages are in pinned memory, and stream through so many buffers on the device.
  int64_t slots = 0;
  DiskTier* disk = nullptr;
  CacheGrowth* growth = nullptr;  // If set, this is asked before a page takes the host's memory.
  bool spans_nodes = false;       // Threads on several NUMA nodes write the pages, each its own heads.
};

// The bytes of the KV cache. One page id names a page in every track, or in every track of one window. The
// host's memory is taken as pages are written, and a device's at once.
class PageStore {
 public:
  // Without a disk, `tiers` is not read.
  PageStore(CacheLayout layout, const PageManagerOptions& size, const TierSizes& tiers,
            const Placement& placement);
  PageStore(const PageStore&) = delete;
  PageStore& operator=(const PageStore&) = delete;

  // Makes the copies in order. Pages are copied whole, since only the back end knows where in them a row
  // lies.
  void copy(std::span<const PageCopy> copies);
  void discard(const Discards& discards);
  // Gives `body` a handle for each track, within the present scope of `ops`. May throw PagesLost or NoRoom.
  // However it ends, a device has finished with the pages that the host can reach.
  void run_step(Ops& ops, const Batch& batch, KeepIntegers keep,
                FunctionRef<void(std::span<TrackHandle>)> body);
  // The next two are for the `body` of a step. This one may be given another batch than the step's, with
  // other tokens on the same pages of the same sequences.
  std::vector<TrackHandle> handles(Ops& ops, const Batch& batch, KeepIntegers keep) const;
  // Returns one for each state track.
  std::vector<States> states(const Batch& batch, KeepIntegers keep) const;

  // Returns null without a disk.
  Residency* residency() { return tiers_ ? &tiers_->residency() : nullptr; }
  bool is_on_device() const { return device_ != nullptr && !offload_; }
  int64_t bytes_in_memory(const PageManager& page_manager) const {
    return is_on_device() ? 0 : bytes_in_use(page_manager);
  }
  int64_t bytes_on_device(const PageManager& page_manager) const;

 private:
  int64_t bytes_in_use(const PageManager& page_manager) const;
  void take_memory(const Batch& batch);

  CacheLayout layout_;  // Its key balances lie where the ops can read them.
  Device* device_;
  CacheGrowth* growth_;
  std::vector<bool> has_memory_;     // one for each page, if `growth_` is set and there is no disk
  std::vector<Reservation> memory_;  // the pages' memory, one range for each track
  std::vector<Pages> pages_;
  int64_t slots_;
  Reservation states_;
  std::vector<bool> slot_has_memory_;
  std::unique_ptr<Tiers> tiers_;
  std::unique_ptr<Offload> offload_;
};

}  // namespace farspan
