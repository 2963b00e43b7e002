#include "cache/prefix_index.h"

namespace farspan {

void PrefixIndex::walk(const Prefix& prefix, FunctionRef<void(const Unit&)> visit) const {
  std::span<const int32_t> tokens = prefix.tokens;
  for (uint64_t parent = prefix.salt; std::ssize(tokens) >= reuse_tokens_;
       tokens = tokens.subspan(reuse_tokens_)) {
    const auto found = units_.find(Probe{parent, tokens.first(reuse_tokens_)});
    if (found == units_.end()) break;
    visit(found->second);
    parent = found->second.serial;
  }
}

std::vector<PrefixIndex::Hit> PrefixIndex::find(const Prefix& prefix) const {
  std::vector<Hit> hits;
  walk(prefix, [&](const Unit& unit) {
    if (hits.empty() || hits.back().units == units_per_page_) hits.emplace_back();
    hits.back().pages = unit.pages;
    ++hits.back().units;
  });
  return hits;
}

std::vector<uint64_t> PrefixIndex::serials(const Prefix& prefix) const {
  std::vector<uint64_t> serials;
  walk(prefix, [&](const Unit& unit) { serials.push_back(unit.serial); });
  return serials;
}

uint64_t PrefixIndex::add(PageId page, const NextUnit& next) {
  if (page >= std::ssize(contents_)) contents_.resize(page + 1);
  const uint64_t parent = next.previous < 0 ? next.salt : contents_[next.previous].back()->second.serial;
  const auto [unit, is_new] = units_.try_emplace({parent, {next.tokens.begin(), next.tokens.end()}});
  if (is_new) unit->second.serial = ++last_serial_;
  unit->second.pages.push_back(page);
  contents_[page].push_back(unit);
  return unit->second.serial;
}

std::vector<uint64_t> PrefixIndex::trim(PageId page, int64_t units) {
  std::vector<uint64_t> gone;
  while (this->units(page) > units) {
    const auto unit = contents_[page].back();
    contents_[page].pop_back();
    std::erase(unit->second.pages, page);
    if (unit->second.pages.empty()) gone.push_back(units_.extract(unit).mapped().serial);
  }
  return gone;
}

PageId PrefixIndex::twin(PageId page) const {
  for (const PageId other : contents_[page].back()->second.pages) {
    if (other != page) return other;
  }
  return -1;
}

}  // namespace farspan
