#include "cache/disk/disk_tier.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace farspan {
namespace {

bool holds(const EntryHeader& header, int64_t index, const PageContents& page) {
  if (index >= header.pages() || header.position + index * kDiskPageTokens != page.position) return false;
  return (index > 0 || header.parent == page.parent) &&
         std::ranges::equal(header.tokens_of(index), page.tokens);
}

int64_t tail_bytes(const DiskTier::TailPages& memory) {
  int64_t bytes = 0;
  for (const std::span<std::byte> page : memory) bytes += Records::stored_bytes(std::ssize(page));
  return bytes;
}

void for_each_tail_page(const EntryHeader& header, const DiskTier::TailPages& memory,
                        FunctionRef<void(const Records&, std::span<std::byte* const>)> visit) {
  Records record{header.seed(), header.bytes()};
  for (const std::span<std::byte> page : memory) {
    record.bytes = std::ssize(page);
    visit(record, std::array{page.data()});
    record.offset += Records::stored_bytes(record.bytes);
  }
}

std::string reason_for(const std::system_error& error) {
  if (error.code() == std::errc::bad_message) return "a checksum is wrong";
  if (error.code() == std::errc::no_message_available) return "it is cut off";
  return error.code().message();
}

}  // namespace

DiskTier::DiskTier(const CacheLayout& layout, const DiskOptions& options)
    : folder_(options.kv_dir), label_(options.label), sharers_(options.sharers) {
  FARSPAN_INVARIANT(layout.page_tokens == kDiskPageTokens);
  std::string identity = text("format {}\n{}", kCacheFormatVersion, options.identity);
  int64_t offset = 0;
  for (const TrackLayout& track : layout.tracks) {
    const int64_t records = track.pool ? 0 : track.spec.top_k > 0 ? track.page_rows : 1;
    sections_.push_back(
        {offset, records, track.page_bytes / std::max<int64_t>(records, 1), track.spec.top_k == 0});
    offset += records * Records::stored_bytes(sections_.back().record_bytes);
    identity += text("\n{} {} {} {}", name_of(track.format), track.page_rows, track.page_bytes, records);
  }
  sections_.push_back({offset});
  key_ = Digest::of(identity);
  try {
    folder_.open(options.cap);
  } catch (const std::system_error& error) {
    why_unwritable_ = error.code().message();
    note_failed_write(error);
  }
}

// The last run may not fit, whole as it is.
int64_t DiskTier::capacity(int64_t written_at_once) const {
  if (!why_unwritable_.empty())
    return folder_.bytes() / std::max<int64_t>(sections_.back().offset * sharers_, 1);
  return std::max<int64_t>(
      std::min(folder_.cap(), folder_.room()) / stored_page_bytes() - std::min(kExtentPages, written_at_once),
      0);
}

PageContents DiskTier::contents_after(const PageContents* previous, std::span<const int32_t> tokens,
                                      bool shared) const {
  PageContents page{.parent = previous != nullptr ? previous->digest : key_,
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
  return discarded_.contains(name);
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

DiskPage DiskTier::find(const DiskPage& previous, const PageContents& page) {
  if (!page.shared) return {};
  if (previous.run && holds(previous.run->header, previous.index + 1, page))
    return {previous.run, previous.index + 1};
  const EntryName name{page.digest};
  const std::optional<EntryHeader> header = header_of(name);
  if (!header || !holds(*header, 0, page)) return {};
  return {std::make_shared<Run>(Run{name, *header, header->seed()}), 0};
}

Records DiskTier::records_of(const Run& run, size_t track, int64_t first) const {
  const Section& section = sections_[track];
  const int64_t offset = run.header.bytes() + run.header.pages() * section.offset;
  return {run.seed, offset + first * Records::stored_bytes(section.record_bytes), section.record_bytes};
}

// Leaves a pin on it, unless it throws.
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
  bytes_written_ += bytes;
  const std::scoped_lock lock(mutex_);
  discarded_.erase(name);
}

std::shared_ptr<const Run> DiskTier::write_run(std::span<const PageContents> pages,
                                               std::span<const std::vector<std::byte*>> memory, bool shared,
                                               int64_t used) {
  const EntryHeader header = header_for(pages, std::ssize(pages) * sections_.back().offset);
  const EntryName name = shared ? EntryName{pages[0].digest} : EntryName{Digest::random(), EntryKind::spill};
  auto run = std::make_shared<const Run>(Run{name, header, header.seed()});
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
      const std::shared_ptr<const Run> run = write_run(pages, memory.subspan(copies.size()), shared, used);
      for (int64_t index = 0; index < std::ssize(pages); ++index) {
        if (index > 0) folder_.pin(run->name);
        copies.push_back({run, index});
      }
    } catch (const std::system_error& error) {
      if (shared && error.code() == std::errc::file_exists) continue;  // another process is writing it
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
        file = File(folder_.path_of(start.run->name), O_RDONLY);
        // What follows in the file is another layer's, or rows that nobody chose.
        posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_RANDOM);
      }
      const Records records = records_of(*start.run, track, start.record);
      const int64_t count = std::ssize(targets);
      if (sections_[track].scanned && count * records.bytes >= kLeastDirectRead &&
          targets.back() == start.target + (count - 1) * records.bytes) {
        records.read_directly(std::exchange(file, {}), start.target, count);
      } else {
        records.read(file, targets);
      }
    } catch (const std::system_error& error) {
      throw DamagedRun(start.run, reason_for(error));
    }
  }
  bytes_read_ += std::ssize(reads) * sections_[track].record_bytes;
}

