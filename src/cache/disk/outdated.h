#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "cache/disk/disk_tier.h"

namespace farspan {

// How far a refresh has come, and the prefix to compute next.
struct RefreshState {
  std::vector<int32_t> tokens{};  // This is empty when no prefix is left.
  int64_t start = 0;              // leading tokens that earlier prefixes had too
  bool stored = true;             // whether the previous prefix reached the disk
  int64_t total_tokens = 0;       // Here and below, tokens that prefixes share count once.
  int64_t replaced_tokens = 0;
  int64_t files_removed = 0;
  int64_t bytes_removed = 0;
  std::vector<Digest> keys{};  // each rank's key for the new entries
};

// The tree of prefixes that a folder holds under a model's key of an earlier release. An entry is removed
// only when all that follows it has been replaced too. What remains is therefore always a tree with all its
// tokens, from which another refresh can go on. Entries whose first tokens are gone belong to no tree, and
// are left.
class OutdatedEntries {
 public:
  // Reads the headers, and tells the tier which entries to write. The tier outlives it. Throws FileError.
  explicit OutdatedEntries(DiskTier& disk);

  // Moves on to the next prefix: the most recently used first, and each of its snapshots before its end.
  void advance();
  const RefreshState& state() const { return state_; }
  // Returns whether the tier holds all of a prefix. If so, its files are synced and have the old ones' last
  // use.
  bool secure(std::span<const int32_t> tokens);
  // Removes what a secured prefix has made unnecessary.
  void retire(std::span<const int32_t> tokens);

 private:
  struct Page {
    std::vector<int32_t> tokens{};
    Digest parent_digest{};
    Page* parent = nullptr;
    std::vector<Page*> children{};
    std::vector<Folder::Entry> files{};  // the run file that starts here, and the snapshot
    int64_t used = 0;                    // The last use is later than that of any page after it.
    bool has_snapshot = false;
    bool handed_out = false;
    bool replaced = false;
    int64_t open_children = 0;  // the children that have not been retired
  };

  void read_entries();
  std::vector<Page*> link_pages();
  void plan_entries(std::span<Page* const> reachable);
  std::vector<Page*> path_of(std::span<const int32_t> tokens);

  DiskTier& disk_;
  std::map<Digest, Page> pages_;  // keyed by each page's old digest
  std::vector<Page*> ends_;       // the least recently used first
  RefreshState state_;
};

}  // namespace farspan
