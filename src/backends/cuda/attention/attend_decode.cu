// Attention of single tokens on packed pages. A block has up to 8 heads of one token, and all its warps work
// on one segment: first on the scores of its keys, then on their weights, and then each on a few channels of
// the values. Only that last chain of products is serial, and it gives the bits of a prefill.

#include "backends/cuda/attention/online_softmax.h"
#include "backends/cuda/device/hopper.h"

namespace farspan::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kStepKeys = 16;                 // those of one product
constexpr int kRunKeys = kWarps * kStepKeys;  // whose weights one warp computes
constexpr int kSteps = kSegment / kStepKeys;
// With so few blocks, four share each one's work: all compute the scores, and each has a quarter of the
// values.
constexpr int kSlicedBelowBlocks = 17;

// For each step, 16 bytes of each lane: its four scores, and later a Step. Then the largest score of each row
// in each step, and then the buffers.
constexpr int kMaxes = kSteps * kLanes * 16;
constexpr int kMaxesPitch = 4 * kSteps + 16;
constexpr int kBuffers = kMaxes + kDecodeRows * kMaxesPitch;

struct Step {
  uint32_t weights[2];
  float sum;
  float
      of_tile;  // a tile's first step holds the rescaling factor for earlier tiles; its second, the max score

  FARSPAN_DEVICE static int offset(int step) { return 16 * (step * kLanes + lane_index()); }
  FARSPAN_DEVICE void store(int step) const {
    store_shared<4>(offset(step), {{weights[0], weights[1], bits_of(sum), bits_of(of_tile)}});
  }
  FARSPAN_DEVICE static Step load(int step) {
    const Words<4> words = load_shared<4>(offset(step));
    return {{words.at[0], words.at[1]}, float_of(words.at[2]), float_of(words.at[3])};
  }
};

// Rows of kChunks chunks in a buffer. They are swizzled, so that one chunk of 8 rows lies in all banks.
template <int kChunks>
FARSPAN_DEVICE int chunk_at(int row, int chunk) {
  return 16 * (row * kChunks + (chunk ^ (kChunks >= 8 ? row & 7 : (row & 7) * kChunks / 8)));
}

// A segment's keys and then its values pass through a ring of buffers, in parts that each fill one.
template <int kWidth, int kSlices, int kStages>
class SegmentRing {
 public:
  static constexpr int kPartBytes = std::min(2 * kWidth * kRunKeys, 32 << 10);
  static constexpr int kKeyChunks = kWidth / kChunk;
  static constexpr int kValueChunks = kKeyChunks / kSlices;
  static constexpr int kPartKeys = kPartBytes / (16 * kKeyChunks);
  static constexpr int kPartValues = kPartKeys * kSlices;

  FARSPAN_DEVICE SegmentRing(const PackedView& pages, const int32_t* table, int head, int slice)
      : pages_(pages), table_(table), head_(head), slice_(slice) {}

  FARSPAN_DEVICE Range keys() const { return keys_; }
  // Whole runs cover the keys. What lies outside them is zeros, and is never read from the pages.
  FARSPAN_DEVICE int first_key() const { return keys_.begin & -kRunKeys; }
  FARSPAN_DEVICE int length() const { return ((keys_.end + kRunKeys - 1) & -kRunKeys) - first_key(); }

