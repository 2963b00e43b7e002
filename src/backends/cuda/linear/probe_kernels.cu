// The kernels that find whether two of cuBLASLt's algorithms give the same bits.

#include "backends/cuda/device/partition.h"
#include "backends/cuda/linear/product_args.h"

namespace farspan::cuda {
namespace {

constexpr int kProbeRows = 16;  // for each thread

struct FillProbe {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  Partition partition;
  uint32_t* rows;
  int pairs;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    uint32_t noise = (coord.unit + 1) * 0x9E3779B1U;
    noise = (noise ^ noise >> 15) * 0x85EBCA6BU;
    // Both signs, all of the mantissa, and sizes from 2^-7 to 2, so that nearly every addition rounds.
    for (int i = 0; i < kProbeRows; ++i)
      rows[int64_t{coord.token * kProbeRows + i} * pairs + coord.unit] = (noise & 0x9FFF9FFF) | 0x20002000;
  }
};

struct CompareRows {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  Partition partition;
  const float* sums;
  int width;
  const float* expected;
  int32_t* differs;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    uint32_t difference = 0;
    for (int i = 0; i < kProbeRows; ++i) {
      const float sum = sums[int64_t{coord.token * kProbeRows + i} * width + coord.unit];
      difference |= bits_of(sum) ^ bits_of(expected[coord.unit]);
    }
    if (difference != 0) *differs = 1;
  }
};

}  // namespace

void launch_fill_probe(char* rows, int count, int depth, Stream stream) {
  const Partition partition(count / kProbeRows, 1, depth / 2);
  launch(FillProbe{partition, reinterpret_cast<uint32_t*>(rows), depth / 2}, partition.grid(), stream);
}

void launch_compare_rows(const float* sums, int count, int width, const float* expected, int32_t* differs,
                         Stream stream) {
  const Partition partition(count / kProbeRows, 1, width);
  launch(CompareRows{partition, sums, width, expected, differs}, partition.grid(), stream);
}

}  // namespace farspan::cuda
