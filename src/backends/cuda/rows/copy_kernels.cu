// The kernels that copy rows from one float format to another.

#include "backends/cuda/device/partition.h"
#include "backends/cuda/rows/row_args.h"

namespace farspan::cuda {
namespace {

FARSPAN_DEVICE float from_half(Number number, uint32_t code) {
  return number == Number::f16 ? decode(Number::f16, code) : decode(Number::bf16, code);
}

FARSPAN_DEVICE uint32_t to_half(Number number, float value) {
  return number == Number::f16 ? encode(Number::f16, value) : encode(Number::bf16, value);
}

// A thread has kValues of a row: four in one access, or one that it moves byte by byte.
template <int kValues>
struct CopyRows {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  CopyArgs args;
  Partition partition;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    const int channel = coord.unit * kValues;
    const char* from = args.from.rows.at(args.ids ? args.ids[coord.token] : coord.token, coord.head);
    char* to = args.to.rows.at(coord.token, coord.head);
    store(load(from + channel * args.from.channel_stride), to + channel * args.to.channel_stride);
  }

  FARSPAN_DEVICE Floats<kValues> load(const char* from) const {
    const Number number = args.from.number;
    if constexpr (kValues == 4) {
      if (number == Number::f32) return *reinterpret_cast<const Floats<4>*>(from);
      const Words<2> pairs = *reinterpret_cast<const Words<2>*>(from);
      return {{from_half(number, pairs.at[0]), from_half(number, pairs.at[0] >> 16),
               from_half(number, pairs.at[1]), from_half(number, pairs.at[1] >> 16)}};
    } else {
      const uint32_t code = load_bytes(from, bits_in(number) / 8);
      return {{number == Number::f32 ? float_of(code) : from_half(number, code)}};
    }
  }

  FARSPAN_DEVICE void store(const Floats<kValues>& values, char* to) const {
    const Number number = args.to.number;
    const auto half = [&](int i) { return to_half(number, values.at[i]); };
    if constexpr (kValues == 1) {
      store_bytes(number == Number::f32 ? bits_of(values.at[0]) : half(0), to, bits_in(number) / 8);
    } else if (number == Number::f32) {
      *reinterpret_cast<Floats<4>*>(to) = values;
    } else {
      *reinterpret_cast<Words<2>*>(to) = {{half(0) | half(1) << 16, half(2) | half(3) << 16}};
    }
  }
};

template <int kValues>
void launch_copy_by(const CopyArgs& args, Stream stream) {
  const Partition partition(args.tokens, args.heads, args.width / kValues);
  launch(CopyRows<kValues>{args, partition}, partition.grid(), stream);
}

}  // namespace

void launch_copy(const CopyArgs& args, Stream stream) {
  args.vectorized ? launch_copy_by<4>(args, stream) : launch_copy_by<1>(args, stream);
}

}  // namespace farspan::cuda
