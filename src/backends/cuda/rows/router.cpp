#include "backends/cuda/rows/router.h"

#include "backends/cuda/rows/row_args.h"
#include "backends/cuda/rows/row_views.h"
#include "core/error.h"

namespace farspan::cuda {
namespace {

RouterArgs router_args(const Tensor& logits, const RouterOptions& options, const Tensor& chosen) {
  using Plain = RouterArgs::Affinity;
  return {.logits = rows_of<const float>(logits),
          .chosen = rows_of<int32_t>(chosen),
          .tokens = extent_of(logits, 0),
          .experts = extent_of(logits, 1),
          .top_k = static_cast<int>(options.top_k),
          .affinity = options.affinity == Affinity::softmax   ? Plain::softmax
                      : options.affinity == Affinity::sigmoid ? Plain::sigmoid
                                                              : Plain::sqrt_softplus};
}

}  // namespace

void choose_experts(const Tensor& logits, const Tensor& bias, const RouterOptions& options,
                    const Tensor& chosen, Stream stream) {
  const int64_t groups = options.kept_groups < options.groups ? options.groups : 1;
  require(logits.shape[1] <= kMaxRoutedExperts && groups <= kMaxExpertGroups,
          "CUDA routes among at most {} experts in at most {} groups, got {} in {}", kMaxRoutedExperts,
          kMaxExpertGroups, logits.shape[1], groups);
  require(groups == 1 || logits.shape[1] >= 2 * groups, "{} groups of experts need two each, got {} in all",
          groups, logits.shape[1]);
  if (chosen.shape.elements() == 0) return;
  launch_choose_experts(router_args(logits, options, chosen),
                        {.bias = bias.at<float>(),
                         .groups = static_cast<int>(groups),
                         .kept_groups = static_cast<int>(options.kept_groups)},
                        stream);
}

void routing_weights(const Tensor& logits, const RouterOptions& options, const Routing& routing,
                     Stream stream) {
  if (routing.weights.shape.elements() == 0) return;
  launch_routing_weights(router_args(logits, options, routing.experts),
                         {.renormalize = options.renormalize,
                          .scale = options.scale,
                          .weights = rows_of<float>(routing.weights)},
                         stream);
}

}  // namespace farspan::cuda
