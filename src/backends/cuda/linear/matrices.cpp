#include "backends/cuda/linear/matrices.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/integers.h"
#include "formats/numbers.h"

namespace farspan::cuda {
namespace {

// The rows of one upload take at most so many bytes as float32.
constexpr int64_t kUploadBytes = int64_t{16} << 20;
constexpr int64_t kMaxRows = int64_t{65535} * kStripRows;

bool keeps_its_codes(const MatrixSource& source) {
  const Weight& first = source.parts[0];
  return !source.transposed && std::ranges::all_of(source.parts, [&](const Weight& part) {
    return part.scales && part.codes.dtype == first.codes.dtype && part.first_column == first.first_column;
  });
}

RowLayout layout_of(const MatrixSource& source, int64_t inputs, bool exact) {
  RowLayout layout{exact ? Number::f32 : Number::f16};
  if (!exact && keeps_its_codes(source)) {
    layout.format = source.parts[0].codes.dtype == DType::e4m3 ? Number::e4m3 : Number::e2m1;
    layout.lead = static_cast<int>(source.parts[0].first_column);
  }
  layout.depth = static_cast<int>(round_up(layout.lead + inputs, kGroupColumns));
  return layout;
}

// Writes a row's scales in MatrixView's layout, and returns the row's factor.
float convert_e4m3_scales(const Weight& part, int64_t row, uint32_t* out) {
  widen(part.scales_of(row), part.scales.dtype, part.scales.shape[1], reinterpret_cast<float*>(out));
  // The kernels would read NaN's code as a number.
  uint8_t largest = 0;
  for (const uint8_t code : std::span(part.codes.at<uint8_t>(row), part.codes.shape[1]))
    largest = std::max<uint8_t>(largest, code & 0x7F);
  return largest == 0x7F ? NAN : kE4m3PairFactor;
}

// The largest scale becomes 2^15.
float convert_e2m1_scales(const Weight& part, int64_t row, uint32_t* out) {
  const std::span scales(reinterpret_cast<const uint8_t*>(part.scales_of(row)), part.scales.shape[1]);
  const uint8_t largest = std::ranges::max(scales);
  std::ranges::transform(scales, reinterpret_cast<uint8_t*>(out),
                         [&](uint8_t scale) { return std::max(30 + scale - largest, 0); });
  return from_e8m0(largest) * (kE2m1PairFactor / 0x1p15F);
}

// Fills a matrix's memory from the top down.
class MatrixUploader {
 public:
  struct Pointers {
    char* codes;
    uint32_t* scales;
    float* factors;
  };

  MatrixUploader(Device& device, const Queue& queue, const RowLayout& layout, const Pointers& pointers)
      : device_(device), queue_(queue), layout_(layout), next_(pointers) {}

  static int64_t row_bytes(const RowLayout& layout) {
    return int64_t{layout.depth} * bits_in(layout.format) / 8;
  }
  static int64_t row_scales(const RowLayout& layout) {
    return layout.format == Number::e4m3 || layout.format == Number::e2m1 ? layout.depth / kGroupColumns : 0;
  }

  void add(const Weight& rows) {
    if (row_scales(layout_) != 0) return add_codes(rows);
    if (rows.is_plain()) return add_floats(rows.codes);
    std::vector<float> values(rows.outputs() * rows.inputs());
    for (int64_t row = 0; row < rows.outputs(); ++row)
      rows.read(row, 0, rows.inputs(), &values[row * rows.inputs()]);
    add_floats(Tensor::dense(values.data(), DType::f32, {rows.outputs(), rows.inputs()}));
  }

  void add_transpose(const Weight& columns) {
    const int64_t width = columns.outputs();
    std::vector<float> values(width * columns.inputs());
    std::vector<float> across(columns.inputs());
    for (int64_t input = 0; input < width; ++input) {
      columns.read(input, 0, columns.inputs(), across.data());
      for (int64_t row = 0; row < columns.inputs(); ++row) values[row * width + input] = across[row];
    }
    add_floats(Tensor::dense(values.data(), DType::f32, {columns.inputs(), width}));
  }

 private:
  // Uploads float rows as they are, and converts them on the GPU.
  void add_floats(const Tensor& rows) {
    const Arena::Scope scope(queue_.scratch);
    auto* stored = queue_.scratch.array<char>(rows.bytes());
    if (rows.is_dense()) {
      device_.upload(stored, rows.data, rows.bytes());
    } else {
      upload_rows(stored, rows, 0, rows.bytes() / rows.shape[0]);
    }
    const Number number = rows.dtype == DType::f32   ? Number::f32
                          : rows.dtype == DType::f16 ? Number::f16
                                                     : Number::bf16;
    launch_round_weights(stored, number, static_cast<int>(rows.shape[0]), static_cast<int>(rows.shape[1]),
                         layout_, {next_.codes, row_bytes(layout_), next_.factors}, queue_.stream);
    advance(rows.shape[0]);
  }

  void add_codes(const Weight& rows) {
    upload_rows(next_.codes, rows.codes, layout_.lead / values_per_element(rows.codes.dtype),
                row_bytes(layout_));
    const auto convert = layout_.format == Number::e4m3 ? convert_e4m3_scales : convert_e2m1_scales;
    std::vector<uint32_t> scales(rows.outputs() * row_scales(layout_));
    std::vector<float> factors(rows.outputs());
    for (int64_t row = 0; row < rows.outputs(); ++row)
      factors[row] = convert(rows, row, &scales[row * row_scales(layout_)]);
    device_.upload(next_.scales, scales.data(), std::ssize(std::as_bytes(std::span(scales))));
    device_.upload(next_.factors, factors.data(), std::ssize(std::as_bytes(std::span(factors))));
    advance(rows.outputs());
  }

