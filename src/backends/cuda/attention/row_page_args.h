#pragma once

#include "backends/cuda/device/channel_views.h"

// The arguments of the kernels behind row_pages.h, and the calls that launch them. None takes an empty batch.
namespace farspan::cuda {

// One Channels, and the float32 rows that go to it or come from it. A warp takes a span of one head: up to 32
// groups, or without scales kSpanWords of codes.
constexpr int kSpanWords = 128;
struct PagePart {
  AnyChannels stored;
  Rows<float> floats;
  int span = 0;   // channels in one span
  int spans = 0;  // spans in one head
};

struct RowPageArgs {
  static constexpr int kMaxSpans = 1 << 17;  // the limit for one token, over all its heads

  int page_rows = 0;
  SequencesView sequences;
  const int32_t* rows = nullptr;
  int tokens = 0;
  int heads = 0;
  int spans = 0;      // spans in one head, over all the parts
  PagePart parts[3];  // each may be absent
};
void launch_write_rows(const RowPageArgs& args, Stream stream);
void launch_read_rows(const RowPageArgs& args, Stream stream);

}  // namespace farspan::cuda
