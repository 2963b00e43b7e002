#include "inspect/dump.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <set>
#include <utility>

#include "core/dtype.h"
#include "core/error.h"
#include "core/text.h"
#include "engine/hooks/tap_names.h"
#include "formats/numbers.h"
#include "inspect/data_flow.h"
#include "inspect/trace_format.h"

namespace farspan {
namespace {

// `digits` are a part of `string`.
int64_t number_in(const Json& string, std::string_view digits) {
  int64_t number = 0;
  const auto [end, fault] = std::from_chars(digits.begin(), digits.end(), number);
  if (fault != std::errc() || end != digits.end() || number < 0) string.refuse_as_not("a count");
  return number;
}

int64_t number_in(const Json& string) { return string ? number_in(string, string.string()) : 0; }

// Ports often widen what they dump.
bool fits_exactly(const Tensor& tensor, DType dtype) {
  if (tensor.dtype != DType::f32) return tensor.dtype == dtype;
  constexpr int64_t kSamples = 4096;
  const int64_t count = tensor.shape.elements();
  bool any_fraction = false;  // small whole numbers fit every format
  for (int64_t i = 0; i < count; i += count / kSamples | 1) {
    float value = 0;
    std::memcpy(&value, tensor.address() + i * sizeof(float), sizeof(float));
    if (!std::isfinite(value)) continue;
    if (value != (dtype == DType::bf16 ? from_bf16(to_bf16(value)) : from_f16(to_f16(value)))) return false;
    any_fraction |= value != std::floor(value);
  }
  return any_fraction;
}

}  // namespace

Dump::Dump(const std::filesystem::path& path, RawFolder::Need need) : name_(path.string()) {
  if (!std::filesystem::is_directory(path)) {
    file_.emplace(path);
    read_safetensors();
    return;
  }
  const RawShape& shape = raw_.emplace(path, need).shape();
  heads_ = shape.heads;
  stated_ = Precision::named("bfloat16");
  rows_.tokens = raw_->tokens();
  rows_.positions.resize(shape.tokens);
  std::iota(rows_.positions.begin(), rows_.positions.end(), shape.start_position);
}

void Dump::place_in_layer(int64_t layer) {
  if (!raw_) return;
  for (const RawFile& file : raw_files(raw_->shape())) {
    if (const Tensor value = raw_->tensor(file.name))
      stages_[file.role == RawFile::Role::stage ? LayerTap{layer, file.name}.name() : file.name] = {value};
  }
}

std::optional<int64_t> Dump::only_layer() const {
  std::set<int64_t> layers;
  if (raw_ && raw_->shape().layer >= 0) layers.insert(raw_->shape().layer);
  for (const auto& [name, stage] : stages_) {
    if (const std::optional<LayerTap> tap = LayerTap::parse(name)) layers.insert(tap->layer);
  }
  return layers.size() == 1 ? std::optional(*layers.begin()) : std::nullopt;
}

void Dump::read_safetensors() {
  if (!file_) return;
  const Json metadata = file_->metadata();
  const std::string format = metadata["format"] ? metadata["format"].string() : "";
  is_kernel_result_ = format == kVectorsFormat;
  if (format == kTraceFormat || is_kernel_result_) {
    if (number_in(metadata["version"]) > kTraceVersion)
      metadata["version"].refuse_because(text("this Farspan reads traces up to version {}", kTraceVersion));
    heads_ = number_in(metadata["heads"]);
    if (const Json layers = metadata[kTraceLinearLayers]) {
      const std::string list = layers.string();
      for (const std::string_view layer : split_trimmed(list, ","))
        linear_layers_.insert(number_in(layers, layer));
    }
    if (metadata["precision"]) stated_ = Precision::named(metadata["precision"].string());
  }

  for (const auto& [name, stored] : file_->tensors()) {
    if (!stored.dtype || stored.dtype == DType::e2m1x2 || stored.extents.size() > Shape::kMaxRank) {
      if (!is_tap(name)) {  // a mask, say
        unread_.push_back(name);
        continue;
      }
      refuse_file("{}: {} is {} with {} axes; expected F32, F16, BF16, I32 or I64 with at most {}", name_,
                  name, stored.format, stored.extents.size(), Shape::kMaxRank);
    }
    if (const std::optional<LayerTap> tap = LayerTap::parse(name); tap && is_of_linear_attention(tap->stage))
      linear_layers_.insert(tap->layer);
    stages_[name] = {Tensor::dense(stored.bytes.data(), *stored.dtype,
                                   stored.extents.empty() ? Shape{1} : Shape(stored.extents))};
  }
  size_t tokens = 0;
  for (const auto& [name, list] :
       {std::pair{kTraceTokens, &rows_.tokens}, std::pair{kTracePositions, &rows_.positions},
        std::pair{kTraceRequests, &rows_.requests}}) {
    const auto stage = stages_.extract(name);
    if (!stage) continue;
    for (const int64_t value : integers(name, stage.mapped().value)) {
      if (!std::in_range<int32_t>(value)) refuse_file("{}: {} must fit 32 bits, got {}", name_, name, value);
      list->push_back(static_cast<int32_t>(value));
    }
    if (tokens > 0 && list->size() != tokens)
      refuse_file("{}: {} has {} entries, but there are {} tokens", name_, name, list->size(), tokens);
    tokens = list->size();
  }
  for (const auto& [name, stored] : file_->tensors()) {
    const auto tap = stages_.find(name);
    if (tap == stages_.end()) continue;
    const auto list = stages_.extract(kTraceRowsPrefix + name);
    if (!list) continue;
    const std::vector<int64_t> rows = integers(list.key(), list.mapped().value);
    const bool rise = std::ranges::adjacent_find(rows, std::greater_equal()) == rows.end();
    if (!rise || std::ssize(rows) != tap->second.value.shape[0] ||
        (!rows.empty() && (rows[0] < 0 || rows.back() >= static_cast<int64_t>(tokens)))) {
      refuse_file("{}: {} must name one of the {} tokens for each row of {}, in rising order", name_,
                  list.key(), tokens, name);
    }
    tap->second.rows = rows;
  }
}

std::vector<int64_t> Dump::integers(const std::string& name, const Tensor& list) const {
  if (list.dtype != DType::i32 && list.dtype != DType::i64)
    refuse_file("{}: {} must be int32 or int64, got {}", name_, name, name_of(list.dtype));
  std::vector<int64_t> values(list.shape.elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = integer_at(list.address(), list.dtype, i);
  return values;
}

Precision Dump::precision() const {
  Precision coarsest = stated_;
  for (const DType dtype : {DType::f16, DType::bf16}) {
    int64_t floats = 0;
    int64_t fitting = 0;
    bool stored_so = false;
    for (const auto& [name, stage] : stages_) {
      // Embeddings are as the checkpoint has them, whatever the run's precision.
      if (!is_float(stage.value.dtype) || name == LayerTap{0, "x_input"}.name()) continue;
      ++floats;
      stored_so |= stage.value.dtype == dtype;
      fitting += fits_exactly(stage.value, dtype) ? 1 : 0;
      release(stage);
    }
    const Precision precision = Precision::named(name_of(dtype));
    if ((stored_so || 2 * fitting > floats) && precision.unit > coarsest.unit) coarsest = precision;
  }
  return coarsest;
}

void Dump::release(const Stage& stage) const {
  if (file_) file_->mapping().release(stage.value.data, stage.value.bytes());
}

}  // namespace farspan