  // Uploads each row to `offset` within `pitch` bytes that are otherwise zeros.
  void upload_rows(char* to, const Tensor& rows, int64_t offset, int64_t pitch) {
    std::vector<std::byte> all(rows.shape[0] * pitch);
    for (int64_t row = 0; row < rows.shape[0]; ++row)
      std::memcpy(&all[row * pitch + offset], rows.address(row), rows.shape[1] * size_of(rows.dtype));
    device_.upload(to, all.data(), std::ssize(all));
  }

  void advance(int64_t rows) {
    next_.codes += rows * row_bytes(layout_);
    next_.scales += rows * row_scales(layout_);
    next_.factors += rows;
  }

  Device& device_;
  const Queue& queue_;
  RowLayout layout_;
  Pointers next_;
};

}  // namespace

// CUDA rounds an allocation up to 2 MiB, which would add a third to small experts. So those share blocks.
std::byte* Matrices::take(int64_t bytes) {
  bytes = round_up(bytes, Allocator::kAlignment);
  taken_ += bytes;
  if (bytes > std::ssize(rest_)) {
    const int64_t block = std::min(taken_ / 32, int64_t{256} << 20);
    if (block < 4 * bytes) return blocks_.emplace_back(bytes, &device_.memory()).data();
    rest_ = {blocks_.emplace_back(block, &device_.memory()).data(), static_cast<size_t>(block)};
  }
  return std::exchange(rest_, rest_.subspan(bytes)).data();
}

std::unique_ptr<Matrix> Matrices::prepare(const MatrixSource& source, const Queue& queue) {
  auto matrix = std::make_unique<GpuMatrix>();
  matrix->inputs = source.parts[0].inputs();
  for (const Weight& part : source.parts) matrix->outputs += part.outputs();
  if (source.transposed) std::swap(matrix->inputs, matrix->outputs);
  require(matrix->outputs <= kMaxRows, "on CUDA a matrix has at most {} outputs, got {}", kMaxRows,
          matrix->outputs);

  const RowLayout layout =
      layout_of(source, matrix->inputs, exact_ || source.format == WeightFormat::float32);
  const int64_t rows = round_up(matrix->outputs, kStripRows);
  matrix->bytes = rows * (MatrixUploader::row_bytes(layout) + 4 * (MatrixUploader::row_scales(layout) + 2));
  auto* codes = reinterpret_cast<char*>(take(matrix->bytes));
  auto* scales = reinterpret_cast<uint32_t*>(codes + rows * MatrixUploader::row_bytes(layout));
  auto* factors = reinterpret_cast<float*>(scales + rows * MatrixUploader::row_scales(layout));
  float* bias = factors + rows;
  matrix->view = {layout, codes, scales, factors, bias};

  device_.zero(codes, matrix->bytes);
  if (source.bias) device_.upload(bias, source.bias.data, matrix->outputs * size_of(DType::f32));
  MatrixUploader uploader(device_, queue, layout, {codes, scales, factors});
  if (source.transposed) {
    uploader.add_transpose(source.parts[0]);
    return matrix;
  }
  const int64_t chunk_rows = ceil_div(kUploadBytes, matrix->inputs * size_of(DType::f32));
  for (const Weight& part : source.parts) {
    const bool is_in_order = !part.planes && !part.row_order;
    for (int64_t first = 0; first < part.outputs(); first += chunk_rows) {
      const Weight some = part.rows(first, std::min(first + chunk_rows, part.outputs()));
      uploader.add(some);
      if (source.done_with && is_in_order) source.done_with(some.codes);
    }
    if (source.done_with && !is_in_order) std::ranges::for_each(part.stored(), source.done_with);
  }
  return matrix;
}

const MatrixTable& Matrices::table_of(std::span<const Matrix* const> matrices) {
  const auto view_of = [](const Matrix* matrix) { return static_cast<const GpuMatrix*>(matrix)->view; };
  std::vector<const char*> key(matrices.size());
  std::ranges::transform(matrices, key.begin(), [&](const Matrix* matrix) { return view_of(matrix).codes; });
  if (const auto known = tables_.find(key); known != tables_.end()) return known->second;

  std::vector<MatrixView> views(matrices.size());
  std::ranges::transform(matrices, views.begin(), view_of);
  const auto bytes = std::ssize(std::as_bytes(std::span(views)));
  std::byte* place = take(bytes);
  device_.upload(place, views.data(), bytes);

  MatrixTable table{.views = reinterpret_cast<const MatrixView*>(place),
                    .count = static_cast<int>(views.size()),
                    .first = views[0],
                    .formats = {},
                    .inputs = static_cast<int>(matrices[0]->inputs),
                    .outputs = static_cast<int>(matrices[0]->outputs)};
  for (const Matrix* matrix : matrices) {
    FARSPAN_INVARIANT(matrix->inputs == table.inputs && matrix->outputs == table.outputs);
    const RowLayout layout = view_of(matrix).layout;
    table.depth = std::max(table.depth, layout.depth);
    if (std::ranges::count(table.formats, layout.format) == 0) table.formats.push_back(layout.format);
  }
  return tables_[std::move(key)] = std::move(table);
}

}  // namespace farspan::cuda
