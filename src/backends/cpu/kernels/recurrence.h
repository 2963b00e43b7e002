#pragma once

// The float32 kernels of linear attention.

inline void convolve(std::span<const float* const> rows, const float* taps, int64_t tap_stride, int64_t width,
                     float* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats sum{};
    for (size_t j = 0; j < rows.size(); ++j)
      sum = fused(load_within(rows[j], i, width), load_within(taps + j * tap_stride, i, width), sum);
    store_within(out, i, width, sum / sigmoid_divisor(sum));
  }
}

inline void gate(float* x, const float* gates, int64_t width, bool times_gate) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats z = load_within(gates, i, width);
    store_within(x, i, width, load_within(x, i, width) * (times_gate ? z : splat(1)) / sigmoid_divisor(z));
  }
}

// Two vectors of a strip's columns. Even and odd rows have sums of their own, which hides their latency.
struct DeltaColumns {
  using Sums = Floats[2][2];

  const DeltaBlock& block;
  int64_t column;
  const float* from;
  float* to;
  Sums recalled = {};  // S' k, for the token that comes next

  FARSPAN_INLINE void recall(const float* key) {
    for (int64_t i = 0; i < block.key_width; i += 2) {
      FARSPAN_UNROLL
      for (int n = 0; n < 4; ++n) {
        const Floats entry = load(from + (i + n / 2) * kStateColumns + n % 2 * kLanes);
        recalled[n / 2][n % 2] = fused(entry, splat(key[i + n / 2]), recalled[n / 2][n % 2]);
      }
    }
  }

  // One pass updates the state, reads it with the query, and recalls with the next key as `recall` would.
  // In decode the state comes from memory and goes back there, so the pass also prefetches the next strip,
  // and spares the processor reading the lines that it overwrites.
  template <bool kHasNext, bool kStreams = false>
  FARSPAN_INLINE void advance(int64_t token) {
    const int64_t key_width = block.key_width;
    const float* key = block.rows + token * block.row_stride;
    const float* value = key + key_width;
    const float* query = value + block.value_width + 2;
    const float* next_key = key + block.row_stride;
    const Floats decay = splat(query[-1]);
    Floats delta[2];
    FARSPAN_UNROLL
    for (int v = 0; v < 2; ++v) {
      delta[v] =
          fused(recalled[0][v] + recalled[1][v], -decay, load(value + column + v * kLanes)) * query[-2];
      recalled[0][v] = recalled[1][v] = Floats{};
    }
    Sums results = {};
    for (int64_t i = 0; i < key_width; i += 2) {
      FARSPAN_UNROLL
      for (int r = 0; r < 2; ++r) {
        // Loads would set the pace if each product broadcast its own factor.
        const Floats k = in_register(splat(key[i + r]));
        const Floats q = in_register(splat(query[i + r]));
        const Floats next = kHasNext ? in_register(splat(next_key[i + r])) : Floats{};
        FARSPAN_UNROLL
        for (int v = 0; v < 2; ++v) {
          const int64_t at = (i + r) * kStateColumns + v * kLanes;
          const Floats entry = fused(load(from + at), decay, delta[v] * k);
          results[r][v] = fused(entry, q, results[r][v]);
          if constexpr (kHasNext) recalled[r][v] = fused(entry, next, recalled[r][v]);
          if constexpr (kStreams) __builtin_prefetch(from + at + key_width * kStateColumns, 0, 2);
          kStreams ? store_uncached(to + at, entry) : store(to + at, entry);
        }
      }
    }
    FARSPAN_UNROLL
    for (int v = 0; v < 2; ++v)
      store(block.outputs[token] + column + v * kLanes, results[0][v] + results[1][v]);
    from = to;
  }
};

inline void delta_rule(const DeltaBlock& block) {
  for (int64_t column = 0; column < block.value_width; column += 2 * kLanes) {
    const int64_t start = column / kStateColumns * kStateColumns * block.key_width + column % kStateColumns;
    DeltaColumns columns{block, column, block.from + start, block.to + start};
    columns.recall(block.rows);
    for (int64_t token = 0; token + 1 < block.tokens; ++token) columns.advance<true>(token);
    block.streams ? columns.advance<false, true>(0) : columns.advance<false>(block.tokens - 1);
  }
#ifdef __x86_64__
  if (block.streams) _mm_sfence();
#endif
}
