// The kernels that take weighted sums of rows: of a token's residual streams (hyper-connections), and of a
// group of tokens.

#include <cfloat>

#include "backends/cuda/device/partition.h"
#include "backends/cuda/rows/row_args.h"

namespace farspan::cuda {
namespace {

// A warp has one token, and holds its square [to, from] in registers, padded with zeros to kSide columns.
template <int kSide>
struct StreamWeights {
  static constexpr int kThreads = kLanes;
  static constexpr int kSharedBytes = 0;
  static constexpr int kRowsAtOnce = kLanes / kSide;
  static constexpr int kOwn = (kSide + kRowsAtOnce - 1) / kRowsAtOnce;
  using Square = float[kOwn];
  StreamWeightArgs args;

  FARSPAN_DEVICE void run() const {
    const int n = args.streams;
    float* out = args.out.at(block_index().x);
    if (const int j = lane_index(); j < (args.reading_only ? n : 2 * n)) {
      const float sigmoid = 1 / (1 + expf(-logit(j < n ? 0 : 1, j)));
      out[j] = j < n ? sigmoid + args.eps : 2 * sigmoid;
    }
    if (args.reading_only) return;

    Square square;
    FARSPAN_UNROLL
    for (int i = 0; i < kOwn; ++i) square[i] = holds(i) ? logit(2, (2 + from()) * n + to(i)) : -INFINITY;
    const float max = over_column(square, [](float a, float b) { return fmaxf(a, b); });
    FARSPAN_UNROLL
    for (int i = 0; i < kOwn; ++i) square[i] = holds(i) ? expf(square[i] - max) : 0;
    normalise_columns(square, 0);
    FARSPAN_UNROLL
    for (int i = 0; i < kOwn; ++i) square[i] += holds(i) ? args.eps : 0;
    for (int round = 0; round < args.rounds; ++round) {
      if (round > 0) normalise_columns(square, args.eps);
      normalise_rows(square);
    }
    FARSPAN_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      if (holds(i)) out[(2 + to(i)) * n + from()] = square[i];
    }
  }

  FARSPAN_DEVICE static int from() { return lane_index() % kSide; }
  FARSPAN_DEVICE static int to(int i) { return lane_index() / kSide + i * kRowsAtOnce; }
  FARSPAN_DEVICE bool holds(int i) const { return from() < args.streams && to(i) < args.streams; }

  FARSPAN_DEVICE float logit(int scale, int j) const {
    return args.scales[scale] * args.y.at(block_index().x)[j] + args.base[j];
  }

  template <class Join>
  FARSPAN_DEVICE static float over_column(const Square& square, Join join) {
    float all = square[0];
    FARSPAN_UNROLL
    for (int i = 1; i < kOwn; ++i) all = join(all, square[i]);
    FARSPAN_UNROLL
    for (int offset = kSide; offset < kLanes; offset *= 2)
      all = join(all, float_of(shuffle(bits_of(all), lane_index() ^ offset)));
    return all;
  }

  FARSPAN_DEVICE void normalise_columns(Square& square, float eps) const {
    const float sum = over_column(square, [](float a, float b) { return a + b; });
    FARSPAN_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      if (holds(i)) square[i] /= sum + eps;
    }
  }

  FARSPAN_DEVICE void normalise_rows(Square& square) const {
    FARSPAN_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const float sum = reduce<kSide>(square[i], [](float a, float b) { return a + b; });
      if (holds(i)) square[i] /= sum + args.eps;
    }
  }
};

// A thread has kChannels of up to kMax streams, and reads them all before it writes one.
template <int kMax, int kChannels>
struct Mix {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  using Vector = Floats<kChannels>;
  MixArgs args;
  Partition partition;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    Vector x[kMax] = {};
    FARSPAN_UNROLL
    for (int from = 0; from < kMax; ++from) {
      if (from < args.inputs)
        x[from] = reinterpret_cast<const Vector*>(args.x.at(coord.token, from))[coord.unit];
    }
    const auto out = [&](int to) {
      return reinterpret_cast<Vector*>(args.out.at(coord.token, to)) + coord.unit;
    };
    const auto start = [&](int to) { return args.add ? *out(to) : Vector{}; };
    batched_loads<1, 4>(0, args.outputs, start, [&](int to, Vector sum) {
      FARSPAN_UNROLL
      for (int from = 0; from < kMax; ++from) {
        if (from >= args.inputs) continue;
        const float weight = args.weights.at(coord.token, to)[from];
        FARSPAN_UNROLL
        for (int i = 0; i < kChannels; ++i) sum.at[i] = fmaf(weight, x[from].at[i], sum.at[i]);
      }
      *out(to) = sum;
    });
  }
};

