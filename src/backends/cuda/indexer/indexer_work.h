#pragma once

// The entries of a round, and how the scoring of its keys is cut into blocks.

#include <algorithm>

#include "backends/cuda/attention/attention_work.h"
#include "backends/cuda/indexer/indexer_args.h"

namespace farspan::cuda {

// Turns the bits of a score into its sort key, or back.
FARSPAN_DEVICE uint32_t mirror(uint32_t bits) { return bits >> 31 != 0 ? bits : bits ^ 0x7FFFFFFF; }

// Sort keys follow the order of the host's top-k: a NaN is the best of all, and adding zero makes the two
// zeros one.
FARSPAN_DEVICE uint32_t sort_key_of(float score) {
  return std::isnan(score) ? 0 : mirror(bits_of(score + 0.0F));
}

FARSPAN_DEVICE Range overlap_of(Range a, Range b) {
  const Range both{max_of(a.begin, b.begin), min_of(a.end, b.end)};
  return both.empty() ? Range::none() : both;
}

FARSPAN_DEVICE Range keys_of(const Round& round, int token) {
  const int32_t* range = round.ranges.at(token);
  return overlap_of({range[0], range[1]}, {round.first_key, round.end_key});
}

// A block scores a span of the keys for a few tokens of one sequence. Blocks that read the same keys are next
// to each other, so that they meet in L2.
template <int kTokens>
class ScoringGrid {
 public:
  // Spans are as long as still fills a large GPU a few times over, even if half the keys do not exist.
  ScoringGrid(const Round& round, int min_span, int max_span) : span_(min_span) {
    constexpr int kEnoughBlocks = 1024;
    const int64_t groups = std::max(round.tokens / kTokens, std::min(round.sequences.count, round.tokens));
    const int keys = round.end_key - round.first_key;
    while (span_ < max_span && groups * (keys / (2 * span_)) >= kEnoughBlocks) span_ *= 2;
    grid_ = {std::min(round.tokens / kTokens + round.sequences.count, round.tokens),
             (keys + span_ - 1) / span_};
  }

  Grid grid() const { return grid_; }

  struct BlockWork {
    Range tokens = Range::none();
    Range keys = Range::none();  // the hull of the keys that those tokens see
    const int32_t* table = nullptr;
  };

  // Sequence s has its first block at its first token / kTokens + s, which leaves room for a part-filled one.
  // Where that would make more blocks than tokens, as in decode, a block has the number of its first token.
  FARSPAN_DEVICE BlockWork find_work(const Round& round) const {
    const int block = block_index().x;
    const bool by_token = grid_.x == round.tokens;
    // Beside one long sequence most blocks have no keys, and these leave before the search.
    if (by_token && keys_in_span(round, {block, min_of(block + kTokens, round.tokens)}).empty()) return {};

    const auto first_token = [&](int s) {
      return min_of(max_of(round.sequences.query_starts[s] - round.first_token, 0), round.tokens);
    };
    const auto first_block = [&](int s) { return by_token ? first_token(s) : first_token(s) / kTokens + s; };
    const int sequence = last_at_most(round.sequences.count, block, first_block);
    const int skipped = (block - first_block(sequence)) * (by_token ? 1 : kTokens);
    if (skipped < 0 || skipped % kTokens != 0) return {};
    const int first = first_token(sequence) + skipped;
    const Range tokens{first, min_of(first + kTokens, first_token(sequence + 1))};
    return {tokens, keys_in_span(round, tokens), round.sequences.block_table.at(sequence)};
  }

 private:
  FARSPAN_DEVICE Range keys_in_span(const Round& round, Range tokens) const {
    Range keys = Range::none();
    FARSPAN_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      if (tokens.begin + i < tokens.end) keys = keys.hull(keys_of(round, tokens.begin + i));
    }
    const int first_key = round.first_key + block_index().y * span_;
    return overlap_of(keys, {first_key, first_key + span_});
  }

  int span_;
  Grid grid_;
};

// A key outside `keys` stands for the nearest inside, so that its page exists.
FARSPAN_DEVICE PageSlot nearest_place(const int32_t* table, PageRows rows, Range keys, int key) {
  key = min_of(max_of(key, keys.begin), keys.end - 1);
  if (rows.shift >= 0) return {table[key >> rows.shift], key & (rows.count - 1)};
  return {table[key / rows.count], key % rows.count};
}

// Lane i of each group of N lanes gets the sum of the group's values[i], in an order that is the same for
// every i.
template <int N>
FARSPAN_DEVICE float reduce_scatter(const float (&values)[N]) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    const bool upper = (lane_index() & N / 2) != 0;
    float halved[N / 2];
    FARSPAN_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const uint32_t given = bits_of(upper ? values[i] : values[i + N / 2]);
      halved[i] = (upper ? values[i + N / 2] : values[i]) + float_of(shuffle(given, lane_index() ^ N / 2));
    }
    return reduce_scatter(halved);
  }
}

// Where a block puts the scores of one token.
class ScoreList {
 public:
  // A token outside `tokens` wants no key.
  FARSPAN_DEVICE ScoreList(const Round& round, Range tokens, int token, Range block_keys) {
    if (!tokens.holds(token)) return;
    const Range all = keys_of(round, token);
    keys_ = overlap_of(all, block_keys);
    if (!keys_.empty())
      first_ = round.entries.sort_keys.at(token) + round.held[token] + (keys_.begin - all.begin);
  }

  FARSPAN_DEVICE bool wants(Range keys) const { return keys_.meets(keys); }
  FARSPAN_DEVICE void offer(int key, float score) const {
    if (keys_.holds(key)) first_[key - keys_.begin] = sort_key_of(score);
  }

 private:
  Range keys_ = Range::none();
  uint32_t* first_ = nullptr;
};

}  // namespace farspan::cuda
