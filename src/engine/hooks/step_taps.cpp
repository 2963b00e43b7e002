#include "engine/hooks/step_taps.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "engine/hooks/tap_names.h"
#include "ops/host_copy.h"
#include "parallel/ranks/whole_tap.h"

namespace farspan {
namespace {

enum class Direction : uint8_t { to_hooks, to_pass };

// Copies between some rows of the parts and a dense value that has them side by side.
void copy_rows(Device* device, std::span<const Tensor> parts, std::span<const int32_t> rows,
               const Tensor& dense, Direction direction) {
  int64_t first = 0;
  for (const Tensor& part : parts) {
    const HostCopy own(device, part);
    const int64_t bytes = part.shape[-1] * size_of(part.dtype);
    for (size_t i = 0; i < rows.size(); ++i) {
      for (int64_t head = 0; head < (part.rank() == 3 ? part.shape[1] : 1); ++head) {
        std::byte* shown = dense.address(i, first) + head * bytes;
        direction == Direction::to_hooks ? std::memcpy(shown, own->address(rows[i], head), bytes)
                                         : std::memcpy(own->address(rows[i], head), shown, bytes);
      }
    }
    if (direction == Direction::to_pass) own.write_back();
    first += part.shape[1];
  }
}

// Kernels do not check the indices that they are given, so a patch of indices is checked here.
void check_choices(const Tap& tap, const TapPoint& point) {
  for (size_t row = 0; row < tap.positions.size(); ++row) {
    const int32_t position = tap.positions[row];
    const std::span chosen(tap.value.at<int32_t>(row), tap.value.shape[1]);
    for (const int32_t choice : chosen) {
      if (point.choices > 0) {
        require(0 <= choice && choice < point.choices,
                "a patch of {} must hold values from 0 to {}, got {} at position {}", tap.name,
                point.choices - 1, choice, position);
        continue;
      }
      const int64_t visible = (position + 1) / point.index_ratio;
      require(-1 <= choice && choice < visible,
              "a patch of {} must hold -1 or one of the {} rows that position {} can see, got {}", tap.name,
              visible, position, choice);
    }
  }
}

// Returns whether a hook patched the value.
bool call_each(const Hooks::List& hooks, const Tap& tap) {
  const std::string name(tap.name);
  bool patched = false;
  for (const auto& entry : hooks) {
    if (!entry->removed && entry->taps.contains(name)) patched |= entry->hook(tap);
  }
  return patched;
}

}  // namespace

bool StepTaps::is_hooked(const Hooks::List& hooks, std::string_view name) {
  return std::ranges::any_of(hooks,
                             [&](const auto& entry) { return entry->taps.contains(std::string(name)); });
}

void StepTaps::show_derived(const Hooks::List& hooks, const Tap& tap) {
  require(!call_each(hooks, tap), "{} can be read but not patched; patch a tap that comes before it",
          tap.name);
}

std::vector<int32_t> StepTaps::shown_tokens(int64_t layer, const TapPoint& point) const {
  std::vector<int32_t> tokens;
  if (!is_hooked(hooks_, LayerTap{layer, point.name}.name())) return tokens;
  for (int32_t token = 0; token < std::ssize(plan_.batch.positions); ++token) {
    if ((plan_.batch.positions[token] + 1) % point.ratio == 0) tokens.push_back(token);
  }
  return tokens;
}

void StepTaps::show_layer(int64_t layer, const TapPoint& point, std::span<const Tensor> parts) {
  const std::vector<int32_t> tokens = shown_tokens(layer, point);
  if (tokens.empty()) return;
  const std::string name = LayerTap{layer, point.name}.name();
  std::vector<int32_t> rows = tokens;
  if (point.is_derived) std::iota(rows.begin(), rows.end(), 0);

  Shape shape = parts[0].shape;
  shape[0] = std::ssize(rows);
  for (const Tensor& part : parts.subspan(1)) shape[1] += part.shape[1];
  std::vector<std::byte> copy(shape.elements() * size_of(parts[0].dtype));
  const Tensor own = Tensor::dense(copy.data(), parts[0].dtype, shape);
  copy_rows(device_, parts, rows, own, Direction::to_hooks);
  const auto show = [&](const Tensor& whole) { return call_hooks(name, point, whole, tokens); };
  if (!(process_group_.size() == 1
            ? show(own)
            : show_whole(process_group_, spec_, {layer, point.name}, parts, own, show)))
    return;
  copy_rows(device_, parts, rows, own, Direction::to_pass);
  patched_a_layer_ = true;
}

bool StepTaps::shows_logits() const { return is_hooked(hooks_, kLogitsTap); }

bool StepTaps::show_logits(std::span<const int32_t> tokens, const Tensor& logits) const {
  if (!shows_logits()) return false;
  FARSPAN_INVARIANT(logits.is_dense());
  std::vector<float> copy(logits.at<float>(), logits.at<float>() + logits.shape.elements());
  const bool patched =
      call_hooks(std::string(kLogitsTap), {}, Tensor::dense(copy.data(), DType::f32, logits.shape), tokens);
  if (patched) std::ranges::copy(copy, logits.at<float>());
  return patched;
}

bool StepTaps::call_hooks(const std::string& name, const TapPoint& point, const Tensor& value,
                          std::span<const int32_t> tokens) const {
  const Batch& batch = plan_.batch;
  std::vector<RequestId> requests;
  std::vector<int32_t> positions;
  std::vector<Token> ids;
  size_t chunk = 0;
  for (const int32_t token : tokens) {
    while (token >= batch.query_starts[chunk + 1]) ++chunk;
    requests.push_back(plan_.chunks[chunk].sequence);
    positions.push_back(batch.positions[token]);
    ids.push_back(batch.tokens[token]);
  }

  const Tap tap{name, value, requests, positions, ids};
  if (point.is_derived) {
    show_derived(hooks_, tap);
    return false;
  }
  const bool checks = non_finite_ != nullptr && value.dtype == DType::f32;
  const std::vector<int32_t> faulty_before = checks ? non_finite_rows(value) : std::vector<int32_t>();
  const bool patched = call_each(hooks_, tap);
  if (patched && value.dtype == DType::i32) check_choices(tap, point);
  if (patched && checks) non_finite_->note_patch(name, value, tokens, faulty_before);
  return patched;
}

}  // namespace farspan
