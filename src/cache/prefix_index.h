#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "cache/next_unit.h"
#include "core/batch.h"
#include "core/function_ref.h"

namespace farspan {

// The first tokens of a sequence, and its salt.
struct Prefix {
  std::span<const int32_t> tokens{};
  Salt salt = 0;

  Prefix first(int64_t count) const { return {tokens.first(count), salt}; }
};

// Maps prefixes to the pages that hold them. A prefix is a chain of reuse units, and a unit is identified by
// the unit before it and by its own tokens. No hash is involved, so two prefixes are never confused.
class PrefixIndex {
 public:
  // The part of a prefix that falls into one page.
  struct Hit {
    std::span<const PageId> pages;  // Each starts with these units. Valid until the index changes.
    int64_t units = 0;
  };

  PrefixIndex(int64_t reuse_tokens, int64_t units_per_page)
      : reuse_tokens_(reuse_tokens), units_per_page_(units_per_page) {}

  // Returns the longest known part of a prefix, page by page. Only the last hit may be short of a page.
  std::vector<Hit> find(const Prefix& prefix) const;
  // Returns the serial numbers of the units of the longest known prefix. None is 0.
  std::vector<uint64_t> serials(const Prefix& prefix) const;
  // Notes that `page` holds one more unit, and returns its serial.
  uint64_t add(PageId page, const NextUnit& next);
  // Forgets all but the first `units` units of `page`. Returns the serials of those that no page has now.
  std::vector<uint64_t> trim(PageId page, int64_t units);

  int64_t units(PageId page) const { return page < std::ssize(contents_) ? std::ssize(contents_[page]) : 0; }
  // Returns another page that holds all the units of `page`, or -1. `page` must hold at least one.
  PageId twin(PageId page) const;

 private:
  template <class Tokens>
  struct Key {
    uint64_t parent;  // a serial, or the salt at the start of a sequence
    Tokens tokens;
  };
  struct KeyOrder {
    using is_transparent = void;
    template <class Left, class Right>
    bool operator()(const Key<Left>& left, const Key<Right>& right) const {
      if (left.parent != right.parent) return left.parent < right.parent;
      return std::ranges::lexicographical_compare(left.tokens, right.tokens);
    }
  };
  struct Unit {
    // A serial is never given twice, so what followed a forgotten unit cannot be found again.
    uint64_t serial;
    std::vector<PageId> pages;
  };
  using Units = std::map<Key<std::vector<int32_t>>, Unit, KeyOrder>;
  using Probe = Key<std::span<const int32_t>>;

  void walk(const Prefix& prefix, FunctionRef<void(const Unit&)> visit) const;

  int64_t reuse_tokens_;
  int64_t units_per_page_;
  uint64_t last_serial_ = 0;
  Units units_;
  std::vector<std::vector<Units::iterator>> contents_;  // the units that each page holds, in order
};

}  // namespace farspan
