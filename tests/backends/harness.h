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

// Makes tensors, which live as long as the workbench.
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

// The error is in the L2 norm. It is NaN if either side holds a NaN, which then fails any comparison.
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

// A CPU back end, and the formats of its matrices of floats and of its packed pages.
struct CpuVariant {
  CpuOptions options;
  WeightFormat weights = WeightFormat::bits16;
  CacheFormat cache = CacheFormat::bits16;
};

// Each instruction set in 16 and 32 bits.
inline std::vector<CpuVariant> cpu_variants() {
  std::vector<CpuVariant> variants;
  for (const std::string& name : supported_instruction_sets()) {
    variants.push_back({{.threads = 2, .instruction_set = name}});
    variants.push_back({{.arithmetic = Arithmetic::float32, .threads = 2, .instruction_set = name},
                        WeightFormat::float32,
                        CacheFormat::float32});
  }
  return variants;
}

// Each instruction set in 12 and 8 bits too.
inline std::vector<CpuVariant> cpu_variants_of_all_formats() {
  std::vector<CpuVariant> variants = cpu_variants();
  for (const std::string& name : supported_instruction_sets()) {
    const CpuOptions options{.threads = 2, .instruction_set = name};
    variants.push_back({options, WeightFormat::bits12, CacheFormat::bits12});
    variants.push_back({options, WeightFormat::int8, CacheFormat::int8});
  }
  return variants;
}

// Runs once for each variant.
class KernelTest : public testing::TestWithParam<CpuVariant> {
 protected:
  static bool rounds() { return GetParam().options.arithmetic == Arithmetic::fixed16; }
  // Merely rounding an exact result to bfloat16 costs 1.7e-3, and rounding both operands to bytes 1e-2.
  static double tolerance() {
    return GetParam().weights == WeightFormat::int8 ? 2e-2 : rounds() ? 6e-4 : 2e-6;
  }
  static std::unique_ptr<Backend> with_threads(int threads) {
    CpuOptions options = GetParam().options;
    options.threads = threads;
    return make_cpu_backend(options);
  }

  Workbench bench;
  std::unique_ptr<Backend> tuned = make_cpu_backend(GetParam().options);
  std::unique_ptr<Backend> reference = make_reference_backend();
};

inline std::string variant_name(const testing::TestParamInfo<CpuVariant>& info) {
  const WeightFormat format = info.param.weights;
  return info.param.options.instruction_set + (format == WeightFormat::float32 ? "_float" : "_int") +
         std::to_string(format_info(format).bits);
}

}  // namespace farspan::test

#define FARSPAN_SUITE_OVER(Suite, variants)                                          \
  class Suite : public farspan::test::KernelTest {};                                 \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::ValuesIn(farspan::test::variants()), \
                           farspan::test::variant_name)
#define FARSPAN_KERNEL_SUITE(Suite) FARSPAN_SUITE_OVER(Suite, cpu_variants)
