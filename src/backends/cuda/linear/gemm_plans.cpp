#include "backends/cuda/linear/gemm_plans.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/linear/product_args.h"
#include "core/error.h"
#include "core/integers.h"

namespace farspan::cuda {
namespace {

constexpr int64_t kBaselineTokens = 256;
// An algorithm for this many tokens has no reason to split K even within a block, so most others match it.
constexpr int64_t kManyTokens = 4096;

// Batches are padded to few sizes, since each is probed.
int64_t padded(int64_t tokens) {
  if (tokens > kBaselineTokens) return round_up(tokens, kBaselineTokens);
  return std::max<int64_t>(16, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tokens))));
}

}  // namespace

const GemmPlans::Plan& GemmPlans::plan_for(const gemm::Sizes& sizes, const void* weights,
                                           const Queue& queue) {
  const gemm::Sizes whole{padded(sizes.tokens), sizes.outputs, sizes.depth};
  if (const auto known = plans_.find(whole); known != plans_.end()) return known->second;

  const Baseline& baseline = baseline_for(whole, weights, queue);
  std::vector<gemm::Algorithm> candidates = gemm::algorithms_for(whole);
  candidates.push_back(baseline.algorithm);
  const auto found = std::ranges::find_if(candidates, [&](const gemm::Algorithm& algorithm) {
    return passes(algorithm, whole, baseline, Probe::compare, queue);
  });
  return plans_[whole] = found != candidates.end() ? Plan{*found, whole.tokens}
                                                   : Plan{baseline.algorithm, kBaselineTokens};
}

const GemmPlans::Baseline& GemmPlans::baseline_for(gemm::Sizes sizes, const void* weights,
                                                   const Queue& queue) {
  sizes.tokens = kBaselineTokens;
  if (const auto known = baselines_.find(sizes); known != baselines_.end()) return known->second;

  Baseline baseline{{}, weights, Reservation(sizes.outputs * size_of(DType::f32), &device_.memory())};
  for (const int64_t tokens : {kManyTokens, kBaselineTokens}) {
    for (const gemm::Algorithm& algorithm : gemm::algorithms_for({tokens, sizes.outputs, sizes.depth})) {
      baseline.algorithm = algorithm;
      if (passes(algorithm, sizes, baseline, Probe::record, queue))
        return baselines_.emplace(sizes, std::move(baseline)).first->second;
    }
  }
  throw std::runtime_error(
      text("cuBLASLt has no algorithm for a matrix [{}, {}] that gives each token the same bits; use "
           "dtype=\"float32\", which does without it",
           sizes.outputs, sizes.depth));
}

// All rows of the probe are alike, so it also fails an algorithm whose order depends on a token's place.
bool GemmPlans::passes(const gemm::Algorithm& algorithm, const gemm::Sizes& sizes, const Baseline& baseline,
                       Probe probe, const Queue& queue) {
  if (!gemm::can_run(algorithm, sizes)) return false;
  const Arena::Scope scope(queue.scratch);
  auto* x = queue.scratch.array<char>(sizes.tokens * sizes.depth * size_of(DType::f16));
  auto* sums = queue.scratch.array<float>(sizes.tokens * sizes.outputs);
  auto* flag = queue.scratch.array<int32_t>(1);
  const auto tokens = static_cast<int>(sizes.tokens);

  launch_fill_probe(x, tokens, static_cast<int>(sizes.depth), queue.stream);
  gemm::multiply(algorithm, sizes, {x, baseline.weights, sums, queue.scratch.bytes(gemm::kWorkspaceBytes)},
                 queue.stream);
  if (probe == Probe::record) device_.copy(baseline.sums.data(), sums, sizes.outputs * size_of(DType::f32));
  int32_t differs = 0;
  device_.zero(flag, sizeof differs);
  launch_compare_rows(sums, tokens, static_cast<int>(sizes.outputs),
                      reinterpret_cast<const float*>(baseline.sums.data()), flag, queue.stream);
  device_.download(&differs, flag, sizeof differs);
  return differs == 0;
}

}  // namespace farspan::cuda
