#pragma once

// Checks of callers' tensors. `name` is the argument's.

#include <cstdint>
#include <string_view>

#include "farspan/kernels.h"
#include "ops/pages.h"

namespace farspan::library {

constexpr int64_t kAnySize = -1;
constexpr int64_t kMaxChannels = 1024;

// `axes` names the axes in a message, as "[T, H, D]" does.
void check_shape(std::string_view name, const Tensor& tensor, std::string_view axes, const Shape& shape);
// Checks the shape, a float format and a contiguous last axis.
void check_floats(std::string_view name, const Tensor& tensor, std::string_view axes, const Shape& shape);
// Checks for [T, H, D], with at least one head and a width within the limit.
void check_queries(std::string_view name, const Tensor& q);
// Float32 queries read any cache, and others one of their own format.
void check_readable(std::string_view name, const PagedRows& cache, const Tensor& q);
// Checks that no two elements share memory, as those of a broadcast array do.
void check_writable(std::string_view name, const Tensor& tensor);
float checked_scale(std::optional<double> scale, int64_t width);

// Returns a view with an axis of length 1 added at `axis`.
Tensor with_axis(const Tensor& tensor, int axis);

// Checks a caller's KV cache, and views its rows as keys that are their own values.
RowPages row_pages(std::string_view name, const PagedRows& pages);

}  // namespace farspan::library
