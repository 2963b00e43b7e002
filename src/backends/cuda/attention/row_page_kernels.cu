// The kernels that write and read RowPages. A block has one token, and a warp one span of its channels. Pages
// may lie across PCIe, so in any format a lane moves whole words of codes, and a warp consecutive ones.

#include <type_traits>

#include "backends/cuda/attention/row_page_args.h"
#include "backends/cuda/device/group_scales.h"

namespace farspan::cuda {
namespace {

constexpr int kPageWarps = 4;
// Shared memory starts with a scale for each lane.
constexpr int kPageScaleBytes = 4 * kPageWarps * kLanes;

template <Number kNumber>
using NumberTag = std::integral_constant<Number, kNumber>;

template <class Visit>
FARSPAN_DEVICE void with_code_tag(Number code, Visit visit) {
  if (code == Number::f32) visit(NumberTag<Number::f32>{});
  if (code == Number::f16) visit(NumberTag<Number::f16>{});
  if (code == Number::bf16) visit(NumberTag<Number::bf16>{});
  if (code == Number::e4m3) visit(NumberTag<Number::e4m3>{});
  if (code == Number::e2m1) visit(NumberTag<Number::e2m1>{});
}

// Values [first, first + count) of a stored row, for a warp. They start at a whole word of it.
template <Number kNumber>
class StoredValues {
  static constexpr int kBits = bits_in(kNumber);
  static constexpr int kInWord = 32 / kBits;
  static constexpr int kBatch = kSpanWords / kLanes;

 public:
  FARSPAN_DEVICE StoredValues(char* row, int alignment, int first, int count)
      : data_(row + first * kBits / 8), aligned_(alignment >= 4), count_(count) {}

  // Stores adjust(i, load(i)).
  template <class Load, class Adjust>
  FARSPAN_DEVICE void write(Load load, Adjust adjust) const {
    // The last value stands in for those past the end.
    const auto index = [&](int word, int i) { return min_of(word * kInWord + i, count_ - 1); };
    const auto gather = [&](int word) {
      Floats<kInWord> values;
      FARSPAN_UNROLL
      for (int i = 0; i < kInWord; ++i) values.at[i] = load(index(word, i));
      return values;
    };
    const auto store = [&](int word, const Floats<kInWord>& values) {
      uint32_t codes = 0;
      FARSPAN_UNROLL
      for (int i = 0; i < kInWord; ++i)
        codes |= encode(kNumber, adjust(index(word, i), values.at[i])) << i * kBits;
      if (is_whole(word)) {
        reinterpret_cast<uint32_t*>(data_)[word] = codes;
      } else {
        store_bytes(codes, data_ + 4 * word, bytes_from(word));
      }
    };
    batched_loads<kLanes, kBatch>(lane_index(), words(), gather, store);
  }

  // Calls use(i, value).
  template <class Use>
  FARSPAN_DEVICE void read(Use use) const {
    const auto load = [&](int word) {
      return is_whole(word) ? reinterpret_cast<const uint32_t*>(data_)[word]
                            : load_bytes(data_ + 4 * word, bytes_from(word));
    };
    batched_loads<kLanes, kBatch>(lane_index(), words(), load, [&](int word, uint32_t codes) {
      FARSPAN_UNROLL
      for (int i = 0; i < kInWord; ++i) {
        if (word * kInWord + i < count_) use(word * kInWord + i, decode(kNumber, codes >> i * kBits));
      }
    });
  }

 private:
  FARSPAN_DEVICE int words() const { return (count_ + kInWord - 1) / kInWord; }
  FARSPAN_DEVICE int bytes_from(int word) const { return count_ * kBits / 8 - 4 * word; }
  FARSPAN_DEVICE bool is_whole(int word) const { return aligned_ && bytes_from(word) >= 4; }

  char* data_;
  bool aligned_;
  int count_;
};

// The span of its token's channels that a warp handles.
class WarpSpan {
 public:
  FARSPAN_DEVICE static int index() { return block_index().y * kPageWarps + warp_index(); }

  FARSPAN_DEVICE WarpSpan(const RowPageArgs& args, int token) : head_(index() / args.spans) {
    int within = index() % args.spans;
    const PagePart* part = args.parts;
    for (; within >= part->spans; ++part) within -= part->spans;
    stored_ = &part->stored;
    first_ = within * part->span;
    count_ = min_of(part->span, stored_->width - first_);
    floats_ = part->floats.at(token, head_) + first_;
  }

  FARSPAN_DEVICE void write(PageSlot place) const {
    if (is_scaled()) write_scales(place);
    const auto load = [&](int i) { return floats_[i]; };
    // A GPU's quotient loses the sign of a NaN, which e2m1 keeps.
    const auto divide = [&](int i, float value) {
      return is_scaled() && !std::isnan(value) ? value / scale(i / stored_->group) : value;
    };
    with_code_tag(stored_->code, [&](auto tag) { codes<decltype(tag)::value>(place).write(load, divide); });
  }

  FARSPAN_DEVICE void read(PageSlot place) const {
    if (is_scaled()) {
      if (lane_index() < groups())
        set_scale(lane_index(), stored_->scale_at(place, head_, first_group() + lane_index()));
      sync_warp();
    }
    with_code_tag(stored_->code, [&](auto tag) {
      codes<decltype(tag)::value>(place).read(
          [&](int i, float value) { floats_[i] = is_scaled() ? value * scale(i / stored_->group) : value; });
    });
  }

  FARSPAN_DEVICE void zero() const {
    for (int i = lane_index(); i < count_; i += kLanes) floats_[i] = 0;
  }

