// The kernels on both sides of a product: they round rows to operands, and turn raw sums into results.

#include "backends/cuda/device/partition.h"
#include "backends/cuda/linear/product_args.h"

namespace farspan::cuda {
namespace {

// The column at a position of an operand. Within a group, lane q of a quad reads positions 32u + 8q to
// 32u + 8q + 7 as its unit u, and these must be the columns that Strip of product_kernels.cu gives it.
FARSPAN_DEVICE int column_at(Number format, int position) {
  const int group = position / kGroupColumns * kGroupColumns;
  const int unit = position / 32 % 4;
  const int q = position / 8 % 4;
  const int pair = position / 2 % 4;
  const int half = position % 2;
  if (format == Number::e2m1) return group + 32 * q + 8 * unit + pair + 4 * half;
  if (format == Number::e4m3)
    return group + unit / 2 * 64 + 16 * q + unit % 2 * 8 + pair / 2 * 4 + pair % 2 + 2 * half;
  return position;
}

// Each source gives a row as its layout and a function of the column.
template <class Value>
struct SourceRow {
  RowLayout layout;
  Value value;
};
template <class Value>
FARSPAN_DEVICE SourceRow<Value> source_row(const RowLayout& layout, Value value) {
  return {layout, value};
}

struct StoredWeights {
  const char* rows;
  int64_t row_bytes;
  Number number;
  RowLayout layout;

  FARSPAN_DEVICE auto row(int index) const {
    return source_row(layout, [start = rows + index * row_bytes, format = number](int column) {
      return load_number(format, start, column);
    });
  }
};

struct Inputs {
  RowOrder order;
  Rows<const float> x;

  FARSPAN_DEVICE auto row(int index) const {
    const RowOrigin origin = order.origin_of(index);
    return source_row(order.matrices[origin.matrix].layout,
                      [start = x.at(origin.token, origin.matrix)](int column) { return start[column]; });
  }
};

struct GatedInputs {
  RowOrder order;
  const MatrixView* gate_up;
  RawSums sums;
  int width;
  float limit;

  FARSPAN_DEVICE auto row(int index) const {
    const int matrix = order.origin_of(index).matrix;
    return source_row(order.matrices[matrix].layout, [this, index, first = gate_up[matrix]](int column) {
      // Comparisons keep a NaN, which fminf would drop.
      const auto capped = [&](float value) { return value > limit ? limit : value; };
      const float gate = capped(sums.result(first, index, column));
      const float up = -capped(-capped(sums.result(first, index, width + column)));
      return gate / (1 + expf(-gate)) * up;
    });
  }
};

// A block has one row. Its largest value lands in [2^13, 2^14), which leaves 27 binades at full precision.
template <class Source, int kWarps>
struct RoundRow {
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = 4 * kWarps;
  Source source;
  int width;
  Operands to;

  FARSPAN_DEVICE void run() const {
    const int index = block_index().x;
    const auto row = source.row(index);
    const bool exact = row.layout.format == Number::f32;
    const float scale = exact ? 1 : scale_for(row.value);
    if (thread_index() == 0) to.scales[index] = scale;

    const float inverse_scale = 1 / scale;
    const auto value_at = [&](int position) {
      const int column = column_at(row.layout.format, position) - row.layout.lead;
      return column >= 0 && column < width ? row.value(column) * inverse_scale : 0;
    };
    char* out = to.data + index * to.row_bytes;
    batched_loads<kThreads, 4>(
        thread_index(), row.layout.depth / 2,
        [&](int pair) {
          return Floats<2>{{value_at(2 * pair), value_at(2 * pair + 1)}};
        },
        [&](int pair, const Floats<2>& both) {
          if (exact) {
            reinterpret_cast<Floats<2>*>(out)[pair] = both;
          } else {
            reinterpret_cast<uint32_t*>(out)[pair] = pack(Half::f16, both.at[0], both.at[1]);
          }
        });
  }

