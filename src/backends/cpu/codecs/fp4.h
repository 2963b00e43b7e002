#pragma once

// An FP4 weight expands to 256 times its code, halved as often as its scale lies below the largest of the
// group.
struct E2m1Weights : Fixed16 {
  static constexpr DType kType = DType::e2m1x2;
  static constexpr int kChannels = kGroupChannels;
  static constexpr int kScales = kChannels / kE2m1Columns;

  Floats scales;
  alignas(kLineBytes) uint8_t halvings[2][kLanes][4];

  FARSPAN_INLINE E2m1Weights(const std::byte* const* stored, DType /*dtype*/, int64_t group, int64_t width) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
    FARSPAN_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      uint64_t exponents = 0;
      if (width == kChannels) [[likely]] {
        exponents = load<uint64_t>(stored[r] + group * kScales);
      } else {
        exponents = few_bytes(stored[r] + group * kScales, ceil_div(width, kE2m1Columns));
      }
      store(halvings[0][r], static_cast<uint32_t>(exponents));
      store(halvings[1][r], static_cast<uint32_t>(exponents >> 32));
    }
    Bytes peak = larger(load<Bytes>(halvings[0]), load<Bytes>(halvings[1]));
    peak = larger(peak, Bytes(Ints(peak) >> 16));
    const Ints exponent = Ints(larger(peak, Bytes(Ints(peak) >> 8))) & 0xFF;
    scales = Floats(exponent << 23) * 0x1p-8F;
    const Ints twice = exponent | exponent << 8;
    for (auto& half : halvings) {
      const Bytes below = Bytes(twice | twice << 16) - load<Bytes>(half);
      store(half, below < kMaxHalvings ? below : kMaxHalvings + Bytes{});
    }
  }

  static __attribute__((noinline)) uint64_t few_bytes(const std::byte* bytes, int64_t count) {
    uint64_t word = 0;
    std::memcpy(&word, bytes, count);
    return word;
  }

  FARSPAN_INLINE Ints expand(int row, const std::byte* codes, int vector) const {
    const int block = vector * 2 * kLanes / kE2m1Columns;
    return expand_e2m1(codes + vector * kLanes, halvings[block / 4][row][block % 4]);
  }
};

template <class E = Fixed16>
constexpr MatrixCodec kFp4Matrices = coded_codec<E2m1Weights, E>();