 private:
  FARSPAN_DEVICE bool is_scaled() const { return stored_->groups > 0; }
  FARSPAN_DEVICE int first_group() const { return first_ / stored_->group; }
  FARSPAN_DEVICE int groups() const { return count_ / stored_->group; }

  FARSPAN_DEVICE static float scale(int group) {
    return float_of(load_shared<1>(4 * (warp_index() * kLanes + group)).at[0]);
  }
  FARSPAN_DEVICE static void set_scale(int group, float value) {
    store_shared<1>(4 * (warp_index() * kLanes + group), {{bits_of(value)}});
  }

  template <Number kNumber>
  FARSPAN_DEVICE StoredValues<kNumber> codes(PageSlot place) const {
    return {stored_->codes.at(place, head_), stored_->code_alignment, first_, count_};
  }
  template <Number kNumber>
  FARSPAN_DEVICE StoredValues<kNumber> scales(PageSlot place) const {
    return {stored_->scales.at(place, head_), stored_->scale_alignment, first_group(), groups()};
  }

  // Each scale group gets an equal number of lanes.
  FARSPAN_DEVICE void write_scales(PageSlot place) const {
    int group_lanes = kLanes;
    while (group_lanes * groups() > kLanes) group_lanes /= 2;
    const int group = min_of(lane_index() / group_lanes, groups() - 1);
    const float peak = group_amax(floats_ + group * stored_->group, stored_->group, group_lanes);
    if (lane_index() == group * group_lanes)
      set_scale(group, scale_for_amax(stored_->code, stored_->exact_scaling, peak));
    sync_warp();
    const auto load = [](int i) { return scale(i); };
    const auto as_it_is = [](int, float value) { return value; };
    if (stored_->scale == Number::f32) {
      scales<Number::f32>(place).write(load, as_it_is);
    } else {
      scales<Number::e8m0>(place).write(load, as_it_is);
    }
  }

  int head_;
  const AnyChannels* stored_;
  int first_;  // channel
  int count_;
  float* floats_;  // the head's float32 channels, from `first_` on
};

// Writes the rows of tokens [first_token, end_token).
struct WriteRows {
  static constexpr int kThreads = kPageWarps * kLanes;
  static constexpr int kSharedBytes = kPageScaleBytes + 4 * kPageWarps;
  // Each token looks at all the later ones of its launch. Between launches the stream keeps the order.
  static constexpr int kMaxTokens = 2048;
  RowPageArgs args;
  int first_token;
  int end_token;

  FARSPAN_DEVICE void run() const {
    const int token = first_token + block_index().x;
    const int row = args.rows[token];
    if (row < 0 || !args.sequences.hold(token)) return;
    const int32_t* starts = args.sequences.query_starts;
    const int sequence = last_at_most(args.sequences.count, token, [&](int s) { return starts[s]; });
    const int32_t* table = args.sequences.block_table.at(sequence);
    const PageSlot place{table[row / args.page_rows], row % args.page_rows};
    const int end = min_of(starts[sequence + 1], end_token);
    if (token + 1 < end && is_written_by(token + 1, end, table, place)) return;
    if (WarpSpan::index() < args.heads * args.spans) WarpSpan(args, token).write(place);
  }

  // Whether a token in [first, end) writes the same slot, as happens in a ring. The whole block calls it.
  FARSPAN_DEVICE bool is_written_by(int first, int end, const int32_t* table, PageSlot place) const {
    // Rows of one slot agree in these bits, which spares most rows a division.
    const int slot_bits = (args.page_rows & -args.page_rows) - 1;
    bool found = false;
    batched_loads<kThreads, 8>(
        first + thread_index(), end, [&](int token) { return args.rows[token]; },
        [&](int, int row) {
          if (row < 0 || ((row ^ place.slot) & slot_bits) != 0) return;
          found |= row % args.page_rows == place.slot && table[row / args.page_rows] == place.page;
        });
    const uint32_t votes = ballot(found);
    if (lane_index() == 0) store_shared<1>(kPageScaleBytes + 4 * warp_index(), {{votes}});
    sync_block();
    const Words<kPageWarps> all = load_shared<kPageWarps>(kPageScaleBytes);
    return (all.at[0] | all.at[1] | all.at[2] | all.at[3]) != 0;
  }
};

struct ReadRows {
  static constexpr int kThreads = kPageWarps * kLanes;
  static constexpr int kSharedBytes = kPageScaleBytes;
  RowPageArgs args;

  FARSPAN_DEVICE void run() const {
    const int token = block_index().x;
    if (WarpSpan::index() >= args.heads * args.spans || !args.sequences.hold(token)) return;
    const WarpSpan span(args, token);
    const int row = args.rows[token];
    if (row < 0) return span.zero();
    span.read({table_of(args.sequences, token)[row / args.page_rows], row % args.page_rows});
  }
};

int blocks_for_token(const RowPageArgs& args) {
  return (args.heads * args.spans + kPageWarps - 1) / kPageWarps;
}

}  // namespace

void launch_write_rows(const RowPageArgs& args, Stream stream) {
  for (int first = 0; first < args.tokens; first += WriteRows::kMaxTokens) {
    const int tokens =
        args.tokens - first < WriteRows::kMaxTokens ? args.tokens - first : WriteRows::kMaxTokens;
    launch(WriteRows{args, first, first + tokens}, {tokens, blocks_for_token(args)}, stream);
  }
}

void launch_read_rows(const RowPageArgs& args, Stream stream) {
  launch(ReadRows{args}, {args.tokens, blocks_for_token(args)}, stream);
}

}  // namespace farspan::cuda
