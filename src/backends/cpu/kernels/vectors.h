#pragma once

// Vector helpers that are the same on every instruction set.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kLaneIndices = std::make_integer_sequence<int, kLanes>();

FARSPAN_INLINE Floats splat(float x) { return x - Floats{}; }
FARSPAN_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
FARSPAN_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

// If either is NaN, the result is `b`.
template <class Vector>
FARSPAN_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}
FARSPAN_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

template <class Vector = Floats>
FARSPAN_INLINE Vector load(const void* p) {
  Vector x;
  std::memcpy(&x, p, sizeof x);
  return x;
}
template <class Vector>
FARSPAN_INLINE void store(void* p, Vector x) {
  std::memcpy(p, &x, sizeof x);
}

template <DType kType>
FARSPAN_INLINE Floats load_as(const void* p) {
  if constexpr (kType == DType::bf16) return load_bf16(p);
  if constexpr (kType == DType::f16) return widen_f16(load<Halves>(p));
  return load(p);
}

template <DType kType>
__attribute__((noinline)) Floats load_remainder(const void* row, int64_t at, int64_t width) {
  std::byte padded[sizeof(Floats)] = {};
  if (at < width) {
    std::memcpy(padded, static_cast<const std::byte*>(row) + at * size_of(kType),
                (width - at) * size_of(kType));
  }
  return load_as<kType>(padded);
}

// The vector at channel `at` of a row, with zeros past its end. So a loop's remainder computes as its body
// does.
template <DType kType = DType::f32>
FARSPAN_INLINE Floats load_within(const void* row, int64_t at, int64_t width) {
  if (at + kLanes > width) [[unlikely]] {
    return load_remainder<kType>(row, at, width);
  }
  return load_as<kType>(static_cast<const std::byte*>(row) + at * size_of(kType));
}

FARSPAN_INLINE void store_within(float* row, int64_t at, int64_t width, Floats x) {
  if (at + kLanes <= width) [[likely]] {
    store(row + at, x);
  } else if (at < width) {
    float lanes[kLanes];
    store(lanes, x);
    std::memcpy(row + at, lanes, (width - at) * sizeof(float));
  }
}

template <int... kLane>
FARSPAN_INLINE Ints counting(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Ints{kLane...};
}

template <int kDistance, class Vector, int... kLane>
FARSPAN_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
}

// These two leave their result in every lane.
template <int kDistance = kLanes / 2, class Vector>
FARSPAN_INLINE Vector sum_lanes(Vector x) {
  x += swap_lanes<kDistance>(x, kLaneIndices);
  if constexpr (kDistance > 1) x = sum_lanes<kDistance / 2>(x);
  return x;
}
template <int kDistance = kLanes / 2, class Vector>
FARSPAN_INLINE Vector max_lanes(Vector x) {
  x = larger(x, swap_lanes<kDistance>(x, kLaneIndices));
  if constexpr (kDistance > 1) x = max_lanes<kDistance / 2>(x);
  return x;
}

// Takes chunks of kChunk lanes from a and b in turn: their even chunks, or with kOdd their odd ones.
template <int kChunk, int kOdd, class Vector, int... kLane>
FARSPAN_INLINE Vector weave(Vector a, Vector b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(
      a, b, ((kLane & kChunk) == 0 ? kLane + kOdd * kChunk : kLanes + kLane - (1 - kOdd) * kChunk)...);
}

// Lanes of a and b in turn, from lane kFirst of each on.
template <int kFirst, int... kLane>
FARSPAN_INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

template <int kChunk = kLanes / 2>
FARSPAN_INLINE void transpose(Ints (&rows)[kLanes]) {
  FARSPAN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kChunk) != 0) continue;
    const Ints upper = rows[i];
    rows[i] = weave<kChunk, 0>(upper, rows[i + kChunk], kLaneIndices);
    rows[i + kChunk] = weave<kChunk, 1>(upper, rows[i + kChunk], kLaneIndices);
  }
  if constexpr (kChunk > 1) transpose<kChunk / 2>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i].
