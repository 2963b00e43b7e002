#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include "cache/disk/entry.h"
#include "cache/disk/folder.h"
#include "cache/layout.h"

namespace farspan {

// What a full page holds. Its digest covers the key and every token up to its last.
struct PageContents {
  Digest parent;
  Digest digest;
  int64_t position = 0;
  bool shared = true;  // Later requests may reuse the page.
  std::array<int32_t, kDiskPageTokens> tokens{};
};

// A `.run` file holds consecutive pages, track by track, so that one layer of all of them is one read.
struct RunFile {
  EntryName name;
  EntryHeader header;
  uint64_t seed = 0;
};

struct DiskPage {
  std::shared_ptr<const RunFile> run{};  // This is null if the page has no copy on the disk.
  int64_t index = 0;
};

// A run file that could not be read, or that failed a checksum.
struct DamagedRun : std::system_error {
  DamagedRun(std::shared_ptr<const RunFile> damaged, std::error_code cause)
      : std::system_error(cause), run(std::move(damaged)) {}
  std::shared_ptr<const RunFile> run;
};

struct DiskOptions {
  std::filesystem::path kv_dir;
  std::optional<int64_t> cap{};
  std::string identity{};  // all that the values depend on but the tokens and the layout
  std::string label{};
  std::filesystem::path model_path{};
  int64_t ranks_per_folder = 1;   // Each of these ranks keeps its shard of a page in the folder.
  Digest outdated_key{};          // the key that the same engine had in an earlier release
  std::string outdated_notice{};  // a warning, given once if there are such entries
  Folder::Mode mode = Folder::Mode::cache;
};

struct DiskCounters {
  int64_t bytes_read = 0;
  int64_t bytes_written = 0;
  int64_t damaged = 0;  // counted in entries
  int64_t failed_writes = 0;
};

// Stores one model's KV cache pages in a folder. It is thread-safe. Only `read` throws for a fault of the
// disk.
class DiskTier {
 public:
  static constexpr size_t kMaxWarnings = 16;  // So many can wait for `take_warnings`.

  // Returns the key that a tier with this layout and DiskOptions::identity has.
  static Digest key_for(const CacheLayout& layout, const std::string& identity);

  // The layout outlives it.
  DiskTier(const CacheLayout& layout, const DiskOptions& options);

  Folder& folder() { return folder_; }
  const Folder& folder() const { return folder_; }
  const Digest& key() const { return key_; }
  const Digest& outdated_key() const { return outdated_key_; }
  // A refresh calls this before any write, with the last use of each entry that may be written. No other
  // snapshot is then written.
  void plan_refresh(std::map<EntryName, int64_t> last_uses) { planned_ = std::move(last_uses); }
  // Returns the maximum bytes that a page adds to the folder.
  int64_t stored_page_bytes() const {
    return (EntryHeader::bytes_for(1) + sections_.back().offset) * ranks_per_folder_;
  }
  int64_t ranks_per_folder() const { return ranks_per_folder_; }
  // Returns the room that kept documents took from a request when the folder was opened. This key's largest
  // does not count, since a request may be about that one.
  int64_t kept_bytes() const { return kept_bytes_; }
  // Returns how many pages the folder can hold, if at most `written_at_once` are written together.
  int64_t capacity(int64_t written_at_once) const;
  // Returns why the folder could not be opened for writing, or "". Its capacity is then what it already
  // holds.
  const std::string& why_unwritable() const { return why_unwritable_; }
  // Returns the cause of the latest write that failed, and what to do about it.
  std::string why_full() const;
  // Describes the page after `previous`, which is null at the start of a sequence.
  PageContents contents_after(const PageContents* previous, std::span<const int32_t> tokens, bool shared,
                              Salt salt = 0) const;

  // Writes the key's ModelNote, unless the folder has it. A failure costs only what that is for.
  void note_model() const;

  DiskPage find(const DiskPage& previous, const PageContents& page);
  // Returns whether a run file has been removed, or replaced by a shorter one.
  bool is_gone(const RunFile& run) const;
  // Writes consecutive pages of one extent. `memory` is [page][track]. Returns the copies of as many as could
  // be stored, with a pin for each.
  std::vector<DiskPage> store(std::span<const PageContents> pages,
                              std::span<const std::vector<std::byte*>> memory, int64_t used);

  // A record is a page of a scanned track, or a row of a gathered one, counted from the start of its run
  // file.
  struct Read {
    std::shared_ptr<const RunFile> run;
    int64_t record = 0;
    std::byte* target = nullptr;
  };
  // Consecutive records are read in one call. Throws DamagedRun. A scanned track's targets ascend through one
  // buffer, which is written between them and up to slack_for its size beyond.
  void read(size_t track, std::span<const Read> reads);
  static int64_t slack_for(int64_t buffer_bytes) { return buffer_bytes >= kMinDirectRead ? kReadSlack : 0; }
  // Removes an entry that is damaged. One that failed for another cause is only set aside.
  void discard(const EntryName& name, uint64_t seed, std::error_code cause);
  // Gives the entries that were set aside another try.
  void restore_set_aside();

  // The pages of a snapshot's windows, and then its states, each in the order of their tracks.
  using SnapshotPages = std::vector<std::span<std::byte>>;
  void store_snapshot(const PageContents& page, const SnapshotPages& memory);
  void touch_snapshot(const PageContents& page, int64_t used) const;
  bool has_snapshot(const PageContents& page) const;
  bool read_snapshot(const PageContents& page, const SnapshotPages& memory);

  DiskCounters counters() const { return {bytes_read_, bytes_written_, damaged_, failed_writes_}; }
  std::vector<std::string> take_warnings();

 private:
  // Where a track lies in a run file of one page.
  struct Section {
    int64_t offset = 0;
    int64_t records = 0;
    int64_t record_bytes = 0;
    bool scanned = false;
  };

  EntryHeader header_for(std::span<const PageContents> pages, int64_t payload_bytes) const;
  bool is_discarded(const EntryName& name) const;
  std::optional<EntryHeader> header_of(const EntryName& name);
  Records records_of(const RunFile& run, size_t track, int64_t first) const;
  void write_entry(const EntryName& name, const EntryHeader& header, int64_t used,
                   FunctionRef<void(const File&)> write_payload);
  std::shared_ptr<const RunFile> write_run(std::span<const PageContents> pages,
                                           std::span<const std::vector<std::byte*>> memory, bool shared,
                                           int64_t used);
  void note_failed_write(const std::system_error& error);
  void look_for_outdated_entries();
  // Only the first warning on each topic is kept.
  void warn(const std::string& topic, std::string message);

  Folder folder_;
  std::vector<Section> sections_;  // one for each track, and a last one that marks their end
  Digest key_;
  Digest outdated_key_;
  std::string outdated_notice_;
  std::map<EntryName, int64_t> planned_;
  std::string label_;
  std::string model_path_;
  int64_t ranks_per_folder_;
  int64_t kept_bytes_ = 0;
  std::string why_unwritable_;
  std::atomic<int64_t> bytes_read_ = 0;
  std::atomic<int64_t> bytes_written_ = 0;
  std::atomic<int64_t> damaged_ = 0;
  std::atomic<int64_t> failed_writes_ = 0;

  mutable std::mutex mutex_;
  std::set<EntryName> discarded_;  // damaged entries that could not be removed
  std::set<EntryName> set_aside_;
  std::error_code write_fault_;  // why the latest write failed
  std::set<std::string> warned_of_;
  std::vector<std::string> warnings_;
};

}  // namespace farspan
