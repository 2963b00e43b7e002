#include "backends/cpu/matrix.h"

#include <algorithm>
#include <array>

namespace farspan::cpu {
namespace {

// The checkpoint's pages are given back after about so many bytes, which bounds what loading holds twice.
constexpr int64_t kPackingRunBytes = int64_t{32} << 20;

}  // namespace

PanelMatrix::PanelMatrix(const MatrixSource& source, const ProductKernels& kernels)
    : kernels_(kernels), parts_(source.parts) {
  inputs = parts_[0].shape[1];
  for (const Tensor& part : parts_) {
    outputs += part.shape[0];
    bytes += part.bytes();
  }
  if (source.bias) {
    bias_.resize(panels() * kPanelColumns);
    std::copy_n(source.bias.at<float>(), outputs, bias_.begin());
  }
  if (source.input_balance && kernels.depth > 1) {
    column_factors_.assign(source.input_balance.at<float>(), source.input_balance.at<float>(inputs));
    for (const float factor : column_factors_) input_factors_.push_back(1 / factor);
  }
}

void PanelMatrix::pack(ThreadPool& pool, Arena& memory, const std::function<void(const Tensor&)>& done_with) {
  packed_ = memory.array<Word>(panels() * panel_words());
  const int64_t panel_bytes = panel_words() * int64_t{sizeof(Word)};
  bytes = panels() * panel_bytes;
  const int64_t run = std::max<int64_t>(pool.threads(), kPackingRunBytes / panel_bytes);
  for (int64_t first = 0; first < panels(); first += run) {
    pool.run(std::min(run, panels() - first), Deal::in_runs,
             [&](int64_t task, int) { pack_panel(first + task, packed_ + (first + task) * panel_words()); });

    int64_t offset = 0;
    for (const Tensor& part : parts_) {
      const int64_t begin = std::max<int64_t>(0, first * kPanelColumns - offset);
      const int64_t end = std::min(part.shape[0], (first + run) * kPanelColumns - offset);
      if (done_with && begin < end) done_with(part.slice(0, begin, end));
      offset += part.shape[0];
    }
  }
}

const Word* PanelMatrix::panel(int64_t index, Word* scratch) const {
  if (is_packed()) return packed_ + index * panel_words();
  pack_panel(index, scratch);
  return scratch;
}

void PanelMatrix::pack_panel(int64_t index, Word* out) const {
  for (int64_t strip = 0; strip < kPanelStrips; ++strip) {
    std::array<const std::byte*, kStripColumns> starts{};
    std::array<DType, kStripColumns> dtypes{};
    for (int64_t column = 0; column < kStripColumns; ++column) {
      // Columns past the last repeat it, and are never stored.
      int64_t row = std::min(index * kPanelColumns + strip * kStripColumns + column, outputs - 1);
      auto part = parts_.begin();
      for (; row >= part->shape[0]; ++part) row -= part->shape[0];
      starts[column] = part->address(row);
      dtypes[column] = part->dtype;
    }
    const bool mixed = std::ranges::count(dtypes, dtypes[0]) < kStripColumns;

    Word* group = out;
    for (int64_t channel = 0; channel < inputs; channel += kGroupChannels) {
      const int64_t width = std::min(kGroupChannels, inputs - channel);
      std::array<const std::byte*, kStripColumns> rows{};
      float widened[kStripColumns][kGroupChannels];
      for (int64_t column = 0; column < kStripColumns; ++column) {
        rows[column] = starts[column] + channel * size_of(dtypes[column]);
        if (!mixed) continue;
        widen(rows[column], dtypes[column], width, widened[column]);
        rows[column] = reinterpret_cast<const std::byte*>(widened[column]);
      }
      const int64_t size = strip_size(ceil_div(width, kernels_.depth));
      kernels_.pack_strip(rows.data(), mixed ? DType::f32 : dtypes[0], width,
                          column_factors_.empty() ? nullptr : &column_factors_[channel],
                          group + strip * size);
      group += kPanelStrips * size;
    }
  }
}

}  // namespace farspan::cpu
