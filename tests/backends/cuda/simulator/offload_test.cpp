// The order of the ring's transfers, against streams that run as late as they may. A hash of the rows stands
// in for attention, so that contexts can be long and trials many.

#include "cache/tiers/offload.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "backends/cuda/selected_gpu.h"
#include "backends/cuda/simulator.h"
#include "backends/reference/reference_backend.h"

namespace farspan::test {
namespace {

constexpr int64_t kPageRows = 128;
constexpr int64_t kContext = 32 * kSegmentKeys;
constexpr int64_t kRequests = 8;
constexpr int64_t kPages = kRequests * kContext / kPageRows;
constexpr size_t kLayers = 2;

uint32_t hash_with(uint32_t hash, int64_t position, uint32_t row) {
  return hash * 31 + (row ^ static_cast<uint32_t>(position));
}

// One block for each sequence.
struct HashRows {
  static constexpr int kThreads = cuda::kLanes;
  static constexpr int kSharedBytes = 0;
  const uint32_t* pages;
  const int32_t* query_starts;
  const int32_t* table;
  int64_t table_width;
  const int32_t* ranges;
  int64_t first_row;
  uint32_t* hashes;

  void run() const {
    const int sequence = cuda::block_index().x;
    for (int token = query_starts[sequence] + cuda::thread_index(); token < query_starts[sequence + 1];
         token += kThreads) {
      for (int64_t row = ranges[2 * int64_t{token}]; row < ranges[2 * int64_t{token} + 1]; ++row) {
        const int64_t page = table[sequence * table_width + row / kPageRows];
        hashes[token] = hash_with(hashes[token], first_row + row, pages[page * kPageRows + row % kPageRows]);
      }
    }
  }
};

struct Cancelled : std::exception {};

class Ring : public testing::Test, protected SelectedGpu {
 protected:
  Ring() {
    for (size_t layer = 0; layer < kLayers; ++layer) {
      memory.emplace_back(kPages * layout.tracks[layer].page_bytes, &gpu.pinned());
      std::ranges::generate(rows_of(layer), std::ref(random));
    }
  }

  std::span<uint32_t> rows_of(size_t layer) const {
    return {reinterpret_cast<uint32_t*>(memory[layer].data()), kPages * kPageRows};
  }

  // Pages lie in scattered ranges, and the odd requests share a prefix with the one before.
  Batch random_batch() {
    Batch batch{.tokens = {},
                .positions = {},
                .query_starts = {0},
                .block_table = std::vector<PageId>(kPages),
                .table_width = kContext / kPageRows,
                .windows = {}};
    std::iota(batch.block_table.begin(), batch.block_table.end(), 0);
    for (int swaps = 0; swaps < 100; ++swaps)
      std::swap(batch.block_table[random() % kPages], batch.block_table[random() % kPages]);
    int64_t earlier = 0;
    for (int64_t request = 0; request < kRequests; ++request) {
      const auto count = static_cast<int64_t>(1 + random() % 2);
      const auto begin =
          request == 0 ? kContext - count : static_cast<int64_t>(random() % (kContext / request - 2));
      for (int64_t i = 0; i < count; ++i) batch.positions.push_back(static_cast<int32_t>(begin + i));
      batch.query_starts.push_back(static_cast<int32_t>(batch.positions.size()));
      const auto table = batch.block_table.begin() + request * batch.table_width;
      if (request % 2 == 1)
        std::copy_n(table - batch.table_width, std::min(earlier, begin) / kPageRows, table);
      earlier = begin;
    }
    return batch;
  }

  uint32_t& row_at(const Batch& batch, size_t layer, int64_t sequence, int64_t row) const {
    return rows_of(layer)[batch.block_table[sequence * batch.table_width + row / kPageRows] * kPageRows +
                          row % kPageRows];
  }

  template <class Visit>
  static void for_each_token(const Batch& batch, const Visit& visit) {
    for (int64_t sequence = 0; sequence < kRequests; ++sequence) {
      for (int64_t token = batch.query_starts[sequence]; token < batch.query_starts[sequence + 1]; ++token)
        visit(sequence, token);
    }
  }

  // Each layer writes its tokens' rows and then scans. Throws Cancelled after so many pieces.
  std::vector<uint32_t> streamed(Offload& offload, const Batch& batch, int64_t pieces = -1) {
    std::vector<uint32_t> hashes(batch.positions.size());
    const Arena::Scope scope(arena);
    auto* on_gpu = arena.array<uint32_t>(std::ssize(hashes));
    const int64_t bytes = std::ssize(hashes) * int64_t{sizeof(uint32_t)};
    gpu.zero(on_gpu, bytes);
    offload.begin_step(batch, [](size_t) { return Tensor{}; });
    for (size_t layer = 0; layer < kLayers; ++layer) {
      for_each_token(batch, [&](int64_t sequence, int64_t token) {
        const uint32_t row = random();
        gpu.upload(&row_at(batch, layer, sequence, batch.positions[token]), &row, sizeof row);
      });
      const Source whole{layout.tracks[layer].pages(memory[layer].data(), kPages), {}};
      offload.scan(layer, whole, [&](const Source& part) {
        const Tensor& table = part.sequences.block_table;
        cuda::launch(HashRows{std::get<RowPages>(part.pages).key.codes.at<uint32_t>(),
                              part.sequences.query_starts.at<int32_t>(), table.at<int32_t>(),
                              table.strides[0], part.ranges.at<int32_t>(), part.first_row, on_gpu},
                     {kRequests}, gpu.queue().stream);
        if (--pieces == 0) throw Cancelled();
      });
    }
    gpu.download(hashes.data(), on_gpu, bytes);
    return hashes;
  }

  std::vector<uint32_t> resident(const Batch& batch) const {
    std::vector<uint32_t> hashes(batch.positions.size());
    for (size_t layer = 0; layer < kLayers; ++layer) {
      for_each_token(batch, [&](int64_t sequence, int64_t token) {
        for (int64_t row = 0; row <= batch.positions[token]; ++row)
          hashes[token] = hash_with(hashes[token], row, row_at(batch, layer, sequence, row));
      });
    }
    return hashes;
  }

  std::mt19937 random{1};
  const CacheLayout layout{reference_page_rules(), std::vector(kLayers, TrackSpec{.key_width = 1}),
                           std::vector(kLayers, CacheFormat::float32), kPageRows};
  std::vector<Reservation> memory;
  Arena arena{&gpu.memory()};
};

TEST_F(Ring, FourSlotsGiveTheResidentResultAfterACancelledStep) {
  Offload offload(layout, gpu, 4, nullptr);
  for (uint32_t trial = 0; trial < 100; ++trial) {
    cuda::simulator::seed(trial);
    EXPECT_THROW(streamed(offload, random_batch(), 1 + random() % 20), Cancelled);
    gpu.wait();
    const Batch batch = random_batch();
    const std::vector<uint32_t> hashes = streamed(offload, batch);
    ASSERT_EQ(hashes, resident(batch)) << trial;
  }
}

TEST_F(Ring, TheNumberOfSlotsChangesNothing) {
  for (const int64_t slots : {1, 2, 3, 500}) {
    Offload offload(layout, gpu, slots, nullptr);
    const Batch batch = random_batch();
    const std::vector<uint32_t> hashes = streamed(offload, batch);
    EXPECT_EQ(hashes, resident(batch)) << slots;
  }
}

}  // namespace
}  // namespace farspan::test
