#include "core/dtype.h"
#include "core/error.h"
#include "core/integers.h"
#include "farspan/kernels.h"
#include "library/arguments.h"

namespace farspan {
namespace {

using library::kAnySize;

constexpr int64_t kRopeChannels = 64;
constexpr int64_t kV4Row = 576;  // codes and RoPE; the scales of a page follow its last row

// FlashMLA's shape, [P, B, 1, bytes of a row], tells the layout and the page size. Under others its bytes may
// still come out even, and would be misread. Only rows of the 656 layout stand alone, as [rows, 1, 656].
void check_stated_rows(const Tensor& buffer, Fp8Layout layout, int64_t page_size) {
  if (buffer.rank() < 3) return;
  const int64_t stated = buffer.shape[-1];
  if (stated != static_cast<int64_t>(Fp8Layout::v32) && stated != static_cast<int64_t>(Fp8Layout::v4)) return;
  int64_t rows = 1;
  for (int axis = 1; axis + 1 < buffer.rank(); ++axis) rows *= buffer.shape[axis];
  const auto row_bytes = static_cast<int64_t>(layout);
  require(stated == row_bytes && (rows == page_size || (rows == 1 && layout == Fp8Layout::v32)),
          "buffer: expected pages of {} rows of {} bytes, got shape {}", page_size, row_bytes,
          buffer.shape.str());
}

// u8 [P, bytes]
Tensor pages_of(const Tensor& buffer, Fp8Layout layout, int64_t page_size) {
  const auto row_bytes = static_cast<int64_t>(layout);
  const int64_t used = row_bytes * page_size;
  if (buffer.rank() > 1) {
    Tensor page = buffer;
    page.shape[0] = 1;
    if (page.bytes() >= used) {
      require(page.bytes() < used + row_bytes,
              "buffer: expected pages of {} rows of {} bytes, got {} bytes each", page_size, row_bytes,
              page.bytes());
      require(page.is_dense(), "buffer: the bytes of a page must be contiguous");
      return {buffer.data, DType::u8, {buffer.shape[0], used}, {buffer.strides[0], 1}};
    }
  }
  const int64_t stride = layout == Fp8Layout::v4 ? round_up(used, kV4Row) : used;
  require(
      buffer.is_dense() && buffer.bytes() % stride == 0,
      "buffer: expected a page at each index of the first axis, or contiguous pages of {} bytes each, got "
      "shape {}",
      stride, buffer.shape.str());
  return {buffer.data, DType::u8, {buffer.bytes() / stride, used}, {stride, 1}};
}

}  // namespace

Fp8Pages Fp8Pages::from_bytes(const Tensor& buffer, Fp8Layout layout, int64_t page_size) {
  require(layout == Fp8Layout::v32 || layout == Fp8Layout::v4, "layout: expected 656 or 584, got {}",
          static_cast<int>(layout));
  require(page_size >= 1 && page_size < int64_t{1} << 31, "page_size: expected 1 to 2^31 - 1, got {}",
          page_size);
  require(buffer && (buffer.dtype == DType::u8 || buffer.dtype == DType::e4m3),
          "buffer: expected dtype uint8, got {}", name_of(buffer.dtype));
  check_stated_rows(buffer, layout, page_size);
  const Tensor pages = pages_of(buffer, layout, page_size);
  const int64_t page_bytes = pages.shape[0] > 1 ? pages.strides[0] : 0;
  const auto field = [&](DType dtype, int64_t offset, int64_t row_bytes, int64_t width) -> Tensor {
    const int64_t size = size_of(dtype);
    require(page_bytes % size == 0, "buffer: the stride of the pages must be a multiple of {}, got {}", size,
            page_bytes);
    return {pages.shape[0] > 0 ? pages.address(0, offset) : nullptr,
            dtype,
            {pages.shape[0], page_size, width},
            {page_bytes / size, row_bytes / size, 1}};
  };
  if (layout == Fp8Layout::v32) {
    return {.codes = field(DType::u8, 0, 656, 512),
            .rope = field(DType::bf16, 528, 656, kRopeChannels),
            .scales = field(DType::f32, 512, 656, 4)};
  }
  return {.codes = field(DType::u8, 0, kV4Row, 448),
          .rope = field(DType::bf16, 448, kV4Row, kRopeChannels),
          .scales = field(DType::e8m0, kV4Row * page_size, 8, 7)};
}

void Fp8Pages::validate() const {
  library::check_shape("codes", codes, "[P, B, n]", {kAnySize, kAnySize, kAnySize});
  require(codes.dtype == DType::u8 || codes.dtype == DType::e4m3,
          "codes: expected dtype uint8 or float8_e4m3fn, got {}", name_of(codes.dtype));
  require(codes.shape[2] >= 1, "codes: expected at least one channel, got none");
  library::check_floats("rope", rope, "[P, B, r]", {codes.shape[0], codes.shape[1], kAnySize});

  const Tensor grouped = scales.rank() == 2 ? library::with_axis(scales, 2) : scales;
  library::check_shape("scales", grouped, "[P, B] or [P, B, groups]",
                       {codes.shape[0], codes.shape[1], kAnySize});
  require(scales.dtype == DType::f32 || scales.dtype == DType::e8m0,
          "scales: expected dtype float32 or float8_e8m0fnu, got {}", name_of(scales.dtype));
  require(grouped.shape[2] >= 1 && codes.shape[2] % grouped.shape[2] == 0,
          "scales: expected a number of groups that divides {} channels, got {}", codes.shape[2],
          grouped.shape[2]);
  for (const auto& [name, tensor] : {std::pair("codes", codes), std::pair("scales", grouped)}) {
    require(tensor.strides[2] == 1 || tensor.shape[2] == 1 || tensor.shape.elements() == 0,
            "{}: the last axis must be contiguous, but its stride is {}", name, tensor.strides[2]);
  }
}

}  // namespace farspan
