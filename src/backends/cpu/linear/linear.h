#pragma once

#include <span>

#include "backends/cpu/runtime/context.h"
#include "ops/fused_ops.h"

namespace farspan::cpu {

// The ops of the same names in Backend and FusedOps, for matrices that are StackedMatrix.
void linear(Context& context, const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out,
            Write write);
void normed_linears(Context& context, const Tensor& x, const Norm& norm,
                    std::span<const Projection> projections);
void partial_linear(Context& context, const Tensor& x, const Matrix& matrix, std::span<const Interval> wanted,
                    const Tensor& out);
// `out` may be `x`.
void gated_mlp(Context& context, const Tensor& x, const Norm& norm, const GatedMlp& mlp, const Tensor& out);
// Does Backend::experts for each mixture in turn. Their products share jobs.
void mixtures(Context& context, const Tensor& x, std::span<const Mixture> mixtures, const Tensor& out);

}  // namespace farspan::cpu
