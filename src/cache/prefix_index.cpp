#include "cache/prefix_index.h"

namespace farspan {

std::vector<PrefixIndex::Hit> PrefixIndex::find(std::span<const int32_t> tokens) const {
  std::vector<Hit> hits;
  uint64_t parent = 0;
  for (; std::ssize(tokens) >= step_tokens_; tokens = tokens.subspan(step_tokens_)) {
    const auto found = steps_.find(Probe{parent, tokens.first(step_tokens_)});
    if (found == steps_.end()) break;
    if (hits.empty() || hits.back().steps == steps_per_page_) hits.emplace_back();
    hits.back().pages = found->second.pages;
    ++hits.back().steps;
    parent = found->second.serial;
  }
  return hits;
}

void PrefixIndex::add(PageId page, PageId previous, std::span<const int32_t> tokens) {
  if (page >= std::ssize(contents_)) contents_.resize(page + 1);
  const uint64_t parent = previous < 0 ? 0 : contents_[previous].back()->second.serial;
  const auto [step, is_new] = steps_.try_emplace({parent, {tokens.begin(), tokens.end()}});
  if (is_new) step->second.serial = ++last_serial_;
  step->second.pages.push_back(page);
  contents_[page].push_back(step);
}

void PrefixIndex::trim(PageId page, int64_t steps) {
  while (this->steps(page) > steps) {
    const auto step = contents_[page].back();
    contents_[page].pop_back();
    std::erase(step->second.pages, page);
    if (step->second.pages.empty()) steps_.erase(step);
  }
}

PageId PrefixIndex::twin(PageId page) const {
  for (const PageId other : contents_[page].back()->second.pages) {
    if (other != page) return other;
  }
  return -1;
}

}  // namespace farspan
