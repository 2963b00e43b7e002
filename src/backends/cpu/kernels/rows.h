#pragma once

// Float32 work on one row.

inline void rms_norm(const float* x, const float* weight, float eps, int64_t width, float* out) {
  const Floats squares = sum_lanes(ScaledRow<DType::f32>{x, width, nullptr}.squares());
  const float mean = squares[0] / static_cast<float>(width);
  // Squares that overflow would make the row zero, and so hide the fault.
  const Floats factor = splat(mean < kInfinity ? 1 / std::sqrt(mean + eps) : NAN);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats normed = load_within(x, i, width) * factor;
    store_within(out, i, width, weight != nullptr ? normed * load_within(weight, i, width) : normed);
  }
}

inline void rope(float* x, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const Floats first = load_within(x, i, half);
    const Floats second = load_within(x + half, i, half);
    const Floats c = load_within(cos, i, half);
    const Floats s = load_within(sin, i, half);
    store_within(x, i, half, fused(first, c, -(second * s)));
    store_within(x + half, i, half, fused(second, c, first * s));
  }
}

template <int... kLane>
FARSPAN_INLINE Floats first_half_twice(Floats x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (kLane / 2)...);
}

inline void rope_interleaved(float* x, const float* cos, const float* sin, int64_t pairs, float direction) {
  const Floats signs = (counting(kLaneIndices) & 1) == 0 ? splat(-direction) : splat(direction);
  for (int64_t i = 0; i < 2 * pairs; i += kLanes) {
    const Floats own = load_within(x, i, 2 * pairs);
    const Floats c = first_half_twice(load_within(cos, i / 2, pairs), kLaneIndices);
    const Floats s = first_half_twice(load_within(sin, i / 2, pairs), kLaneIndices) * signs;
    store_within(x, i, 2 * pairs, fused(own, c, swap_lanes<1>(own, kLaneIndices) * s));
  }
}

inline void mix(const Tensor& weights, const Tensor& x, const Tensor& out, bool add) {
  const int64_t width = x.shape[1];
  const int64_t from_count = x.shape[0];
  const int64_t to_count = out.shape[0];
  const float* from_rows[kMaxStreams];
  const float* factors[kMaxStreams];
  float* to_rows[kMaxStreams];
  for (int64_t from = 0; from < from_count; ++from) from_rows[from] = x.at<float>(from);
  for (int64_t to = 0; to < to_count; ++to) {
    factors[to] = weights.at<float>(to);
    to_rows[to] = out.at<float>(to);
  }
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats streams[kMaxStreams];
    for (int64_t from = 0; from < from_count; ++from) streams[from] = load_within(from_rows[from], i, width);
    for (int64_t to = 0; to < to_count; ++to) {
      Floats sum = add ? load_within(to_rows[to], i, width) : Floats{};
      for (int64_t from = 0; from < from_count; ++from)
        sum = fused(streams[from], splat(factors[to][from]), sum);
      store_within(to_rows[to], i, width, sum);
    }
  }
}

// Returns 1 + exp(-x).
FARSPAN_INLINE Floats sigmoid_divisor(Floats x) {
  return 1 + power_of_two<6>(smaller(splat(100), larger(splat(-100), x * -std::numbers::log2e_v<float>)));
}

inline void swiglu(float* gate, const float* up, int64_t width, float limit) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats x = smaller(splat(limit), load_within(gate, i, width));
    const Floats y = larger(splat(-limit), smaller(splat(limit), load_within(up, i, width)));
    store_within(gate, i, width, x / sigmoid_divisor(x) * y);
  }
}

inline void scale_channels(const float* x, const float* factors, int64_t width, float* out) {
  for (int64_t i = 0; i < width; i += kLanes)
    store_within(out, i, width, load_within(x, i, width) * load_within(factors, i, width));
}

inline void add_scaled(float* sum, const float* x, float factor, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store_within(sum, i, width, fused(load_within(x, i, width), splat(factor), load_within(sum, i, width)));
  }
}
