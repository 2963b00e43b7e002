#include "cache/disk/folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <set>
#include <system_error>

#include "cache/disk/side_files.h"
#include "core/error.h"
#include "core/finally.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

constexpr std::array kExtensions{".run", ".tail", ".spill"};
constexpr int64_t kAccountByte = 0;

// The lock file's contents.
struct StoredSum {
  int64_t bytes;
  uint64_t check;
};
static_assert(sizeof(StoredSum) == Folder::kOwnBytes);

int64_t pin_byte(const EntryName& name) {
  return 1 + static_cast<int64_t>((name.digest.low ^ static_cast<uint64_t>(name.kind) << 2) >> 2);
}

// Runs an action that only saves work, so that its failure gives no wrong answer.
template <class Action>
bool succeeds(const Action& action) {
  try {
    action();
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

std::optional<int64_t> read_sum(const File& file) {
  StoredSum sum{};
  const bool intact = succeeds([&] { file.read(&sum, sizeof(sum), 0); }) &&
                      sum.check == checksum(&sum.bytes, sizeof(sum.bytes), 0);
  return intact ? std::optional(sum.bytes) : std::nullopt;
}

}  // namespace

std::string EntryName::str() const { return digest.hex() + kExtensions[static_cast<size_t>(kind)]; }

std::optional<EntryName> EntryName::parse(const std::string& name) {
  if (name.size() < 32) return std::nullopt;
  EntryName entry;
  std::from_chars(name.data(), &name[16], entry.digest.high, 16);
  std::from_chars(&name[16], &name[32], entry.digest.low, 16);
  for (const EntryKind kind : {EntryKind::run, EntryKind::snapshot, EntryKind::spill}) {
    entry.kind = kind;
    if (entry.str() == name) return entry;
  }
  return std::nullopt;
}

int64_t next_time() {
  static std::mutex mutex;
  static int64_t last = 0;
  const std::scoped_lock lock(mutex);
  return last = std::max<int64_t>(
             last + 1, std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count());
}

void make_private_folder(const fs::path& path) {
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw_errno(errno);
}

std::vector<std::string> names_in(const fs::path& folder) {
  try {
    return File(folder / ".", O_RDONLY | O_DIRECTORY).names();
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory) throw;
    return {};
  }
}

// The sum of the sizes, which no other process changes while this lives. It may be too high, never too low.
class Folder::Account {
 public:
  explicit Account(Folder& folder) : folder_(folder) {
    folder.probing_.lock(kAccountByte, File::Lock::exclusive);
    if (const std::optional<int64_t> sum = read_sum(folder.probing_)) {
      bytes = *sum;
    } else {
      count();
    }
  }
  ~Account() {
    succeeds([&] { save(); });
    succeeds([&] { folder_.probing_.lock(kAccountByte, File::Lock::none); });
  }
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;

  std::vector<Entry> count() {
    std::vector<Entry> entries = folder_.list();
    bytes = sizeof(StoredSum);
    for (const Entry& entry : entries) bytes += entry.bytes;
    return entries;
  }
  void save() {
    folder_.bytes_ = bytes;
    const StoredSum sum{bytes, checksum(&bytes, sizeof(bytes), 0)};
    folder_.probing_.write(&sum, sizeof(sum), 0);
  }

  int64_t bytes = 0;

 private:
  Folder& folder_;
};

Folder::Folder(const fs::path& kv_dir, Mode mode) : path_(fs::absolute(kv_dir) / "farspan-kv"), mode_(mode) {
  struct stat found {};
  const bool exists = stat(path_.c_str(), &found) == 0;
  if (exists ? !S_ISDIR(found.st_mode) : errno == ENOTDIR) {
    refuse_file("{}: expected a folder for the KV cache, but a file is in the way", path_.string());
  }
  if (is_anothers()) {
    refuse_file(
        "{}: a kv_dir holds prompts and is private, but this one is another user's; choose another kv_dir",
        path_.string());
  }
}

