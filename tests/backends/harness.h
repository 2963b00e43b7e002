#pragma once

// What the tests that set each kernel beside the reference back end share.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "backends/cpu/cpu_backend.h"
#include "backends/reference/reference_backend.h"
#include "core/integers.h"
#include "formats/numbers.h"
#include "platform/memory.h"

namespace farspan::test {

using Values = std::vector<float>;

// Tensors that live as long as it does.
class Workbench {
 public:
  // Tests on a real GPU set it to pinned memory.
  static inline Allocator* memory = nullptr;

  explicit Workbench(uint32_t seed = 1) : random_(seed) {}

  Arena& arena() { return arena_; }
  std::mt19937& random() { return random_; }

  Tensor filled(const Shape& shape, float value) {
    const Tensor out = arena_.tensor(shape);
    std::fill_n(out.at<float>(), shape.elements(), value);
    return out;
  }
  Tensor normal(const Shape& shape, float deviation = 1, float mean = 0) {
    const Tensor out = arena_.tensor(shape);
    std::normal_distribution<float> draw(mean, deviation);
    std::generate_n(out.at<float>(), shape.elements(), [&] { return draw(random_); });
    return out;
  }
  // `x` is dense f32.
  Tensor copy(const Tensor& x, DType dtype = DType::f32) {
    const Tensor out = arena_.tensor(x.shape, dtype);
    narrow(x.at<float>(), x.shape.elements(), dtype, out.data);
    return out;
  }
  Tensor integers(const std::vector<int32_t>& values, const Shape& shape) {
    const Tensor out = arena_.tensor(shape, DType::i32);
    std::ranges::copy(values, out.at<int32_t>());
    return out;
  }
  Tensor integers(const std::vector<int32_t>& values) { return integers(values, {std::ssize(values)}); }

 private:
  Arena arena_{memory};
  std::mt19937 random_;
};

// `x` is dense f32.
inline Values values_of(const Tensor& x) { return {x.at<float>(), x.at<float>() + x.shape.elements()}; }

// In the L2 norm. NaN if either holds one, which then fails any comparison.
inline double relative_error(const Values& actual, const Values& expected) {
  EXPECT_EQ(actual.size(), expected.size());
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

inline bool same_bits(const Values& a, const Values& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

inline std::vector<CpuOptions> cpu_variants() {
  std::vector<CpuOptions> variants;
  for (const std::string& name : supported_instruction_sets()) {
    for (const Arithmetic arithmetic : {Arithmetic::fixed16, Arithmetic::float32}) {
      variants.push_back({.arithmetic = arithmetic, .threads = 2, .instruction_set = name});
    }
  }
  return variants;
}

// With weights and packed pages in fewer bits too.
inline std::vector<CpuOptions> cpu_variants_of_all_bits() {
  std::vector<CpuOptions> variants = cpu_variants();
  for (const std::string& name : supported_instruction_sets()) {
    for (const int bits : {12, 8})
      variants.push_back({.threads = 2, .instruction_set = name, .weight_bits = bits, .page_bits = bits});
  }
  return variants;
}

// Runs once for each instruction set and arithmetic.
class KernelTest : public testing::TestWithParam<CpuOptions> {
 protected:
  static bool rounds() { return GetParam().arithmetic == Arithmetic::fixed16; }
  // Merely rounding an exact result to bfloat16 costs 1.7e-3, and rounding both operands to bytes 1e-2.
  static double tolerance() { return GetParam().weight_bits == 8 ? 2e-2 : rounds() ? 6e-4 : 2e-6; }
  static std::unique_ptr<Backend> with_threads(int threads) {
    CpuOptions options = GetParam();
    options.threads = threads;
    return make_cpu_backend(options);
  }

  Workbench bench;
  std::unique_ptr<Backend> tuned = make_cpu_backend(GetParam());
  std::unique_ptr<Backend> reference = make_reference_backend();
};

inline std::string variant_name(const testing::TestParamInfo<CpuOptions>& info) {
  return info.param.instruction_set + (info.param.arithmetic == Arithmetic::fixed16
                                           ? "_int" + std::to_string(info.param.weight_bits)
                                           : "_float32");
}

}  // namespace farspan::test

#define FARSPAN_SUITE_OVER(Suite, variants)                                          \
  class Suite : public farspan::test::KernelTest {};                                 \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::ValuesIn(farspan::test::variants()), \
                           farspan::test::variant_name)
#define FARSPAN_KERNEL_SUITE(Suite) FARSPAN_SUITE_OVER(Suite, cpu_variants)