  // The keys lie in one segment.
  FARSPAN_DEVICE void start(Range keys) {
    keys_ = keys;
    fetched_ = 0;
    FARSPAN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int key = first_key() + kStepKeys * (kLanes * i + lane_index());
      own_pages_[i] = keys.meets({key, key + kStepKeys}) ? table_[key >> pages_.page_shift] : 0;
    }
    FARSPAN_ROLLED
    while (fetched_ < kStages - 1) fetch();
  }

  // Returns the next part's offset, once the whole block is done with the one before.
  FARSPAN_DEVICE int next() {
    wait_for_copies<kStages - 2>();
    sync_block();
    fetch();
    return kBuffers + fetched_ % kStages * kPartBytes;
  }

 private:
  // Past the end its group is empty, so that waits count the same.
  FARSPAN_DEVICE void fetch() {
    const int buffer = kBuffers + fetched_ % kStages * kPartBytes;
    const int of_values = fetched_ - length() / kPartKeys;
    if (of_values < 0) {
      copy<kKeyChunks, kPartKeys>(buffer, fetched_ * kPartKeys, 0, pages_.key_chunks);
    } else {
      const int first = slice_ * kValueChunks;
      copy<kValueChunks, kPartValues>(buffer, of_values * kPartValues, pages_.key_chunks + first,
                                      pages_.value_chunks - first);
    }
    commit_copies();
    ++fetched_;
  }

  // A warp copies rows of one page at a time.
  template <int kChunks, int kRows>
  FARSPAN_DEVICE void copy(int buffer, int first_row, int first_chunk, int chunks) const {
    constexpr int kAtOnce = kRows < kRunKeys ? kRows / kWarps : kStepKeys;
    constexpr int kPassRows = kLanes / kChunks;
    const int chunk = lane_index() % kChunks;
    FARSPAN_UNROLL
    for (int round = 0; round < kRows / (kWarps * kAtOnce); ++round) {
      if (first_row + round * kWarps * kAtOnce >= length()) return;
      const int row = (round * kWarps + warp_index()) * kAtOnce + lane_index() / kChunks;
      const int step = (first_row + row) / kStepKeys;
      const auto page =
          static_cast<int>(shuffle(step < kLanes ? own_pages_[0] : own_pages_[1], step % kLanes));
      const int key = first_key() + first_row + row;
      const char* from = pages_.row_at(page, key, head_) + 16 * (first_chunk + chunk);
      FARSPAN_UNROLL
      for (int pass = 0; pass < kAtOnce; pass += kPassRows, from += kPassRows * pages_.row_bytes())
        copy_async<16>(buffer + chunk_at<kChunks>(row + pass, chunk), from,
                       chunk < chunks && keys_.holds(key + pass));
    }
  }

  const PackedView& pages_;
  const int32_t* table_;
  int head_;
  int slice_;
  Range keys_{};
  int own_pages_[2] = {};  // the pages that steps `lane` and 32 + `lane` read
  int fetched_ = 0;
};

template <int kWidth, int kTileKeys, int kSlices, int kStages>
struct AttendDecode {
  using Ring = SegmentRing<kWidth, kSlices, kStages>;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = kBuffers + kStages * Ring::kPartBytes;
  static constexpr bool kStartsEarly = true;
  static constexpr int kTileSteps = kTileKeys / kStepKeys;
  static constexpr int kSliceWidth = kWidth / kSlices;
  static constexpr int kWarpWidth = std::max(16, kSliceWidth / kWarps);
  static constexpr int kAtOnce = std::min(Ring::kPartValues, kRunKeys) / kStepKeys;  // steps of values

  AttendArgs args;
  PackedView pages;
  int splits;

  FARSPAN_DEVICE void run() const {
    let_next_kernel_start();
    const int slice = block_index().x % kSlices;
    const int parts = (args.group + kDecodeRows - 1) / kDecodeRows;
    const int token = block_index().x / kSlices / parts;
    const int first_row = token * args.group + block_index().x / kSlices % parts * kDecodeRows;
    const int head = block_index().y;
    if constexpr (kSlices > 1) prefetch_segment(token, head, slice);
    wait_for_earlier_kernels();

    const Work work{{first_row, min_of(first_row + kDecodeRows, (token + 1) * args.group)}, {}, head, 0};
    const int in_group = first_row - token * args.group + lane_index() / 4;
    QueryRow row{{0, in_group < args.group}, token, head * args.group + in_group};
    float channels[kWidth / 4];
    load_query(args, row, column(), channels);
    Range keys = keys_of(args, token);
    const int32_t* table = table_of(args.sequences, token);
    if (!row.keys.empty()) row.keys = keys;
    if (keys.empty() && slice == 0) zero_rows_without_keys(args, work, thread_index(), kThreads);
    if (args.split.segments > 0) keys = split_of(in_round(keys, args.split), block_index().z, splits);
    if (keys.empty()) return;

    Words<4> queries[kWidth / 16] = {};
    int segment = keys.begin / kSegment;
    Ring ring(pages, table, head, slice);
    ring.start(keys.within(Range::of_segments(segment, 1)));
    const float scale = round_query(args, pages.balance.data ? pages.balance.at(0, head) : nullptr, column(),
                                    channels, 0, queries);
    while (true) {
      score(ring, queries, scale);
      sync_block();
      if (warp_index() * kRunKeys < ring.length()) weigh(warp_index() * kWarps);
      add_values(ring, row, segment, slice);
      if (++segment * kSegment >= keys.end) return;
      ring.start(keys.within(Range::of_segments(segment, 1)));
    }
  }

