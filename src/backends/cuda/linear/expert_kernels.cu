// The kernels that put a batch's choices in the order of their experts, without the host seeing them.

#include "backends/cuda/device/partition.h"
#include "backends/cuda/linear/product_args.h"

namespace farspan::cuda {
namespace {

// A block has one expert, and each warp a range of the choices, which it counts and then places.
template <int kWarps>
struct PlaceChoices {
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = 8 * kWarps;
  Choices choices;
  int count;
  int32_t* starts;
  RowOrigin* origins;

  FARSPAN_DEVICE void run() const {
    const int expert = block_index().x;
    const int rounds = (count + kThreads - 1) / kThreads;
    const auto index_at = [&](int round) { return (warp_index() * rounds + round) * kLanes + lane_index(); };
    const auto chosen = [&](int round) {
      const int index = index_at(round);
      return index < count ? choices.expert(index / choices.top_k, index % choices.top_k) : INT32_MAX;
    };
    const auto add = [](uint32_t a, uint32_t b) { return a + b; };

    uint32_t lower = 0;
    uint32_t own = 0;
    batched_loads<1, 8>(0, rounds, chosen, [&](int, int other) {
      lower += other < expert;
      own += other == expert;
    });
    const Words<2> counts{{reduce<kLanes>(lower, add), reduce<kLanes>(own, add)}};
    if (lane_index() == 0) store_shared<2>(8 * warp_index(), counts);
    sync_block();

    int row = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
      const Words<2> theirs = load_shared<2>(8 * warp);
      row += static_cast<int>(theirs.at[0] + (warp < warp_index() ? theirs.at[1] : 0));
    }
    if (expert == 0 && thread_index() == 0) starts[0] = row;
    batched_loads<1, 8>(0, rounds, chosen, [&](int round, int other) {
      const uint32_t votes = ballot(other == expert);
      if (other == expert) {
        const int place = row + count_bits(votes & ((1U << lane_index()) - 1));
        choices.rows[index_at(round)] = place;
        origins[place] = {expert < choices.held ? expert : 0, index_at(round) / choices.top_k};
      }
      row += count_bits(votes);
    });
    if (thread_index() == kThreads - 1) starts[expert + 1] = row;
  }
};

// One warp lists each expert's tiles, and then empty ones.
struct ListTiles {
  static constexpr int kThreads = kLanes;
  static constexpr int kSharedBytes = 0;
  const int32_t* starts;
  int experts;
  int tile_rows;
  int tile_count;
  RowTile* tiles;

  FARSPAN_DEVICE void run() const {
    int listed = 0;
    for (int first = 0; first < experts; first += kLanes) {
      const int expert = first + lane_index();
      const int begin = starts[min_of(expert, experts)];
      const int end = starts[min_of(expert + 1, experts)];
      const int own = (end - begin + tile_rows - 1) / tile_rows;
      int so_far = own;
      for (int offset = 1; offset < kLanes; offset *= 2) {
        const auto earlier = static_cast<int>(shuffle(so_far, max_of(lane_index() - offset, 0)));
        so_far += lane_index() >= offset ? earlier : 0;
      }
      for (int i = 0; i < own; ++i) {
        const int row = begin + i * tile_rows;
        tiles[listed + so_far - own + i] = {expert, row, min_of(tile_rows, end - row)};
      }
      listed += static_cast<int>(shuffle(so_far, kLanes - 1));
    }
    for (int i = listed + lane_index(); i < tile_count; i += kLanes) tiles[i] = {0, 0, 0};
  }
};

}  // namespace

void launch_sort_choices(const RowOrder& order, const Choices& choices, int32_t* starts, RowOrigin* origins,
                         RowTile* tiles, Stream stream) {
  if (order.rows <= 8 * kLanes) {
    launch(PlaceChoices<1>{choices, order.rows, starts, origins}, {choices.held + 1}, stream);
  } else {
    launch(PlaceChoices<8>{choices, order.rows, starts, origins}, {choices.held + 1}, stream);
  }
  launch(ListTiles{starts, choices.held, order.tile_rows, order.tile_count, tiles}, {}, stream);
}

}  // namespace farspan::cuda
