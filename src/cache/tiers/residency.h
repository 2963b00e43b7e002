#pragma once

#include <cstdint>
#include <future>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "cache/disk/disk_tier.h"
#include "cache/growth.h"
#include "cache/lower_tiers.h"
#include "cache/tiers/sizes.h"

namespace farspan {

// If the system refuses a thread, the transfer is made by the one that waits for it.
constexpr std::launch kOnAThreadIfAny = std::launch::async | std::launch::deferred;

// Knows where each page of each track is: in a slot of that track's memory, on the disk, or both.
//
// A page is open, and in memory, until it is sealed. It is then dirty, and stays in memory, until a thread
// has written it out. After that any track may give up its slot. A sealed page that is neither dirty nor
// stored is lost, which comes to light when a step needs it.
class Residency final : public LowerTiers {
 public:
  // `memory` is by track, and then that of the states. `growth` may be null. The arguments must outlive this
  // object.
  Residency(const CacheLayout& layout, const TierSizes& sizes, std::span<std::byte* const> memory,
            DiskTier& disk, CacheGrowth* growth);
  ~Residency() override;
  Residency(const Residency&) = delete;
  Residency& operator=(const Residency&) = delete;

  void seal(PageId page, const NextUnit& next, bool shared) override;
  void set_held(PageId page, bool held) override;
  void forget(PageId page) override;
  PageId recall(const NextUnit& next, FunctionRef<PageId()> allocate) override;
  void save_snapshot(PageId page, const SnapshotPlace& snapshot) override;
  bool has_snapshot(PageId page) override { return disk_.has_snapshot(pages_[page].contents); }
  bool load_snapshot(PageId page, const SnapshotPlace& snapshot) override;
  // `holds` and `adopt` are the two halves of `recall`, for ranks that must agree in between. If the disk's
  // copy has gone by the time of `adopt`, the page is lost.
  bool holds(const NextUnit& next) { return look_up(next, true).second.run != nullptr; }
  void adopt(PageId page, const NextUnit& next);

  // Ensures that each of a step's pages is somewhere, and each open one in memory. Entries of -1 are padding.
  // Throws PagesLost or NoRoom.
  void prepare(std::span<const PageId> table);
  // Takes back the slots that `prepare` gave out, for a step that was abandoned.
  void undo_prepare();
  // Starts to write the shared pages that are due: those of full extents, and those that nobody holds.
  void write_due();
  // Returns when every shared page is on the disk, or has failed to get there.
  void write_all();
  // Discards a damaged run file, and throws PagesLost for the pages that had no other copy.
  [[noreturn]] void give_up_on(const DamagedRun& damage);

  // Returns -1 if the page is not in memory.
  int32_t slot_of(size_t track, PageId page) const { return page < 0 ? -1 : tracks_[track].slot_of[page]; }
  std::byte* address(size_t track, int32_t slot) const {
    return tracks_[track].data + slot * tracks_[track].page_bytes;
  }
  const DiskPage& copy_of(PageId page) const { return pages_[page].copy; }
  // A page gets a new serial whenever its contents change.
  int64_t serial_of(PageId page) const { return pages_[page].serial; }
  // Frees up to so many slots, but only of pages that nobody holds: a scan never displaces another's pages,
  // or its own.
  void expect_arrivals(size_t track, int64_t count) { evict(tracks_[track], count, false); }
  // Keeps a page that has been read, if a slot is free.
  void offer(size_t track, PageId page, const std::byte* contents);
  // Returns whether the machine has that memory to spare. If so, it counts as taken.
  bool take_memory(int64_t bytes);
  int64_t bytes_in_use() const;

 private:
  struct Page {
    PageContents contents;
    DiskPage copy;
    int64_t serial = 0;  // This is 0 while the page is open.
    int64_t used = 0;    // when its last reference was released
    bool held = false;
    bool pinned = false;
    bool writing = false;
  };
  struct Track {
    std::byte* data = nullptr;
    int64_t page_bytes = 0;
    int64_t capacity = 0;  // 0 for a window
    int64_t granted = 0;   // the part of the capacity that the machine has had memory for
    std::vector<int32_t> slot_of{};
    std::vector<PageId> page_in{};  // the page in each slot, or -1 if the slot is free
    std::vector<int32_t> free{};

    int64_t room() const { return granted - std::ssize(page_in) + std::ssize(free); }
    int32_t take(PageId page);
    void drop(PageId page);
  };
  using Chain = std::vector<PageId>;  // consecutive pages within one extent
  struct Written {
    Chain pages;
    std::vector<DiskPage> copies;
  };

  Page& page_at(PageId page);
  std::pair<PageContents, DiskPage> look_up(const NextUnit& next, bool shared);
  void name(PageId page, const PageContents& contents, const DiskPage& copy);
  void unpin(Page& page);
  void drop_slots(PageId page);
  void lose_copy(PageId page);
  void evict(Track& track, int64_t count, bool held_too);
  void make_room(int64_t count);
  std::vector<Chain> chains_of(const std::set<PageId>& pages) const;
  void start_writing(std::vector<Chain> chains);
  void finish_writing();
  DiskTier::SnapshotPages memory_of(const SnapshotPlace& snapshot) const;

  const CacheLayout& layout_;
  DiskTier& disk_;
  CacheGrowth* growth_;
  std::byte* states_;
  bool memory_is_short_ = false;  // This is reset at each step.
  std::vector<Track> tracks_;
  std::vector<Page> pages_;
  int64_t last_serial_ = 0;
  std::vector<PageId> fresh_;  // the pages that the present step has opened
  std::set<PageId> dirty_;
  // shared dirty pages that have not been tried since they were sealed or released
  std::set<PageId> due_;
  std::future<std::vector<Written>> writer_;
};

}  // namespace farspan
