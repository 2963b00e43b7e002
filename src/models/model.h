#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cache/track_handle.h"
#include "core/track.h"
#include "models/weights.h"
#include "ops/ops.h"

namespace farspan {

class Config;

// How a tapped value [T, ...] is sharded over the ranks, along its second axis.
enum class Split : uint8_t { all, own_heads, own_kv_heads };

struct TapSpec {
  std::string_view name;
  std::array<Split, 3> parts{};
  bool by_name_only = false;  // it repeats other taps, so a wildcard passes over it
};

// What the engine needs to know of a model, as data.
struct ModelSpec {
  std::string model_type;
  int64_t layers = 0;
  int64_t width = 0;
  int64_t heads = 0;  // query heads on all ranks together; `tracks` count only this rank's heads
  int64_t kv_heads = 1;
  int64_t vocab_size = 0;
  int64_t max_positions = 0;  // RoPE scaling included
  // The hf_overrides, as JSON, that allow a greater length.
  std::function<std::string(int64_t length)> overrides_for;
  std::vector<TrackSpec> tracks;
  std::vector<StateSpec> states;
  std::vector<std::vector<TapSpec>> taps;  // each layer's taps, in forward order
  bool has_experts = false;                // whether any layer has experts, loaded or not
  WeightSizes weights;

  // These size a prefill chunk. They cover all layers together, without the output head.
  double flops_per_token = 0;
  double flops_per_key = 0;  // a token's added cost for each key that it attends to
  int64_t scratch_bytes_per_token = 0;
  int64_t activation_bytes_per_token = 0;  // the scratch bytes without a back end's own buffers in an MLP
  int64_t tokens_per_expert_use = 1;       // how many tokens it takes to choose an expert once, on average

  // These two are set if a DraftHead is loaded. Its tracks are the last.
  std::optional<size_t> first_draft_track;
  double draft_flops = 0;  // the cost of guessing one token, without the output head
};

// A named value within a layer.
struct TapPoint {
  std::string_view name;
  int64_t ratio = 1;  // tokens in a group; only a group's last row means anything
  // Integers are below `choices`. If that is 0, they are rows of a track of `index_ratio`.
  int64_t choices = 0;
  int64_t index_ratio = 1;
  // The value is computed only to be shown. So it has only the rows that mean something, and takes no patch.
  bool is_derived = false;
};

// It is called with a layer and a value [T, ...], whose parts lie side by side along the second axis. It may
// change them.
using Watcher = std::function<void(int64_t layer, const TapPoint&, std::span<const Tensor> parts)>;

// Each table of RoPE passes this tap, which no pattern reaches.
constexpr std::string_view kAnglesTap = "rope_angles";

// One step's forward pass over T packed tokens.
struct Pass {
  Ops& ops;
  Tensor tokens;                        // i32 [T], within the vocabulary
  Tensor positions;                     // i32 [T]
  std::span<const TrackHandle> tracks;  // in the order of ModelSpec::tracks
  std::function<void()> before_layer;   // may throw, to abandon the pass
  Tensor non_finite;                    // i32 [T]: 0, or 1 plus the first layer that `check_finite` faults
  Watcher watcher{};
  int64_t start_position = 0;  // the position that RoPE gives a sequence's first token
  int64_t layer = 0;
  std::span<const States> states{};  // in the order of ModelSpec::states
  // If set, this returns the tokens that a tap of a layer would show.
  std::function<std::vector<int32_t>(int64_t layer, const TapPoint&)> shown_tokens{};

  void enter(int64_t index) {
    layer = index;
    if (before_layer) before_layer();
  }
  // A fused op has no intermediates to tap.
  bool fuses() const { return ops.fuses() && !watcher; }
  template <class... Parts>
  void tap(const TapPoint& point, const Parts&... parts) const {
    if (watcher) watcher(layer, point, std::array{parts...});
  }
  std::vector<int32_t> tapped_tokens(const TapPoint& point) const {
    return shown_tokens ? shown_tokens(layer, point) : std::vector<int32_t>();
  }
  // Call this for a layer's output, and for each value whose NaN might not reach that: a score that only
  // chooses, or a cached row that its own token may not read. x is [T, D] or [T, H, D].
  void check_finite(const Tensor& x) const { ops.mark_non_finite(x, marks().mark, non_finite); }
  Marks marks() const { return {non_finite, static_cast<int32_t>(layer + 1)}; }
  // [T, 2, n]; see Backend::rope_angles.
  Tensor rope_angles(const Tensor& at, const Vector& frequencies, float scale) const;
};

// A model's head for multi-token prediction. From the hidden state at a position and the token after it, it
// makes a hidden state from which to guess the token after that.
class DraftHead {
 public:
  virtual ~DraftHead() = default;

  // Any rows of what Model::forward returned -> the head's hidden states
  virtual Tensor hidden_of(Ops& ops, const Tensor& state) const = 0;
  // In these two, the pass has the positions of `hidden`, and the tokens after them. Both append rows to the
  // head's tracks, and `append` does no more.
  virtual void append(Pass& pass, const Tensor& hidden) const = 0;
  virtual Tensor forward(Pass& pass, const Tensor& hidden) const = 0;
  // Returns f32 [T, this rank's shard of vocab_size], right only within `wanted`.
  virtual Tensor logits(Ops& ops, const Tensor& hidden, std::span<const Interval> wanted) const = 0;
};

class Model {
 public:
  virtual ~Model() = default;

  virtual const ModelSpec& spec() const = 0;
  // The state [T, width] after the last layer. With a DraftHead it may be wider.
  virtual Tensor forward(Pass& pass) const = 0;
  // Any rows of that state -> f32 [rows, this rank's shard of vocab_size]
  virtual Tensor logits(Ops& ops, const Tensor& state) const = 0;
  // Returns null unless the LayerRange asked for it.
  virtual const DraftHead* draft_head() const { return nullptr; }
};

// Refuses a model type or an option that is not implemented, and a mistyped override. Needs no weights.
void check_supported(const Config& config);

// Checks the names and shapes of all tensors, but reads no matrix. With no checkpoint, goes by the config
// alone. The tracks have no balance.
ModelSpec describe_model(const Config& config, const Checkpoint* checkpoint,
                         const LayerRange& layer_range = {});

// Picks the architecture by the config's model_type. The checkpoint and the back end outlive the model.
std::unique_ptr<Model> load_model(const Config& config, const Checkpoint& checkpoint, Backend& backend,
                                  const LayerRange& layer_range = {}, const MatrixFormats& formats = {},
                                  const ExpertsInRam& in_ram = {});

}  // namespace farspan
