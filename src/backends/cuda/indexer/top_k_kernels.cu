// The exact best k of a round's entries, by radix selection.

#include "backends/cuda/indexer/indexer_work.h"

namespace farspan::cuda {
namespace {

constexpr int kSlotsPerBlock = 256;

struct ClearTopK {
  static constexpr int kThreads = kSlotsPerBlock;
  static constexpr int kSharedBytes = 0;
  TopKView topk;

  FARSPAN_DEVICE void run() const {
    int32_t* rows = topk.rows.at(block_index().x);
    for (int slot = thread_index(); slot < topk.k; slot += kThreads) rows[slot] = -1;
  }
};

struct ListHeld {
  static constexpr int kThreads = kSlotsPerBlock;
  static constexpr int kSharedBytes = 0;
  Round round;
  TopKView topk;

  FARSPAN_DEVICE void run() const {
    const int token = block_index().y;
    const int slot = block_index().x * kThreads + thread_index();
    const int32_t* rows = topk.rows.at(token);
    const auto is_held = [&](int at) { return at < topk.k && rows[at] >= 0; };
    if (!is_held(slot)) {
      if (slot == 0) round.held[token] = 0;
      return;
    }
    round.entries.sort_keys.at(token)[slot] = sort_key_of(topk.scores.at(token)[slot]);
    round.entries.rows.at(token)[slot] = rows[slot];
    if (!is_held(slot + 1)) round.held[token] = slot + 1;
  }
};

// The best are all entries below `threshold`, and the first `ties` of those at it.
struct Cutoff {
  uint32_t threshold;
  int ties;
};

// A block's search of one span. Each warp reads its own range of it, which after the first pass is in cache.
class SpanSearch {
  static constexpr int kWarps = 16;
  static constexpr int kDigitBits = 11;
  // Shared memory: a count for each digit, of which a thread looks after four; a word for each warp, twice;
  // and the digit that was found.
  static constexpr int kWarpTotals = 4 << kDigitBits;
  static constexpr int kWarpTies = kWarpTotals + 4 * kWarps;
  static constexpr int kFound = kWarpTies + 4 * kWarps;

 public:
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = kFound + 16;
  static_assert(4 * kThreads == 1 << kDigitBits);

  FARSPAN_DEVICE SpanSearch(const uint32_t* sort_keys, Range span)
      : sort_keys_(sort_keys), count_(span.end - span.begin) {
    const int per_warp = (count_ + kThreads - 1) / kThreads * kLanes;
    own_.begin = span.begin + warp_index() * per_warp;
    own_.end = min_of(own_.begin + per_warp, span.end);
  }

  // Finds the threshold a digit at a time, from the top, until the cut falls between two digits.
  FARSPAN_DEVICE Cutoff cutoff_for(int k) const {
    if (count_ <= k) return {UINT32_MAX, count_};
    store_shared<4>(16 * thread_index(), {});
    sync_block();
    uint32_t low = 0;
    uint32_t open = UINT32_MAX;  // the bits that are not settled
    int wanted = k;              // how many of the entries in [low, low + open] are still to be taken
    FARSPAN_ROLLED
    for (int shift = 32 - kDigitBits; open != 0; shift = max_of(shift - kDigitBits, 0)) {
      for_each([&](uint32_t sort_key, int /*at*/, bool exists) {
        if (exists && sort_key - low <= open)
          increment_shared(4 * static_cast<int>((sort_key - low) >> shift));
      });
      const Digit found = digit_of_entry(wanted);
      low += static_cast<uint32_t>(found.value) << shift;
      open = (1U << shift) - 1;
      wanted -= found.before;
      if (wanted == found.count) break;
    }
    return {low + open, wanted};
  }

  // Calls put(slot, sort_key, at) for the entries that make the cut. Slots follow the entries' order.
  template <class Put>
  FARSPAN_DEVICE void keep(Cutoff cutoff, Put put) const {
    int below = 0;
    int ties = 0;
    for_each([&](uint32_t sort_key, int /*at*/, bool exists) {
      below += exists && sort_key < cutoff.threshold ? 1 : 0;
      ties += exists && sort_key == cutoff.threshold ? 1 : 0;
    });
    const auto add = [](int a, int b) { return a + b; };
    publish(kWarpTotals, reduce<kLanes>(below, add));
    publish(kWarpTies, reduce<kLanes>(ties, add));
    sync_block();
    ties = of_earlier_warps(kWarpTies);
    int slot = of_earlier_warps(kWarpTotals) + min_of(ties, cutoff.ties);

    const uint32_t earlier_lanes = (1U << lane_index()) - 1;
    for_each([&](uint32_t sort_key, int at, bool exists) {
      bool kept = exists && sort_key <= cutoff.threshold;
      if (const uint32_t tied = ballot(exists && sort_key == cutoff.threshold); tied != 0) {
        if (sort_key == cutoff.threshold && ties + count_bits(tied & earlier_lanes) >= cutoff.ties)
          kept = false;
        ties += count_bits(tied);
      }
      const uint32_t keepers = ballot(kept);
      if (kept) put(slot + count_bits(keepers & earlier_lanes), sort_key, at);
      slot += count_bits(keepers);
    });
  }

