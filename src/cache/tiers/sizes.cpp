#include "cache/tiers/sizes.h"

#include <algorithm>

#include "cache/disk/disk_tier.h"
#include "core/integers.h"

namespace farspan {
namespace {

constexpr int64_t kHotRowOverhead = 64;  // bytes that find it and age it
constexpr int64_t kMaxBuffers = 8;
constexpr int64_t kLargeTransfer = int64_t{4} << 20;
constexpr int64_t kMaxSlots = int64_t{1} << 22;  // so that rows can be counted in 32 bits

// What one more of each would take.
struct Prices {
  explicit Prices(const CacheLayout& layout) {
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

int64_t affordable(int64_t bytes, int64_t price) {
  return price > 0 ? std::min(bytes / price, kMaxSlots) : kMaxSlots;
}

}  // namespace

int64_t TierSizes::bytes(const CacheLayout& layout) const {
  const Prices prices(layout);
  return scanned_slots * prices.scanned + gathered_slots * prices.gathered + hot_pages * prices.hot +
         buffers * (buffer_bytes + DiskTier::slack_for(buffer_bytes));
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
    const int64_t price = sizes.buffer_bytes + DiskTier::slack_for(sizes.buffer_bytes);
    // A second buffer is what lets reading and computing overlap.
    sizes.buffers += std::clamp<int64_t>(left() / 6 / price, left() >= price ? 1 : 0, kMaxBuffers - 1);
  }

  // Every step reads all of a scanned track but little of a gathered one, so the first kind has first call.
  const Prices prices(layout);
  const int64_t evenly = affordable(left(), prices.scanned + prices.gathered);
  const int64_t for_context =
      std::min(context_pages - sizes.scanned_slots, affordable(left() / 4 * 3, prices.scanned));
  sizes.scanned_slots += std::max(evenly, for_context);
  if (prices.hot > 0) sizes.hot_pages += std::min(context_pages, affordable(left() / 4, prices.hot));
  sizes.gathered_slots += affordable(left(), prices.gathered);
  return sizes;
}

}  // namespace farspan
