#include "engine/cache_documents.h"

#include <algorithm>
#include <deque>
#include <map>

#include "cache/disk/page_tree.h"

namespace farspan {
namespace {

using Page = PageTree::Page;

// These reach past a long system message.
constexpr int64_t kFirstPages = 16;

// Gives each page to one document. Where prompts part, a branch that is no longer than what they share is a
// question, and a longer one is another document.
class Grouping {
 public:
  Grouping(const Folder& folder, const PageTree& tree)
      : folder_(folder), tree_(tree), heights_(tree.pages().size()), row_of_(tree.pages().size()) {
    const std::vector<Page*>& pages = tree.pages();
    for (auto next = pages.rbegin(); next != pages.rend(); ++next) {
      const Page* longest = longest_child(**next);
      heights_[(*next)->index] = kDiskPageTokens + (longest != nullptr ? heights_[longest->index] : 0);
    }
    for (const Keep& keep : tree.keeps()) add_kept(keep);
    for (const Page* page : pages) {
      if (row_of_[page->index] == nullptr) add_unkept(*page);
    }
  }

  std::vector<CachedDocument> documents() {
    std::vector<CachedDocument> documents;
    for (Row& row : rows_) {
      if (row.start != nullptr) name_after_start(row);
      if (row.document.kept || row.document.stored_tokens > 0) documents.push_back(std::move(row.document));
    }
    std::ranges::stable_sort(documents, std::greater(), &CachedDocument::last_used);
    return documents;
  }

 private:
  struct Row {
    CachedDocument document{};
    const Page* start = nullptr;  // of one that is not kept: the first page that no other document has
  };

  const Page* longest_child(const Page& page) const {
    const auto longest = std::ranges::max_element(page.children, {},
                                                  [&](const Page* child) { return heights_[child->index]; });
    return longest != page.children.end() ? *longest : nullptr;
  }
  bool is_long(const Page& branch) const { return heights_[branch.index] > branch.position; }

  Row& new_row(const Digest& key) {
    Row& row = rows_.emplace_back();
    row.document.key = key.hex();
    const auto [path, is_new] = model_paths_.try_emplace(key);
    if (is_new) path->second = ModelNote::read(folder_, key).value_or(ModelNote{}).model_path;
    row.document.model_path = path->second;
    return row;
  }

  void count(const Page& page, Row& row) {
    row.document.bytes += page.bytes;
    row.document.last_used =
        std::max(row.document.last_used, static_cast<double>(page.used) / kNanosecondsPerSecond);
    if (row_of_[page.index] == nullptr) row_of_[page.index] = &row;
  }

  void add_kept(const Keep& keep) {
    Row& row = new_row(keep.key);
    row.document.id = keep.document;
    row.document.kept = true;
    row.document.tokens = std::ssize(keep.pages) * kDiskPageTokens;
    for (const Digest& digest : keep.pages) {
      const Page* page = tree_.find(digest);
      if (page == nullptr) continue;
      count(*page, row);
      row.document.stored_tokens += page->in_run ? kDiskPageTokens : 0;
    }
  }

  void add_unkept(const Page& page) {
    Row* row = page.parent != nullptr ? row_of_[page.parent->index] : nullptr;
    if (row == nullptr || (is_long(page) && (row->document.kept || &page != longest_child(*page.parent)))) {
      row = &new_row(page.header->key);
      row->start = &page;
    } else if (is_long(page) && std::ranges::count_if(page.parent->children,
                                                      [&](const Page* one) { return is_long(*one); }) > 1) {
      row->start = &page;
    }
    count(page, *row);
    if (row->document.kept || !page.in_run) return;
    row->document.tokens = std::max(row->document.tokens, page.position + kDiskPageTokens);
    row->document.stored_tokens = row->document.tokens;
  }

  void name_after_start(Row& row) const {
    row.document.id = row.start->content.hex().substr(0, kUnnamedIdDigits);
    std::vector<Token>& tokens = row.document.first_tokens;
    for (const Page* page = row.start; page != nullptr && std::ssize(tokens) < kFirstPages * kDiskPageTokens;
         page = longest_child(*page))
      tokens.insert(tokens.end(), page->tokens.begin(), page->tokens.end());
  }

  const Folder& folder_;
  const PageTree& tree_;
  std::vector<int64_t> heights_;  // by page: the tokens of the longest branch that starts with it
  std::deque<Row> rows_;
  std::vector<Row*> row_of_;  // by page
  std::map<Digest, std::string> model_paths_;
};

}  // namespace

std::vector<CachedDocument> documents_in(const Folder& folder) {
  const PageTree tree(folder);
  return Grouping(folder, tree).documents();
}

}  // namespace farspan
