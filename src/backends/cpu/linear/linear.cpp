#include "backends/cpu/linear/linear.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/linear/matrix.h"

namespace farspan::cpu {
namespace {

// Tokens go through a dense layer in slabs of at most so many, whose intermediates stay in the last-level
// cache.
constexpr int64_t kSlabRows = 600;
constexpr int64_t kMinTaskRows = 96;
constexpr int64_t kTasksPerThread = 4;

struct Product;

// One submatrix of a product.
struct Piece {
  const Product* product = nullptr;
  const Submatrix* matrix = nullptr;
  int64_t column = 0;       // its first in the product's output
  int64_t first_panel = 0;  // among those that several products have together
  LeftRows left{};
  bool rounds = true;  // or it shares the inputs of the piece before
};

// Rows [first, first + rows) of those that several products have together.
struct Product {
  const StackedMatrix* matrix = nullptr;
  int64_t first = 0;
  int64_t rows = 0;
  float* x = nullptr;  // the first row of its input, and of its output
  float* out = nullptr;
  std::span<const Piece> pieces{};
};

// What the products of one call have in common.
struct Operands {
  int64_t x_stride = 0;
  int64_t out_stride = 0;
  Write write = Write::replace;
  const int32_t* order = nullptr;     // if set, left row i is row order[i] of the input
  const GatedMlp* gated = nullptr;    // if set, the input is its [gate | up], and the gate is overwritten
  std::span<const int64_t> panels{};  // the panels to compute; empty means all
};

const StackedMatrix& stacked(const Matrix& matrix) { return static_cast<const StackedMatrix&>(matrix); }

// Returns the pieces of all products in order, with room for their inputs.
std::span<const Piece> make_pieces(Context& context, std::span<Product> products) {
  int64_t count = 0;
  for (const Product& product : products) count += std::ssize(product.matrix->parts);
  auto* const pieces = context.scratch.array<Piece>(count);
  Piece* piece = pieces;
  int64_t panels = 0;
  for (Product& product : products) {
    product.pieces = {piece, product.matrix->parts.size()};
    int64_t column = 0;
    for (const auto& part : product.matrix->parts) {
      part->settle(context);
      const bool shares = column > 0 && part->rounds_like(*piece[-1].matrix);
      *piece = {&product,
                part.get(),
                column,
                panels,
                shares ? piece[-1].left : part->make_left(context.scratch, product.rows),
                !shares};
      ++piece;
      column += part->outputs;
      panels += part->panels();
    }
  }
  return {pieces, piece};
}

// `products` have one shape, and cover `rows` from 0 in order.
void round_input(Context& context, std::span<const Product> products, int64_t rows,
                 const Operands& operands) {
  const int64_t inputs = products[0].matrix->inputs;
  context.pool.for_each(rows, inputs, [&](int64_t row) {
    const Product& product = *(std::ranges::upper_bound(products, row, {}, &Product::first) - 1);
    float* x = product.x +
               (operands.order != nullptr ? operands.order[row] : row - product.first) * operands.x_stride;
    if (operands.gated != nullptr) context.table.rows.swiglu(x, x + inputs, inputs, operands.gated->limit);
    for (const Piece& piece : product.pieces) {
      if (piece.rounds) piece.matrix->round_row(x, piece.left, row - product.first);
    }
  });
}

void multiply(Context& context, std::span<Product> products, const Operands& operands) {
  const Arena::Scope scope(context.scratch);
  const std::span<const Piece> pieces = make_pieces(context, products);
  int64_t scratch_words = 0;
  for (const Piece& piece : pieces)
    scratch_words = std::max(scratch_words, piece.matrix->scratch_words(piece.product->rows));
  Word* scratch = context.scratch.array<Word>(context.pool.threads() * scratch_words);
  const int64_t rows = products.back().first + products.back().rows;
  round_input(context, products, rows, operands);

  // A task is one panel, and only some of its rows if there are too few panels to go round.
  const int64_t all = pieces.back().first_panel + pieces.back().matrix->panels();
  const int64_t panels = operands.panels.empty() ? all : std::ssize(operands.panels);
  const auto panel_at = [&](int64_t index) {
    return index == panels ? all : operands.panels.empty() ? index : operands.panels[index];
  };
  const int64_t max_cuts = ceil_div(rows / std::ssize(products), kMinTaskRows);
  const int64_t cuts = std::min(max_cuts, ceil_div(kTasksPerThread * context.pool.threads(), panels));
  const auto piece_of = [&](int64_t panel) -> const Piece& {
    return *(std::ranges::upper_bound(pieces, panel, {}, &Piece::first_panel) - 1);
  };
  context.pool.run(panels * cuts, Schedule::in_ranges, [&](int64_t task, int worker) {
    const int64_t panel = panel_at(task / cuts);
    const Piece& piece = piece_of(panel);
    const Product& product = *piece.product;
    const int64_t begin = product.rows * (task % cuts) / cuts;
    const int64_t end = product.rows * (task % cuts + 1) / cuts;
    if (begin == end) return;
    const int64_t following = panel_at(task / cuts + 1);
    const Piece& next = piece_of(following);
    piece.matrix->multiply(
        panel - piece.first_panel,
        {.left = piece.left,
         .first_row = begin,
         .end_row = end,
         .out = product.out + begin * operands.out_stride + piece.column,
         .out_stride = operands.out_stride,
         .add = operands.write == Write::add,
         .next = following < all ? next.matrix->panel_start(following - next.first_panel) : nullptr},
        scratch + worker * scratch_words);
  });
}

void multiply(Context& context, const Matrix& matrix, const Tensor& x, const Tensor& out, Write write,
              const GatedMlp* gated = nullptr) {
  Product product{&stacked(matrix), 0, x.shape[0], x.at<float>(), out.at<float>()};
  multiply(context, {&product, 1}, {x.strides[0], out.strides[0], write, nullptr, gated});
}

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
      products[group] = {&stacked(*matrices[group]), group * (end - begin), end - begin,
                         x.at<float>(begin, group), out.at<float>(begin, group)};
    }
    multiply(context, {products, matrices.size()}, {x.strides[0], out.strides[0], write});
  });
}

