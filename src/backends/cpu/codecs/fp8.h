#pragma once

// An FP8 weight expands to 16 times its code. No norm is taken of a group, so the inputs' norm allows for the
// largest code throughout.
struct E4m3Weights : Fixed16 {
  static constexpr DType kType = DType::e4m3;
  static constexpr int kChannels = kE4m3Tile;
  static constexpr float kLeftNorm = 24700;

  Floats scales;

  FARSPAN_INLINE E4m3Weights(const std::byte* const* stored, DType dtype, int64_t group, int64_t /*width*/) {
    const auto scale_of = [&](int row) {
      float scale = 0;
      widen(stored[row] + group * size_of(dtype), dtype, 1, &scale);
      return scale / 16;
    };
    float lanes[kLanes] = {scale_of(0)};
    scales = lanes[0] - Floats{};
    if (stored[0] == stored[kLanes - 1]) return;
    for (int r = 1; r < kLanes; ++r) lanes[r] = scale_of(r);
    scales = load(lanes);
  }

  FARSPAN_INLINE Ints expand(int /*row*/, const std::byte* codes, int vector) const {
    return expand_e4m3(codes + vector * 2 * kLanes);
  }
};

template <class E = Fixed16>
constexpr MatrixCodec kFp8Matrices = coded_codec<E4m3Weights, E>(has_e4m3_nan);
