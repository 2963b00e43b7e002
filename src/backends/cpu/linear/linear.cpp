#include "backends/cpu/linear/linear.h"

#include <algorithm>
#include <array>
#include <vector>

#include "backends/cpu/linear/products.h"

namespace farspan::cpu {
namespace {

// Tokens go through a dense layer in slabs of at most so many, whose intermediates stay in the last-level
// cache.
constexpr int64_t kSlabRows = 600;

template <class Body>
void for_each_slab(int64_t rows, const Body& body) {
  const int64_t slabs = ceil_div(rows, kSlabRows);
  for (int64_t slab = 0; slab < slabs; ++slab) body(rows * slab / slabs, rows * (slab + 1) / slabs);
}

}  // namespace

void linear(Context& context, const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out,
            Write write) {
  const Arena::Scope scope(context.scratch);
  auto* products = context.scratch.array<Product>(std::ssize(matrices));
  for_each_slab(x.shape[0], [&](int64_t begin, int64_t end) {
    for (int64_t group = 0; group < std::ssize(matrices); ++group) {
      products[group] = {matrices[group],
                         {x.at<float>(begin, group), x.strides[0], end - begin},
                         out.at<float>(begin, group),
                         out.strides[0]};
    }
    multiply(context, {products, matrices.size()}, {write});
  });
}

void normed_linears(Context& context, const Tensor& x, const Norm& norm,
                    std::span<const Projection> projections) {
  const Arena::Scope scope(context.scratch);
  auto* products = context.scratch.array<Product>(std::ssize(projections));
  for_each_slab(x.shape[0], [&](int64_t begin, int64_t end) {
    std::ranges::transform(projections, products, [&](const Projection& own) {
      return Product{own.matrix, InputRows::of(x.slice(0, begin, end)), own.out.at<float>(begin),
                     own.out.strides[0]};
    });
    multiply(context, {products, projections.size()}, {.norm = norm});
  });
}

// Only in a matrix of one part, whose rows are stored in order, does an output's index tell its panel.
void partial_linear(Context& context, const Tensor& x, const Matrix& matrix, std::span<const Interval> wanted,
                    const Tensor& out) {
  const auto& parts = stacked(matrix).parts;
  const bool tells_panels = parts.size() == 1 && parts[0]->is_in_order();
  std::vector<Interval> panels;
  for (const auto [begin, end] : tells_panels ? wanted : std::span<const Interval>()) {
    if (panels.empty() || panels.back().end < begin / kPanelColumns)
      panels.push_back({begin / kPanelColumns, 0});
    panels.back().end = ceil_div(end, kPanelColumns);
  }
  multiply(context, std::array{Product{&matrix, InputRows::of(x), out.at<float>(), out.strides[0]}},
           {.panels = panels});
}

void gated_mlp(Context& context, const Tensor& x, const Norm& norm, const GatedMlp& mlp, const Tensor& out) {
  for_each_slab(x.shape[0], [&](int64_t begin, int64_t end) {
    const Arena::Scope scope(context.scratch);
    const Tensor hidden = context.scratch.tensor({end - begin, mlp.gate_up->outputs});
    const Product gate_up{mlp.gate_up.get(), InputRows::of(x.slice(0, begin, end)), hidden.at<float>(),
                          hidden.strides[0]};
    multiply(context, {&gate_up, 1}, {.norm = norm});
    Product down{mlp.down.get(), InputRows::of(hidden), out.at<float>(begin), out.strides[0]};
    down.x.gate_limit = mlp.limit;
    multiply(context, {&down, 1}, {Write::add});
  });
}

}  // namespace farspan::cpu
