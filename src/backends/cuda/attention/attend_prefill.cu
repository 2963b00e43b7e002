// Attention of many query rows on packed pages, with Hopper's wgmma and TMA. A block stays on its
// multiprocessor and takes one piece of work after another, so that the next one's tiles land during this
// one.

#include "backends/cuda/attention/prefill_rows.h"

namespace farspan::cuda {
namespace {

// So many bytes of keys and values stay in the L2 cache while all blocks read them.
constexpr int64_t kCachedBytes = int64_t{16} << 20;

struct ClearTickets {
  static constexpr int kThreads = kLanes;
  static constexpr int kSharedBytes = 0;
  int32_t* tickets;

  FARSPAN_DEVICE void run() const {
    if (thread_index() == 0) *tickets = 0;
  }
};

template <class Block>
struct AttendPrefill {
  static constexpr int kThreads = kWarpgroup + Block::kMultipliers;
  static constexpr int kSharedBytes = Block::kSharedBytes;
  static constexpr int kTileKeys = Block::kTileKeys;

  TensorMap keys;
  TensorMap values;
  AttendArgs args;
  PackedView pages;
  Grid grid;  // the pieces of work, which the blocks take in turn
  int heads_at_once;
  int blocks;
  int32_t* tickets;  // counts the pieces taken after each block's first; null if there are none

  static void start(const AttendArgs& args, const PackedView& pages, int32_t* tickets, Stream stream) {
    const Grid grid = grid_for(args, Block::kRows);
    const int page_rows = 1 << pages.page_shift;
    const int row_bytes = 16 * (pages.key_chunks + pages.value_chunks);
    const auto map = [&](int first_chunk, int chunks) {
      return tensor_map({pages.data + 16 * first_chunk, kChunk * chunks, grid.y * page_rows, row_bytes,
                         pages.page_bytes, std::min(page_rows, kTileKeys)});
    };
    const int64_t head_bytes = int64_t{args.max_keys} * row_bytes;
    const auto heads_at_once = static_cast<int>(std::clamp<int64_t>(kCachedBytes / head_bytes, 1, grid.y));
    const int pieces = grid.x * grid.y * grid.z;
    const int blocks = std::min(pieces, processor_count());
    if (blocks < pieces) launch(ClearTickets{tickets}, {}, stream);
    launch_on_hopper(AttendPrefill{map(0, pages.key_chunks), map(pages.key_chunks, pages.value_chunks), args,
                                   pages, grid, heads_at_once, blocks, blocks < pieces ? tickets : nullptr},
                     {blocks}, stream);
  }

  FARSPAN_DEVICE void run() const {
    if (thread_index() == 0) Block::init();
    sync_block();
    const int warp = uniform(warp_index());
    typename Block::Works works;
    if (warp < kWarpgroup / kLanes) {
      shrink_registers<40>();
      if (warp == 0) copy_keys(works);
      if (warp == 1) copy_values(works);
      if (warp == 2) prepare_rows(works);
    } else {
      grow_registers<232>();
      PrefillRows<Block> rows(args, pages);
      for (Work work = Block::receive(works); !work.rows.empty(); work = Block::receive(works)) {
        if (!work.keys.empty()) rows.attend(work);
      }
    }
  }

  // A few KV heads are served at a time, and among their pieces the longest first.
  FARSPAN_DEVICE Grid index_of(int piece) const {
    const int in_split = piece % (grid.x * grid.y);
    const int first_head = in_split / (grid.x * heads_at_once) * heads_at_once;
    const int heads = min_of(heads_at_once, grid.y - first_head);
    const int rest = in_split - first_head * grid.x;
    return {rest / heads, first_head + rest % heads, piece / (grid.x * grid.y)};
  }

  // This warp is the furthest ahead, so it also chooses the block's work.
  FARSPAN_DEVICE void copy_keys(typename Block::Works& works) const {
    typename Block::Keys tiles;
    for (int piece = block_index().x; piece < grid.x * grid.y * grid.z;) {
      const Work work = find_work<Block::kRows>(args, grid, index_of(piece));
      if (!work.rows.empty()) Block::send(works, work);
      for_each_tile(work, [&](int first_key) {
        copy_tile(keys, work, first_key, tiles, tiles.full());
        tiles.advance();
      });
      if (!tickets) break;
      piece = blocks + uniform(lane_index() == 0 ? take_ticket(tickets) : 0);
    }
    Block::send(works, {});
  }

