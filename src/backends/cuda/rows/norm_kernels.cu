// The norms. A block has one row, and its sums have one order, which follows from the width alone.

#include "backends/cuda/device/partition.h"
#include "backends/cuda/rows/row_args.h"

namespace farspan::cuda {
namespace {

constexpr int kNormBatch = 8;

// Each call within a kernel needs a `slot` of its own, of a word for each warp.
template <int kWarps>
FARSPAN_DEVICE float sum_over_block(float own, int slot) {
  const auto add = [](float a, float b) { return a + b; };
  own = reduce<kLanes>(own, add);
  if constexpr (kWarps == 1) {
    return own;
  } else {
    if (lane_index() == 0) store_shared<1>(4 * (slot * kWarps + warp_index()), {{bits_of(own)}});
    sync_block();
    return reduce<kWarps>(float_of(load_shared<1>(4 * (slot * kWarps + lane_index() % kWarps)).at[0]), add);
  }
}

template <int kWarps>
struct RmsNorm {
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = 4 * kWarps;
  NormArgs args;

  FARSPAN_DEVICE void run() const {
    const float* row = args.x.at(block_index().x, block_index().y);
    float* out = args.out.at(block_index().x, block_index().y);
    float squares = 0;
    batched_loads<kThreads, kNormBatch>(
        thread_index(), args.width, [&](int at) { return row[at]; },
        [&](int, float value) { squares = fmaf(value, value, squares); });
    const float mean = sum_over_block<kWarps>(squares, 0) / static_cast<float>(args.width);
    // Squares that overflow would make the row zero, and so hide the fault.
    const float factor = mean < INFINITY ? 1 / sqrtf(mean + args.eps) : NAN;
    batched_loads<kThreads, kNormBatch>(
        thread_index(), args.width,
        [&](int at) {
          return Floats<2>{{row[at], args.weight ? args.weight[at] : 1.0F}};
        },
        [&](int at, const Floats<2>& both) { out[at] = both.at[0] * factor * both.at[1]; });
  }
};

template <int kWarps>
struct LayerNorm {
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = 3 * 4 * kWarps;
  NormArgs args;
  const float* bias;

  FARSPAN_DEVICE void run() const {
    const float* row = args.x.at(block_index().x);
    float* out = args.out.at(block_index().x);
    const auto load = [&](int at) { return row[at]; };
    const auto mean_of = [&](float own, int slot) {
      return sum_over_block<kWarps>(own, slot) / static_cast<float>(args.width);
    };
    float sum = 0;
    batched_loads<kThreads, kNormBatch>(thread_index(), args.width, load,
                                        [&](int, float value) { sum += value; });
    const float mean = mean_of(sum, 0);

    // A large mean's rounding would show beside a small spread. `rest` is what it left.
    float rest = 0;
    float squares = 0;
    batched_loads<kThreads, kNormBatch>(thread_index(), args.width, load, [&](int, float value) {
      rest += value - mean;
      squares = fmaf(value - mean, value - mean, squares);
    });
    rest = mean_of(rest, 1);
    const float factor = 1 / sqrtf(fmaxf(fmaf(-rest, rest, mean_of(squares, 2)), 0) + args.eps);
    batched_loads<kThreads, kNormBatch>(
        thread_index(), args.width,
        [&](int at) {
          return Floats<4>{{row[at], args.weight[at], bias[at]}};
        },
        [&](int at, const Floats<4>& all) {
          out[at] = fmaf((all.at[0] - mean - rest) * factor, all.at[1], all.at[2]);
        });
  }
};

template <template <int> class Norm, class... More>
void launch_norm(const NormArgs& args, Stream stream, More... more) {
  const Grid grid{args.tokens, args.heads};
  if (args.width <= kLanes * kNormBatch) return launch(Norm<1>{args, more...}, grid, stream);
  if (args.width <= 8 * kLanes * kNormBatch) return launch(Norm<8>{args, more...}, grid, stream);
  launch(Norm<16>{args, more...}, grid, stream);
}

}  // namespace

void launch_rms_norm(const NormArgs& args, Stream stream) { launch_norm<RmsNorm>(args, stream); }

void launch_layer_norm(const NormArgs& args, const float* bias, Stream stream) {
  launch_norm<LayerNorm>(args, stream, bias);
}

}  // namespace farspan::cuda
