// The kernels that write packed pages, and that turn index lists into pages and slots.

#include "backends/cuda/attention/attention_args.h"

namespace farspan::cuda {
namespace {

// A warp has one head of one token.
struct WritePacked {
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;
  WriteArgs args;
  PackedView pages;

  FARSPAN_DEVICE void run() const {
    const int token = block_index().x;
    const int head = block_index().y * (kThreads / kLanes) + warp_index();
    if (head >= args.heads || !args.sequences.hold(token) || args.rows[token] < 0) return;
    const float* balance = pages.balance.data ? pages.balance.at(0, head) : nullptr;
    const auto key = [&](int at) {
      return at < args.key_width ? args.keys.at(token, head)[at] / (balance ? balance[at] : 1.0F) : 0.0F;
    };
    const auto value = [&](int at) { return at < args.value_width ? args.values.at(token, head)[at] : 0.0F; };

    const int page = table_of(args.sequences, token)[args.rows[token] >> pages.page_shift];
    auto* row = reinterpret_cast<uint32_t*>(pages.row_at(page, args.rows[token], head));
    const int key_pairs = pages.key_chunks * kChunk / 2;
    const int pairs = key_pairs + pages.value_chunks * kChunk / 2;
    uint32_t non_finite = 0;
    for (int pair = lane_index(); pair < pairs; pair += kLanes) {
      const int in_value = 2 * (pair - key_pairs);
      const uint32_t bits = pair < key_pairs ? pack(Half::f16, key(2 * pair), key(2 * pair + 1))
                                             : pack(Half::f16, value(in_value), value(in_value + 1));
      row[pair] = bits;
      non_finite |= not_finite(bits);
    }
    if (ballot(non_finite != 0) == 0) return;
    for (int pair = lane_index(); pair < pairs; pair += kLanes) row[pair] = pair < key_pairs ? 0x7E007E00 : 0;
  }
};

// A block has one token. In each round a warp counts the used entries among its 32, and all add up the
// counts.
struct ResolveLists {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kSharedBytes = 4 * kWarps;
  ListArgs args;

  FARSPAN_DEVICE void run() const {
    const int token = args.first_token + block_index().x;
    const int width = args.sequences.hold(token) ? args.width : 0;
    const int32_t* table = table_of(args.sequences, token);
    int count = 0;
    for (int first = 0; first < width; first += kThreads) {
      const int entry = first + thread_index();
      const int row = entry < width ? args.indices.at(token)[entry] : -1;
      const uint32_t used = ballot(row >= 0);
      if (lane_index() == 0) store_shared<1>(4 * warp_index(), {{static_cast<uint32_t>(count_bits(used))}});
      sync_block();
      int position = count_bits(used & ((1U << lane_index()) - 1));
      for (int warp = 0; warp < kWarps; ++warp) {
        if (warp == warp_index()) position += count;
        count += static_cast<int>(load_shared<1>(4 * warp).at[0]);
      }
      sync_block();
      if (row >= 0)
        args.lists.at(block_index().x)[position] = {table[row / args.page_rows], row % args.page_rows};
    }
    if (thread_index() < 2) args.ranges.at(block_index().x)[thread_index()] = thread_index() * count;
  }
};

}  // namespace

void launch_write(const WriteArgs& args, const PackedView& pages, Stream stream) {
  constexpr int kWarps = WritePacked::kThreads / kLanes;
  launch(WritePacked{args, pages}, {args.tokens, (args.heads + kWarps - 1) / kWarps}, stream);
}

void launch_resolve_lists(const ListArgs& args, Stream stream) {
  launch(ResolveLists{args}, {args.tokens}, stream);
}

}  // namespace farspan::cuda
