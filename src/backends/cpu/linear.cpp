#include "backends/cpu/linear.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/matrix.h"

namespace farspan::cpu {
namespace {

// Tokens go through a dense layer in slabs of at most so many, whose intermediates stay in the last-level
// cache.
constexpr int64_t kSlabRows = 576;
constexpr int64_t kLeastTaskRows = 96;
constexpr int64_t kTasksPerThread = 4;

// Rows [first, first + rows) of an input and an output that several products share.
struct Product {
  const PanelMatrix* matrix = nullptr;
  int64_t first = 0;
  int64_t rows = 0;
};

struct Input {
  Tensor x;
  const int32_t* order = nullptr;  // if set, row i is x[order[i]]
  bool gated = false;              // x is [gate | up], and the gate is overwritten
};

const PanelMatrix& panels_of(const Matrix& matrix) { return static_cast<const PanelMatrix&>(matrix); }

// `products` have one shape and arithmetic, and cover the rows from 0 in order.
LeftRows round_input(Machine& machine, std::span<const Product> products, const Input& input) {
  const PanelMatrix& any = *products[0].matrix;
  const int64_t rows = products.back().first + products.back().rows;
  const int64_t groups = ceil_div(any.inputs, kGroupChannels);
  const int64_t group_words = kGroupChannels / any.kernels().depth;
  const LeftRows left{machine.scratch.array<Word>(groups * rows * group_words),
                      machine.scratch.array<float>(groups * rows), rows};

  machine.pool.for_each(rows, any.inputs, [&](int64_t row) {
    const PanelMatrix& matrix = *(std::ranges::upper_bound(products, row, {}, &Product::first) - 1)->matrix;
    float* x = input.x.at<float>(input.order != nullptr ? input.order[row] : row);
    if (input.gated) machine.table.rows.swiglu(x, x + any.inputs, any.inputs);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t channel = group * kGroupChannels;
      const int64_t slot = group * rows + row;
      left.steps[slot] =
          matrix.kernels().round_left(x + channel, std::min(kGroupChannels, any.inputs - channel),
                                      matrix.input_factors(channel), 1, left.words + slot * group_words);
    }
  });
  return left;
}

void multiply(Machine& machine, std::span<const Product> products, const Input& input, const Tensor& out,
              Write write) {
  const Arena::Scope scope(machine.scratch);
  const LeftRows left = round_input(machine, products, input);
  const PanelMatrix& any = *products[0].matrix;
  const int64_t panels = any.panels();
  const bool packed = std::ranges::all_of(products, [](const Product& p) { return p.matrix->is_packed(); });
  Word* panel_scratch =
      packed ? nullptr : machine.scratch.array<Word>(machine.pool.threads() * any.panel_words());

  // A task is one panel, and only some of its rows if there are too few panels to go round.
  const int64_t whole = std::ssize(products) * panels;
  const int64_t most_cuts = ceil_div(left.rows / std::ssize(products), kLeastTaskRows);
  const int64_t cuts = std::min(most_cuts, ceil_div(kTasksPerThread * machine.pool.threads(), whole));
  machine.pool.run(whole * cuts, Deal::in_runs, [&](int64_t task, int worker) {
    const Product& product = products[task / cuts / panels];
    const PanelMatrix& matrix = *product.matrix;
    const int64_t panel = task / cuts % panels;
    const int64_t cut = task % cuts;
    const int64_t column = panel * kPanelColumns;
    matrix.kernels().multiply_panel({
        .left = left,
        .first_row = product.first + product.rows * cut / cuts,
        .end_row = product.first + product.rows * (cut + 1) / cuts,
        .inputs = matrix.inputs,
        .panel = matrix.panel(panel, packed ? nullptr : panel_scratch + worker * matrix.panel_words()),
        .bias = matrix.bias(column),
        .out = out.at<float>(0, column),
        .out_stride = out.strides[0],
        .columns = std::min(kPanelColumns, matrix.outputs - column),
        .add = write == Write::add,
    });
  });
}

void multiply(Machine& machine, const Matrix& matrix, const Input& input, const Tensor& out, Write write) {
  const Product product{&panels_of(matrix), 0, out.shape[0]};
  multiply(machine, {&product, 1}, input, out, write);
}

template <class Body>
void for_each_slab(int64_t rows, const Body& body) {
  const int64_t slabs = ceil_div(rows, kSlabRows);
  for (int64_t slab = 0; slab < slabs; ++slab) body(rows * slab / slabs, rows * (slab + 1) / slabs);
}

}  // namespace