// Only in a matrix of one part, whose rows are stored in order, does an output's index tell its panel.
void partial_linear(Context& context, const Tensor& x, const Matrix& matrix, std::span<const Interval> wanted,
                    const Tensor& out) {
  const auto& parts = stacked(matrix).parts;
  const bool tells_panels = parts.size() == 1 && parts[0]->is_in_order();
  std::vector<int64_t> panels;
  for (const auto [begin, end] : tells_panels ? wanted : std::span<const Interval>()) {
    const int64_t first = std::max(begin / kPanelColumns, panels.empty() ? 0 : panels.back() + 1);
    for (int64_t panel = first; panel * kPanelColumns < end; ++panel) panels.push_back(panel);
  }
  Product product{&stacked(matrix), 0, x.shape[0], x.at<float>(), out.at<float>()};
  multiply(context, {&product, 1},
           {.x_stride = x.strides[0], .out_stride = out.strides[0], .panels = panels});
}

void gated_mlp(Context& context, const Tensor& x, const GatedMlp& mlp, const Tensor& out) {
  for_each_slab(x.shape[0], [&](int64_t begin, int64_t end) {
    const Arena::Scope scope(context.scratch);
    const Tensor hidden = context.scratch.tensor({end - begin, mlp.gate_up->outputs});
    multiply(context, *mlp.gate_up, x.slice(0, begin, end), hidden, Write::replace);
    multiply(context, *mlp.down, hidden, out.slice(0, begin, end), Write::add, &mlp);
  });
}

void experts(Context& context, const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing,
             const Tensor& out) {
  const int64_t tokens = x.shape[0];
  const int64_t top_k = routing.experts.shape[1];
  Arena& scratch = context.scratch;
  const Arena::Scope scope(scratch);

  // Sort the choices by expert, so that each expert's weights are read once, for all of its tokens.
  const int64_t count = std::ssize(experts);
  auto* next_row = scratch.array<int64_t>(count);
  std::fill_n(next_row, count, 0);
  const auto expert_of = [&](int64_t choice) {
    return *routing.experts.at<int32_t>(choice / top_k, choice % top_k) - routing.first_expert;
  };
  const auto is_held = [&](int64_t choice) { return 0 <= expert_of(choice) && expert_of(choice) < count; };
  int64_t held = 0;
  for (int64_t choice = 0; choice < tokens * top_k; ++choice) {
    if (!is_held(choice)) continue;
    ++next_row[expert_of(choice)];
    ++held;
  }
  if (held == 0) return;
  const int64_t width = out.shape[1];
  const Tensor hidden = scratch.tensor({held, experts[0].gate_up->outputs});
  const Tensor results = scratch.tensor({held, width});
  auto* gate_ups = scratch.array<Product>(count);
  auto* downs = scratch.array<Product>(count);
  size_t used = 0;
  for (int64_t expert = 0, first = 0; expert < count; ++expert) {
    const int64_t rows = std::exchange(next_row[expert], first);
    if (rows == 0) continue;
    gate_ups[used] = {&stacked(*experts[expert].gate_up), first, rows, x.at<float>(),
                      hidden.at<float>(first)};
    downs[used++] = {&stacked(*experts[expert].down), first, rows, hidden.at<float>(first),
                     results.at<float>(first)};
    first += rows;
  }
  auto* row_of_choice = scratch.array<int64_t>(tokens * top_k);
  auto* token_of_row = scratch.array<int32_t>(held);
  for (int64_t choice = 0; choice < tokens * top_k; ++choice) {
    if (!is_held(choice)) continue;
    row_of_choice[choice] = next_row[expert_of(choice)]++;
    token_of_row[row_of_choice[choice]] = static_cast<int32_t>(choice / top_k);
  }

  multiply(context, {gate_ups, used},
           {.x_stride = x.strides[0], .out_stride = hidden.strides[0], .order = token_of_row});
  multiply(context, {downs, used},
           {.x_stride = hidden.strides[0], .out_stride = width, .gated = experts.data()});
  context.pool.for_each(tokens, top_k * width, [&](int64_t token) {
    for (int64_t index = 0; index < top_k; ++index) {
      if (!is_held(token * top_k + index)) continue;
      context.table.rows.add_scaled(out.at<float>(token),
                                    results.at<float>(row_of_choice[token * top_k + index]),
                                    *routing.weights.at<float>(token, index), width);
    }
  });
}

}  // namespace farspan::cpu
