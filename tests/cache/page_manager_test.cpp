#include "cache/page_manager.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <set>

#include "cache/simulation.h"

namespace farspan {
namespace {

SequencePages compute(PageManager& page_manager, std::span<const int32_t> tokens) {
  SequencePages cache = page_manager.acquire({tokens}, std::ssize(tokens)).value();
  page_manager.commit(cache, tokens);
  return cache;
}

void compute_and_release(PageManager& page_manager, std::span<const int32_t> tokens) {
  SequencePages cache = compute(page_manager, tokens);
  page_manager.release(cache);
}

TEST(PageManager, KnowsAPageByAllThatCameBeforeIt) {
  PageManager page_manager({.pages = 8, .page_tokens = 16});
  compute_and_release(page_manager, repeated({1, 3}, 16));
  compute_and_release(page_manager, repeated({2}, 16));
  EXPECT_EQ(page_manager.match({repeated({1, 3, 3}, 16)}), 32);
  EXPECT_EQ(page_manager.match({repeated({2, 3}, 16)}), 16);
  EXPECT_EQ(page_manager.match({repeated({3}, 16)}), 0);
}

TEST(PageManager, EvictsTheLeastRecentlyUsedPrefixFromItsEnd) {
  PageManager page_manager({.pages = 4, .page_tokens = 16});
  compute_and_release(page_manager, repeated({1, 1}, 16));
  compute_and_release(page_manager, repeated({2, 2}, 16));
  compute_and_release(page_manager, repeated({1, 1}, 16));
  compute_and_release(page_manager, repeated({3}, 16));
  EXPECT_EQ(page_manager.match({repeated({1, 1}, 16)}), 32);
  EXPECT_EQ(page_manager.match({repeated({2, 2}, 16)}), 16);
}

TEST(PageManager, SharesFullPagesAndReportsAFullCache) {
  PageManager page_manager({.pages = 4, .page_tokens = 16});
  SequencePages first = compute(page_manager, repeated({1, 1, 2}, 16));
  const SequencePages second = compute(page_manager, repeated({1, 1, 3}, 16));
  EXPECT_EQ(first.pages[1], second.pages[1]);
  EXPECT_FALSE(page_manager.acquire({}, 1));
  EXPECT_FALSE(page_manager.reserve(first, 49));
  EXPECT_EQ(page_manager.pages_held(), 4);
}

TEST(PageManager, KeepsOneCopyOfWhatTwoSequencesComputedSideBySide) {
  PageManager page_manager({.pages = 4, .page_tokens = 16});
  const std::vector<int32_t> tokens = repeated({1, 2}, 16);
  std::vector twins{page_manager.acquire({tokens}, 32).value(), page_manager.acquire({tokens}, 32).value()};
  for (SequencePages& cache : twins) page_manager.commit(cache, tokens);
  for (SequencePages& cache : twins) page_manager.release(cache);
  EXPECT_EQ(page_manager.pages_in_use(), 2);
  EXPECT_EQ(page_manager.match({tokens}), 32);
}

TEST(PageManager, ReusesTheHeadOfALargePageByCopyingIt) {
  PageManager page_manager({.pages = 2, .page_tokens = 1024});
  const SequencePages first = compute(page_manager, repeated({1, 2, 3}, 150));
  const SequencePages second = page_manager.acquire({repeated({1, 2, 4}, 150)}, 450).value();
  EXPECT_EQ(second.committed, 256);
  const std::vector<PageCopy> copies = page_manager.take_copies();
  ASSERT_EQ(copies.size(), 1);
  EXPECT_EQ(copies[0].from, first.pages[0]);
  EXPECT_EQ(copies[0].to, second.pages[0]);
}

TEST(PageManager, ReusesTheHeadOfItsOnlyPageInPlace) {
  PageManager page_manager({.pages = 1, .page_tokens = 1024});
  compute_and_release(page_manager, repeated({1, 2, 3}, 150));
  EXPECT_EQ(page_manager.acquire({repeated({1, 2, 4}, 150)}, 450).value().committed, 256);
  EXPECT_TRUE(page_manager.take_copies().empty());
  EXPECT_EQ(page_manager.match({repeated({1, 2, 3}, 150)}), 256);
}

TEST(PageManager, KeepsNothingWithReuseOff) {
  PageManager page_manager({.pages = 4, .page_tokens = 16, .reuse_prefixes = false});
  compute_and_release(page_manager, repeated({1, 2}, 16));
  EXPECT_EQ(page_manager.match({repeated({1, 2}, 16)}), 0);
  EXPECT_EQ(page_manager.pages_in_use(), 0);
}

RC_GTEST_PROP(PageManager, RandomOperationsLeakNoPageAndSpoilNoRow, ()) {
  struct Sequence {
    std::vector<int32_t> tokens;
    SequencePages cache;
    int64_t written;
  };
  const PageManagerOptions options{.pages = pick(1, 12), .page_tokens = int64_t{16} << pick(0, 5)};
  PageManager page_manager(options);
  SimulatedPages pages(options);
  std::vector<Sequence> live;

  for (int64_t operations = pick(1, 80); operations > 0; --operations) {
    const int64_t kind = live.empty() ? 0 : pick(0, 4);
    const auto chosen = live.begin() + (kind < 2 ? 0 : pick(0, std::ssize(live) - 1));
    if (kind < 2) {
      const std::vector<int32_t> tokens = pick_tokens(pick(1, 4 * options.page_tokens));
      const int64_t length = pick(1, std::ssize(tokens));
      const auto prefix = std::span(tokens).first(length - 1);
      const int64_t matched = page_manager.match({prefix});
      const bool has_room = page_manager.pages_held() + page_manager.pages_for(length) <= options.pages;
      const std::optional<SequencePages> cache = page_manager.acquire({prefix}, length);
      RC_ASSERT(cache || !has_room);
      if (cache) live.push_back({tokens, *cache, matched});
      if (cache) RC_ASSERT(cache->committed == matched);
      if (kind == 0) continue;  // lets copies queue up
    }
    pages.copy(page_manager.take_copies());
    if (kind == 2) {
      page_manager.release(chosen->cache);
      live.erase(chosen);
    } else if (kind > 2) {
      const int64_t length = std::ssize(chosen->tokens);
      const auto tokens = std::span(chosen->tokens).first(kind == 3 ? length : pick(chosen->written, length));
      if (page_manager.reserve(chosen->cache, std::ssize(tokens))) {
        pages.write(chosen->cache.pages, rows_of(tokens), chosen->written);
        page_manager.commit(chosen->cache, tokens);
        chosen->written = std::ssize(tokens);
        RC_ASSERT(page_manager.match({tokens}) > chosen->written - page_manager.reuse_tokens());
      }
    }

    std::set<PageId> held;
    for (const Sequence& sequence : live) {
      RC_ASSERT(
          pages.holds(sequence.cache.pages, rows_of(std::span(sequence.tokens).first(sequence.written))));
      held.insert(sequence.cache.pages.begin(), sequence.cache.pages.end());
    }
    RC_ASSERT(page_manager.pages_held() == std::ssize(held));
  }

  for (Sequence& sequence : live) page_manager.release(sequence.cache);
  RC_ASSERT(page_manager.pages_held() == 0);
  const SequencePages all = page_manager.acquire({}, options.pages * options.page_tokens).value();
  RC_ASSERT(std::ssize(std::set(all.pages.begin(), all.pages.end())) == options.pages);
}

}  // namespace
}  // namespace farspan
