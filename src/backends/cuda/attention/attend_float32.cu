// Backend::attend in float32, for keys of any width and rows of any format.

#include "backends/cuda/attention/gather.h"
#include "backends/cuda/attention/softmax_merge.h"

namespace farspan::cuda {
namespace {

// A block has 16 query rows. To read a tile of keys or values, a thread takes one channel of all of them. To
// score it, a warp takes every fourth row and a lane one key. The order of each sum follows from the widths
// alone.
template <int kValueWidth>
struct AttendFloat32 {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kOwnRows = 4;
  static constexpr int kRows = kWarps * kOwnRows;
  static constexpr int kTileKeys = kLanes;
  static constexpr int kPitch = 4 * kThreads + 16;  // spreads 8 rows over all banks

  // Shared memory. The first two hold a slab of kThreads channels at a time.
  static constexpr int kKeys = 0;
  static constexpr int kQueries = kKeys + kTileKeys * kPitch;
  static constexpr int kPlaces = kQueries + kRows * kPitch;
  static constexpr int kQueryRows = kPlaces + 8 * kTileKeys;
  static constexpr int kWeights = kQueryRows + 16 * kRows;  // [rows, keys]
  // [rows]: the factor for the earlier sums.
  static constexpr int kRescale = kWeights + 4 * kRows * kTileKeys;
  // [rows]: a count of non-finite values.
  static constexpr int kNonFinite = kRescale + 4 * kRows;
  static constexpr int kSums = kNonFinite + 4 * kRows;  // [rows, value width]
  static constexpr int kSharedBytes = kSums + 4 * kRows * kValueWidth;

  // The online softmax's state for one of the warp's rows, over the segment so far.
  struct Softmax {
    float max = -INFINITY;
    float sum = 0;  // the sum of weights over this lane's keys only
  };
  using ByRow = float[kOwnRows];
  using ByKey = float[kTileKeys];

  AttendArgs args;
  RowPagesView pages;
  Grid grid;

  static void start(const AttendArgs& args, const RowPagesView& pages, Stream stream) {
    const Grid grid = grid_for(args, kRows);
    launch(AttendFloat32{args, pages, grid}, grid, stream);
  }

  FARSPAN_DEVICE void run() const {
    const Work work = find_work<kRows>(args, grid);
    if (work.keys.empty()) return;
    if (thread_index() < kRows) {
      QueryRow::of(args, work, thread_index()).store(kQueryRows + 16 * thread_index());
      put(kNonFinite + 4 * thread_index(), 0);
    }
    for (int key = work.keys.begin / kTileKeys * kTileKeys; key < work.keys.end;) {
      const int segment = key / kSegment;
      Softmax softmaxes[kOwnRows];
      bool is_first = true;
      FARSPAN_ROLLED
      do {
        look_up(work, key);
        ByRow scores = {};
        score(work, scores);
        online_softmax(work, key, scores, softmaxes);
        sync_block();
        add_values(work, key, is_first);
        sync_block();
        is_first = false;
        key += kTileKeys;
      } while (key % kSegment != 0 && key < work.keys.end);
      FARSPAN_UNROLL
      for (int r = 0; r < kOwnRows; ++r) {
        if (own_row(r) < rows_in(work)) end_segment(segment, own_row(r), softmaxes[r]);
      }
    }
  }

  FARSPAN_DEVICE static int rows_in(const Work& work) { return work.rows.end - work.rows.begin; }
  FARSPAN_DEVICE static int own_row(int r) { return warp_index() + kWarps * r; }
  FARSPAN_DEVICE static QueryRow row_at(int row) { return QueryRow::load(kQueryRows + 16 * row); }
  FARSPAN_DEVICE static int sum_at(int row, int channel) { return kSums + 4 * (row * kValueWidth + channel); }
  FARSPAN_DEVICE static float get(int offset) { return float_of(load_shared<1>(offset).at[0]); }
  FARSPAN_DEVICE static void put(int offset, float value) { store_shared<1>(offset, {{bits_of(value)}}); }
  FARSPAN_DEVICE static bool is_finite(float value) { return fabsf(value) < INFINITY; }
  FARSPAN_DEVICE static float total_of(const float (&parts)[4]) {
    return (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }

  // The nearest key that the block sees stands in for one that it does not.
  FARSPAN_DEVICE void look_up(const Work& work, int first_key) const {
    if (thread_index() >= kTileKeys) return;
    const int key = max_of(work.keys.begin, min_of(first_key + thread_index(), work.keys.end - 1));
    store_place(kPlaces + 8 * thread_index(), work.place_of(args, key, pages.page_rows));
  }

  FARSPAN_DEVICE static void read(const RowPart& part, int head, int channel, ByKey& values) {
    const bool in_rope = channel >= part.body.width;
    gather(in_rope ? part.rope : part.body, kPlaces, head, channel - (in_rope ? part.body.width : 0), values);
  }

  FARSPAN_DEVICE void score(const Work& work, ByRow& scores) const {
    FARSPAN_ROLLED
    for (int first = 0; first < args.key_width; first += kThreads) {
      const int channels = min_of(kThreads, args.key_width - first);
      sync_block();
      if (thread_index() < (channels + 3) / 4 * 4) stage(work, first + thread_index());
      sync_block();
      if (own_row(0) < rows_in(work)) add_products(work, channels, scores);
    }
  }

  // Channels are read in fours, so those past the last are zeros.
  FARSPAN_DEVICE void stage(const Work& work, int channel) const {
    const bool inside = channel < args.key_width;
    ByKey keys = {};
    if (inside) read(pages.keys, work.kv_head, channel, keys);
    float queries[kRows] = {};
    FARSPAN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (!inside || row >= rows_in(work)) continue;
      const QueryRow query = row_at(row);
      queries[row] = args.queries.at(query.token, query.head)[channel];
    }
    FARSPAN_UNROLL
    for (int key = 0; key < kTileKeys; ++key) put(kKeys + key * kPitch + 4 * thread_index(), keys[key]);
    FARSPAN_UNROLL
    for (int row = 0; row < kRows; ++row) put(kQueries + row * kPitch + 4 * thread_index(), queries[row]);
  }

