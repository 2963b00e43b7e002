// The kernels on rows of activations.

#include "backends/cuda/lanes.h"

namespace farspan::cuda {
namespace {

// A row's sum has one order, which follows from its width alone.
template <int kWarps>
struct RmsNorm {
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = 4 * kWarps;
  NormArgs args;

  FARSPAN_DEVICE void run() const {
    const float* row = args.x.at(block_index().x, block_index().y);
    float own = 0;
    for (int at = thread_index(); at < args.width; at += kThreads) own = fmaf(row[at], row[at], own);
    own = reduce<kLanes>(own, [](float a, float b) { return a + b; });
    if (lane_index() == 0) store_shared<1>(4 * warp_index(), {{bits_of(own)}});
    sync_block();
    float squares = 0;
    for (int warp = 0; warp < kWarps; ++warp) squares += float_of(load_shared<1>(4 * warp).at[0]);
    const float factor = 1 / sqrtf(squares / static_cast<float>(args.width) + args.eps);
    float* out = args.out.at(block_index().x, block_index().y);
    for (int at = thread_index(); at < args.width; at += kThreads) {
      out[at] = row[at] * factor * (args.weight ? args.weight[at] : 1.0F);
    }
  }
};

struct RopeAngles {
  static constexpr int kThreads = 64;
  static constexpr int kSharedBytes = 0;
  AngleArgs args;

  FARSPAN_DEVICE void run() const {
    constexpr double kTurn = 6.283185307179586;
    const int token = block_index().x;
    for (int i = thread_index(); i < args.pairs; i += kThreads) {
      // Whole turns go in double. A GPU's own reduction of a large angle uses local memory.
      const double angle = static_cast<float>(args.positions[token]) * args.frequencies[i];
      const double rest = fma(rint(angle * (1 / kTurn)), -kTurn, angle);
      const Turn turn = turn_by(static_cast<float>(rest * (2 / kTurn)));
      args.out.at(token, 0)[i] = turn.cos * args.scale;
      args.out.at(token, 1)[i] = turn.sin * args.scale;
    }
  }
};

struct Rope {
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = 0;
  RopeArgs args;

  FARSPAN_DEVICE void run() const {
    const int token = block_index().x;
    for (int item = thread_index(); item < args.heads * args.pairs; item += kThreads) {
      const int i = item % args.pairs;
      const float cos = args.angles.at(token, 0)[i];
      const float sin = args.angles.at(token, 1)[i] * (args.back ? -1.0F : 1.0F);
      float* row = args.x.at(token, item / args.pairs);
      float& first = row[args.interleaved ? 2 * i : i];
      float& second = row[args.interleaved ? 2 * i + 1 : i + args.pairs];
      const float turned = fmaf(first, cos, -second * sin);
      second = fmaf(second, cos, first * sin);
      first = turned;
    }
  }
};

}  // namespace

void launch_rms_norm(const NormArgs& args, Stream stream) {
  const Grid grid{args.tokens, args.heads};
  args.width <= 256 ? launch(RmsNorm<1>{args}, grid, stream) : launch(RmsNorm<8>{args}, grid, stream);
}

void launch_rope_angles(const AngleArgs& args, Stream stream) {
  launch(RopeAngles{args}, {args.tokens}, stream);
}

void launch_rope(const RopeArgs& args, Stream stream) { launch(Rope{args}, {args.tokens}, stream); }

}  // namespace farspan::cuda
