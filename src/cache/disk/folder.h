#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/digest.h"
#include "core/function_ref.h"
#include "platform/file.h"

namespace farspan {

enum class EntryKind : uint8_t {
  run,
  snapshot,
  spill,  // a run file that no later request can use
};

struct EntryName {
  Digest digest;
  EntryKind kind = EntryKind::run;

  static std::optional<EntryName> parse(const std::string& name);
  std::string str() const;
  auto operator<=>(const EntryName&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

// Returns nanoseconds since 1970, strictly more at each call.
int64_t next_time();
void make_private_folder(const std::filesystem::path& path);
// A folder that does not exist has none.
std::vector<std::string> names_in(const std::filesystem::path& folder);

struct Keep;

// The files of a cache folder, which any number of threads and processes may share. It keeps their sum under
// a cap by removing those that were last used longest ago, unless someone has pinned them or a document keeps
// them.
//
// There is no index: names are digests, and times are the files' own. The file `lock` holds the sum of the
// sizes, which is counted again when it is damaged or over the cap. A pin is a lock on one byte of it, so it
// ends with its process. Faults are std::system_error.
class Folder {
 public:
  struct Entry {
    EntryName name;
    int64_t bytes = 0;
    int64_t used = 0;
  };

  // In a refresh nothing makes way for a new entry, and reading an entry does not count as a use.
  enum class Mode : uint8_t { cache, refresh };

  // The size of the lock file, which counts towards the cap.
  static constexpr int64_t kOwnBytes = 16;

  // Changes nothing yet. Throws FileError if the path is taken by something else, or by another user.
  explicit Folder(const std::filesystem::path& kv_dir, Mode mode = Mode::cache);

  Mode mode() const { return mode_; }
  // Makes the folder, and brings it under the cap. By default the cap is four fifths of the free space, or in
  // a refresh all of it.
  void open(std::optional<int64_t> cap);
  int64_t cap() const { return cap_; }
  // Returns the bytes that the folder held plus those that its disk had free, when it was opened.
  int64_t room() const { return room_; }
  // Returns the folder's size as of this process's last change to it.
  int64_t bytes() const { return bytes_; }
  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path path_of(const EntryName& name) const { return path_ / name.str(); }
  std::vector<Entry> list() const;
  // Returns the room that these documents take, or will take once they are finished.
  int64_t bytes_of(std::span<const Keep> keeps) const;
  // No process evicts, creates or removes an entry during `action`, which must not do so either.
  void while_nothing_is_evicted(FunctionRef<void()> action);

  // Creates a file of that size, whose name must be pinned. Only entries last used before `used` are evicted
  // for it.
  File create(const EntryName& name, int64_t bytes, int64_t used);
  // Evicts entries from a disk that is full though the cap is not reached. Returns whether there were any.
  bool give_up(int64_t bytes, int64_t used);
  // Syncs an entry, and makes its last use no earlier than `used`.
  void persist(const EntryName& name, int64_t used) const;
  // Renames `replacement` to `name`. Returns false if `name` is pinned.
  bool replace_unless_pinned(const EntryName& name, const EntryName& replacement);
  // The next six never throw. A spill file is removed with its last pin.
  void pin(const EntryName& name);
  void unpin(const EntryName& name);
  bool touch(const EntryName& name, int64_t used) const;
  // Unlike `touch`, this works in a refresh.
  bool set_last_use(const EntryName& name, int64_t used) const;
  bool remove(const EntryName& name);
  bool remove_unless_pinned(const EntryName& name);

  // Removes all entries that are neither pinned nor kept, and the folder if that empties it. Returns those
  // removed.
  std::vector<Entry> clear();

 private:
  class Account;

  bool is_anothers() const;
  void connect();
  void make_room(Account& account, int64_t bytes, int64_t used);
  void evict(Account& account, std::vector<Entry> entries, int64_t down_to, int64_t used);
  bool unlink_unless_pinned(const EntryName& name) const;
  bool remove(const EntryName& name, bool even_if_pinned);

  std::filesystem::path path_;
  Mode mode_;
  int64_t cap_ = 0;
  int64_t room_ = 0;
  std::atomic<int64_t> bytes_ = 0;

  std::mutex mutex_;
  // The lock file is open twice, since the locks of one open file never stand in each other's way.
  File pinning_;
  File probing_;
  std::map<int64_t, int64_t> pins_;  // reference counts, by the byte that is locked
};

}  // namespace farspan
