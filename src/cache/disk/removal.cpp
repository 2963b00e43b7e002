#include "cache/disk/removal.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <string_view>
#include <system_error>
#include <unordered_set>

#include "core/finally.h"

namespace farspan {
namespace {

using Tokens = std::span<const int32_t>;

// So many tokens in a row tell one text from another.
constexpr size_t kStretchTokens = 32;
// The stored part of a prompt may end, or begin, within a text's first or last stretch. A wrong guess there
// costs one page, so fewer tokens are proof enough.
constexpr size_t kEdgeTokens = 3;

// A set of stretches of tokens, which outlive it.
class Stretches {
 public:
  void add_all(Tokens text, size_t length) {
    for (size_t start = 0; start + length <= text.size(); ++start)
      all_.insert(view(text.subspan(start, length)));
    if (length <= text.size()) lengths_.insert(length);
  }
  bool contains(Tokens stretch) const { return all_.contains(view(stretch)); }
  // Returns where the first stretch begins that ends after `boundary`, or the size if there is none.
  size_t find(Tokens tokens, size_t boundary) const {
    size_t first = tokens.size();
    for (const size_t length : lengths_) {
      for (size_t end = std::max(boundary + 1, length); end <= tokens.size() && end - length < first; ++end) {
        if (contains(tokens.subspan(end - length, length))) first = end - length;
      }
    }
    return first;
  }

 private:
  static std::string_view view(Tokens tokens) {
    return {reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()};
  }

