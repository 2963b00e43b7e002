#pragma once

// Float32 work on one row.

inline void rms_norm(const float* x, const float* weight, float eps, int64_t width, float* out) {
  const Floats squares = sum_lanes(ScaledRow<DType::f32>{x, width, nullptr}.squares());
  const Floats factor = splat(1 / std::sqrt(squares[0] / static_cast<float>(width) + eps));
  for (int64_t i = 0; i < width; i += kLanes) {
    store_within(out, i, width, load_within(x, i, width) * factor * load_within(weight, i, width));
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

inline void swiglu(float* gate, const float* up, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats x = load_within(gate, i, width);
    const Floats exponent = smaller(splat(100), larger(splat(-100), x * -std::numbers::log2e_v<float>));
    store_within(gate, i, width, x / (1 + power_of_two<6>(exponent)) * load_within(up, i, width));
  }
}

inline void add_scaled(float* sum, const float* x, float factor, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store_within(sum, i, width, fused(load_within(x, i, width), splat(factor), load_within(sum, i, width)));
  }
}