  // Returns the row's scale, a power of two, or NaN if a value is not finite.
  template <class Value>
  FARSPAN_DEVICE float scale_for(const Value& value) const {
    const auto larger = [](int a, int b) { return max_of(a, b); };
    int exponent = 0;
    batched_loads<kThreads, 4>(thread_index(), width, value, [&](int, float own) {
      exponent = max_of(exponent, static_cast<int>(bits_of(own) >> 23 & 0xFF));
    });
    exponent = reduce<kLanes>(exponent, larger);
    if constexpr (kWarps > 1) {
      if (lane_index() == 0) store_shared<1>(4 * warp_index(), {{static_cast<uint32_t>(exponent)}});
      sync_block();
      exponent = reduce<kWarps>(static_cast<int>(load_shared<1>(4 * (lane_index() % kWarps)).at[0]), larger);
    }
    return exponent == 0xFF ? NAN : float_of(max_of(exponent - 13, 1) << 23);
  }
};

template <class Source>
void launch_round(const Source& source, int rows, int width, const Operands& to, Stream stream) {
  if (width <= 2 * kGroupColumns) return launch(RoundRow<Source, 1>{source, width, to}, {rows}, stream);
  launch(RoundRow<Source, 8>{source, width, to}, {rows}, stream);
}

struct WriteResults {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  Partition partition;
  RowOrder order;
  RawSums sums;
  bool add;
  Rows<float> out;

  FARSPAN_DEVICE void run() const {
    const auto [token, matrix, output, inside] = partition.coord();
    if (!inside) return;
    const float result = sums.result(order.matrices[matrix], matrix * order.tokens + token, output);
    float& place = out.at(token, matrix)[output];
    place = add ? place + result : result;
  }
};

struct AddChoices {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  Partition partition;
  RowOrder order;
  Choices choices;
  RawSums sums;
  Rows<float> out;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    float total = out.at(coord.token)[coord.unit];
    batched_loads<1, 4>(
        0, choices.top_k,
        [&](int choice) {
          const int expert = choices.expert(coord.token, choice);
          if (expert == choices.held) return 0.0F;
          return sums.result(order.matrices[expert], choices.rows[coord.token * choices.top_k + choice],
                             coord.unit);
        },
        [&](int choice, float result) {
          total = fmaf(choices.weights.at(coord.token)[choice], result, total);
        });
    out.at(coord.token)[coord.unit] = total;
  }
};

}  // namespace

void launch_round_weights(const char* rows, Number number, int count, int width, const RowLayout& layout,
                          const Operands& to, Stream stream) {
  const int64_t row_bytes = int64_t{width} * (number == Number::f32 ? 4 : 2);
  launch_round(StoredWeights{rows, row_bytes, number, layout}, count, width, to, stream);
}

void launch_round_inputs(const RowOrder& order, Rows<const float> x, int width, const Operands& to,
                         Stream stream) {
  launch_round(Inputs{order, x}, order.rows, width, to, stream);
}

void launch_round_gated(const RowOrder& order, const MatrixView* gate_up, const RawSums& sums, int width,
                        float limit, const Operands& to, Stream stream) {
  launch_round(GatedInputs{order, gate_up, sums, width, limit}, order.rows, width, to, stream);
}

void launch_write_results(const RowOrder& order, const RawSums& sums, int width, bool add, Rows<float> out,
                          Stream stream) {
  const Partition partition(order.tokens, order.rows / order.tokens, width);
  launch(WriteResults{partition, order, sums, add, out}, partition.grid(), stream);
}

void launch_add_choices(const RowOrder& order, const Choices& choices, const RawSums& sums, int width,
                        Rows<float> out, Stream stream) {
  const Partition partition(order.tokens, 1, width);
  launch(AddChoices{partition, order, choices, sums, out}, partition.grid(), stream);
}

}  // namespace farspan::cuda
