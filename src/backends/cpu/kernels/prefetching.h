#pragma once

// How a product brings in its next operands.

constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileStrips = kTileColumns / kStripColumns;

// Up to this pace, a product does not prefetch line by line, but all at once.
constexpr uintptr_t kSlowPace = 4;

// Brings in the memory that is needed next, in order, at a pace that spreads it over the present work. It
// may run past what exists.
struct Prefetcher {
  uintptr_t address = 0;
  uintptr_t pace = 0;    // bytes for each line that a product reads
  uintptr_t spread = 0;  // between its streams, one for each strip of the product

  // Returns the pace that keeps up with a product that goes over its right operand once for every `tile_rows`
  // of `rows`. Each line that it reads stands for `bytes` of memory.
  static FARSPAN_INLINE uintptr_t pace_for(int64_t rows, int tile_rows = kTileRows,
                                           int64_t bytes = kLineBytes) {
    return ceil_div(bytes, ceil_div(rows, tile_rows));
  }
  // Whether the product reads each line just once, so that memory sets its speed.
  FARSPAN_INLINE bool is_streaming() const { return pace == kLineBytes; }
  FARSPAN_INLINE bool is_slow() const { return pace <= kSlowPace; }
  // Prefetches for one line of each strip. Lines go to the second-level cache, since the first holds operands
  // that are read again. A stream is a little faster through the first.
  template <int kStrips = kTileStrips, bool kStreaming = false>
  FARSPAN_INLINE void advance() {
    FARSPAN_UNROLL
    for (int strip = 0; strip < kStrips; ++strip)
      __builtin_prefetch(reinterpret_cast<const void*>(address + strip * spread), 0, kStreaming ? 3 : 2);
    address += pace;
  }
  template <int kStrips>
  FARSPAN_INLINE void leap(int64_t lines) {
    Prefetcher by_line{address, kLineBytes, spread};
    for (address += lines * pace; by_line.address < address;) by_line.advance<kStrips>();
  }
};

// A Prefetcher for the blocks of packed pages. It has one stream, or where memory sets the speed four that
// take turns.
struct BlockPrefetcher {
  static constexpr int kStreams = 4;  // No other number decodes faster on Zen 3.
  uintptr_t addresses[kStreams] = {};
  uintptr_t pace = 0;

  static constexpr uintptr_t kMinStreamingPace = kLineBytes / 2 + 1;  // above that of two tiles of rows
  FARSPAN_INLINE bool is_streaming() const { return pace >= kMinStreamingPace; }
  FARSPAN_INLINE bool is_slow() const { return pace <= kSlowPace; }
  template <int kStrips, bool kStreaming>
  FARSPAN_INLINE void advance() {
    FARSPAN_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      __builtin_prefetch(reinterpret_cast<const void*>(addresses[0]), 0, 2);
      addresses[0] += pace;
      FARSPAN_UNROLL
      for (int i = 1; kStreaming && i < kStreams; ++i) std::swap(addresses[i - 1], addresses[i]);
    }
    // GCC would bunch the prefetches of an unrolled loop, and memory would idle between the bunches.
    if constexpr (kStreaming) asm volatile("");
  }
  template <int kStrips>
  FARSPAN_INLINE void leap(int64_t lines) {
    Prefetcher{addresses[0], kStrips * pace}.leap<1>(lines);
    addresses[0] += lines * kStrips * pace;
  }
};

// With so many rows that the right operand comes slowly, it is the next left rows that are waited for.
struct LeftPrefetcher {
  const Word* words;
  int64_t rows;

  template <int kStrips, bool kStreaming>
  FARSPAN_INLINE void advance() {
    __builtin_prefetch(words);
    words += rows;
  }
};

// Brings in a range of memory in several streams, at any pace.
struct RangePrefetcher {
  static constexpr int kStreams = 4;
  const std::byte* address;  // where the first stream has come to
  int64_t spread;
  int64_t pace;  // the bytes of each stream for a call
  int64_t owed = 0;

  FARSPAN_INLINE void advance(int64_t calls) {
#pragma GCC unroll 1
    for (owed += calls * pace; owed > 0; owed -= kLineBytes, address += kLineBytes) {
      asm("" : "+r"(owed));  // or GCC works out the loop's length beforehand
      FARSPAN_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) __builtin_prefetch(address + stream * spread, 0, 2);
    }
  }
};

struct NoPrefetcher {
  static constexpr bool is_streaming() { return false; }
  static constexpr bool is_slow() { return false; }
  template <int kStrips>
  FARSPAN_INLINE void leap(int64_t /*lines*/) {}
  template <int kStrips, bool kStreaming>
  FARSPAN_INLINE void advance() {}
};