  std::unordered_set<std::string_view> all_;
  std::set<size_t> lengths_;
};

// Copies the leading pages of each track. A record's checksum depends on its header and its offset.
void copy_pages(const File& from, const EntryHeader& whole, const File& to, const EntryHeader& part,
                const ModelNote& note) {
  Records source{whole.seed(), whole.bytes()};
  Records target{part.seed(), part.bytes()};
  for (const auto& [records, record_bytes] : note.sections) {
    std::vector<std::byte> data(part.pages() * records * record_bytes);
    std::vector<std::byte*> places;
    for (int64_t i = 0; i < part.pages() * records; ++i) places.push_back(data.data() + i * record_bytes);
    source.bytes = target.bytes = record_bytes;
    source.read(from, places);
    target.write(to, places);
    source.offset += whole.pages() * records * Records::stored_bytes(record_bytes);
    target.offset += part.pages() * records * Records::stored_bytes(record_bytes);
  }
  to.write(part.encode().data(), part.bytes(), 0);
  to.sync();
}

}  // namespace

Removal::Removal(Folder& folder, const std::string& document)
    : folder_(folder), tree_(folder), marks_(tree_.pages().size()) {
  for (const Keep& keep : tree_.keeps())
    (keep.document == document ? own_ : kept_).merge(kept_entries({&keep, 1}));
  for (const Page* page : tree_.pages()) {
    if (own_.contains({page->digest})) mark(page, Mark::lead_in);
    if (page->parent == nullptr && own_.contains({page->parent_digest})) mark(page, Mark::chosen);
  }
}

void Removal::mark(const Page* page, Mark mark) {
  if (page != nullptr) marks_[page->index] = std::max(marks_[page->index], mark);
}

void Removal::choose_by_content(std::span<const std::vector<int32_t>> texts) {
  Stretches stretches;
  Stretches edges;
  for (const Tokens text : texts) {
    if (text.size() < kEdgeTokens + 2) continue;
    // In a prompt the first and the last token may merge with their neighbours.
    const Tokens inner = text.subspan(1, text.size() - 2);
    stretches.add_all(inner, std::min(kStretchTokens, inner.size()));
    const size_t edge = std::min(kStretchTokens + 1, text.size());
    edges.add_all(text.first(edge), kEdgeTokens);
    edges.add_all(text.last(edge), kEdgeTokens);
  }
  std::vector<int32_t> joined;
  for (const Page* page : tree_.pages()) {
    const Tokens before = page->parent != nullptr ? page->parent->tokens.last(kStretchTokens) : Tokens();
    joined.assign(before.begin(), before.end());
    joined.insert(joined.end(), page->tokens.begin(), page->tokens.end());
    if (stretches.find(joined, before.size()) < joined.size()) {
      mark(page, Mark::chosen);
      mark(page->parent, Mark::lead_in);
    }
    const bool is_orphan = page->parent == nullptr && page->position > 0;
    if (is_orphan && edges.contains(page->tokens.first(kEdgeTokens))) mark(page, Mark::chosen);
    if (edges.contains(page->tokens.last(kEdgeTokens))) mark(page, Mark::lead_in);
  }
}

bool Removal::choose_by_id(const std::string& id) {
  bool any = false;
  for (const Page* page : tree_.pages()) {
    if (!page->content.hex().starts_with(id) || kept_.contains({page->digest})) continue;
    any = true;
    mark(page, Mark::chosen);
    for (const Page* before = page->parent; before != nullptr; before = before->parent)
      mark(before, Mark::lead_in);
  }
  return any;
}

void Removal::choose_questions() {
  const auto is_own = [&](const Page* page) { return own_.contains({page->digest}); };
  for (const Page* page : tree_.pages()) {
    if (is_own(page) && std::ranges::none_of(page->children, is_own)) mark(page, Mark::chosen);
  }
}

void Removal::choose_all() {
  std::ranges::fill(marks_, Mark::chosen);
  takes_all_ = true;
}

// A choice passes through kept pages, since a question about one document is one about any other that it
// contains.
std::vector<bool> Removal::doomed_pages() const {
  const std::vector<Page*>& pages = tree_.pages();
  std::vector<bool> doomed(pages.size());
  for (const Page* page : pages) {
    doomed[page->index] =
        marks_[page->index] == Mark::chosen || (page->parent != nullptr && doomed[page->parent->index]);
  }
  const auto is_doomed = [&](const Page* page) -> bool { return doomed[page->index]; };
  for (auto next = pages.rbegin(); next != pages.rend(); ++next) {
    const Page& page = **next;
    const bool leads_nowhere =
        marks_[page.index] == Mark::lead_in && std::ranges::all_of(page.children, is_doomed);
    doomed[page.index] = (doomed[page.index] || leads_nowhere) && !kept_.contains({page.digest});
  }
  return doomed;
}

Removal::Result Removal::carry_out() {
  const std::vector<bool> doomed = doomed_pages();
  std::vector<const PageTree::StoredFile*> files;
  for (const PageTree::StoredFile& file : tree_.files()) files.push_back(&file);
  // The ends go first, so that a crash leaves no pages that have lost their start.
  std::ranges::sort(files, std::greater(), [](const PageTree::StoredFile* file) {
    return std::pair(file->header ? file->pages.back()->position : 0, file->entry.name.kind);
  });

  Result result;
  std::vector<bool> leads_to_a_pin(doomed.size());
  for (const PageTree::StoredFile* file : files) {
    const EntryName& name = file->entry.name;
    const std::vector<Page*>& pages = file->pages;
    int64_t staying =
        std::ranges::find_if(pages, [&](const Page* page) -> bool { return doomed[page->index]; }) -
        pages.begin();
    if (name.kind != EntryKind::run && (staying < std::ssize(pages) || (takes_all_ && !kept_.contains(name))))
      staying = 0;
    if (file->header && staying == std::ssize(pages)) continue;

    const bool waits = !takes_all_ && file->header && leads_to_a_pin[pages[staying]->index];
    if (!waits && staying > 0 && cut_short(*file, staying, result)) continue;
    if (!waits && folder_.remove_unless_pinned(name)) {
      ++result.files;
      result.bytes += file->entry.bytes;
    } else if (access(folder_.path_of(name).c_str(), F_OK) == 0) {
      // A pinned file without a header is being written, and is this document's only if it has such a name.
      result.files_in_use += file->header || takes_all_ || own_.contains(name) ? 1 : 0;
      const Page* page = file->header ? pages.back() : nullptr;
      for (; page != nullptr && !leads_to_a_pin[page->index]; page = page->parent)
        leads_to_a_pin[page->index] = true;
    }
  }
  return result;
}

// Replaces a run file by one of its first pages. If that fails, the whole file has to go.
bool Removal::cut_short(const PageTree::StoredFile& file, int64_t pages, Result& result) {
  const EntryHeader& whole = *file.header;
  EntryHeader part = whole;
  part.tokens.resize(pages * kDiskPageTokens);
  part.payload_bytes = whole.payload_bytes / whole.pages() * pages;
  const int64_t bytes = part.bytes() + part.payload_bytes;

  const EntryName copy{Digest::random(), EntryKind::spill};
  folder_.pin(copy);
  const Finally discard([&] { folder_.unpin(copy); });
  try {
    const std::optional<ModelNote> note = ModelNote::read(folder_, whole.key);
    if (!note) return false;
    copy_pages(File(folder_.path_of(file.entry.name), O_RDONLY), whole, folder_.create(copy, bytes, 0), part,
               *note);
    folder_.set_last_use(copy, file.entry.used);
    if (!folder_.replace_unless_pinned(file.entry.name, copy)) {
      ++result.files_in_use;
      return true;
    }
  } catch (const std::system_error&) {
    return false;
  }
  ++result.files;
  result.bytes += file.entry.bytes - bytes;
  return true;
}

}  // namespace farspan
