#pragma once

// An FP4 weight stands for 256 times its code, halved as often as its block's scale lies below the largest of
// the group, with halves rounded up.
//
// Few left rows meet the codes as bytes. Each int16 is then split into a high and a low byte, so the sums are
// the same, and a block's scale multiplies sums in place of weights.
struct E2m1Weights : Fixed16 {
  static constexpr DType kType = DType::e2m1x2;
  static constexpr int kChannels = kGroupChannels;
  static constexpr int kParts = 4;
  static constexpr int kBlocks = kChannels / kE2m1Columns;
  static constexpr int kVectorBlocks = kLanes / 4;
  static constexpr int kVectorPairs = kBlocks / kVectorBlocks / 2;
  static constexpr uint8_t kExactHalvings = 7;
  static constexpr int8_t kZero = 12;

  static constexpr std::array<int8_t, 16> kDoubled{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  // A block's factor is negative, since 2^15 is no int16. So the codes are negated too.
  template <int kOffset>
  static constexpr auto kNegated = [] {
    std::array<int8_t, 16> table = kDoubled;
    for (int8_t& value : table) value = static_cast<int8_t>(kOffset - value);
    return table;
  }();

  struct Left {
    // The high or the low bytes that meet two vectors of codes.
    struct Plane {
      int32_t offsets[kLanes];  // these take kZero out again
      // These meet the low and the high nibbles of the blocks' first halves, and then of their second.
      int32_t words[4][kLanes];
    };
    Plane planes[kVectorPairs][2];  // the high one first

    void set(const Word* rounded) {
      int8_t split[2][2][kChannels / 2];  // [plane, nibble, byte of codes]
      for (int i = 0; i < kChannels / 2; ++i) {
        FARSPAN_UNROLL
        for (int nibble = 0; nibble < 2; ++nibble) {
          split[0][nibble][i] = static_cast<int8_t>((rounded[i].pair[nibble] + 128) >> 8);
          split[1][nibble][i] = static_cast<int8_t>(rounded[i].pair[nibble]);
        }
      }
      for (int i = 0; i < 2 * kVectorPairs; ++i) {
        Plane& plane = planes[i / 2][i % 2];
        for (int nibble = 0; nibble < 2; ++nibble) {
          const int8_t* bytes = split[i % 2][nibble] + i / 2 * 2 * sizeof(Ints);
          const Ints a = load<Ints>(bytes);
          const Ints b = load<Ints>(bytes + sizeof(Ints));
          store(plane.words[nibble], zip_pairs<0>(a, b, kLaneIndices));
          store(plane.words[2 + nibble], zip_pairs<1>(a, b, kLaneIndices));
        }
        Ints sums{};
        for (const auto& words : plane.words)
          sums = add_quad_products(sums, load<Ints>(words), Ints{} + 0x01010101 * kZero);
        store(plane.offsets, kQuadsInShorts ? Ints(-Wrapping(sums)) : -sums);
      }
    }
  };

  // kPicks<n>[i] takes a group's factors into the high bytes of int16: those for its ith vector of codes, or
  // if n is 2 those for the sums of its ith pair. A sum in int32 has one in its low half.
  template <int kJoined>
  static constexpr auto kPicks = [] {
    std::array<std::array<int8_t, sizeof(Ints)>, 2 * kVectorPairs / kJoined> picks{};
    for (int i = 0; i < std::ssize(picks); ++i) {
      for (int byte = 0; byte < 4 * kLanes; ++byte) {
        const int block = (i * kJoined + byte / 8 % kJoined) * kVectorBlocks + byte / 16;
        const bool takes = byte % (kJoined == 1 || kQuadsInShorts ? 2 : 4) == 1;
        picks[i][byte] = static_cast<int8_t>(takes ? block : -128);
      }
    }
    return picks;
  }();

  uint8_t halvings[kCodedRows][kRunGroups][kBlocks];
  uint64_t any_halvings[kRunGroups];  // the bits of all rows
  // These two are read past the group that is wanted.
  int8_t factors[kCodedRows][kRunGroups + 1][kBlocks] = {};  // -2^(7 - halvings)
  uint16_t peaks[kRunGroups + 3][kCodedRows] = {};           // the largest scales, in bfloat16

  // The scales of the next panel arrive meanwhile.
  void read(const CodedRows& rows, const std::byte* const* stored, int64_t first) {
    static constexpr std::array<int8_t, 16> kFactors{-128, -64, -32, -16, -8, -4, -2, -1};
    using Longs = uint64_t __attribute__((vector_size(sizeof(Ints))));
    const int64_t count =
        std::min(kRunGroups * kBlocks, ceil_div(rows.inputs, kE2m1Columns) - first * kBlocks);
    const int64_t ahead = kPanelColumns * rows.scales_stride;
    for (int64_t at = 0; at < count; at += sizeof(Ints)) {
      Bytes any{};
      Longs all_peaks{};
      FARSPAN_UNROLL
      for (int r = 0; r < kCodedRows; ++r) {
        const std::byte* own = stored[r] + first * kBlocks + at;
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(own) + ahead), 0, 2);
        const Bytes exponents = at + 4 * kLanes <= count ? load<Bytes>(own) : few_bytes(own, count - at);
        Bytes peak = larger(exponents, swap_lanes<4>(exponents, kByteIndices));
        peak = larger(peak, swap_lanes<2>(peak, kByteIndices));
        peak = larger(peak, swap_lanes<1>(peak, kByteIndices));
        const Bytes below = peak - exponents;
        store(halvings[r][at / kBlocks], below);
        const Bytes exact = kExactHalvings + Bytes{};
        store(factors[r][at / kBlocks], look_up_bytes(kFactors, Ints(below > exact ? exact : below)));
        any |= below;
        all_peaks |= Longs(peak) & uint64_t{0xFF} << 16 * r;
      }
      store(any_halvings + at / kBlocks, any);
      store(peaks[at / kBlocks], all_peaks << 7);
    }
  }

  static __attribute__((noinline)) Bytes few_bytes(const std::byte* bytes, int64_t count) {
    Bytes padded{};
    std::memcpy(&padded, bytes, count);
    return padded;
  }

  FARSPAN_INLINE Floats scales(int64_t group) const { return load_bf16(peaks[in_run(group)]) * 0x1p-8F; }

  FARSPAN_INLINE bool is_irregular(int64_t group) const {
    return (any_halvings[in_run(group)] & ~(0x0101010101010101U * kExactHalvings)) != 0;
  }

  // What further halvings leave of a doubled code is another one.
  void mend(int64_t group, int row, std::byte* codes) const {
    for (int block = 0; block < kBlocks; ++block) {
      const int further = std::min(halvings[row][in_run(group)][block] - kExactHalvings, 8);
      if (further <= 0) continue;
      std::array<std::byte, 16> halved{};
      for (int code = 0; code < 16; ++code) {
        const int value = (((2 * kDoubled[code]) >> further) + 1) >> 1;
        halved[code] = std::byte(std::ranges::find(kDoubled, value) - kDoubled.begin());
      }
      for (std::byte& pair : std::span(codes + block * kE2m1Columns / 2, kE2m1Columns / 2))
        pair = halved[std::to_integer<int>(pair) & 15] | halved[std::to_integer<int>(pair) >> 4] << 4;
    }
  }

  template <int kJoined>
  FARSPAN_INLINE Shorts factors_for(int64_t group, int row, int i) const {
    return Shorts(look_up_bytes(load<std::array<int8_t, 16>>(factors[row][in_run(group)]),
                                load<Ints>(&kPicks<kJoined>[i])));
  }

  FARSPAN_INLINE void expand(int64_t group, int row, const std::byte* codes, int vector,
                             Ints (&out)[kParts]) const {
    const Ints x = load<Ints>(codes + vector * sizeof(Ints));
    const Ints even = look_up_bytes(kNegated<0>, low_nibbles(x));
    const Ints odd = look_up_bytes(kNegated<0>, high_nibbles(x));
    const Ints values[] = {zip_bytes<0>(even, odd, kByteIndices), zip_bytes<1>(even, odd, kByteIndices)};
    const auto factor = Ints(factors_for<1>(group, row, vector) >> 1);
    FARSPAN_UNROLL
    for (int half = 0; half < 2; ++half) {
      out[2 * half] = multiply_fractions(zip_bytes<0>(Ints{}, values[half], kByteIndices), factor);
      out[2 * half + 1] = multiply_fractions(zip_bytes<1>(Ints{}, values[half], kByteIndices), factor);
    }
  }

  // Two vectors are zipped so that each lane keeps to one block. It sums 16 products, which fit int16.
  template <int kRows>
  FARSPAN_INLINE void multiply(int64_t group, int row, const std::byte* codes, const Left* left,
                               PairSums (&sums)[kRows]) const {
    FARSPAN_UNROLL
    for (int pair = 0; pair < kVectorPairs; ++pair) {
      const Ints a = load<Ints>(codes + sizeof(Ints) * 2 * pair);
      const Ints b = load<Ints>(codes + sizeof(Ints) * (2 * pair + 1));
      const Ints halves[] = {zip_pairs<0>(a, b, kLaneIndices), zip_pairs<1>(a, b, kLaneIndices)};
      Ints right[4];
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i)
        right[i] = look_up_bytes(kNegated<kZero>,
                                 i % 2 == 0 ? low_nibbles(halves[i / 2]) : high_nibbles(halves[i / 2]));
      const Shorts factor = factors_for<2>(group, row, pair);
      FARSPAN_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        const typename Left::Plane& plane = left[i / 2].planes[pair][i % 2];
        Ints quads = load<Ints>(plane.offsets);
        FARSPAN_UNROLL
        for (int j = 0; j < 4; ++j) quads = add_stored_quads(quads, plane.words[j], right[j]);
        sums[i / 2] = add_pair_products(sums[i / 2], quads, Ints(i % 2 == 0 ? factor : factor >> 8));
      }
    }
  }
};

template <class E = Fixed16>
constexpr MatrixCodec kFp4Matrices = coded_codec<E2m1Weights, E>();
