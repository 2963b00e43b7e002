#include "plan/token_times.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "core/function_ref.h"
#include "core/integers.h"
#include "formats/numbers.h"
#include "ops/ops.h"
#include "platform/host_limits.h"
#include "platform/memory.h"

namespace farspan {
namespace {

constexpr double kSecondsEach = 0.2;
constexpr int64_t kStreamedBytes = 192 * kMebibyte;  // more than most processors cache
constexpr int64_t kWeightsForThread = 1 << 21;       // in one matrix, so that a call is short
constexpr int64_t kFlopsForThread = 1 << 30;         // in one call of attention
constexpr int64_t kPrefillRows = 256;
constexpr int64_t kPrefillDepth = 8192;

// Seconds for a FLOP, in a step of many tokens and in a step of one.
struct Pace {
  double prefill = 0;
  double decode = 0;
};

// The first call maps memory, and is not counted.
double seconds_for(FunctionRef<void()> call) {
  using Clock = std::chrono::steady_clock;
  call();
  const Clock::time_point start = Clock::now();
  for (int calls = 1;; ++calls) {
    call();
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    if (seconds >= kSecondsEach || calls == 1000) return seconds / calls;
  }
}

Vector noise(int64_t count) {
  std::minstd_rand random(count);
  std::normal_distribution<float> normal(0, 0.05F);
  Vector values(count);
  // A prime period keeps the rows apart, and is far quicker to draw.
  const int64_t period = std::min<int64_t>(count, 10007);
  std::generate_n(values.begin(), period, [&] { return normal(random); });
  for (int64_t i = period; i < count; ++i) values[i] = values[i - period];
  return values;
}

// Returns the common type that is nearest in size to the model's quantised weights, if most are quantised.
// Q8_0 stands in for FP8 and FP4.
std::optional<BlockType> stand_in_type(const WeightSizes& weights) {
  if (weights.coded_bytes < (weights.common_values + weights.expert_values) / 2) return std::nullopt;
  if (2 * weights.block_bytes < weights.coded_bytes) return BlockType::q8_0;
  const double bytes = static_cast<double>(weights.block_bytes) / static_cast<double>(weights.block_values);
  using enum BlockType;
  constexpr std::array kTypes{q2_k, q3_k, q4_k, q5_k, q6_k, q8_0};
  return *std::ranges::min_element(kTypes, {}, [&](BlockType type) {
    return std::fabs(static_cast<double>(block_bytes(type, kSliceColumns)) / kSliceColumns - bytes);
  });
}

// Gated MLPs of the model's width and format. They are used in turn, so that each comes from memory.
class MadeUpMlps {
 public:
  MadeUpMlps(Backend& backend, const Plan& plan, const ModelSpec& spec, double weights_for_token)
      : backend_(backend),
        formats_(plan.formats),
        type_(stand_in_type(spec.weights)),
        width_(type_ ? round_up(spec.width, kSliceColumns) : spec.width),
        inner_(round_up(std::clamp<int64_t>(kWeightsForThread * plan.backend.threads / width_, 1, 2 * width_),
                        kSliceColumns)) {
    if (!type_) {
      const Vector values = noise(2 * inner_ * width_);
      stored_.emplace_back(values.size() * size_of(DType::bf16));
      narrow(values.data(), std::ssize(values), DType::bf16, stored_[0].data());
    }
    const int64_t limit = std::min(kStreamedBytes, available_memory() / 8);
    for (int64_t bytes = 0; mlps_.empty() || (bytes < limit && all_weights() < weights_for_token);) {
      const GatedMlp& mlp = mlps_.emplace_back(GatedMlp{matrix(2 * inner_, width_), matrix(width_, inner_)});
      bytes += mlp.gate_up->bytes + mlp.down->bytes;
    }
  }

  double seconds_for_flop(int64_t rows) {
    Ops ops(backend_);
    const Vector x = noise(rows * width_);
    const Vector ones(width_, 1);
    const double seconds = seconds_for([&] {
      const auto scope = ops.scope();
      const Tensor normed = ops.rms_norm(view(x, width_), view(ones), 1e-6F);
      ops.add_gated_mlp(ops.zeros(normed.shape), normed, mlps_[next_++ % mlps_.size()]);
    });
    return seconds / static_cast<double>(2 * rows * 3 * width_ * inner_);
  }

 private:
  double all_weights() const { return static_cast<double>(std::ssize(mlps_) * 3 * width_ * inner_); }

  // Floats are copied as they are packed, but blocks are read in place. Their bytes make finite scales.
  std::unique_ptr<Matrix> matrix(int64_t outputs, int64_t inputs) {
    if (type_) stored_.emplace_back(outputs * block_bytes(*type_, inputs), std::byte{0x1c});
    const void* data = stored_.back().data();
    const Weight weight = type_ ? Weight(*type_, data, outputs, inputs)
                                : Weight(Tensor::dense(data, DType::bf16, {outputs, inputs}));
    return backend_.prepare(
        {.parts = {weight}, .format = formats_.weights, .activations = formats_.activations});
  }

