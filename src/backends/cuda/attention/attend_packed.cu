#include "backends/cuda/attention/attention_kernel.h"
#include "backends/cuda/attention/packed_tiles.h"

namespace farspan::cuda {

void launch_attend_packed(const AttendArgs& args, const PackedView& pages, Stream stream) {
  attend_separate<PackedTiles>(args, pages, stream);
}

}  // namespace farspan::cuda
