#include "cache/prefix_index.h"

namespace farspan {

void PrefixIndex::walk(std::span<const int32_t> tokens, FunctionRef<void(const Step&)> visit) const {
  for (uint64_t parent = 0; std::ssize(tokens) >= step_tokens_; tokens = tokens.subspan(step_tokens_)) {
    const auto found = steps_.find(Probe{parent, tokens.first(step_tokens_)});
    if (found == steps_.end()) break;
    visit(found->second);
    parent = found->second.serial;
  }
}

std::vector<PrefixIndex::Hit> PrefixIndex::find(std::span<const int32_t> tokens) const {
  std::vector<Hit> hits;
  walk(tokens, [&](const Step& step) {
    if (hits.empty() || hits.back().steps == steps_per_page_) hits.emplace_back();
    hits.back().pages = step.pages;
    ++hits.back().steps;
  });
  return hits;
}

std::vector<uint64_t> PrefixIndex::serials(std::span<const int32_t> tokens) const {
  std::vector<uint64_t> serials;
  walk(tokens, [&](const Step& step) { serials.push_back(step.serial); });
  return serials;
}

uint64_t PrefixIndex::add(PageId page, PageId previous, std::span<const int32_t> tokens) {
  if (page >= std::ssize(contents_)) contents_.resize(page + 1);
  const uint64_t parent = previous < 0 ? 0 : contents_[previous].back()->second.serial;
  const auto [step, is_new] = steps_.try_emplace({parent, {tokens.begin(), tokens.end()}});
  if (is_new) step->second.serial = ++last_serial_;
  step->second.pages.push_back(page);
  contents_[page].push_back(step);
  return step->second.serial;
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
