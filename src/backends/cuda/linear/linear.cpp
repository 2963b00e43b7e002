#include "backends/cuda/linear/linear.h"

#include <algorithm>

#include "backends/cuda/device/tensor_views.h"
#include "core/error.h"
#include "core/integers.h"
#include "formats/numbers.h"

namespace farspan::cuda {
namespace {

int64_t operand_bytes(const MatrixTable& table) {
  return int64_t{table.depth} * (std::ranges::count(table.formats, Number::f32) != 0 ? 4 : 2);
}

int64_t scratch_of_a_row(const MatrixTable& table) {
  return operand_bytes(table) + int64_t{4} * table.outputs;
}

// The narrow kernel reads a matrix once for each tile, but keeps more of the GPU busy.
int tile_rows_for(const MatrixTable& table, int64_t rows) {
  const bool exact = table.formats == std::vector{Number::f32};
  return exact || rows <= int64_t{2} * kNarrowTile * table.count ? kNarrowTile : kWideTile;
}

RowOrder every_token_with_each(const MatrixTable& table, int64_t tokens) {
  const int tile_rows = tile_rows_for(table, tokens * table.count);
  return {.matrices = table.views,
          .tokens = static_cast<int>(tokens),
          .rows = static_cast<int>(tokens * table.count),
          .tile_rows = tile_rows,
          .tile_count = static_cast<int>(ceil_div(tokens, tile_rows) * table.count)};
}

RowOrder sort_choices(const MatrixTable& table, int64_t tokens, const Choices& choices, const Queue& queue) {
  const int64_t rows = tokens * choices.top_k;
  const int tile_rows = tile_rows_for(table, rows);
  const int64_t max_tiles = std::min(rows, rows / tile_rows + table.count);
  auto* origins = queue.scratch.array<RowOrigin>(rows);
  auto* tiles = queue.scratch.array<RowTile>(max_tiles);
  const RowOrder order{.matrices = table.views,
                       .origins = origins,
                       .tiles = tiles,
                       .tokens = static_cast<int>(tokens),
                       .rows = static_cast<int>(rows),
                       .tile_rows = tile_rows,
                       .tile_count = static_cast<int>(max_tiles)};
  launch_sort_choices(order, choices, queue.scratch.array<int32_t>(table.count + 2), origins, tiles,
                      queue.stream);
  return order;
}

RowOrder with_matrices(RowOrder order, const MatrixTable& table) {
  order.matrices = table.views;
  return order;
}

// Views [T, D] as rows that are the same for every matrix.
template <class T>
Rows<T> shared_rows(const Tensor& x) {
  return {x.at<T>(), x.strides[0], 0};
}

}  // namespace

void Linear::in_chunks(int64_t tokens, int64_t bytes_each, const Queue& queue,
                       FunctionRef<void(int64_t, int64_t)> body) {
  int64_t max_tokens = std::max<int64_t>(scratch_bytes_ / bytes_each, 1);
  if (max_tokens > 256) max_tokens -= max_tokens % 256;
  for (int64_t first = 0; first < tokens; first += max_tokens) {
    const Arena::Scope scope(queue.scratch);
    body(first, std::min(first + max_tokens, tokens));
  }
}

// The sums lie in the caller's scope.
RawSums Linear::multiply(const MatrixTable& table, const RowOrder& order, const Queue& queue,
                         FunctionRef<void(const Operands&)> round) {
  const int64_t width = round_up(table.outputs, kStripRows);
  const GemmPlans::Plan* plan = nullptr;
  if (table.count == 1 && table.formats[0] == Number::f16)
    plan = &plans_.plan_for({order.rows, width, table.depth}, table.first.codes, queue);
  // Rows of padding hold anything, which reaches only their own sums.
  const int64_t rows = plan != nullptr ? round_up(order.rows, plan->tokens) : order.rows;

  auto* scales = queue.scratch.array<float>(rows);
  const RawSums sums{queue.scratch.array<float>(rows * width), static_cast<int>(width), scales};
  const Arena::Scope scope(queue.scratch);
  const Operands x{queue.scratch.array<char>(rows * operand_bytes(table)), operand_bytes(table), scales};
  round(x);
  if (plan == nullptr) {
    for (const Number format : table.formats)
      launch_product(format, order, x, table.depth, sums, queue.stream);
    return sums;
  }
  std::byte* workspace = queue.scratch.bytes(gemm::kWorkspaceBytes);
  for (int64_t first = 0; first < rows; first += plan->tokens) {
    gemm::multiply(plan->algorithm, {plan->tokens, width, table.depth},
                   {x.data + first * x.row_bytes, table.first.codes, sums.data + first * width, workspace},
                   queue.stream);
  }
  return sums;
}

void Linear::linear(const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out, Write write,
                    const Queue& queue) {
  const MatrixTable& table = matrices_.table_of(matrices);
  in_chunks(x.shape[0], table.count * scratch_of_a_row(table), queue, [&](int64_t begin, int64_t end) {
    const RowOrder order = every_token_with_each(table, end - begin);
    const RawSums sums = multiply(table, order, queue, [&](const Operands& to) {
      launch_round_inputs(order, rows_of<const float>(x.slice(0, begin, end)), table.inputs, to,
                          queue.stream);
    });
    launch_write_results(order, sums, table.outputs, write == Write::add,
                         rows_of<float>(out.slice(0, begin, end)), queue.stream);
  });
}

Linear::Mlps Linear::tables_of(std::span<const GatedMlp> mlps) {
  std::vector<const Matrix*> gate_up;
  std::vector<const Matrix*> down;
  for (const GatedMlp& mlp : mlps) {
    FARSPAN_INVARIANT(mlp.limit == mlps[0].limit);
    gate_up.push_back(mlp.gate_up.get());
    down.push_back(mlp.down.get());
  }
  return {matrices_.table_of(gate_up), matrices_.table_of(down), mlps[0].limit};
}

// `order` must name the down projections.
RawSums Linear::apply(const Mlps& mlps, const RowOrder& order, const Tensor& x, const Queue& queue) {
  const RowOrder first = with_matrices(order, mlps.gate_up);
  const RawSums hidden = multiply(mlps.gate_up, first, queue, [&](const Operands& to) {
    launch_round_inputs(first, shared_rows<const float>(x), mlps.gate_up.inputs, to, queue.stream);
  });
  return multiply(mlps.down, order, queue, [&](const Operands& to) {
    launch_round_gated(order, mlps.gate_up.views, hidden, mlps.down.inputs, mlps.limit, to, queue.stream);
  });
}

void Linear::gated_mlp(const Tensor& x, const GatedMlp& mlp, const Tensor& out, const Queue& queue) {
  const Mlps mlps = tables_of({&mlp, 1});
  const int64_t bytes = scratch_of_a_row(mlps.gate_up) + scratch_of_a_row(mlps.down);
  in_chunks(x.shape[0], bytes, queue, [&](int64_t begin, int64_t end) {
    const RowOrder order = every_token_with_each(mlps.down, end - begin);
    launch_write_results(order, apply(mlps, order, x.slice(0, begin, end), queue), mlps.down.outputs, true,
                         shared_rows<float>(out.slice(0, begin, end)), queue.stream);
  });
}

void Linear::experts(const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing,
                     const Tensor& out, const Queue& queue) {
  const Mlps mlps = tables_of(experts);
  const int64_t top_k = routing.experts.shape[1];
  const int64_t bytes = top_k * (scratch_of_a_row(mlps.gate_up) + scratch_of_a_row(mlps.down));
  in_chunks(x.shape[0], bytes, queue, [&](int64_t begin, int64_t end) {
    const Choices choices{.experts = shared_rows<const int32_t>(routing.experts.slice(0, begin, end)),
                          .weights = shared_rows<const float>(routing.weights.slice(0, begin, end)),
                          .rows = queue.scratch.array<int32_t>((end - begin) * top_k),
                          .top_k = static_cast<int>(top_k),
                          .first_held = static_cast<int>(routing.first_expert),
                          .held = mlps.down.count};
    const RowOrder order = sort_choices(mlps.down, end - begin, choices, queue);
    launch_add_choices(order, choices, apply(mlps, order, x.slice(0, begin, end), queue), mlps.down.outputs,
                       shared_rows<float>(out.slice(0, begin, end)), queue.stream);
  });
}

}  // namespace farspan::cuda