  // Slots outside the work's keys may hold anything. The mask drops such a key's score, but its value must be
  // zeros, since a weight of 0 would not drop a NaN.
  FARSPAN_DEVICE void copy_values(typename Block::Works& works) const {
    typename Block::Values tiles;
    int edges = 0;
    for (Work work = Block::receive(works); !work.rows.empty(); work = Block::receive(works)) {
      for_each_tile(work, [&](int first_key) {
        const Range rows{work.keys.begin - first_key, work.keys.end - first_key};
        const bool is_edge = rows.begin > 0 || rows.end < kTileKeys;
        copy_tile(values, work, first_key, tiles, is_edge ? Block::kEdgeLanded : tiles.full());
        if (is_edge) {
          wait_for_phase(Block::kEdgeLanded, edges++ % 2);
          zero_rows(tiles.buffer(), 0, rows.begin);
          zero_rows(tiles.buffer(), rows.end, kTileKeys);
          publish_to_products();
          sync_warp();
          if (lane_index() == 0) arrive(tiles.full());
        }
        tiles.advance();
      });
    }
  }

  // Brings to the L2 cache what the multiplying warps will soon load.
  FARSPAN_DEVICE void prepare_rows(typename Block::Works& works) const {
    for (Work work = Block::receive(works); !work.rows.empty(); work = Block::receive(works)) {
      FARSPAN_ROLLED
      for (int row = work.rows.begin + lane_index(); row < work.rows.end; row += kLanes) {
        const int token = row / args.group;
        const int head = work.kv_head * args.group + row % args.group;
        prefetch_floats(args.queries.at(token, head), args.key_width);
        if (args.whole || args.split.segments > 0) continue;
        prefetch_floats(args.partial.values.at(token, head), args.partial.width);
        prefetch(args.partial.max.at(token, head));
        prefetch(args.partial.sum.at(token, head));
      }
      zero_rows_without_keys(args, work, lane_index(), kLanes);
    }
  }

  FARSPAN_DEVICE static void prefetch_floats(const float* row, int count) {
    FARSPAN_ROLLED
    for (int at = 0; at < count; at += 32) prefetch(row + at);
  }

  template <class Visit>
  FARSPAN_DEVICE static void for_each_tile(const Work& work, Visit visit) {
    if (work.keys.empty()) return;
    FARSPAN_ROLLED
    for (int key = work.keys.begin / kTileKeys * kTileKeys; key < work.keys.end; key += kTileKeys) visit(key);
  }

  // A lane has the part of the tile that lies in one page.
  template <class Tiles>
  FARSPAN_DEVICE void copy_tile(const TensorMap& map, const Work& work, int first_key, const Tiles& tiles,
                                int barrier) const {
    const int page_rows = 1 << pages.page_shift;
    const int box_rows = min_of(page_rows, kTileKeys);
    const int row = lane_index() * box_rows;
    const int key = first_key + row;
    const bool wanted = row < kTileKeys && work.keys.meets({key, key + box_rows});
    const int page = wanted ? work.page_at(args, key >> pages.page_shift) : 0;
    const int boxes = count_bits(ballot(wanted));
    tiles.wait_until_empty();
    if (lane_index() == 0) arrive_expecting(barrier, boxes * box_rows * 2 * Block::kWidth);
    sync_warp();
    if (!wanted) return;
    FARSPAN_UNROLL
    for (int panel = 0; panel < Block::kPanels; ++panel) {
      copy_box(tiles.buffer() + panel * Block::kPanelBytes + row * kPanelRowBytes, map, page,
               work.kv_head * page_rows + (key & (page_rows - 1)), panel * kPanelWidth, barrier);
    }
  }

  FARSPAN_DEVICE static void zero_rows(int tile, int begin, int end) {
    FARSPAN_ROLLED
    for (int chunk = 8 * min_of(begin, kTileKeys) + lane_index(); chunk < 8 * max_of(end, 0);
         chunk += kLanes) {
      FARSPAN_UNROLL
      for (int panel = 0; panel < Block::kPanels; ++panel)
        store_shared<4>(tile + panel * Block::kPanelBytes + 16 * chunk, {});
    }
  }
};

}  // namespace

void launch_attend_prefill(const AttendArgs& args, const PackedView& pages, int32_t* tickets, Stream stream) {
  const int width = std::max(args.key_width, args.partial.width);
  if (width <= 64) return AttendPrefill<PrefillBlock<64>>::start(args, pages, tickets, stream);
  if (width <= 128) return AttendPrefill<PrefillBlock<128>>::start(args, pages, tickets, stream);
  AttendPrefill<PrefillBlock<kMaxSeparateWidth>>::start(args, pages, tickets, stream);
}

}  // namespace farspan::cuda