template <int kChunk = kLanes / 2, class Vector>
FARSPAN_INLINE Vector sum_each(Vector (&rows)[kLanes]) {
  FARSPAN_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    rows[i] = weave<kChunk, 0>(rows[i], rows[i + kChunk], kLaneIndices) +
              weave<kChunk, 1>(rows[i], rows[i + kChunk], kLaneIndices);
  }
  if constexpr (kChunk > 1) return sum_each<kChunk / 2>(rows);
  return rows[0];
}

template <int kChunk = kLanes / 2>
FARSPAN_INLINE Ints max_each(Ints (&rows)[kLanes]) {
  FARSPAN_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    rows[i] = larger(weave<kChunk, 0>(rows[i], rows[i + kChunk], kLaneIndices),
                     weave<kChunk, 1>(rows[i], rows[i + kChunk], kLaneIndices));
  }
  if constexpr (kChunk > 1) return max_each<kChunk / 2>(rows);
  return rows[0];
}

// Returns `x`, which GCC must then hold in one register. It would otherwise load or copy it again for each
// use, or move the instructions that make it to where it is used.
template <class Vector>
FARSPAN_INLINE Vector in_register(Vector x) {
  FARSPAN_PIN(x);
  return x;
}

// Returns `x` from memory, where GCC would copy it from a register. A load takes no vector pipe.
FARSPAN_INLINE Floats load_again(const Floats& x) { return static_cast<const volatile Floats&>(x); }

// Adding this to a small float leaves the nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23F;

// 2^x for x in [-126, 126]; exact at integers. The relative error is 1e-4, 3e-6 or 1e-7 at degree 3, 4 or 6.
// Several vectors take each step in turn, since the chain of one is too long for a processor to overlap.
template <int kDegree, int kCount>
FARSPAN_INLINE void raise_two(Floats (&x)[kCount]) {
  constexpr float kCubic[] = {0.0550089590F, 0.242211375F, 0.693282970F, 1};
  constexpr float kQuartic[] = {0.00958285322F, 0.0559064262F, 0.240240986F, 0.693124193F, 1};
  constexpr float kSextic[] = {
      0.000153533621F, 0.00133988746F, 0.00961843736F, 0.0555033247F, 0.240226479F, 0.693147203F, 1};
  const float* coefficients = kDegree == 3 ? kCubic : kDegree == 4 ? kQuartic : kSextic;
  Floats exponent[kCount];
  Floats series[kCount];
  FARSPAN_UNROLL
  for (int v = 0; v < kCount; ++v) exponent[v] = x[v] + (kRounder + 127);
  FARSPAN_UNROLL
  for (int v = 0; v < kCount; ++v) x[v] -= exponent[v] - (kRounder + 127);
  FARSPAN_UNROLL
  for (int i = 0; i < kDegree * kCount; ++i) {
    const int v = i % kCount;
    series[v] =
        fused(i < kCount ? splat(coefficients[0]) : series[v], x[v], splat(coefficients[1 + i / kCount]));
    if (kCount > 1) series[v] = in_register(series[v]);
  }
  FARSPAN_UNROLL
  for (int v = 0; v < kCount; ++v) x[v] = series[v] * Floats(Ints(exponent[v]) << 23);
}

template <int kDegree>
FARSPAN_INLINE Floats power_of_two(Floats x) {
  Floats one[] = {x};
  raise_two<kDegree>(one);
  return one[0];
}

// 2^x for x <= 0 stops at 2^-64, which is lost in any sum of a softmax and keeps products normal.
constexpr float kMinExponent = -64;
template <int kDegree = 6>
FARSPAN_INLINE Floats decay(Floats x) {
  return power_of_two<kDegree>(larger(splat(kMinExponent), x));
}