 private:
  struct Digit {
    int value;
    int before;  // entries with a lower one
    int count;   // entries with this one
  };

  // Calls visit(sort_key, at, exists) in all lanes at once. A few loads go out together.
  template <class Visit>
  FARSPAN_DEVICE void for_each(Visit visit) const {
    constexpr int kAtOnce = 8;
    FARSPAN_ROLLED
    for (int first = own_.begin; first < own_.end; first += kAtOnce * kLanes) {
      const int at = first + lane_index();
      uint32_t loaded[kAtOnce];
      FARSPAN_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        loaded[i] = at + i * kLanes < own_.end ? sort_keys_[at + i * kLanes] : 0;
      FARSPAN_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kLanes < own_.end) visit(loaded[i], at + i * kLanes, at + i * kLanes < own_.end);
      }
    }
  }

  // Returns the digit of the n-th best entry that was counted, from 1. Leaves the counts at zero.
  FARSPAN_DEVICE static Digit digit_of_entry(int n) {
    sync_block();
    const Words<4> counts = load_shared<4>(16 * thread_index());
    store_shared<4>(16 * thread_index(), {});
    const uint32_t own = counts.at[0] + counts.at[1] + counts.at[2] + counts.at[3];
    uint32_t through = own;
    FARSPAN_UNROLL
    for (int offset = 1; offset < kLanes; offset *= 2) {
      const uint32_t earlier = shuffle(through, max_of(lane_index() - offset, 0));
      if (lane_index() >= offset) through += earlier;
    }
    publish(kWarpTotals, static_cast<int>(through));
    sync_block();
    uint32_t before = of_earlier_warps(kWarpTotals) + through - own;
    FARSPAN_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      if (n - 1 - before < counts.at[i])
        store_shared<4>(kFound, {{4 * thread_index() + i, before, counts.at[i]}});
      before += counts.at[i];
    }
    sync_block();
    const Words<4> found = load_shared<4>(kFound);
    return {static_cast<int>(found.at[0]), static_cast<int>(found.at[1]), static_cast<int>(found.at[2])};
  }

  // Stores the last lane's value in the warp's word.
  FARSPAN_DEVICE static void publish(int words, int value) {
    if (lane_index() == kLanes - 1)
      store_shared<1>(words + 4 * warp_index(), {{static_cast<uint32_t>(value)}});
  }

  FARSPAN_DEVICE static int of_earlier_warps(int words) {
    uint32_t sum = 0;
    FARSPAN_UNROLL
    for (int first = 0; first < kWarps; first += 4) {
      const Words<4> four = load_shared<4>(words + 4 * first);
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) sum += first + i < warp_index() ? four.at[i] : 0;
    }
    return static_cast<int>(sum);
  }

  const uint32_t* sort_keys_;
  int count_;
  Range own_{};
};

struct SelectBest {
  static constexpr int kThreads = SpanSearch::kThreads;
  static constexpr int kSharedBytes = SpanSearch::kSharedBytes;
  SelectArgs args;

  FARSPAN_DEVICE void run() const {
    const Round& round = args.round;
    const int token = block_index().y;
    if (!round.sequences.hold(round.first_token + token)) return;
    const Range keys = keys_of(round, token);
    if (keys.empty()) return;

    const int k = args.topk.k;
    const int held = round.held[token];
    int entries = held + keys.end - keys.begin;
    for (int level = 0; level < args.level; ++level) {
      if (entries <= args.span) return;
      entries = entries / args.span * k + min_of(entries % args.span, k);
    }
    const int first = block_index().x * args.span;
    if (first >= entries) return;

    const SpanSearch search(args.from.sort_keys.at(token), {first, min_of(first + args.span, entries)});
    const bool is_last = entries <= args.span;
    const int listed = args.level == 0 ? held : entries;
    const int32_t* rows = args.from.rows.at(token);
    // A TopK never shrinks, so the slots that are not written still hold -1.
    int32_t* kept_rows = is_last ? args.topk.rows.at(token) : args.to.rows.at(token) + block_index().x * k;
    search.keep(search.cutoff_for(k), [&](int slot, uint32_t sort_key, int at) {
      kept_rows[slot] = at < listed ? rows[at] : args.first_row + keys.begin + (at - held);
      if (is_last) {
        args.topk.scores.at(token)[slot] = float_of(mirror(sort_key));
      } else {
        args.to.sort_keys.at(token)[block_index().x * k + slot] = sort_key;
      }
    });
  }
};

}  // namespace

void launch_clear(const TopKView& topk, int tokens, Stream stream) {
  launch(ClearTopK{topk}, {tokens}, stream);
}

void launch_list_held(const Round& round, const TopKView& topk, Stream stream) {
  launch(ListHeld{round, topk}, {(topk.k + kSlotsPerBlock - 1) / kSlotsPerBlock, round.tokens}, stream);
}

void launch_select(const SelectArgs& args, Stream stream) {
  launch(SelectBest{args}, {(args.max_entries + args.span - 1) / args.span, args.round.tokens}, stream);
}

}  // namespace farspan::cuda
