#include "backends/cpu/linear/products.h"

#include <algorithm>
#include <utility>

namespace farspan::cpu {
namespace {

// About how many copied values take as long as one that is rounded, and as one that is first normalised or
// activated.
constexpr int64_t kRoundedValue = 4;
constexpr int64_t kPreparedValue = 8;
// The groups of a row that costs less are rounded faster together.
constexpr int64_t kMinSplitRow = 20'000;

constexpr int64_t kHotBytes = 128;  // of a Submatrix, which hold what each product reads

// One submatrix of a product.
struct Piece {
  const Product* product = nullptr;
  const Submatrix* matrix = nullptr;
  int64_t column = 0;  // its first in the product's output
  LeftRows left{};
  bool rounds = true;  // or it shares the inputs of the piece before
};

// Neighbouring pieces that read the same rows, which one task prepares for them all.
struct Readers {
  int64_t first_row = 0;  // among the rows of all readers
  std::span<const Piece> pieces;
};

// Returns the pieces of all products in order, with room for their inputs.
std::span<const Piece> make_pieces(Context& context, std::span<const Product> products) {
  int64_t count = 0;
  for (const Product& product : products) count += std::ssize(stacked(*product.matrix).parts);
  // Routed experts are seldom in the processor's caches, and so their misses overlap.
  for (const Product& product : products) {
    for (const auto& part : stacked(*product.matrix).parts) prefetch_lines(part.get(), kHotBytes);
  }
  auto* const pieces = context.scratch.array<Piece>(count);
  Piece* piece = pieces;
  Submatrix::Rounder last = nullptr;
  for (const Product& product : products) {
    int64_t column = 0;
    for (const auto& part : stacked(*product.matrix).parts) {
      part->settle(context);
      const Submatrix::Rounder rounder = part->rounder();
      const bool shares = std::exchange(last, rounder) == rounder && rounder != nullptr &&
                          product.x.is_same_as(piece[-1].product->x);
      *piece = {&product, part.get(), column,
                shares ? piece[-1].left : part->make_left(context.scratch, product.x.rows), !shares};
      ++piece;
      column += part->outputs;
    }
  }
  return {pieces, piece};
}

// Activates and rounds some channels of a row that has been normalised.
void round_channels(const Context& context, const Readers& readers, float* x, Interval channels,
                    int64_t row) {
  const Piece& first = readers.pieces[0];
  if (const std::optional<float> limit = first.product->x.gate_limit) {
    float* gate = x + channels.begin;
    context.table.rows.swiglu(gate, gate + first.matrix->inputs, channels.size(), *limit);
  }
  for (const Piece& piece : readers.pieces) {
    if (piece.rounds) piece.matrix->round_row(x, channels, piece.left, row);
  }
}

// One long row feeds several threads, group by group. Only its norm's sum is taken beforehand.
void round_one_row(Context& context, const Readers& readers, const Norm& norm, int64_t value_cost) {
  const int64_t width = readers.pieces[0].matrix->inputs;
  float* x = readers.pieces[0].product->x.row(0);
  if (norm.weight) {
    auto* const normed = context.scratch.array<float>(width);
    context.table.rows.rms_norm(std::exchange(x, normed), nullptr, norm.eps, width, normed);
  }
  context.pool.for_each(ceil_div(width, kGroupChannels), kGroupChannels * value_cost, [&](int64_t group) {
    const Interval channels{group * kGroupChannels, std::min((group + 1) * kGroupChannels, width)};
    float* own = x + channels.begin;
    if (norm.weight)
      context.table.rows.scale(own, norm.weight.at<float>(channels.begin), channels.size(), own);
    round_channels(context, readers, x, channels, 0);
  });
}

void round_inputs(Context& context, std::span<const Piece> pieces, const Norm& norm) {
  auto* const first = context.scratch.array<Readers>(std::ssize(pieces));
  Readers* end = first;
  int64_t rows = 0;
  for (const Piece& piece : pieces) {
    if (end > first && (piece.column > 0 || !piece.rounds)) {
      end[-1].pieces = {end[-1].pieces.data(), &piece + 1};
    } else {
      *end++ = {rows, {&piece, 1}};
      rows += piece.product->x.rows;
    }
  }
  const int64_t width = pieces[0].matrix->inputs;
  const int64_t value_cost = norm.weight || pieces[0].product->x.gate_limit ? kPreparedValue : kRoundedValue;
  const auto rounds_by_groups = [](const Piece& piece) { return piece.matrix->rounds_by_groups(); };
  if (rows == 1 && width * value_cost >= kMinSplitRow && std::ranges::all_of(pieces, rounds_by_groups))
    return round_one_row(context, *first, norm, value_cost);

  const int64_t normed_stride = norm.weight ? round_up(width, kPadding) : 0;
  auto* const normed = context.scratch.array<float>(context.pool.threads() * normed_stride);
  context.pool.for_each(rows, width * value_cost, [&](int64_t item, int worker) {
    const Readers& readers = *(std::ranges::upper_bound(first, end, item, {}, &Readers::first_row) - 1);
    const InputRows& input = readers.pieces[0].product->x;
    const int64_t row = item - readers.first_row;
    float* x = input.row(row);
    if (norm.weight) {
      if (row + 1 < input.rows) prefetch(input.row(row + 1), width);
      float* own = normed + worker * normed_stride;
      context.table.rows.rms_norm(std::exchange(x, own), norm.weight.at<float>(), norm.eps, width, own);
    }
    round_channels(context, readers, x, {0, readers.pieces[0].matrix->inputs}, row);
  });
}

}  // namespace

bool InputRows::is_same_as(const InputRows& other) const {
  if (first != other.first || stride != other.stride || rows != other.rows) return false;
  if (order == nullptr || other.order == nullptr) return order == other.order;
  return std::equal(order, order + rows, other.order);
}

void multiply(Context& context, std::span<const Product> products, const ProductOptions& options) {
  const Arena::Scope scope(context.scratch);
  const std::span<const Piece> pieces = make_pieces(context, products);
  context.page_mover.move_all();
  round_inputs(context, pieces, options.norm);

  ProductTasks& tasks = context.product_tasks;
  tasks.clear();
  int64_t scratch_words = 0;
  for (int64_t i = 0; i < std::ssize(pieces); ++i) {
    const Submatrix& matrix = *pieces[i].matrix;
    const int64_t rows = pieces[i].product->x.rows;
    scratch_words = std::max(scratch_words, matrix.scratch_words(rows));
    if (options.panels.empty()) tasks.add(i, rows, matrix.outputs, {0, matrix.panels()});
    for (const Interval panels : options.panels) tasks.add(i, rows, matrix.outputs, panels);
  }
  Word* scratch = context.scratch.array<Word>(context.pool.threads() * scratch_words);
  const int64_t count = tasks.cut();
  context.pool.run(count, Schedule::in_ranges, [&](int64_t task, int worker) {
    const auto [index, rows, columns] = tasks.task(task);
    const Piece& piece = pieces[index];
    const Product& product = *piece.product;
    const std::byte* next = nullptr;
    if (const int64_t following = tasks.next_columns(task); following < count) {
      const ProductPart part = tasks.task(following);
      next = pieces[part.submatrix].matrix->start_of(part.columns.begin);
    }
    piece.matrix->multiply(columns,
                           {.left = piece.left,
                            .first_row = rows.begin,
                            .end_row = rows.end,
                            .out = product.out + rows.begin * product.out_stride + piece.column,
                            .out_stride = product.out_stride,
                            .add = options.write == Write::add,
                            .next = next},
                           scratch + worker * scratch_words);
  });
}

}  // namespace farspan::cpu
