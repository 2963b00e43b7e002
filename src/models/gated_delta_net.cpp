#include "models/gated_delta_net.h"

#include "core/error.h"

namespace farspan {
namespace {

// A state is as large as a hundred other taps, so it is shown once in so many tokens.
constexpr int64_t kStateTapTokens = 32;

Vector part_of(const Vector& all, Interval own) { return {all.begin() + own.begin, all.begin() + own.end}; }

}  // namespace

GatedDeltaNet::GatedDeltaNet(const DecoderConfig& c, const DeltaNetShape& shape, Weights& weights,
                             const std::string& layer, std::vector<StateSpec>& states)
    : shape_(shape),
      own_(weights.sharding().of(shape.key_heads)),
      norm_(RmsNorm::load(c, weights, layer + ".input_layernorm", c.width)),
      state_(states.size()) {
  require(shape.key_heads % weights.sharding().ranks == 0,
          "tensor_parallel_size must divide the {} key heads of linear attention, got {}", shape.key_heads,
          weights.sharding().ranks);
  const std::string name = layer + ".linear_attn";
  // Some files of a model with grouped inputs keep only the gates so.
  const bool is_grouped = shape.grouped_inputs && !weights.contains(name + ".in_proj_qkv.weight");
  qkvz_ = weights.matrix(is_grouped ? grouped_inputs(c, weights, name) : separate_inputs(c, weights, name),
                         norm_.reader());
  gates_ = weights.matrix(gate_inputs(c, weights, name), norm_.reader());

  const Vector stored = weights.vector(name + ".conv1d.weight", {shape.channels(), 1, shape.kernel_size});
  for (int64_t j = 0; j < shape.kernel_size; ++j) {
    for (const auto [begin, end] : own_channels()) {
      for (int64_t channel = begin; channel < end; ++channel)
        conv_weights_.push_back(stored[channel * shape.kernel_size + j]);
    }
  }
  const Interval heads = own_ * shape.group();
  a_log_ = part_of(weights.vector(name + ".A_log", {shape.value_heads}), heads);
  dt_bias_ = part_of(weights.vector(name + ".dt_bias", {shape.value_heads}), heads);
  // This norm alone adds nothing to its weights.
  output_norm_ = RmsNorm::load(weights, name + ".norm", shape.value_width, c.eps);
  const Vector sizes = for_each_head(output_norm_.weight, heads.size());
  const Linear output = weights.linear(name + ".out_proj", {c.width, shape.values()});
  output_ =
      weights.matrix({weights.columns(output, heads * shape.value_width)}, {.input_sizes = view(sizes)});

  states.push_back(convolution_state(shape.kernel_size, std::ssize(conv_weights_) / shape.kernel_size));
  states.push_back(delta_state(heads.size(), shape.key_width, shape.value_width));
}

// Returns this rank's queries, keys and values, among the channels of the convolution.
std::vector<Interval> GatedDeltaNet::own_channels() const {
  if (own_.size() == shape_.key_heads) return {{0, shape_.channels()}};
  const auto after = [](int64_t start, Interval own) { return Interval{start + own.begin, start + own.end}; };
  const Interval keys = own_ * shape_.key_width;
  return {keys, after(shape_.keys(), keys),
          after(2 * shape_.keys(), own_ * shape_.group() * shape_.value_width)};
}

Linears GatedDeltaNet::separate_inputs(const DecoderConfig& c, Weights& weights,
                                       const std::string& name) const {
  const Interval heads = own_ * shape_.group();
  const Linears qkv =
      weights.rows(weights.linear(name + ".in_proj_qkv", {shape_.channels(), c.width}), own_channels());
  const Linear z = weights.rows(weights.linear(name + ".in_proj_z", {shape_.values(), c.width}),
                                heads * shape_.value_width);
  return stacked({qkv, {z}});
}

Linears GatedDeltaNet::gate_inputs(const DecoderConfig& c, Weights& weights, const std::string& name) const {
  const Interval heads = own_ * shape_.group();
  if (shape_.grouped_inputs)
    return {weights.rows(weights.plain_linear(name + ".in_proj_ba", {2 * shape_.value_heads, c.width}),
                         heads * 2)};
  const auto gate = [&](const char* module) {
    return weights.rows(weights.plain_linear(name + module, {shape_.value_heads, c.width}), heads);
  };
  return {gate(".in_proj_b"), gate(".in_proj_a")};
}

// Each key head has the rows [q | k | its values | their z].
Linears GatedDeltaNet::grouped_inputs(const DecoderConfig& c, Weights& weights,
                                      const std::string& name) const {
  const int64_t values = shape_.group() * shape_.value_width;
  const int64_t rows = 2 * (shape_.key_width + values);
  std::vector<Interval> ranges;
  int64_t start = 0;
  for (const int64_t size : {shape_.key_width, shape_.key_width, values, values}) {
    for (int64_t head = own_.begin; head < own_.end; ++head)
      ranges.push_back({head * rows + start, head * rows + start + size});
    start += size;
  }
  const Linear qkvz = weights.linear(name + ".in_proj_qkvz", {shape_.key_heads * rows, c.width});
  return weights.rows(qkvz, ranges);
}

void GatedDeltaNet::add_to(const Tensor& x, const Pass& pass) const {
  Ops& ops = pass.ops;
  const auto scope = ops.scope();
  const GatedDelta layer = project(x, pass);
  Tensor out =
      pass.fuses() ? ops.try_gated_delta(layer, pass.states[state_], pass.states[state_ + 1]) : Tensor{};
  if (!out) out = mix(layer, pass);
  ops.add_over_ranks(x, [&] { ops.add_linear(x, out.join_last(), *output_); });
}

GatedDelta GatedDeltaNet::project(const Tensor& x, const Pass& pass) const {
  const auto unfused = [&] {
    const Tensor normed = norm_(pass.ops, x);
    pass.tap({"x_normed"}, normed);
    return std::pair{pass.ops.linear(normed, *qkvz_), pass.ops.linear(normed, *gates_)};
  };
  const auto [qkvz, gates] =
      pass.fuses() ? pass.ops.normed_linears(x, norm_.fused(), *qkvz_, *gates_) : unfused();
  const int64_t group = shape_.group();
  const int64_t channels = own_.size() * (2 * shape_.key_width + group * shape_.value_width);
  const Tensor ba = gates.split_last(shape_.grouped_inputs ? 2 * group : group);
  const int axis = shape_.grouped_inputs ? 2 : 1;
  const int64_t half = ba.shape[axis] / 2;
  return {.x = qkvz.slice(1, 0, channels),
          .taps = view(conv_weights_, channels),
          .b = ba.slice(axis, 0, half),
          .a = ba.slice(axis, half, 2 * half),
          .a_log = view(a_log_),
          .dt_bias = view(dt_bias_),
          .gates = qkvz.slice(1, channels, qkvz.shape[1]).split_last(shape_.value_width),
          .norm = output_norm_.fused()};
}

Tensor GatedDeltaNet::mix(const GatedDelta& layer, const Pass& pass) const {
  Ops& ops = pass.ops;
  const int64_t keys = own_.size() * shape_.key_width;
  const auto parts_of = [&](const Tensor& qkv) {
    return std::array{qkv.slice(1, 0, keys), qkv.slice(1, keys, 2 * keys),
                      qkv.slice(1, 2 * keys, qkv.shape[1])};
  };
  const auto [q_in, k_in, v_in] = parts_of(layer.x);
  pass.tap({"conv_in"}, q_in, k_in, v_in);
  const auto [q, k, v] = parts_of(ops.convolve(layer.x, layer.taps, pass.states[state_]));
  pass.tap({"conv_out"}, q, k, v);

  const auto [betas, log_decays] = ops.delta_gates(layer.b, layer.a, layer.a_log, layer.dt_bias);
  pass.tap({"beta"}, betas);
  pass.tap({"log_decay"}, log_decays);

  const DeltaInputs inputs{q.split_last(shape_.key_width), k.split_last(shape_.key_width),
                           v.split_last(shape_.value_width), betas, log_decays};
  tap_state(pass, inputs);
  const Tensor read = ops.delta_rule(inputs, pass.states[state_ + 1]);  // [T, Hv, Dv]
  pass.tap({"delta_out"}, read);
  pass.tap({"gate"}, layer.gates);
  const Tensor out = output_norm_(ops, read);
  ops.gate(out, layer.gates, Gate::silu);
  pass.tap({"attn_out"}, out.join_last());
  return out;
}

void GatedDeltaNet::tap_state(const Pass& pass, const DeltaInputs& inputs) const {
  const TapPoint point{.name = "state", .ratio = kStateTapTokens, .is_derived = true};
  const std::vector<int32_t> tokens = pass.tapped_tokens(point);
  if (tokens.empty()) return;
  const auto scope = pass.ops.scope();
  pass.tap(point, pass.ops.delta_states(inputs, pass.states[state_ + 1], tokens));
}

}  // namespace farspan
