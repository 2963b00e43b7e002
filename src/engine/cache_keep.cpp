#include "engine/cache_keep.h"

#include <fcntl.h>

#include <algorithm>
#include <optional>
#include <set>
#include <system_error>

#include "cache/disk/side_files.h"
#include "core/error.h"
#include "core/integers.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

int64_t snapshot_bytes_at(const CacheLayout& layout, int64_t position) {
  if (layout.windows.empty() && layout.states.empty()) return 0;
  int64_t bytes = EntryHeader::bytes_for(1);
  for (const TrackLayout& track : layout.tracks) {
    if (!track.pool) continue;
    const int64_t first_page = layout.windows[*track.pool].first_row(position) / track.page_rows;
    bytes += (position / track.page_rows - first_page) * Records::stored_bytes(track.page_bytes);
  }
  for (const StateLayout& state : layout.states)
    bytes += Records::stored_bytes(state.spec.values * int64_t{sizeof(float)});
  return bytes;
}

std::vector<PageContents> pages_of(const KeepOrder& order, const DiskTier& disk) {
  std::vector<PageContents> pages;
  for (std::span rest(order.tokens); rest.size() >= kDiskPageTokens; rest = rest.subspan(kDiskPageTokens)) {
    pages.push_back(disk.contents_after(pages.empty() ? nullptr : &pages.back(), rest.first(kDiskPageTokens),
                                        true, order.salt));
  }
  return pages;
}

// Returns the files that hold the pages and the snapshot, or nothing if any is missing.
std::optional<std::set<EntryName>> files_of(const Keep& keep, std::span<const PageContents> pages,
                                            DiskTier& disk) {
  std::set<EntryName> files;
  DiskPage copy;
  for (const PageContents& page : pages) {
    copy = disk.find(copy, page);
    if (!copy.run) return std::nullopt;
    files.insert(copy.run->name);
  }
  if (const std::optional<EntryName> snapshot = keep.snapshot()) {
    if (!EntryHeader::read(disk.folder().path_of(*snapshot))) return std::nullopt;
    files.insert(*snapshot);
  }
  return files;
}

void require_room(const Keep& keep, std::vector<Keep> keeps, const DiskTier& disk,
                  ProcessGroup& process_group) {
  const Folder& folder = disk.folder();
  std::erase_if(keeps, [&](const Keep& other) { return other.document == keep.document; });
  const int64_t reserved = reserved_bytes(keeps);
  const int64_t others = folder.bytes_of(keeps);
  keeps.push_back(keep);
  const int64_t own = process_group.max(reserved_bytes(keeps) - reserved) * disk.ranks_per_folder();
  const int64_t needed = Folder::kOwnBytes + others + own;
  const std::string takes =
      text("the document takes {} bytes{}", own,
           others > 0 ? text(", beside {} for those that are kept already", others) : "");
  require(needed <= folder.room(), "{}, and the disk of {} has {}; free some, or choose another kv_dir",
          takes, folder.path().string(), folder.room());
  require(needed <= folder.cap(), "{}; set kv_disk to at least {} bytes ({}MiB) in place of {}{}", takes,
          needed, ceil_div(needed, kMebibyte), folder.cap(), others > 0 ? ", or remove a document" : "");
}

bool keep_or_throw(const KeepOrder& order, DiskTier& disk, const CacheLayout& layout,
                   ProcessGroup& process_group) {
  Folder& folder = disk.folder();
  const std::vector<PageContents> pages = pages_of(order, disk);
  Keep keep{order.document, disk.key(), disk.stored_page_bytes() / disk.ranks_per_folder(),
            snapshot_bytes_at(layout, std::ssize(pages) * kDiskPageTokens)};
  for (const PageContents& page : pages) keep.pages.push_back(page.digest);

  const std::vector<Keep> keeps = Keep::read_all(folder);
  const bool is_kept = std::ranges::count(keeps, keep) > 0;
  if (!process_group.all(is_kept && files_of(keep, pages, disk))) {
    if (!disk.why_unwritable().empty())
      refuse_file("{} cannot be written to ({})", folder.path().string(), disk.why_unwritable());
    require_room(keep, keeps, disk, process_group);
    const std::vector<Digest> keys = process_group.all_gather(disk.key());
    folder.while_nothing_is_evicted([&] {
      if (!is_kept) keep.write(folder);
      for (const Keep& earlier : keeps) {
        if (earlier.document == keep.document && std::ranges::count(keys, earlier.key) == 0)
          earlier.remove(folder);
      }
    });
  }
  disk.note_model();

  const std::optional<std::set<EntryName>> files = files_of(keep, pages, disk);
  if (files && order.syncs) {
    for (const EntryName& name : *files) folder.persist(name, 0);
    File(folder.path() / ".", O_RDONLY | O_DIRECTORY).sync();
  }
  return process_group.all(files.has_value());
}

}  // namespace

bool keep_prefix(const KeepOrder& order, DiskTier& disk, const CacheLayout& layout,
                 ProcessGroup& process_group) {
  require(is_document_id(order.document), "a document's id must be 32 hexadecimal digits, got '{}'",
          order.document);
  try {
    return keep_or_throw(order, disk, layout, process_group);
  } catch (const std::system_error& error) {
    refuse_file("{}: the document cannot be kept: {}", disk.folder().path().string(), error.code().message());
  }
}

}  // namespace farspan
