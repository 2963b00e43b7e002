// The kernels that find whether one of cuBLASLt's algorithms gives our own kernels' bits.

#include "backends/cuda/device/partition.h"
#include "backends/cuda/linear/product_args.h"

namespace farspan::cuda {
namespace {

constexpr int kProbeRows = 16;  // rows that one thread handles

struct FillProbe {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  Partition partition;
  uint32_t* rows;
  int pairs;
  bool differ;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    for (int i = 0; i < kProbeRows; ++i) {
      const int64_t at = int64_t{coord.token * kProbeRows + i} * pairs + coord.unit;
      uint32_t noise = static_cast<uint32_t>(differ ? ~at : coord.unit + 1) * 0x9E3779B1U;
      noise = (noise ^ noise >> 15) * 0x85EBCA6BU;
      // Both signs, all of the mantissa, and sizes from 2^-7 to 2, so that nearly every addition rounds.
      rows[at] = (noise & 0x9FFF9FFF) | 0x20002000;
    }
  }
};

// A block is one warp, which has one strip.
struct MultiplyProbe {
  static constexpr int kThreads = kLanes;
  static constexpr int kSharedBytes = 0;
  const uint32_t* x;
  const uint32_t* weights;
  int pairs;
  float* sums;

  FARSPAN_DEVICE void run() const {
    const int row = block_index().x * kStripRows + lane_index() / 4;
    const uint32_t* upper = weights + int64_t{row} * pairs;
    const uint32_t* lower = upper + 8 * pairs;
    float own[4] = {};
    for (int at = lane_index() % 4; at < pairs; at += 8)
      mma(Half::f16, own, {{upper[at], lower[at], upper[at + 4], lower[at + 4]}}, x[at], x[at + 4]);
    if (lane_index() % 4 != 0) return;
    sums[row] = own[0];
    sums[row + 8] = own[2];
  }
};

struct CompareRows {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  Partition partition;
  const float* sums;
  int pitch;
  const float* expected;
  int32_t* differs;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    uint32_t difference = 0;
    for (int i = 0; i < kProbeRows; ++i) {
      const float sum = sums[int64_t{coord.token * kProbeRows + i} * pitch + coord.unit];
      difference |= bits_of(sum) ^ bits_of(expected[coord.unit]);
    }
    if (difference != 0) *differs = 1;
  }
};

}  // namespace

void launch_fill_probe(char* rows, int count, int depth, bool differ, Stream stream) {
  const Partition partition(count / kProbeRows, 1, depth / 2);
  launch(FillProbe{partition, reinterpret_cast<uint32_t*>(rows), depth / 2, differ}, partition.grid(),
         stream);
}

void launch_multiply_probe(const char* row, const void* weights, int outputs, int depth, float* sums,
                           Stream stream) {
  launch(MultiplyProbe{reinterpret_cast<const uint32_t*>(row), static_cast<const uint32_t*>(weights),
                       depth / 2, sums},
         {outputs / kStripRows}, stream);
}

void launch_compare_rows(const float* sums, int count, int pitch, const float* expected, int outputs,
                         int32_t* differs, Stream stream) {
  const Partition partition(count / kProbeRows, 1, outputs);
  launch(CompareRows{partition, sums, pitch, expected, differs}, partition.grid(), stream);
}

}  // namespace farspan::cuda
