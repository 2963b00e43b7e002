#include "inspect/replay.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "core/error.h"
#include "core/text.h"
#include "engine/hooks/tap_names.h"
#include "engine/service.h"
#include "formats/numbers.h"
#include "inspect/data_flow.h"
#include "inspect/raw_ownership.h"
#include "inspect/raw_writer.h"
#include "inspect/rounding.h"
#include "inspect/trace_format.h"
#include "inspect/trace_writer.h"
#include "plan/machine.h"

namespace farspan {
namespace {

void round_each_tap(Service& service, DType dtype) {
  const ModelSpec& spec = service.spec();
  std::vector<std::string> taps = match_taps(spec, "*");
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    std::erase(taps, LayerTap{layer, kStateStage}.name());  // ports keep it in float32 too
    taps.push_back(LayerTap{layer, kAnglesTap}.name());
  }
  service.add_hook(taps, [dtype](const Tap& tap) {
    if (tap.value.dtype != DType::f32) return false;
    std::vector<uint16_t> codes(tap.value.shape.elements());
    narrow(tap.value.at<float>(), std::ssize(codes), dtype, codes.data());
    widen(codes.data(), dtype, std::ssize(codes), tap.value.at<float>());
    return true;
  });
}

template <class Writer>
Hook calling(Writer& writer, void (Writer::*method)(const Tap&)) {
  return [&writer, method](const Tap& tap) {
    (writer.*method)(tap);
    return false;
  };
}

// Every glob and every chosen layer must add a tap.
std::vector<std::string> taps_in_layers(const ModelSpec& spec, const std::string& pattern,
                                        const std::vector<int64_t>& layers) {
  std::vector<std::string> taps = match_taps(spec, pattern);
  if (layers.empty()) return taps;
  const auto layer_of = [](const std::string& name) {
    return LayerTap::parse(name).value_or(LayerTap{.layer = -1, .stage = ""}).layer;
  };
  const auto is_left_out = [&](const std::string& name) {
    return std::ranges::count(layers, layer_of(name)) == 0;
  };
  for (const std::string_view glob : split_trimmed(pattern, ","))
    require(!std::ranges::all_of(match_taps(spec, glob), is_left_out),
            "no tap of the chosen layers matches '{}'", glob);
  for (const int64_t layer : layers)
    require(std::ranges::count(taps, layer, layer_of) > 0, "no tap of layer {} matches '{}'", layer, pattern);
  std::erase_if(taps, is_left_out);
  return taps;
}

}  // namespace

ReplayScope::ReplayScope(const std::filesystem::path& folder, const EngineOptions& engine,
                         const ReplayOptions& options) {
  require(options.round.empty() || options.round == "bfloat16" || options.round == "float16",
          "round must be 'bfloat16' or 'float16', got '{}'", options.round);
  const ModelSpec spec = describe_model(Config::load(folder, engine.hf_overrides), nullptr);
  for (const int64_t layer : options.layers)
    require(0 <= layer && layer < spec.layers, "layer must be from 0 to {}, got {}", spec.layers - 1, layer);
  if (options.raw) {
    require(options.layers.size() <= 1, "a raw folder holds one layer, got {}", options.layers.size());
    const auto has = [&](std::string_view stage) {
      return std::ranges::count(spec.taps[0], stage, &TapSpec::name) > 0;
    };
    require(
        !has("gate"),
        "a raw folder cannot hold the gated attention or the linear attention of {}; trace it as safetensors",
        spec.model_type);
    require(has("k_roped"), "a raw folder holds a layer of GQA, which {} has not; trace it as safetensors",
            spec.model_type);
  }
  require_traceable(options.taps);
  vocab_size = spec.vocab_size;
  taps = options.raw
             ? match_taps(spec, RawWriter::pattern_for(options.layers.empty() ? 0 : options.layers[0]))
             : taps_in_layers(spec, options.taps, options.layers);
  if (const std::optional<LayerTap> last = LayerTap::parse(taps.back()))
    layer_range = {.layers = last->layer + 1,
                   .last_feed_forward = last->stage == "experts" || last->stage == "out",
                   .head = false};
}

void check_replay_output(const std::filesystem::path& output, const ReplayOptions& options) {
  if (options.raw) return require_replaceable_folder(output);
  const OutputFile trial(output, safetensors_policy(kTraceFormat));
}

bool replay(const std::filesystem::path& folder, EngineOptions engine, const ReplayOptions& options,
            std::span<const Token> tokens, const std::filesystem::path& output,
            const std::function<void(int64_t)>& on_progress, const Interrupt& interrupt) {
  check_options(engine);
  const int64_t length = std::ssize(tokens);
  require(0 <= options.decode && options.decode <= length,
          "decode must be from 0 to the number of tokens, {}, got {}", length, options.decode);
  const int64_t last_start = std::numeric_limits<int32_t>::max() - length;
  require(0 <= options.start_position && options.start_position <= last_start,
          "start_position must be from 0 to {}, got {}", last_start, options.start_position);
  ReplayScope scope(folder, engine, options);
  // The model may take minutes to load.
  for (const Token token : tokens)
    require(0 <= token && token < scope.vocab_size, "token ids must be from 0 to {}, got {}",
            scope.vocab_size - 1, token);
  check_replay_output(output, options);

  engine.enable_prefix_caching = false;  // these rows are not the whole model's
  std::optional<RawWriter> raw;
  std::optional<TraceWriter> trace;
  const std::unique_ptr<Service> service =
      open_service(folder, engine, {scope.layer_range, options.start_position}, interrupt);
  service->check_tokens(tokens);
  const ModelInfo& info = service->info();
  if (!options.round.empty()) round_each_tap(*service, options.round == "float16" ? DType::f16 : DType::bf16);
  if (options.raw) {
    raw.emplace(output, scope.layer_range.layers - 1, options.start_position);
    scope.taps.push_back(LayerTap{0, kAnglesTap}.name());
    service->add_hook(scope.taps, calling(*raw, &RawWriter::add));
  } else {
    const std::string& own = service->precision();
    const bool own_is_coarsest =
        options.round.empty() || Precision::named(own).unit > Precision::named(options.round).unit;
    trace.emplace(output,
                  TraceFacts(service->spec(), own_is_coarsest ? own : options.round, options.start_position));
    service->add_hook(std::array<std::string, 1>{kFirstTap}, calling(*trace, &TraceWriter::add_tokens));
    service->add_hook(scope.taps, calling(*trace, &TraceWriter::add));
  }

  const int64_t prompt = std::max<int64_t>(length - options.decode, 1);
  int64_t done = 0;
  const auto report = [&](const Update& update) {
    done = done < prompt ? update.prompt_tokens_done : done + 1;
    on_progress(done);
    return true;
  };
  if (service->replay(tokens, prompt, report, interrupt) == FinishReason::cancelled) return false;
  if (raw) {
    const Checkpoint checkpoint(folder);
    checkpoint.read_unchanged(
        [&] { raw->close(Config::load(folder, engine.hf_overrides), checkpoint, info.heads, tokens); });
  }
  if (trace) trace->close();
  return true;
}

}  // namespace farspan