// A mount that maps owners shows our own files under another id. A new file tells which id that is.
bool Folder::is_anothers() const {
  struct stat name {};
  struct stat folder {};
  if (lstat(path_.c_str(), &name) != 0 || stat(path_.c_str(), &folder) != 0) return false;
  const auto belongs_to = [&](uid_t user) {
    return folder.st_uid == user && (name.st_uid == user || name.st_uid == geteuid() || name.st_uid == 0);
  };
  if (belongs_to(geteuid())) return false;
  const fs::path probe = path_of({Digest::random(), EntryKind::spill});
  bool is_ours = false;
  succeeds([&] { is_ours = belongs_to(File(probe, O_WRONLY | O_CREAT | O_EXCL).status().st_uid); });
  unlink(probe.c_str());
  return !is_ours;
}

// Opens the lock file, and does so again whenever the folder has been cleared or deleted.
void Folder::connect() {
  if (probing_ && probing_.status().st_nlink > 0) return;
  const fs::path kv_dir = path_.parent_path();
  fs::create_directories(kv_dir.parent_path());
  make_private_folder(kv_dir);
  make_private_folder(path_);
  if (is_anothers()) throw_errno(EPERM);
  File probing(path_ / "lock", O_RDWR | O_CREAT);
  pinning_ = File(path_ / "lock", O_RDONLY);
  for (const auto& [byte, count] : pins_) pinning_.lock(byte, File::Lock::shared);
  probing_ = std::move(probing);
}

void Folder::open(std::optional<int64_t> cap) {
  const std::scoped_lock lock(mutex_);
  for (const Entry& entry : list()) bytes_ += entry.bytes;
  std::error_code unknown;
  const fs::space_info space = fs::space(path_, unknown);
  cap_ = cap.value_or(bytes_ + (unknown ? 0 : static_cast<int64_t>(space.available) / 5 * 4));
  connect();
  Account account(*this);
  for (const Entry& entry : account.count()) {
    if (entry.name.kind == EntryKind::spill && unlink_unless_pinned(entry.name)) account.bytes -= entry.bytes;
  }
  room_ = static_cast<int64_t>(fs::space(path_).available) + account.bytes;
  cap_ = cap.value_or(mode_ == Mode::refresh ? room_ : room_ / 5 * 4);
  make_room(account, 0, next_time());
}

std::vector<Folder::Entry> Folder::list() const {
  std::vector<Entry> entries;
  for (const std::string& file : names_in(path_)) {
    const std::optional<EntryName> name = EntryName::parse(file);
    struct stat found {};
    if (!name || lstat((path_ / file).c_str(), &found) != 0 || !S_ISREG(found.st_mode)) continue;
    entries.push_back({*name, found.st_size, modification_time(found)});
  }
  return entries;
}

// A kept run file may go on with pages of another prompt, and so be larger than was reserved.
int64_t Folder::bytes_of(std::span<const Keep> keeps) const {
  if (keeps.empty()) return 0;
  const std::set<EntryName> kept = kept_entries(keeps);
  int64_t bytes = 0;
  for (const Entry& entry : list()) bytes += kept.contains(entry.name) ? entry.bytes : 0;
  return std::max(bytes, reserved_bytes(keeps));
}

void Folder::while_nothing_is_evicted(FunctionRef<void()> action) {
  const std::scoped_lock lock(mutex_);
  connect();
  const Account account(*this);
  action();
}

// It frees a little more than is asked, so that not every new file means listing them all.
void Folder::make_room(Account& account, int64_t bytes, int64_t used) {
  if (account.bytes + bytes <= cap_ || bytes > cap_) return;
  std::vector<Entry> entries = account.count();
  if (account.bytes + bytes > cap_) evict(account, std::move(entries), cap_ - cap_ / 32 - bytes, used);
}

bool Folder::give_up(int64_t bytes, int64_t used) {
  const std::scoped_lock lock(mutex_);
  Account account(*this);
  std::vector<Entry> entries = account.count();
  const int64_t before = account.bytes;
  evict(account, std::move(entries), before - std::max(bytes, before / 32), used);
  return account.bytes < before;
}

void Folder::evict(Account& account, std::vector<Entry> entries, int64_t down_to, int64_t used) {
  if (mode_ == Mode::refresh) return;
  const std::set<EntryName> kept = kept_entries(Keep::read_all(*this));
  std::erase_if(entries, [&](const Entry& entry) { return kept.contains(entry.name); });
  const int64_t now = next_time();
  for (Entry& entry : entries) {
    // A time in the future, from a clock that was set back, would keep a file for ever.
    if (entry.name.kind == EntryKind::spill || entry.used > now + kNanosecondsPerSecond) entry.used = 0;
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (entry.used >= used || account.bytes <= down_to) break;
    if (unlink_unless_pinned(entry.name)) account.bytes -= entry.bytes;
  }
}