  FARSPAN_DEVICE static int column() { return lane_index() % 4 * 2; }
  FARSPAN_DEVICE static int max_at(int step) { return kMaxes + lane_index() / 4 * kMaxesPitch + 4 * step; }

  // While earlier kernels run, brings the block's likely rows to the L2 cache. What it reads may be out of
  // date, so only the shapes decide where it reads.
  FARSPAN_DEVICE void prefetch_segment(int token, int head, int slice) const {
    const int key =
        (args.split.first_segment + block_index().z) * kSegment + thread_index() * kSlices + slice;
    if (token >= args.sequences.count || key >= args.max_keys || args.sequences.count != args.partial.tokens)
      return;
    if (!keys_of(args, token).holds(key)) return;
    const char* row = pages.row_at(args.sequences.block_table.at(token)[key >> pages.page_shift], key, head);
    for (int at = 0; at < pages.row_bytes(); at += 128) prefetch(row + at);
  }

  // A warp has one step of each part.
  FARSPAN_DEVICE static void score(Ring& ring, const Words<4> (&queries)[kWidth / 16], float scale) {
    const int lane = lane_index();
    const int own_key = warp_index() * kStepKeys;
    FARSPAN_ROLLED
    for (int first = 0; first < ring.length(); first += Ring::kPartKeys) {
      const int buffer = ring.next();
      if (own_key >= Ring::kPartKeys) continue;
      float scores[2][4] = {};
      FARSPAN_UNROLL
      for (int k = 0; k < kWidth / 16; ++k) {
        const Words<4> b = load_matrices(
            buffer + chunk_at<Ring::kKeyChunks>(own_key + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
        mma(Half::f16, scores[0], queries[k], b.at[0], b.at[1]);
        mma(Half::f16, scores[1], queries[k], b.at[2], b.at[3]);
      }
      scale_rows(scores, {scale, 0});
      const int key = ring.first_key() + first + own_key + column();
      mask_row(scores, 0, {ring.keys().begin - key, ring.keys().end - key});
      const int step = (first + own_key) / kStepKeys;
      store_shared<4>(Step::offset(step), {{bits_of(scores[0][0]), bits_of(scores[0][1]),
                                            bits_of(scores[1][0]), bits_of(scores[1][1])}});
      const float max =
          max_of_row(fmaxf(fmaxf(scores[0][0], scores[0][1]), fmaxf(scores[1][0], scores[1][1])));
      if (column() == 0) store_shared<1>(max_at(step), {{bits_of(max)}});
    }
  }

  // Turns the scores of one run into weights.
  FARSPAN_DEVICE static void weigh(int first_step) {
    float max = -INFINITY;
    FARSPAN_UNROLL
    for (int batch = 0; batch < kSteps; batch += 16) {
      const int step = batch + 2 * column();
      if (step >= first_step) continue;
      const Words<4> maxes = load_shared<4>(max_at(step));
      FARSPAN_UNROLL
      for (const uint32_t bits : maxes.at) max = fmaxf(max, float_of(bits));
    }
    max = max_of_row(max);
    const Words<4> maxes[2] = {load_shared<4>(max_at(first_step)), load_shared<4>(max_at(first_step + 4))};
    Words<4> scores[kWarps];
    FARSPAN_UNROLL
    for (int i = 0; i < kWarps; ++i) scores[i] = load_shared<4>(Step::offset(first_step + i));
    FARSPAN_UNROLL
    for (int tile = 0; tile < kWarps; tile += kTileSteps) {
      const float earlier = max;
      FARSPAN_UNROLL
      for (int i = tile; i < tile + kTileSteps; ++i) max = fmaxf(max, float_of(maxes[i / 4].at[i % 4]));
      FARSPAN_UNROLL
      for (int i = tile; i < tile + kTileSteps; ++i) {
        float w[4];
        FARSPAN_UNROLL
        for (int j = 0; j < 4; ++j) w[j] = weight_of(float_of(scores[i].at[j]), max);
        Step{{pack(Half::f16, w[0], w[1]), pack(Half::f16, w[2], w[3])},
             sum_of_weights(w[0], w[1], w[2], w[3]),
             i == tile ? weight_of(earlier, max) : max}
            .store(first_step + i);
      }
    }
  }

  // Ends with a barrier, after which the shared memory is free.
  FARSPAN_DEVICE void add_values(Ring& ring, const QueryRow& row, int segment, int slice) const {
    const int lane = lane_index();
    const int own_channel = warp_index() * kWarpWidth;
    const bool has_channels = own_channel < kSliceWidth;
    float values[kWarpWidth / 8][4] = {};
    float max = -INFINITY;
    float sum = 0;
    int buffer = 0;
    FARSPAN_ROLLED
    for (int first = 0; first < ring.length(); first += kAtOnce * kStepKeys) {
      if (first % Ring::kPartValues == 0) buffer = ring.next();
      if (!has_channels) continue;
      Step steps[kAtOnce];
      Words<4> b[kAtOnce][kWarpWidth / 16];
      FARSPAN_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        steps[i] = Step::load(first / kStepKeys + i);
        FARSPAN_UNROLL
        for (int n = 0; n < kWarpWidth / 16; ++n) {
          b[i][n] = load_matrices_transposed(
              buffer + (first % Ring::kPartValues + i * kStepKeys) * 16 * Ring::kValueChunks +
              chunk_at<Ring::kValueChunks>(lane % 16, own_channel / kChunk + 2 * n + lane / 16));
        }
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (i % kTileSteps == 0) {
          scale_rows(values, {steps[i].of_tile, 1});
          sum *= steps[i].of_tile;
          max = steps[i + 1].of_tile;
        }
        sum += steps[i].sum;
        const Words<4> a{{steps[i].weights[0], 0, steps[i].weights[1], 0}};
        FARSPAN_UNROLL
        for (int n = 0; n < kWarpWidth / 8; ++n)
          mma(Half::f16, values[n], a, b[i][n / 2].at[n % 2 * 2], b[i][n / 2].at[n % 2 * 2 + 1]);
      }
    }
    const SegmentEnd end(args, row, segment, max, sum_of_row(sum), args.whole);
    if (end.seen() && has_channels)
      fold_row(args, end, slice * kSliceWidth + own_channel + column(), values, 0);
    sync_block();
    if (end.seen() && slice == 0 && warp_index() == 0 && column() == 0) end.store_totals();
  }
};

template <int kWidth, int kSlices>
void start(const AttendArgs& args, const PackedView& pages, Grid grid, Stream stream) {
  constexpr int kStages = kWidth <= 64 ? 4 : 2;
  grid.x *= kSlices;
  if (!has_hopper())
    return launch(AttendDecode<kWidth, kPlainTileKeys<kWidth>, kSlices, kStages>{args, pages, grid.z}, grid,
                  stream);
  launch_on_hopper(AttendDecode<kWidth, kHopperTileKeys<kWidth>, kSlices, 4>{args, pages, grid.z}, grid,
                   stream);
}

// Blocks that share a row must not read its totals, since one of them writes those.
template <int kWidth>
void start(const AttendArgs& args, const PackedView& pages, Stream stream) {
  const int blocks = args.partial.tokens * ((args.group + kDecodeRows - 1) / kDecodeRows);
  const Grid grid = grid_of_blocks(args, blocks);
  const bool reads_totals = args.split.segments == 0 && (!args.whole || args.max_keys > kSegment);
  !reads_totals&& int64_t{grid.x} * grid.y* grid.z < kSlicedBelowBlocks
      ? start<kWidth, 4>(args, pages, grid, stream)
      : start<kWidth, 1>(args, pages, grid, stream);
}

}  // namespace

void launch_attend_decode(const AttendArgs& args, const PackedView& pages, Stream stream) {
  const int width = std::max(args.key_width, args.partial.width);
  if (width <= 64) return start<64>(args, pages, stream);
  width <= 128 ? start<128>(args, pages, stream) : start<kMaxSeparateWidth>(args, pages, stream);
}

}  // namespace farspan::cuda
