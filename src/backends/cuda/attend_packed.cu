#include "backends/cuda/attention_kernel.h"
#include "backends/cuda/packed_tiles.h"

namespace farspan::cuda {

void launch_attend_packed(const AttendArgs& args, const PackedView& pages, Stream stream) {
  attend_separate<PackedTiles>(args, pages, stream);
}

}  // namespace farspan::cuda