  FARSPAN_DEVICE static void add_products(const Work& work, int channels, ByRow& scores) {
    float parts[kOwnRows][4] = {};
    for (int at = 0; at < 4 * channels; at += 16) {
      const Words<4> key = load_shared<4>(kKeys + lane_index() * kPitch + at);
      FARSPAN_UNROLL
      for (int r = 0; r < kOwnRows; ++r) {
        if (own_row(r) >= rows_in(work)) continue;
        const Words<4> query = load_shared<4>(kQueries + own_row(r) * kPitch + at);
        FARSPAN_UNROLL
        for (int i = 0; i < 4; ++i)
          parts[r][i] = fmaf(float_of(query.at[i]), float_of(key.at[i]), parts[r][i]);
      }
    }
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) scores[r] += total_of(parts[r]);
  }

  // Adds one tile. A non-finite score becomes NaN, since minus infinity would hide the bad key.
  FARSPAN_DEVICE void online_softmax(const Work& work, int first_key, const ByRow& scores,
                                     Softmax (&softmaxes)[kOwnRows]) const {
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const int row = own_row(r);
      if (row >= rows_in(work)) continue;
      const float own = is_finite(scores[r]) ? scores[r] * args.scale : NAN;
      const float score = row_at(row).keys.holds(first_key + lane_index()) ? own : -INFINITY;
      Softmax& softmax = softmaxes[r];
      const float max =
          reduce<kLanes>(fmaxf(softmax.max, score), [](float a, float b) { return fmaxf(a, b); });
      const float rescale = fast_exp2(softmax.max - safe_max(max));
      const float weight = fast_exp2(score - safe_max(max));
      softmax = {max, fmaf(softmax.sum, rescale, weight)};
      put(kWeights + 4 * (row * kTileKeys + lane_index()), weight);
      if (lane_index() == 0) put(kRescale + 4 * row, rescale);
    }
  }

  FARSPAN_DEVICE void add_values(const Work& work, int first_key, bool is_first) const {
    FARSPAN_ROLLED
    for (int channel = thread_index(); channel < args.partial.width; channel += kThreads) {
      ByKey values;
      read(pages.values, work.kv_head, channel, values);
      drop_non_finite(work, first_key, values);
      for (int row = 0; row < rows_in(work); ++row) {
        float parts[4] = {};
        FARSPAN_UNROLL
        for (int key = 0; key < kTileKeys; key += 4) {
          const Words<4> weights = load_shared<4>(kWeights + 4 * (row * kTileKeys + key));
          FARSPAN_UNROLL
          for (int i = 0; i < 4; ++i) parts[i] = fmaf(float_of(weights.at[i]), values[key + i], parts[i]);
        }
        const float earlier = is_first ? 0.0F : get(sum_at(row, channel));
        put(sum_at(row, channel), fmaf(earlier, get(kRescale + 4 * row), total_of(parts)));
      }
    }
  }

  // A weight of 0 would carry a NaN to rows that do not see its key. So those that do are marked instead.
  FARSPAN_DEVICE static void drop_non_finite(const Work& work, int first_key, ByKey& values) {
    uint32_t non_finite = 0;
    FARSPAN_UNROLL
    for (int key = 0; key < kTileKeys; ++key) {
      if (is_finite(values[key])) continue;
      non_finite |= 1U << key;
      values[key] = 0;
    }
    FARSPAN_ROLLED
    for (int key = first_key; non_finite != 0; ++key, non_finite >>= 1) {
      FARSPAN_ROLLED
      for (int row = 0; non_finite % 2 == 1 && row < rows_in(work); ++row) {
        if (row_at(row).keys.holds(key)) increment_shared(kNonFinite + 4 * row);
      }
    }
  }

  FARSPAN_DEVICE void end_segment(int segment, int row, const Softmax& softmax) const {
    const float sum = reduce<kLanes>(softmax.sum, [](float a, float b) { return a + b; });
    const bool is_non_finite = load_shared<1>(kNonFinite + 4 * row).at[0] != 0;
    const SegmentEnd end(args, row_at(row), segment, softmax.max, is_non_finite ? NAN : sum);
    sync_warp();
    if (!end.seen()) return;
    if (lane_index() == 0) end.store_totals();
    for (int channel = lane_index(); channel < args.partial.width; channel += kLanes) {
      float& value = end.values()[channel];
      value = end.fold()(end.has_earlier() ? value : 0.0F, get(sum_at(row, channel)));
    }
  }
};

}  // namespace

void launch_attend_float32(const AttendArgs& args, const RowPagesView& pages, Stream stream) {
  if (args.partial.width <= 128) return AttendFloat32<128>::start(args, pages, stream);
  AttendFloat32<kMaxValueWidth>::start(args, pages, stream);
}

}  // namespace farspan::cuda
