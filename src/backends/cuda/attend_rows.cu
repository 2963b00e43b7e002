#include "backends/cuda/attention_kernel.h"
#include "backends/cuda/row_tiles.h"

namespace farspan::cuda {
namespace {

// Always eight warps: those without rows still decode keys.
template <int kKeyWidth, int kValueWidth, bool kRoomForValues, int kSlices>
using AttendRows = Attend<Tiling<kKeyWidth, kValueWidth, kRoomForValues, kSlices, 32, 8>, RowTiles>;

}  // namespace

void launch_attend(const AttendArgs& args, const RowPagesView& pages, Stream stream) {
  const int width = args.key_width > args.partial.width ? args.key_width : args.partial.width;
  if (width <= 64) return AttendRows<64, 64, true, 1>::start(args, pages, stream);
  if (width <= 128) return AttendRows<128, 128, true, 1>::start(args, pages, stream);
  if (width <= 256) return AttendRows<256, 256, true, 2>::start(args, pages, stream);
  if (width <= 512) return AttendRows<512, 512, false, 4>::start(args, pages, stream);
  AttendRows<576, 512, false, 4>::start(args, pages, stream);
}

}  // namespace farspan::cuda
