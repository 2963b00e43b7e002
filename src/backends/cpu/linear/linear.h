#pragma once

#include <span>

#include "backends/cpu/runtime/context.h"
#include "ops/backend.h"

namespace farspan::cpu {

// Backend's ops of the same names, for matrices that are StackedMatrix.
void linear(Context& context, const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out,
            Write write);
void partial_linear(Context& context, const Tensor& x, const Matrix& matrix, std::span<const Interval> wanted,
                    const Tensor& out);
void gated_mlp(Context& context, const Tensor& x, const GatedMlp& mlp, const Tensor& out);
void experts(Context& context, const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing,
             const Tensor& out);

}  // namespace farspan::cpu