  Backend& backend_;
  HeldFormats formats_;
  std::optional<BlockType> type_;
  int64_t width_;
  int64_t inner_;
  std::vector<std::vector<std::byte>> stored_;
  std::vector<GatedMlp> mlps_;
  size_t next_ = 0;
};

int64_t flops_for_row(const TrackSpec& track, const ModelSpec& spec) {
  return 2 * spec.heads * (track.key_width + track.value_width);
}

// A window or a top-k costs the same at any depth beyond it.
double bounded_attention_flops(const ModelSpec& spec) {
  double flops = 0;
  for (const TrackSpec& track : spec.tracks) {
    if (track.value_width == 0 || track.is_pooled()) continue;
    const int64_t rows = track.window ? track.window->unit + track.window->back : track.top_k;
    flops += static_cast<double>(rows * flops_for_row(track, spec));
  }
  return flops;
}

// Times attention over made-up pages of one track.
Pace time_attention(Backend& backend, const Plan& plan, const ModelSpec& spec, const TrackLayout& layout) {
  const TrackSpec& track = layout.spec;
  const int64_t affordable = kFlopsForThread * plan.backend.threads / flops_for_row(track, spec);
  const int64_t bytes = std::min(kStreamedBytes, available_memory() / 8);
  const int64_t wanted = std::min({bytes / layout.page_bytes * layout.page_rows, affordable,
                                   plan.max_model_len * std::ssize(spec.tracks)});
  const int64_t pages = ceil_div(std::max(wanted, kSegmentKeys), layout.page_rows);
  const Reservation memory(pages * layout.page_bytes);
  const Pages paged = layout.pages(memory.data(), pages);

  Ops ops(backend);
  std::vector<int32_t> counting(std::max(pages, layout.page_rows));
  std::iota(counting.begin(), counting.end(), 0);
  const auto sequence_of = [&](int64_t tokens) {
    return Sequences{ops.integers(std::array{0, static_cast<int32_t>(tokens)}),
                     ops.integers(std::span(counting).first(pages), {1, pages})};
  };
  const Vector values = noise(std::max(layout.page_rows * track.heads, kPrefillRows * spec.heads) *
                              std::max(track.key_width, track.value_width));
  const auto made_up = [&](const Shape& shape) { return Tensor::dense(values.data(), DType::f32, shape); };
  ops.write_rows(paged, sequence_of(layout.page_rows),
                 ops.integers(std::span(counting).first(layout.page_rows)),
                 made_up({layout.page_rows, track.heads, track.key_width}),
                 track.value_in_key ? Tensor{} : made_up({layout.page_rows, track.heads, track.value_width}));
  for (int64_t page = 1; page < pages; ++page)
    std::memcpy(memory.data() + page * layout.page_bytes, memory.data(), layout.page_bytes);

  const auto seconds_for_flop = [&](int64_t tokens, int64_t depth) {
    std::vector<int32_t> ranges(2 * tokens);
    for (int64_t token = 0; token < tokens; ++token) ranges[2 * token + 1] = static_cast<int32_t>(depth);
    const Source source{paged, sequence_of(tokens), ops.integers(ranges, {tokens, 2})};
    const double seconds = seconds_for([&] {
      const auto scope = ops.scope();
      const Partial partial = ops.empty_partial({tokens, spec.heads, track.value_width});
      ops.attend(made_up({tokens, spec.heads, track.key_width}), source, 1, partial);
      ops.finish(partial);
    });
    return seconds / static_cast<double>(tokens * depth * flops_for_row(track, spec));
  };
  const int64_t rows = pages * layout.page_rows;
  const int64_t tokens = std::clamp<int64_t>(4 * affordable / kSegmentKeys, 1, kPrefillRows);
  const int64_t depth = std::clamp(4 * affordable / tokens, kSegmentKeys, std::min(kPrefillDepth, rows));
  return {seconds_for_flop(tokens, depth), seconds_for_flop(1, rows)};
}

}  // namespace

TokenTimes time_tokens(const Plan& plan, const ModelSpec& spec) {
  const std::unique_ptr<Backend> backend = plan.backend.make();
  // An indexer is taken to run at the pace of the attention that it serves.
  const auto attended = std::ranges::find_if(plan.layout.tracks, [](const TrackLayout& track) {
    return track.spec.value_width > 0 && !track.spec.is_pooled();
  });
  const Pace attention =
      attended == plan.layout.tracks.end() ? Pace{} : time_attention(*backend, plan, spec, *attended);

  const double bounded = bounded_attention_flops(spec);
  const double matrices = std::max(spec.flops_per_token - bounded, 0.0);
  const double head = 2 * static_cast<double>(spec.vocab_size * spec.width);
  double experts = 0;
  for (const ExpertSizes& layer : spec.weights.experts) {
    const int64_t used = layer.on_device.exact / size_of(DType::f32) / spec.tokens_per_expert_use;
    experts += 2 * static_cast<double>(used);
  }
  experts = std::min(experts, matrices);

  MadeUpMlps mlps(*backend, plan, spec, (matrices + head) / 2);
  const SchedulerOptions& scheduler = plan.scheduler;
  const double pace = mlps.seconds_for_flop(std::min(scheduler.max_step_tokens, kPrefillRows));
  double prefill = (matrices - experts) * pace;
  if (experts > 0) {
    // An expert meets only its share of a step's tokens.
    const auto in_time = static_cast<int64_t>(scheduler.step_seconds / (matrices * pace));
    const int64_t step =
        std::min(std::max(in_time, scheduler.cost.min_prompt_tokens), scheduler.max_step_tokens);
    prefill += experts *
               mlps.seconds_for_flop(std::clamp<int64_t>(step / spec.tokens_per_expert_use, 1, kPrefillRows));
  }
  return {.prefill = prefill + bounded * attention.prefill,
          .prefill_per_key = spec.flops_per_key * attention.prefill,
          .decode = (matrices + head) * mlps.seconds_for_flop(1) + bounded * attention.decode,
          .decode_per_key = spec.flops_per_key * attention.decode};
}

}  // namespace farspan
