#include "backends/cuda/attention_kernel.h"
#include "backends/cuda/packed_tiles.h"

namespace farspan::cuda {
namespace {

// Eight warps share each tile among more rows. With few rows, four let more blocks share a multiprocessor.
template <int kWidth, int kSlices, int kTileKeys>
void start(const AttendArgs& args, const PackedView& pages, Stream stream) {
  using Short = Tiling<kWidth, kWidth, true, kSlices, kTileKeys, 4>;
  using Tall = Tiling<kWidth, kWidth, true, kSlices, kTileKeys, 8>;
  if (args.partial.tokens * args.group / args.sequences.count <= Short::kRows) {
    Attend<Short, PackedTiles>::start(args, pages, stream);
  } else {
    Attend<Tall, PackedTiles>::start(args, pages, stream);
  }
}

}  // namespace

void launch_attend(const AttendArgs& args, const PackedView& pages, Stream stream) {
  const int width = args.key_width > args.partial.width ? args.key_width : args.partial.width;
  if (width <= 64) return start<64, 1, 64>(args, pages, stream);
  if (width <= 128) return start<128, 1, 64>(args, pages, stream);
  start<256, 2, 32>(args, pages, stream);
}

}  // namespace farspan::cuda
