#include "cache/ledger.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <set>

#include "cache/simulation.h"

namespace farspan {
namespace {

Holding compute(Ledger& ledger, std::span<const int32_t> tokens) {
  Holding holding = ledger.acquire(tokens, std::ssize(tokens)).value();
  ledger.commit(holding, tokens);
  return holding;
}

void compute_and_release(Ledger& ledger, std::span<const int32_t> tokens) {
  Holding holding = compute(ledger, tokens);
  ledger.release(holding);
}

TEST(Ledger, KnowsAPageByAllThatCameBeforeIt) {
  Ledger ledger({.pages = 8, .page_tokens = 16});
  compute_and_release(ledger, runs({1, 3}, 16));
  compute_and_release(ledger, runs({2}, 16));
  EXPECT_EQ(ledger.match(runs({1, 3, 3}, 16)), 32);
  EXPECT_EQ(ledger.match(runs({2, 3}, 16)), 16);
  EXPECT_EQ(ledger.match(runs({3}, 16)), 0);
}

TEST(Ledger, EvictsTheLeastRecentlyUsedPrefixFromItsTail) {
  Ledger ledger({.pages = 4, .page_tokens = 16});
  compute_and_release(ledger, runs({1, 1}, 16));
  compute_and_release(ledger, runs({2, 2}, 16));
  compute_and_release(ledger, runs({1, 1}, 16));
  compute_and_release(ledger, runs({3}, 16));
  EXPECT_EQ(ledger.match(runs({1, 1}, 16)), 32);
  EXPECT_EQ(ledger.match(runs({2, 2}, 16)), 16);
}

TEST(Ledger, SharesFullPagesAndReportsAFullCache) {
  Ledger ledger({.pages = 4, .page_tokens = 16});
  Holding first = compute(ledger, runs({1, 1, 2}, 16));
  const Holding second = compute(ledger, runs({1, 1, 3}, 16));
  EXPECT_EQ(first.pages[1], second.pages[1]);
  EXPECT_FALSE(ledger.acquire({}, 1));
  EXPECT_FALSE(ledger.reserve(first, 49));
  EXPECT_EQ(ledger.pages_held(), 4);
}

TEST(Ledger, KeepsOneCopyOfWhatTwoSequencesComputedSideBySide) {
  Ledger ledger({.pages = 4, .page_tokens = 16});
  const std::vector<int32_t> tokens = runs({1, 2}, 16);
  std::vector holdings{ledger.acquire(tokens, 32).value(), ledger.acquire(tokens, 32).value()};
  for (Holding& holding : holdings) ledger.commit(holding, tokens);
  for (Holding& holding : holdings) ledger.release(holding);
  EXPECT_EQ(ledger.pages_in_use(), 2);
  EXPECT_EQ(ledger.match(tokens), 32);
}

TEST(Ledger, ReusesTheHeadOfALargePageByCopyingIt) {
  Ledger ledger({.pages = 2, .page_tokens = 1024});
  const Holding first = compute(ledger, runs({1, 2, 3}, 150));
  const Holding second = ledger.acquire(runs({1, 2, 4}, 150), 450).value();
  EXPECT_EQ(second.committed, 256);
  const std::vector<PageCopy> copies = ledger.take_copies();
  ASSERT_EQ(copies.size(), 1);
  EXPECT_EQ(copies[0].from, first.pages[0]);
  EXPECT_EQ(copies[0].to, second.pages[0]);
}

TEST(Ledger, ReusesTheHeadOfItsOnlyPageInPlace) {
  Ledger ledger({.pages = 1, .page_tokens = 1024});
  compute_and_release(ledger, runs({1, 2, 3}, 150));
  EXPECT_EQ(ledger.acquire(runs({1, 2, 4}, 150), 450).value().committed, 256);
  EXPECT_TRUE(ledger.take_copies().empty());
  EXPECT_EQ(ledger.match(runs({1, 2, 3}, 150)), 256);
}

TEST(Ledger, KeepsNothingWithReuseOff) {
  Ledger ledger({.pages = 4, .page_tokens = 16, .reuse_prefixes = false});
  compute_and_release(ledger, runs({1, 2}, 16));
  EXPECT_EQ(ledger.match(runs({1, 2}, 16)), 0);
  EXPECT_EQ(ledger.pages_in_use(), 0);
}

RC_GTEST_PROP(Ledger, RandomOperationsLeakNoPageAndSpoilNoRow, ()) {
  struct Sequence {
    std::vector<int32_t> tokens;
    Holding holding;
    int64_t written;
  };
  const LedgerOptions options{.pages = pick(1, 12), .page_tokens = int64_t{16} << pick(0, 5)};
  Ledger ledger(options);
  SimulatedPages pages(options);
  std::vector<Sequence> live;

  for (int64_t operations = pick(1, 80); operations > 0; --operations) {
    const int64_t kind = live.empty() ? 0 : pick(0, 4);
    const auto chosen = live.begin() + (kind < 2 ? 0 : pick(0, std::ssize(live) - 1));
    if (kind < 2) {
      const std::vector<int32_t> tokens = pick_tokens(pick(1, 4 * options.page_tokens));
      const int64_t length = pick(1, std::ssize(tokens));
      const auto prefix = std::span(tokens).first(length - 1);
      const int64_t matched = ledger.match(prefix);
      const bool has_room = ledger.pages_held() + ledger.pages_for(length) <= options.pages;
      const std::optional<Holding> holding = ledger.acquire(prefix, length);
      RC_ASSERT(holding || !has_room);
      if (holding) live.push_back({tokens, *holding, matched});
      if (holding) RC_ASSERT(holding->committed == matched);
      if (kind == 0) continue;  // lets copies queue up
    }
    pages.copy(ledger.take_copies());
    if (kind == 2) {
      ledger.release(chosen->holding);
      live.erase(chosen);
    } else if (kind > 2) {
      const int64_t length = std::ssize(chosen->tokens);
      const auto tokens = std::span(chosen->tokens).first(kind == 3 ? length : pick(chosen->written, length));
      if (ledger.reserve(chosen->holding, std::ssize(tokens))) {
        pages.write(chosen->holding.pages, tokens, chosen->written);
        ledger.commit(chosen->holding, tokens);
        chosen->written = std::ssize(tokens);
        RC_ASSERT(ledger.match(tokens) > chosen->written - ledger.step_tokens());
      }
    }

    std::set<PageId> held;
    for (const Sequence& sequence : live) {
      RC_ASSERT(pages.holds(sequence.holding.pages, std::span(sequence.tokens).first(sequence.written)));
      held.insert(sequence.holding.pages.begin(), sequence.holding.pages.end());
    }
    RC_ASSERT(ledger.pages_held() == std::ssize(held));
  }

  for (Sequence& sequence : live) ledger.release(sequence.holding);
  RC_ASSERT(ledger.pages_held() == 0);
  const Holding all = ledger.acquire({}, options.pages * options.page_tokens).value();
  RC_ASSERT(std::ssize(std::set(all.pages.begin(), all.pages.end())) == options.pages);
}

}  // namespace
}  // namespace farspan