File Folder::create(const EntryName& name, int64_t bytes, int64_t used) {
  const std::scoped_lock lock(mutex_);
  connect();
  Account account(*this);
  make_room(account, bytes, used);
  // A document's room was reserved, so even later entries make way for it.
  if (account.bytes + bytes > cap_ && kept_entries(Keep::read_all(*this)).contains(name))
    make_room(account, bytes, next_time());
  if (account.bytes + bytes > cap_) throw_errno(EDQUOT);
  account.bytes += bytes;
  File file;
  try {
    account.save();
    file = File(path_of(name), O_WRONLY | O_CREAT | O_EXCL);
    file.resize(bytes);
    return file;
  } catch (const std::system_error&) {
    account.bytes -= bytes;
    if (file) unlink(path_of(name).c_str());
    throw;
  }
}

void Folder::pin(const EntryName& name) {
  const std::scoped_lock lock(mutex_);
  if (pins_[pin_byte(name)]++ == 0) succeeds([&] { pinning_.lock(pin_byte(name), File::Lock::shared); });
}

void Folder::unpin(const EntryName& name) {
  {
    const std::scoped_lock lock(mutex_);
    if (--pins_.at(pin_byte(name)) > 0) return;
    pins_.erase(pin_byte(name));
    succeeds([&] { pinning_.lock(pin_byte(name), File::Lock::none); });
  }
  if (name.kind == EntryKind::spill) remove(name);
}

void Folder::persist(const EntryName& name, int64_t used) const {
  const File file(path_of(name), O_RDONLY);
  if (modification_time(file.status()) < used) set_last_use(name, used);
  file.sync();
}

bool Folder::replace_unless_pinned(const EntryName& name, const EntryName& replacement) {
  const std::scoped_lock lock(mutex_);
  Account account(*this);
  if (!probing_.try_lock(pin_byte(name), File::Lock::exclusive)) return false;
  const Finally unlock([&] { succeeds([&] { probing_.lock(pin_byte(name), File::Lock::none); }); });
  const auto bytes = static_cast<int64_t>(fs::file_size(path_of(name)));
  fs::rename(path_of(replacement), path_of(name));
  account.bytes -= bytes;
  return true;
}

bool Folder::touch(const EntryName& name, int64_t used) const {
  return mode_ == Mode::cache && set_last_use(name, used);
}

bool Folder::set_last_use(const EntryName& name, int64_t used) const {
  return set_modification_time(path_of(name), used);
}

bool Folder::unlink_unless_pinned(const EntryName& name) const {
  if (!probing_.try_lock(pin_byte(name), File::Lock::exclusive)) return false;
  const bool removed = unlink(path_of(name).c_str()) == 0;
  probing_.lock(pin_byte(name), File::Lock::none);
  return removed;
}

bool Folder::remove(const EntryName& name) { return remove(name, true); }

bool Folder::remove_unless_pinned(const EntryName& name) { return remove(name, false); }

bool Folder::remove(const EntryName& name, bool even_if_pinned) {
  const std::scoped_lock lock(mutex_);
  bool removed = false;
  succeeds([&] {
    Account account(*this);
    const auto bytes = static_cast<int64_t>(fs::file_size(path_of(name)));
    removed = even_if_pinned ? fs::remove(path_of(name)) : unlink_unless_pinned(name);
    if (removed) account.bytes = std::max<int64_t>(account.bytes - bytes, sizeof(StoredSum));
  });
  return removed;
}

std::vector<Folder::Entry> Folder::clear() {
  const std::scoped_lock lock(mutex_);
  if (!fs::exists(path_)) return {};
  connect();
  Account account(*this);
  std::vector<Entry> removed = account.count();
  const std::set<EntryName> kept = kept_entries(Keep::read_all(*this));
  std::erase_if(removed, [&](const Entry& entry) {
    return kept.contains(entry.name) || !unlink_unless_pinned(entry.name);
  });
  if (account.count().empty()) {
    ModelNote::remove_all(*this);
    fs::remove(path_ / "lock");
    rmdir(path_.c_str());  // This fails if it holds something of the user's.
  }
  return removed;
}

}  // namespace farspan