template <int kMax, int kChannels>
void launch_mix_by(const MixArgs& args, Stream stream) {
  const Partition partition(args.tokens, 1, args.width / kChannels);
  launch(Mix<kMax, kChannels>{args, partition}, partition.grid(), stream);
}

// A thread has one channel of one token. The block first finds the rows, and keeps their addresses.
struct Pool {
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 8 * kMaxPooledRows;
  PoolArgs args;

  FARSPAN_DEVICE void run() const {
    const int token = block_index().x;
    const int channel = block_index().y * kThreads + thread_index();
    const int begin = args.ranges.at(token)[0];
    const int end = args.ranges.at(token)[1];
    const bool ends_group = end % args.ratio == 0 && args.sequences.hold(token);
    if (ends_group) find_rows(token, begin, end);
    if (channel < args.width) args.out.at(token)[channel] = ends_group ? pooled(channel, begin, end) : 0;
  }

  FARSPAN_DEVICE void find_rows(int token, int begin, int end) const {
    const int32_t* starts = args.sequences.query_starts;
    const int sequence = last_at_most(args.sequences.count, token, [&](int s) { return starts[s]; });
    for (int row = begin + thread_index(); row < end; row += kThreads) {
      const int own_token = token + 1 - (end - row);
      const void* address = nullptr;
      if (own_token >= starts[sequence]) {
        address = args.fresh.at(own_token);
      } else {
        address = args.earlier.at(
            {args.sequences.block_table.at(sequence)[row / args.page_rows], row % args.page_rows}, 0);
      }
      Words<2> words;
      memcpy(&words, &address, sizeof words);
      store_shared<2>(8 * (row - begin), words);
    }
    sync_block();
  }

  FARSPAN_DEVICE float pooled(int channel, int begin, int end) const {
    const auto load = [&](int row) {
      const Words<2> words = load_shared<2>(8 * (row - begin));
      const float* values = nullptr;
      memcpy(&values, &words, sizeof words);
      const int at = channel + (row < end - args.ratio ? 0 : args.half - args.width);
      return Floats<4>{{values[at], values[args.half + at], args.biases.at(row % args.ratio)[at]}};
    };
    // The max starts finite, so that a gate of minus infinity gets no mass, and no NaN.
    float max = -FLT_MAX;
    float masses = 0;
    float sum = 0;
    batched_loads<1, 8>(begin, end, load, [&](int, const Floats<4>& row) {
      const float gate = row.at[1] + row.at[2];
      const float ratio = expf(-fabsf(gate - max));
      const float rescale = gate > max ? ratio : 1;
      const float mass = gate > max ? 1 : ratio;
      masses = fmaf(masses, rescale, mass);
      sum = fmaf(sum, rescale, mass * row.at[0]);
      max = fmaxf(max, gate);
    });
    return sum / masses;
  }
};

}  // namespace

void launch_stream_weights(const StreamWeightArgs& args, Stream stream) {
  if (args.streams <= 4) return launch(StreamWeights<4>{args}, {args.tokens}, stream);
  launch(StreamWeights<kMaxMixedStreams>{args}, {args.tokens}, stream);
}

void launch_mix(const MixArgs& args, Stream stream) {
  if (args.vectorized && args.inputs <= 4) return launch_mix_by<4, 4>(args, stream);
  launch_mix_by<kMaxMixedStreams, 1>(args, stream);
}

void launch_pool(const PoolArgs& args, Stream stream) {
  launch(Pool{args}, {args.tokens, (args.width + Pool::kThreads - 1) / Pool::kThreads}, stream);
}

}  // namespace farspan::cuda
