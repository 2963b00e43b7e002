#include "cache/disk/disk_tier.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "cache/disk/side_files.h"
#include "core/error.h"

namespace farspan {
namespace {

// A new engine reads so many headers at most, unless one has its outdated key.
constexpr int64_t kMaxHeadersSearched = 1024;

bool holds(const EntryHeader& header, int64_t index, const PageContents& page) {
  if (index >= header.pages() || header.position + index * kDiskPageTokens != page.position) return false;
  return (index > 0 || header.parent == page.parent) &&
         std::ranges::equal(header.tokens_of(index), page.tokens);
}

int64_t snapshot_bytes(const DiskTier::SnapshotPages& memory) {
  int64_t bytes = 0;
  for (const std::span<std::byte> page : memory) bytes += Records::stored_bytes(std::ssize(page));
  return bytes;
}

void for_each_snapshot_page(const EntryHeader& header, const DiskTier::SnapshotPages& memory,
                            FunctionRef<void(const Records&, std::span<std::byte* const>)> visit) {
  Records record{header.seed(), header.bytes()};
  for (const std::span<std::byte> page : memory) {
    record.bytes = std::ssize(page);
    visit(record, std::array{page.data()});
    record.offset += Records::stored_bytes(record.bytes);
  }
}

std::string reason_for(std::error_code cause) {
  if (cause == std::errc::bad_message) return "a checksum is wrong";
  if (cause == std::errc::no_message_available) return "it is cut off";
  return cause.message();
}

int64_t records_per_page(const TrackLayout& track) {
  return track.pool ? 0 : track.spec.top_k > 0 ? track.page_rows : 1;
}

int64_t kept_beside_largest(const Folder& folder, const Digest& key) {
  std::vector<Keep> keeps = Keep::read_all(folder);
  const int64_t all = folder.bytes_of(keeps);
  const auto largest = std::ranges::max_element(
      keeps, {}, [&](const Keep& keep) { return keep.key == key ? std::ssize(keep.pages) : -1; });
  if (largest == keeps.end() || largest->key != key) return all;
  std::erase_if(keeps,
                [document = largest->document](const Keep& keep) { return keep.document != document; });
  return all - reserved_bytes(keeps);
}

}  // namespace

Digest DiskTier::key_for(const CacheLayout& layout, const std::string& identity) {
  std::string all = text("format {}\n{}", kCacheFormatVersion, identity);
  for (const TrackLayout& track : layout.tracks)
    all += text("\n{} {} {} {}", name_of(track.format), track.page_rows, track.page_bytes,
                records_per_page(track));
  for (const StateLayout& state : layout.states) all += text("\nstate {}", state.spec.values);
  return Digest::of(all);
}

DiskTier::DiskTier(const CacheLayout& layout, const DiskOptions& options)
    : folder_(options.kv_dir, options.mode),
      outdated_key_(options.outdated_key),
      outdated_notice_(options.outdated_notice),
      label_(options.label),
      model_path_(options.model_path),
      ranks_per_folder_(options.ranks_per_folder) {
  FARSPAN_INVARIANT(layout.page_tokens == kDiskPageTokens);
  int64_t offset = 0;
  for (const TrackLayout& track : layout.tracks) {
    const int64_t records = records_per_page(track);
    sections_.push_back(
        {offset, records, track.page_bytes / std::max<int64_t>(records, 1), track.spec.top_k == 0});
    offset += records * Records::stored_bytes(sections_.back().record_bytes);
  }
  sections_.push_back({offset});
  key_ = key_for(layout, options.identity);
  try {
    folder_.open(options.cap);
    kept_bytes_ = kept_beside_largest(folder_, key_);
  } catch (const std::system_error& error) {
    why_unwritable_ = error.code().message();
    note_failed_write(error);
  }
  if (!outdated_notice_.empty()) look_for_outdated_entries();
}

// Only a prefix with its first run file can be refreshed. In a large folder this may miss them, and `find`
// then gives the notice when a prompt would have hit one.
void DiskTier::look_for_outdated_entries() {
  try {
    int64_t headers = 0;
    bool has_key = false;
    for (const Folder::Entry& entry : folder_.list()) {
      if (entry.name.kind != EntryKind::run) continue;
      if (!has_key && ++headers > kMaxHeadersSearched) return;
      const std::optional<EntryHeader> header = EntryHeader::read(folder_.path_of(entry.name));
      if (!header || header->key != outdated_key_) continue;
      has_key = true;
      if (header->position == 0) return warn("outdated", outdated_notice_);
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): it is only a notice
  }
}

// A run file is written whole, so the last one may not fit.
int64_t DiskTier::capacity(int64_t written_at_once) const {
  if (!why_unwritable_.empty())
    return folder_.bytes() / std::max<int64_t>(sections_.back().offset * ranks_per_folder_, 1);
  return std::max<int64_t>((std::min(folder_.cap(), folder_.room()) - kept_bytes_) / stored_page_bytes() -
                               std::min(kExtentPages, written_at_once),
                           0);
}

PageContents DiskTier::contents_after(const PageContents* previous, std::span<const int32_t> tokens,
                                      bool shared, Salt salt) const {
  // A refresh can tell the salt from a first page's header, since that also has the key.
  const Digest root{key_.low ^ salt, key_.high};
  PageContents page{.parent = previous != nullptr ? previous->digest : root,
                    .digest = {},
                    .position = previous != nullptr ? previous->position + kDiskPageTokens : 0,
                    .shared = shared};
  page.digest = shared ? page.parent.then(tokens) : Digest::random();
  std::ranges::copy(tokens, page.tokens.begin());
  return page;
}

EntryHeader DiskTier::header_for(std::span<const PageContents> pages, int64_t payload_bytes) const {
  EntryHeader header{key_, pages[0].parent, pages[0].position, payload_bytes, label_, {}};
  for (const PageContents& page : pages)
    header.tokens.insert(header.tokens.end(), page.tokens.begin(), page.tokens.end());
  return header;
}

bool DiskTier::is_discarded(const EntryName& name) const {
  const std::scoped_lock lock(mutex_);
  return discarded_.contains(name) || set_aside_.contains(name);
}

std::optional<EntryHeader> DiskTier::header_of(const EntryName& name) {
  if (is_discarded(name)) return std::nullopt;
  try {
    std::optional<EntryHeader> header = EntryHeader::read(File(folder_.path_of(name), O_RDONLY));
    // The header is written last, and one that is being written is pinned.
    if (!header && folder_.remove_unless_pinned(name)) ++damaged_;
    return header && header->key == key_ ? header : std::nullopt;
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

void DiskTier::note_model() const {
  ModelNote note{.model_path = model_path_};
  for (const Section& section : std::span(sections_).first(sections_.size() - 1))
    note.sections.push_back({section.records, section.record_bytes});
  try {
    if (ModelNote::read(folder_, key_) != note) note.write(folder_, key_);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): no engine needs it
  }
}

// A file that is only damaged is not gone, so that a read reports it.
bool DiskTier::is_gone(const RunFile& run) const {
  const std::filesystem::path path = folder_.path_of(run.name);
  struct stat found {};
  if (stat(path.c_str(), &found) != 0) return errno == ENOENT;
  try {
    return found.st_size < run.header.bytes() + run.header.payload_bytes && EntryHeader::read(path);
  } catch (const std::system_error&) {
    return false;
  }
}

DiskPage DiskTier::find(const DiskPage& previous, const PageContents& page) {
  if (!page.shared) return {};
  if (previous.run && holds(previous.run->header, previous.index + 1, page))
    return {previous.run, previous.index + 1};
  const EntryName name{page.digest};
  const std::optional<EntryHeader> header = header_of(name);
  if (header && holds(*header, 0, page))
    return {std::make_shared<RunFile>(RunFile{name, *header, header->seed()}), 0};
  if (page.position == 0 && !outdated_notice_.empty() &&
      access(folder_.path_of({outdated_key_.then(page.tokens)}).c_str(), F_OK) == 0) {
    warn("outdated", outdated_notice_);
  }
  return {};
}

Records DiskTier::records_of(const RunFile& run, size_t track, int64_t first) const {
  const Section& section = sections_[track];
  const int64_t offset = run.header.bytes() + run.header.pages() * section.offset;
  return {run.seed, offset + first * Records::stored_bytes(section.record_bytes), section.record_bytes};
}

// Leaves a pin on the entry, unless it throws.
void DiskTier::write_entry(const EntryName& name, const EntryHeader& header, int64_t used,
                           FunctionRef<void(const File&)> write_payload) {
  const int64_t bytes = header.bytes() + header.payload_bytes;
  for (bool first_try = true;; first_try = false) {
    folder_.pin(name);
    File file;
    try {
      file = folder_.create(name, bytes, used);
      write_payload(file);
      file.write(header.encode().data(), header.bytes(), 0);
      break;
    } catch (const std::system_error& error) {
      if (file) folder_.remove(name);
      folder_.unpin(name);
      if (!first_try || error.code() != std::errc::no_space_on_device || !folder_.give_up(bytes, used)) throw;
    }
  }
  if (const auto planned = planned_.find(name); planned != planned_.end())
    folder_.set_last_use(name, planned->second);
  bytes_written_ += bytes;
  const std::scoped_lock lock(mutex_);
  discarded_.erase(name);
  set_aside_.erase(name);
}

std::shared_ptr<const RunFile> DiskTier::write_run(std::span<const PageContents> pages,
                                                   std::span<const std::vector<std::byte*>> memory,
                                                   bool shared, int64_t used) {
  const EntryHeader header = header_for(pages, std::ssize(pages) * sections_.back().offset);
  const EntryName name = shared ? EntryName{pages[0].digest} : EntryName{Digest::random(), EntryKind::spill};
  auto run = std::make_shared<const RunFile>(RunFile{name, header, header.seed()});
  write_entry(name, header, used, [&](const File& file) {
    for (size_t track = 0; track + 1 < sections_.size(); ++track) {
      std::vector<std::byte*> sources;
      for (const std::vector<std::byte*>& page : memory) {
        for (int64_t i = 0; i < sections_[track].records; ++i)
          sources.push_back(page[track] + i * sections_[track].record_bytes);
      }
      records_of(*run, track, 0).write(file, sources);
    }
  });
  if (shared && header.position == 0) note_model();
  return run;
}

std::vector<DiskPage> DiskTier::store(std::span<const PageContents> pages,
                                      std::span<const std::vector<std::byte*>> memory, int64_t used) {
  std::vector<DiskPage> copies;
  // Another request or process may have been first.
  while (copies.size() < pages.size()) {
    const DiskPage found = find(copies.empty() ? DiskPage{} : copies.back(), pages[copies.size()]);
    if (!found.run) break;
    folder_.pin(found.run->name);
    copies.push_back(found);
  }
  pages = pages.subspan(copies.size());
  if (pages.empty()) return copies;

  for (const bool shared : {pages[0].shared, false}) {
    try {
      const std::shared_ptr<const RunFile> run =
          write_run(pages, memory.subspan(copies.size()), shared, used);
      for (int64_t index = 0; index < std::ssize(pages); ++index) {
        if (index > 0) folder_.pin(run->name);
        copies.push_back({run, index});
      }
    } catch (const std::system_error& error) {
      if (shared && error.code() == std::errc::file_exists) continue;  // Another process is writing it.
      note_failed_write(error);
    }
    break;
  }
  return copies;
}

void DiskTier::read(size_t track, std::span<const Read> reads) {
  File file;
  std::vector<std::byte*> targets;
  for (size_t first = 0; first < reads.size(); first += targets.size()) {
    const Read& start = reads[first];
    targets.clear();
    for (const Read& next : reads.subspan(first)) {
      if (next.run != start.run || next.record != start.record + std::ssize(targets)) break;
      targets.push_back(next.target);
    }
    try {
      if (!file || reads[first - 1].run != start.run) {
        file = {};  // A reader holds one descriptor at a time.
        file = File(folder_.path_of(start.run->name), O_RDONLY);
        // What follows in the file is another layer's, or rows that nobody chose.
        file.advise_random_reads();
      }
      const Records records = records_of(*start.run, track, start.record);
      const int64_t count = std::ssize(targets);
      if (sections_[track].scanned && count * records.bytes >= kMinDirectRead &&
          targets.back() == start.target + (count - 1) * records.bytes) {
        records.read_directly(std::exchange(file, {}), start.target, count);
      } else {
        records.read(file, targets);
      }
    } catch (const std::system_error& error) {
      throw DamagedRun(start.run, error.code());
    }
  }
  bytes_read_ += std::ssize(reads) * sections_[track].record_bytes;
}

void DiskTier::discard(const EntryName& name, uint64_t seed, std::error_code cause) {
  const std::filesystem::path path = folder_.path_of(name);
  bool damaged = is_file_damage(cause);
  try {
    const std::optional<EntryHeader> header = EntryHeader::read(path);
    if (header && header->seed() != seed) return;  // It was evicted, and its name is in use again.
  } catch (const std::system_error&) {
    damaged = false;  // The whole disk may be failing for a while.
  }
  const std::string why = reason_for(cause);
  warn("read: " + why, text("{} cannot be {} ({}), so its tokens are computed again", path.string(),
                            damaged ? "used" : "read at present", why));
  if (damaged) ++damaged_;
  if (damaged && (folder_.remove(name) || access(path.c_str(), F_OK) != 0)) return;
  const std::scoped_lock lock(mutex_);
  (damaged ? discarded_ : set_aside_).insert(name);
}

void DiskTier::restore_set_aside() {
  const std::scoped_lock lock(mutex_);
  set_aside_.clear();
}

void DiskTier::store_snapshot(const PageContents& page, const SnapshotPages& memory) {
  const EntryName name{page.digest, EntryKind::snapshot};
  if (folder_.mode() == Folder::Mode::refresh && !planned_.contains(name)) return;
  try {
    if (!header_of(name)) {
      const EntryHeader header = header_for({&page, 1}, snapshot_bytes(memory));
      write_entry(name, header, next_time(), [&](const File& file) {
        for_each_snapshot_page(header, memory,
                               [&](const Records& record, auto source) { record.write(file, source); });
      });
      folder_.unpin(name);
    }
    folder_.touch(name, next_time());
  } catch (const std::system_error& error) {
    // At its cap, a cache keeps fewer snapshots.
    const bool gives_way = error.code().value() == EDQUOT && folder_.mode() == Folder::Mode::cache;
    if (gives_way && snapshot_bytes(memory) > folder_.cap() / 2) {
      warn("snapshot", text("kv_disk is {} bytes and a snapshot takes {}, so prefixes may not outlive this "
                            "engine; raise kv_disk",
                            folder_.cap(), snapshot_bytes(memory)));
    }
    if (!gives_way && error.code() != std::errc::file_exists) note_failed_write(error);
  }
}

void DiskTier::touch_snapshot(const PageContents& page, int64_t used) const {
  folder_.touch({page.digest, EntryKind::snapshot}, used);
}

bool DiskTier::has_snapshot(const PageContents& page) const {
  const EntryName name{page.digest, EntryKind::snapshot};
  return !is_discarded(name) && access(folder_.path_of(name).c_str(), R_OK) == 0;
}

bool DiskTier::read_snapshot(const PageContents& page, const SnapshotPages& memory) {
  const EntryName name{page.digest, EntryKind::snapshot};
  const std::optional<EntryHeader> header = header_of(name);
  if (!header || !holds(*header, 0, page)) return false;
  try {
    const File file(folder_.path_of(name), O_RDONLY);
    for_each_snapshot_page(*header, memory,
                           [&](const Records& record, auto target) { record.read(file, target); });
  } catch (const std::system_error& error) {
    discard(name, header->seed(), error.code());
    return false;
  }
  bytes_read_ += header->payload_bytes;
  return true;
}

std::string DiskTier::why_full() const {
  const std::scoped_lock lock(mutex_);
  const std::string path = folder_.path().string();
  const int code = write_fault_.value();
  if (code == EMFILE || code == ENFILE) {
    return text("{} cannot be written to ({}); raise the limit on open files, with ulimit -n", path,
                write_fault_.message());
  }
  return text("memory is full, and {} takes no more{}; raise kv_memory or kv_disk, or free some of that disk",
              path, code == 0 || code == EDQUOT ? "" : text(" ({})", write_fault_.message()));
}

void DiskTier::note_failed_write(const std::system_error& error) {
  ++failed_writes_;
  {
    const std::scoped_lock lock(mutex_);
    write_fault_ = error.code();
  }
  const std::string why = error.code().value() == EDQUOT
                              ? text("it is at its cap of {} bytes, or at a quota", folder_.cap())
                              : error.code().message();
  warn("write: " + why,
       text("{} cannot be written to ({}){}", folder_.path().string(), why,
            folder_.mode() == Folder::Mode::cache ? "; new tokens stay in memory while there is room" : ""));
}

void DiskTier::warn(const std::string& topic, std::string message) {
  const std::scoped_lock lock(mutex_);
  if (warnings_.size() < kMaxWarnings && warned_of_.insert(topic).second)
    warnings_.push_back(std::move(message));
}

std::vector<std::string> DiskTier::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace farspan
