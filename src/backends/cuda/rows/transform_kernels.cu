// The kernels that rotate (RoPE), transform and round rows of activations.

#include "backends/cuda/device/group_scales.h"
#include "backends/cuda/rows/row_args.h"

namespace farspan::cuda {
namespace {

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
      const CosSin rotation = cos_sin_pi(static_cast<float>(rest * (2 / kTurn)));
      args.out.at(token, 0)[i] = rotation.cos * args.scale;
      args.out.at(token, 1)[i] = rotation.sin * args.scale;
    }
  }
};

// A thread has one pair.
struct Rope {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  RopeArgs args;
  Partition partition;

  FARSPAN_DEVICE void run() const {
    const auto [token, head, i, inside] = partition.coord();
    if (!inside) return;
    const float cos = args.angles.at(token, 0)[i];
    const float sin = args.angles.at(token, 1)[i] * (args.back ? -1.0F : 1.0F);
    float* row = args.x.at(token, head);
    float& first = row[args.interleaved ? 2 * i : i];
    float& second = row[args.interleaved ? 2 * i + 1 : i + args.pairs];
    const float rotated = fmaf(first, cos, -second * sin);
    second = fmaf(second, cos, first * sin);
    first = rotated;
  }
};

// The rounds of butterflies that join `span` channels, `stride` apart. A warp has kMaxSpan channels, in
// whole spans. The sums are the host's, in its order.
struct HadamardRounds {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  static constexpr int kOwn = 4;
  static constexpr int kMaxSpan = kOwn * kLanes;
  RowsInPlace rows;
  Partition partition;
  int span;
  int stride;
  float factor;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    float* row = rows.x.at(coord.token, coord.head);
    const int first = coord.unit / kLanes * kMaxSpan + lane_index();
    float own[kOwn];
    FARSPAN_UNROLL
    for (int i = 0; i < kOwn; ++i)
      own[i] = first + i * kLanes < rows.width ? row[channel_of(first + i * kLanes)] : 0;

    for (int half = 1; half < min_of(span, kLanes); half *= 2) {
      FARSPAN_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        const float other = float_of(shuffle(bits_of(own[i]), lane_index() ^ half));
        own[i] = (lane_index() & half) != 0 ? other - own[i] : own[i] + other;
      }
    }
    if (span > kLanes) {
      butterfly(own[0], own[1]);
      butterfly(own[2], own[3]);
    }
    if (span > 2 * kLanes) {
      butterfly(own[0], own[2]);
      butterfly(own[1], own[3]);
    }

    FARSPAN_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      if (first + i * kLanes < rows.width) row[channel_of(first + i * kLanes)] = own[i] * factor;
    }
  }

  // Items count through one span after another.
  FARSPAN_DEVICE int channel_of(int item) const {
    if (stride == 1) return item;
    const int within = item % (span * stride);
    return item - within + within % span * stride + within / span;
  }

  FARSPAN_DEVICE static void butterfly(float& low, float& high) {
    const float sum = low + high;
    high = low - high;
    low = sum;
  }
};

// Fake quantisation. kGroupLanes lanes handle one scale group.
struct RoundAs {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  static constexpr int kGroupLanes = 8;
  RowsInPlace rows;
  Partition partition;
  Number code;
  int group;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    const int count = coord.inside ? group : 0;
    float* values =
        coord.inside ? rows.x.at(coord.token, coord.head) + coord.unit / kGroupLanes * group : nullptr;
    const float scale = scale_for_amax(code, /*exact=*/false, group_amax(values, count, kGroupLanes));
    const bool e4m3 = code == Number::e4m3;
    const auto min_normal = static_cast<int>(bits_of((e4m3 ? 0x1p-6F : 1) * scale));
    const auto load = [&](int at) { return values[at]; };
    batched_loads<kGroupLanes, 4>(coord.unit % kGroupLanes, count, load, [&](int at, float value) {
      // The last bit of the sum is worth the spacing of the codes.
      const int exponent = max_of(static_cast<int>(bits_of(value) & 0x7F800000), min_normal);
      const float rounder = float_of(exponent) * (e4m3 ? 0x1.8p20F : 0x1.8p22F);
      values[at] = (value + rounder) - rounder;
    });
  }
};

// A thread has one value. Those of a token may race, but they all store the same mark.
struct MarkNonFinite {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  RowsInPlace rows;
  Partition partition;
  int32_t mark;
  int32_t* marks;

  FARSPAN_DEVICE void run() const {
    const auto [token, head, channel, inside] = partition.coord();
    if (!inside || (bits_of(rows.x.at(token, head)[channel]) & 0x7F800000) != 0x7F800000) return;
    if (marks[token] == 0) marks[token] = mark;
  }
};

}  // namespace

void launch_rope_angles(const AngleArgs& args, Stream stream) {
  launch(RopeAngles{args}, {args.tokens}, stream);
}

void launch_rope(const RopeArgs& args, Stream stream) {
  const Partition partition(args.tokens, args.heads, args.pairs);
  launch(Rope{args, partition}, partition.grid(), stream);
}

void launch_hadamard(const RowsInPlace& rows, Stream stream) {
  constexpr int kMaxSpan = HadamardRounds::kMaxSpan;
  const Partition partition(rows.tokens, rows.heads, (rows.width + kMaxSpan - 1) / kMaxSpan * kLanes);
  const int size = rows.width & -rows.width;
  for (int stride = 1; stride < size; stride *= kMaxSpan) {
    const bool last = size / stride <= kMaxSpan;
    const float factor = last ? 1 / std::sqrt(static_cast<float>(size)) : 1;
    launch(HadamardRounds{rows, partition, last ? size / stride : kMaxSpan, stride, factor}, partition.grid(),
           stream);
  }
}

void launch_round_as(const RowsInPlace& rows, Number code, int group, Stream stream) {
  const Partition partition(rows.tokens, rows.heads, int64_t{rows.width / group} * RoundAs::kGroupLanes);
  launch(RoundAs{rows, partition, code, group}, partition.grid(), stream);
}

void launch_mark_non_finite(const RowsInPlace& rows, int32_t mark, int32_t* marks, Stream stream) {
  const Partition partition(rows.tokens, rows.heads, rows.width);
  launch(MarkNonFinite{rows, partition, mark, marks}, partition.grid(), stream);
}

}  // namespace farspan::cuda
