#pragma once

// The arguments of each kernel, as plain data that points to device memory, and the calls that launch them.

#include <cstdint>

#include "backends/cuda/device/device.h"

namespace farspan::cuda {

constexpr int kSegment = 1024;  // kSegmentKeys
constexpr int kChunk = 8;       // channels: 16 bytes of float16

// [T, H] or [T, H, D] with a contiguous last axis.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  FARSPAN_DEVICE T* at(int64_t token, int head = 0) const {
    return data + token * token_stride + head * head_stride;
  }
};

struct SequencesView {
  const int32_t* query_starts = nullptr;
  int count = 0;
  Rows<const int32_t> block_table;

  FARSPAN_DEVICE bool hold(int token) const {
    return token >= query_starts[0] && token < query_starts[count];
  }
};

struct alignas(8) Place {
  int32_t page;
  int32_t slot;
};

// [P, B, heads, ...], with strides in bytes.
struct PagedBytes {
  char* data = nullptr;
  int64_t page_stride = 0;
  int64_t slot_stride = 0;
  int64_t head_stride = 0;

  FARSPAN_DEVICE char* at(Place place, int head) const {
    return data + place.page * page_stride + place.slot * slot_stride + head * head_stride;
  }
};

struct NormArgs {
  Rows<const float> x;
  const float* weight = nullptr;  // optional
  float eps = 0;
  Rows<float> out;
  int tokens = 0;
  int heads = 0;
  int width = 0;
};
void launch_rms_norm(const NormArgs& args, Stream stream);

struct AngleArgs {
  const int32_t* positions = nullptr;
  const float* frequencies = nullptr;
  float scale = 0;
  Rows<float> out;
  int tokens = 0;
  int pairs = 0;
};
void launch_rope_angles(const AngleArgs& args, Stream stream);

struct RopeArgs {
  Rows<float> x;
  Rows<const float> angles;
  bool interleaved = false;
  bool back = false;
  int tokens = 0;
  int heads = 0;
  int pairs = 0;
};
void launch_rope(const RopeArgs& args, Stream stream);

}  // namespace farspan::cuda
