#include "cache/tiers/sizes.h"

#include <algorithm>

#include "cache/disk/disk_tier.h"
#include "core/integers.h"
#include "ops/attention.h"

namespace farspan {
namespace {

constexpr int64_t kHotRowOverhead = 64;  // the bytes of bookkeeping for a cached row
// More buffers do not help: a virtual disk may complete its queued reads all at once.
constexpr int64_t kMaxBuffers = 8;
constexpr int64_t kLargeTransfer = int64_t{4} << 20;
constexpr int64_t kMaxSlots = int64_t{1} << 22;  // This lets rows be counted in 32 bits.

// The bytes that one more slot or hot page takes, over all tracks.
struct UnitBytes {
  explicit UnitBytes(const CacheLayout& layout) {
    for (const TrackLayout& track : layout.tracks) {
      if (track.pool) continue;
      (track.spec.top_k > 0 ? gathered : scanned) += track.page_bytes;
      if (track.spec.top_k > 0) hot += track.page_bytes + track.page_rows * kHotRowOverhead;
    }
  }

  int64_t scanned = 0;
  int64_t gathered = 0;
  int64_t hot = 0;
};

int64_t affordable(int64_t bytes, int64_t bytes_each) {
  return bytes_each > 0 ? std::min(bytes / bytes_each, kMaxSlots) : kMaxSlots;
}

}  // namespace

int64_t TierSizes::bytes(const CacheLayout& layout) const {
  const UnitBytes unit_bytes(layout);
  return scanned_slots * unit_bytes.scanned + gathered_slots * unit_bytes.gathered +
         hot_pages * unit_bytes.hot + buffers * (buffer_bytes + DiskTier::slack_for(buffer_bytes));
}

TierSizes min_tier_sizes(const CacheLayout& layout, int64_t open_pages, int64_t context_pages) {
  TierSizes sizes{.scanned_slots = open_pages, .gathered_slots = open_pages, .buffers = 1};
  for (const TrackLayout& track : layout.tracks) {
    if (track.pool) continue;
    const int64_t pages = std::min(
        context_pages, ceil_div(track.spec.top_k > 0 ? track.spec.top_k : kSegmentKeys, track.page_rows));
    if (track.spec.top_k > 0) sizes.hot_pages = std::max(sizes.hot_pages, pages);
    if (track.spec.top_k == 0) sizes.buffer_bytes = std::max(sizes.buffer_bytes, pages * track.page_bytes);
  }
  return sizes;
}

TierSizes spread_budget(const TierSizes& minimum, const CacheLayout& layout, int64_t budget,
                        int64_t context_pages) {
  TierSizes sizes = minimum;
  const auto left = [&] { return budget - sizes.bytes(layout); };
  if (sizes.buffer_bytes > 0) {
    sizes.buffer_bytes = std::max(sizes.buffer_bytes, std::min(kLargeTransfer, left() / 64));
    const int64_t bytes_each = sizes.buffer_bytes + DiskTier::slack_for(sizes.buffer_bytes);
    // A second buffer is what lets reading and computing overlap.
    sizes.buffers +=
        std::clamp<int64_t>(left() / 6 / bytes_each, left() >= bytes_each ? 1 : 0, kMaxBuffers - 1);
  }

  // Every step reads all of a scanned track but little of a gathered one, so the first kind comes first.
  const UnitBytes unit_bytes(layout);
  const int64_t evenly = affordable(left(), unit_bytes.scanned + unit_bytes.gathered);
  const int64_t for_context =
      std::min(context_pages - sizes.scanned_slots, affordable(left() / 4 * 3, unit_bytes.scanned));
  sizes.scanned_slots += std::max(evenly, for_context);
  if (unit_bytes.hot > 0) sizes.hot_pages += std::min(context_pages, affordable(left() / 4, unit_bytes.hot));
  sizes.gathered_slots += affordable(left(), unit_bytes.gathered);
  return sizes;
}

}  // namespace farspan