void DiskTier::discard(const EntryName& name, uint64_t seed, const std::string& why) {
  try {
    const std::optional<EntryHeader> header = EntryHeader::read(File(folder_.path_of(name), O_RDONLY));
    if (header && header->seed() != seed) return;  // it was evicted, and someone has used the name again
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    if (code == EMFILE || code == ENFILE || code == ENOMEM) return;  // no fault of the file's
  }
  ++damaged_;
  warn(text("{} cannot be used ({}), so its tokens are computed again", folder_.path_of(name).string(), why));
  if (folder_.remove(name) || access(folder_.path_of(name).c_str(), F_OK) != 0) return;
  const std::scoped_lock lock(mutex_);
  discarded_.insert(name);
}

void DiskTier::store_tail(const PageContents& page, const TailPages& memory) {
  const EntryName name{page.digest, EntryKind::tail};
  try {
    if (!header_of(name)) {
      const EntryHeader header = header_for({&page, 1}, tail_bytes(memory));
      write_entry(name, header, next_time(), [&](const File& file) {
        for_each_tail_page(header, memory,
                           [&](const Records& record, auto source) { record.write(file, source); });
      });
      folder_.unpin(name);
    }
    folder_.touch(name, next_time());
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::file_exists) note_failed_write(error);
  }
}

void DiskTier::touch_tail(const PageContents& page, int64_t used) const {
  folder_.touch({page.digest, EntryKind::tail}, used);
}

bool DiskTier::has_tail(const PageContents& page) const {
  const EntryName name{page.digest, EntryKind::tail};
  return !is_discarded(name) && access(folder_.path_of(name).c_str(), R_OK) == 0;
}

bool DiskTier::read_tail(const PageContents& page, const TailPages& memory) {
  const EntryName name{page.digest, EntryKind::tail};
  const std::optional<EntryHeader> header = header_of(name);
  if (!header || !holds(*header, 0, page)) return false;
  try {
    const File file(folder_.path_of(name), O_RDONLY);
    for_each_tail_page(*header, memory,
                       [&](const Records& record, auto target) { record.read(file, target); });
  } catch (const std::system_error& error) {
    discard(name, header->seed(), reason_for(error));
    return false;
  }
  bytes_read_ += header->payload_bytes;
  return true;
}

void DiskTier::note_failed_write(const std::system_error& error) {
  ++failed_writes_;
  {
    const std::scoped_lock lock(mutex_);
    if (!write_faults_.insert(error.code().value()).second) return;
  }
  const std::string why = error.code().value() == EDQUOT
                              ? text("it is at its cap of {} bytes, or at a quota", folder_.cap())
                              : error.code().message();
  warn(text("{} cannot be written to ({}); new tokens stay in memory while there is room",
            folder_.path().string(), why));
}

void DiskTier::warn(std::string message) {
  const std::scoped_lock lock(mutex_);
  if (warnings_.size() < kMostWarnings) warnings_.push_back(std::move(message));
}

std::vector<std::string> DiskTier::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace farspan