void linear(Machine& machine, const Tensor& x, const Matrix& matrix, const Tensor& out, Write write) {
  for_each_slab(x.shape[0], [&](int64_t begin, int64_t end) {
    multiply(machine, matrix, {x.slice(0, begin, end)}, out.slice(0, begin, end), write);
  });
}

void gated_mlp(Machine& machine, const Tensor& x, const GatedMlp& mlp, const Tensor& out) {
  for_each_slab(x.shape[0], [&](int64_t begin, int64_t end) {
    const Arena::Scope scope(machine.scratch);
    const Tensor hidden = machine.scratch.tensor({end - begin, mlp.gate_up->outputs});
    multiply(machine, *mlp.gate_up, {x.slice(0, begin, end)}, hidden, Write::replace);
    multiply(machine, *mlp.down, {.x = hidden, .gated = true}, out.slice(0, begin, end), Write::add);
  });
}

void experts(Machine& machine, const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing,
             const Tensor& out) {
  const int64_t tokens = x.shape[0];
  const int64_t top_k = routing.experts.shape[1];
  if (tokens == 0) return;
  Arena& scratch = machine.scratch;
  const Arena::Scope scope(scratch);

  // Sort the choices by expert, so that each expert's weights are read once, for all of its tokens.
  const int64_t count = std::ssize(experts);
  auto* next_row = scratch.array<int64_t>(count);
  std::fill_n(next_row, count, 0);
  const auto expert_of = [&](int64_t choice) {
    return *routing.experts.at<int32_t>(choice / top_k, choice % top_k);
  };
  for (int64_t choice = 0; choice < tokens * top_k; ++choice) ++next_row[expert_of(choice)];
  auto* gate_ups = scratch.array<Product>(count);
  auto* downs = scratch.array<Product>(count);
  size_t used = 0;
  for (int64_t expert = 0, first = 0; expert < count; ++expert) {
    const int64_t rows = std::exchange(next_row[expert], first);
    if (rows == 0) continue;
    gate_ups[used] = {&panels_of(*experts[expert].gate_up), first, rows};
    downs[used++] = {&panels_of(*experts[expert].down), first, rows};
    first += rows;
  }
  auto* row_of_choice = scratch.array<int64_t>(tokens * top_k);
  auto* token_of_row = scratch.array<int32_t>(tokens * top_k);
  for (int64_t choice = 0; choice < tokens * top_k; ++choice) {
    row_of_choice[choice] = next_row[expert_of(choice)]++;
    token_of_row[row_of_choice[choice]] = static_cast<int32_t>(choice / top_k);
  }

  const int64_t width = out.shape[1];
  const Tensor hidden = scratch.tensor({tokens * top_k, experts[0].gate_up->outputs});
  const Tensor results = scratch.tensor({tokens * top_k, width});
  multiply(machine, {gate_ups, used}, {.x = x, .order = token_of_row}, hidden, Write::replace);
  multiply(machine, {downs, used}, {.x = hidden, .gated = true}, results, Write::replace);
  machine.pool.for_each(tokens, top_k * width, [&](int64_t token) {
    for (int64_t rank = 0; rank < top_k; ++rank) {
      machine.table.rows.add_scaled(out.at<float>(token),
                                    results.at<float>(row_of_choice[token * top_k + rank]),
                                    *routing.weights.at<float>(token, rank), width);
    }
  });
}

}  // namespace farspan::cpu
