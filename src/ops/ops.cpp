#include "ops/ops.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "core/dtype.h"
#include "core/error.h"

namespace farspan {
namespace {

constexpr int64_t kAny = -1;

// Shapes come from model code, so a mismatch is a fault in a model file or a config that it let through.
void expect(std::string_view name, const Tensor& tensor, const Shape& shape, DType dtype = DType::f32) {
  bool fits = tensor.rank() == shape.rank() && tensor.dtype == dtype;
  for (int axis = 0; fits && axis < shape.rank(); ++axis) {
    fits = shape[axis] == kAny || shape[axis] == tensor.shape[axis];
  }
  if (!fits) {
    refuse("{}: expected {} {}, got {} {}", name, name_of(dtype), shape.str(), name_of(tensor.dtype),
           tensor.shape.str());
  }
  require(tensor.strides[-1] == 1, "{}: the last axis must be contiguous", name);
}

// [T, D] -> [T, 1, D]
Tensor by_head(const Tensor& x) { return x.rank() == 2 ? x.split_last(x.shape[1]) : x; }

void expect_mlp(const Tensor& sum, const Tensor& x, const GatedMlp& mlp) {
  expect("mlp input", x, {kAny, mlp.gate_up->inputs});
  expect("mlp sum", sum, {x.shape[0], mlp.down->outputs});
  require(mlp.gate_up->outputs == 2 * mlp.down->inputs, "mlp: gate and up give {} values, down takes {}",
          mlp.gate_up->outputs, mlp.down->inputs);
}

void expect_mixture(const Tensor& sum, const Tensor& x, const Mixture& mixture) {
  require(!mixture.experts.empty(), "experts: there are none");
  expect_mlp(sum, x, mixture.experts[0]);
  if (!mixture.routing.experts) return;
  expect("routed experts", mixture.routing.experts, {x.shape[0], kAny}, DType::i32);
  expect("routing weights", mixture.routing.weights, mixture.routing.experts.shape);
}

Shape attended_shape(const Tensor& queries, const Source& source) {
  const TrackSpec spec = spec_of(source.pages);
  expect("queries", queries, {kAny, kAny, spec.key_width});
  require(queries.shape[1] % spec.heads == 0, "attend: {} query heads do not divide among {} KV heads",
          queries.shape[1], spec.heads);
  if (source.indices) {
    expect("key indices", source.indices, {queries.shape[0], kAny}, DType::i32);
    require(std::holds_alternative<RowPages>(source.pages), "attend: packed pages cannot be read by index");
  } else {
    expect("key ranges", source.ranges, {queries.shape[0], 2}, DType::i32);
  }
  return {queries.shape[0], queries.shape[1], spec.value_width};
}

void expect_rows(const Pages& pages, const Tensor& rows, const Tensor& keys, const Tensor& values) {
  const TrackSpec spec = spec_of(pages);
  expect("cache rows", rows, {kAny}, DType::i32);
  expect("keys", keys, {rows.shape[0], spec.heads, spec.key_width});
  if (values) expect("values", values, {rows.shape[0], spec.heads, spec.value_width});
}

}  // namespace

Tensor Ops::integers(std::span<const int32_t> values, const Shape& shape) {
  FARSPAN_INVARIANT(shape.elements() == std::ssize(values));
  const Tensor out = arena_.tensor(shape, DType::i32);
  device_ != nullptr ? device_->upload(out.data, values.data(), out.bytes())
                     : void(std::ranges::copy(values, out.at<int32_t>()));
  return out;
}

Tensor Ops::take_rows(const Weight& table, const Tensor& ids) {
  if (table.is_plain()) return rows_of(constant(table.codes), ids);
  FARSPAN_INVARIANT(device_ == nullptr || table.blocks);
  expect("take_rows ids", ids, {kAny}, DType::i32);
  const Tensor out = arena_.tensor({ids.shape[0], table.inputs()});
  backend_.take_rows(table, ids, out);
  return out;
}

Tensor Ops::rows_of(const Tensor& x, const Tensor& ids) {
  const DType dtype = x.dtype == DType::i32 ? DType::i32 : DType::f32;
  expect("take_rows table", x, {kAny, kAny}, is_float(x.dtype) ? x.dtype : dtype);
  expect("take_rows ids", ids, {kAny}, DType::i32);
  const Tensor out = arena_.tensor({ids.shape[0], x.shape[1]}, dtype);
  backend_.take_rows(x, ids, out);
  return out;
}

Tensor Ops::repeat(const Tensor& x, int64_t count) {
  expect("repeat input", x, {kAny, kAny});
  const Tensor out = arena_.tensor({x.shape[0], count, x.shape[1]});
  backend_.convert({x.data, x.dtype, out.shape, {x.strides[0], 0, 1}}, out);
  return out;
}

Tensor Ops::concat(const Tensor& first, const Tensor& second) {
  expect("concat input", by_head(first), {kAny, kAny, kAny});
  expect("concat input", by_head(second), {first.shape[0], by_head(first).shape[1], kAny});
  Shape shape = first.shape;
  shape[-1] += second.shape[-1];
  const Tensor out = arena_.tensor(shape);
  backend_.convert(by_head(first), by_head(out).slice(2, 0, first.shape[-1]));
  backend_.convert(by_head(second), by_head(out).slice(2, first.shape[-1], shape[-1]));
  return out;
}

Tensor Ops::rms_norm(const Tensor& x, const Tensor& weight, float eps) {
  expect("rms_norm input", by_head(x), {kAny, kAny, kAny});
  if (weight) expect("rms_norm weight", weight, {x.shape[-1]});
  const Tensor out = arena_.tensor(x.shape);
  backend_.rms_norm(by_head(x), constant(weight), eps, by_head(out));
  return out;
}

Tensor Ops::layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps) {
  expect("layer_norm input", x, {kAny, kAny});
  expect("layer_norm weight", weight, {x.shape[1]});
  expect("layer_norm bias", bias, weight.shape);
  const Tensor out = arena_.tensor(x.shape);
  backend_.layer_norm(x, constant(weight), constant(bias), eps, out);
  return out;
}

Tensor Ops::linear(const Tensor& x, const Matrix& matrix) {
  expect("linear input", x, {kAny, matrix.inputs});
  const Tensor out = arena_.tensor({x.shape[0], matrix.outputs});
  backend_.linear(by_head(x), std::array{&matrix}, by_head(out), Write::replace);
  return out;
}

Tensor Ops::linear(const Tensor& x, std::span<const std::unique_ptr<Matrix>> by_group) {
  expect("grouped linear input", x, {kAny, std::ssize(by_group), by_group[0]->inputs});
  const Tensor out = arena_.tensor({x.shape[0], x.shape[1], by_group[0]->outputs});
  matrices_.clear();
  for (const std::unique_ptr<Matrix>& matrix : by_group) matrices_.push_back(matrix.get());
  backend_.linear(x, matrices_, out, Write::replace);
  return out;
}

Tensor Ops::partial_linear(const Tensor& x, const Matrix& matrix, std::span<const Interval> wanted) {
  expect("linear input", x, {kAny, matrix.inputs});
  const Tensor out = arena_.tensor({x.shape[0], matrix.outputs});
  if (!wanted.empty()) backend_.partial_linear(by_head(x), &matrix, wanted, by_head(out));
  return out;
}

void Ops::add_linear(const Tensor& sum, const Tensor& x, const Matrix& matrix) {
  expect("linear input", x, {kAny, matrix.inputs});
  expect("linear sum", sum, {x.shape[0], matrix.outputs});
  backend_.linear(by_head(x), std::array{&matrix}, by_head(sum), Write::add);
}

Tensor Ops::rope_angles(const Tensor& positions, const Tensor& frequencies, float scale) {
  expect("rope positions", positions, {kAny}, DType::i32);
  expect("rope frequencies", frequencies, {kAny});
  const Tensor out = arena_.tensor({positions.shape[0], 2, frequencies.shape[0]});
  backend_.rope_angles(positions, constant(frequencies), scale, out);
  return out;
}

void Ops::rope(const Tensor& x, const Tensor& angles, Rotation rotation) {
  expect("rope angles", angles, {kAny, 2, kAny});
  expect("rope input", by_head(x), {angles.shape[0], kAny, 2 * angles.shape[2]});
  backend_.rope(by_head(x), angles, rotation);
}

void Ops::hadamard(const Tensor& x) {
  expect("hadamard input", by_head(x), {kAny, kAny, kAny});
  backend_.hadamard(by_head(x));
}

void Ops::round_as(const Tensor& x, const Coding& coding) {
  expect("round_as input", by_head(x), {kAny, kAny, kAny});
  backend_.round_as(by_head(x), coding);
}

void Ops::mark_non_finite(const Tensor& x, int32_t mark, const Tensor& marks) {
  expect("marks", marks, {kAny}, DType::i32);
  expect("marked rows", by_head(x), {marks.shape[0], kAny, kAny});
  backend_.mark_non_finite(by_head(x), mark, marks);
}

Tensor Ops::zeros(const Shape& shape) {
  const Tensor out = arena_.tensor(shape);
  clear(out);
  return out;
}

void Ops::clear(const Tensor& x) {
  device_ != nullptr ? device_->zero(x.data, x.bytes())
                     : void(std::fill_n(x.at<float>(), x.shape.elements(), 0.0F));
}

void Ops::add_over_ranks(const Tensor& sum, FunctionRef<void()> add) {
  if (exchange_ != nullptr && exchange_->sharding().rank > 0) clear(sum);
  add();
  sum_over_ranks(sum);
}

void Ops::sum_over_ranks(const Tensor& x) {
  if (exchange_ == nullptr) return;
  expect("sum over ranks", x, {kAny, kAny});
  FARSPAN_INVARIANT(x.is_dense());
  const auto [rank, ranks] = exchange_->sharding();
  const Arena::Scope scope(arena_);
  const bool by_slices = sums_by_slices(x.shape[0], x.shape[1], ranks);
  const Tensor parts = arena_.tensor({ranks, x.shape[0], x.shape[1] / (by_slices ? ranks : 1)});
  const int64_t count = parts.strides[0];
  if (!by_slices) {
    exchange_->all_gather(x.at<float>(), parts.at<float>(), count);
    return add_up(parts, x);
  }
  const Tensor own = Tensor::dense(x.data, DType::f32, parts.shape)[rank];
  exchange_->all_to_all(x.at<float>(), parts.at<float>(), count);
  add_up(parts, own);
  exchange_->all_gather(own.at<float>(), x.at<float>(), count);
}

// [n, T, D] -> [T, D], as a mixture of streams whose weights are all 1.
void Ops::add_up(const Tensor& parts, const Tensor& sum) {
  static constexpr std::array<float, 8> kOnes{1, 1, 1, 1, 1, 1, 1, 1};
  const Tensor ones = constant(Tensor::dense(kOnes.data(), DType::f32, {std::ssize(kOnes)}));
  for (int64_t first = 0; first < parts.shape[0]; first += std::ssize(kOnes)) {
    const int64_t n = std::min(std::ssize(kOnes), parts.shape[0] - first);
    backend_.mix({ones.data, DType::f32, {sum.shape[0], 1, n}, {0, 0, 1}},
                 {parts.address(first),
                  DType::f32,
                  {sum.shape[0], n, sum.shape[1]},
                  {parts.strides[1], parts.strides[0], 1}},
                 by_head(sum), first == 0 ? Write::replace : Write::add);
  }
}

void Ops::add_gated_mlp(const Tensor& sum, const Tensor& x, const GatedMlp& mlp) {
  expect_mlp(sum, x, mlp);
  backend_.gated_mlp(x, mlp, sum);
}

Tensor Ops::choose_experts(const Tensor& logits, const Tensor& bias, const RouterOptions& options) {
  expect("router logits", logits, {kAny, kAny});
  if (bias) expect("router bias", bias, {logits.shape[1]});
  require(options.top_k >= 1 && options.top_k <= logits.shape[1], "cannot choose {} of {} experts",
          options.top_k, logits.shape[1]);
  const Tensor chosen = arena_.tensor({logits.shape[0], options.top_k}, DType::i32);
  backend_.choose_experts(logits, constant(bias), options, chosen);
  return chosen;
}

Routing Ops::routing_weights(const Tensor& logits, const Tensor& chosen, const RouterOptions& options) {
  expect("router logits", logits, {kAny, kAny});
  expect("chosen experts", chosen, {logits.shape[0], options.top_k}, DType::i32);
  const Routing routing{chosen, arena_.tensor(chosen.shape)};
  backend_.routing_weights(logits, options, routing);
  return routing;
}

void Ops::add_experts(const Tensor& sum, const Tensor& x, std::span<const GatedMlp> experts,
                      const Routing& routing, const GatedMlp* shared, const Routing& shared_routing) {
  expect_mixture(sum, x, {experts, routing});
  const std::span own(shared, shared != nullptr ? 1 : 0);
  if (shared != nullptr) expect_mixture(sum, x, {own, shared_routing});
  const bool is_in_ram = experts[0].down->host != nullptr;
  if (shared != nullptr && !is_in_ram && fused_ != nullptr &&
      fused_->try_mixtures(x, std::array{Mixture{experts, routing}, Mixture{own, shared_routing}}, sum))
    return;
  const auto add_ungated = [&] {
    if (shared != nullptr && !shared_routing.experts) backend_.gated_mlp(x, *shared, sum);
  };
  if (is_in_ram) {
    host_experts_.add(sum, x, experts, routing, add_ungated);
  } else {
    backend_.experts(x, experts, routing, sum);
    add_ungated();
  }
  if (shared_routing.experts) backend_.experts(x, own, shared_routing, sum);
}

Tensor Ops::stream_weights(const Tensor& y, const Tensor& base, const Tensor& scales,
                           const StreamOptions& options) {
  const int64_t n = options.streams;
  expect("stream scales", scales, {kAny});
  expect("stream bases", base, {scales.shape[0] == 1 ? n : n * (n + 2)});
  expect("stream logits", y, {kAny, base.shape[0]});
  const Tensor out = arena_.tensor(y.shape);
  backend_.stream_weights(y, constant(base), constant(scales), options, out);
  return out;
}

Tensor Ops::read_streams(const Tensor& weights, const Tensor& streams) {
  expect("streams", streams, {kAny, kAny, kAny});
  expect("stream weights", weights, {streams.shape[0], streams.shape[1]});
  const Tensor out = arena_.tensor({streams.shape[0], streams.shape[2]});
  backend_.mix(by_head(weights), streams, by_head(out), Write::replace);
  return out;
}

void Ops::write_streams(const Tensor& streams, const Tensor& carried, const Tensor& weights,
                        const Tensor& x) {
  expect("streams", streams, {kAny, kAny, kAny});
  expect("carried weights", carried, {streams.shape[0], streams.shape[1], streams.shape[1]});
  expect("stream weights", weights, {streams.shape[0], streams.shape[1]});
  expect("stream input", x, {streams.shape[0], streams.shape[2]});
  backend_.mix(carried, streams, streams, Write::replace);
  backend_.mix(weights.split_last(1), by_head(x), streams, Write::add);
}

Tensor Ops::pool(const Tensor& fresh, const Source& earlier, const Tensor& biases, int64_t width) {
  expect("pool rows", fresh, {kAny, spec_of(earlier.pages).key_width});
  expect("pool biases", biases, {kAny, fresh.shape[1] / 2});
  const Tensor out = arena_.tensor({fresh.shape[0], width});
  backend_.pool(fresh, earlier, constant(biases), out);
  return out;
}

void Ops::write_rows(const Pages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                     const Tensor& values) {
  expect_rows(pages, rows, keys, values);
  backend_.write_rows(pages, sequences, rows, keys, values);
}

Partial Ops::empty_partial(const Shape& shape) {
  const Shape rows{shape[0], shape[1]};
  const Partial partial{arena_.tensor(rows), arena_.tensor(rows), arena_.tensor(shape)};
  backend_.clear(partial);
  return partial;
}

void Ops::attend(const Tensor& queries, const Source& source, float scale, const Partial& partial) {
  expect("partial result", partial.values, attended_shape(queries, source));
  backend_.attend(queries, source, scale, partial);
}

Tensor Ops::finish(const Partial& partial, const Tensor& sink) {
  if (sink) expect("sink", sink, {partial.values.shape[1]});
  backend_.finish(partial, constant(sink), {});
  return partial.values;
}

TopK Ops::empty_top_k(int64_t tokens, int64_t k) {
  const TopK topk{arena_.tensor({tokens, k}), arena_.tensor({tokens, k}, DType::i32)};
  backend_.clear(topk);
  return topk;
}

void Ops::select_top_k(const Tensor& queries, const Tensor& weights, const Source& source, const TopK& topk) {
  expect("index queries", queries, {topk.rows.shape[0], kAny, spec_of(source.pages).key_width});
  expect("index weights", weights, {queries.shape[0], queries.shape[1]});
  expect("key ranges", source.ranges, {queries.shape[0], 2}, DType::i32);
  backend_.select_top_k(queries, weights, source, topk);
}

Tensor Ops::convolve(const Tensor& x, const Tensor& taps, const States& states) {
  expect("convolution input", x, {states.snapshots.shape[0], kAny});
  expect("convolution taps", taps, {kAny, x.shape[1]});
  const Tensor out = arena_.tensor(x.shape);
  backend_.recurrent()->convolve(x, constant(taps), states, out);
  return out;
}

std::pair<Tensor, Tensor> Ops::delta_gates(const Tensor& b, const Tensor& a, const Tensor& a_log,
                                           const Tensor& dt_bias) {
  expect("beta logits", b, {kAny, kAny, kAny});
  expect("decay logits", a, b.shape);
  expect("A_log", a_log, {b.shape[1] * b.shape[2]});
  expect("dt_bias", dt_bias, a_log.shape);
  const Shape shape{b.shape[0], a_log.shape[0]};
  const std::pair gates{arena_.tensor(shape), arena_.tensor(shape)};
  backend_.recurrent()->delta_gates(b, a, constant(a_log), constant(dt_bias), gates.first, gates.second);
  return gates;
}

Tensor Ops::delta_rule(const DeltaInputs& inputs, const States& states) {
  const int64_t tokens = states.snapshots.shape[0];
  expect("delta keys", inputs.keys, {tokens, kAny, kAny});
  expect("delta queries", inputs.queries, inputs.keys.shape);
  expect("delta values", inputs.values, {tokens, kAny, kAny});
  expect("betas", inputs.betas, {tokens, inputs.values.shape[1]});
  expect("decays", inputs.log_decays, inputs.betas.shape);
  const Tensor out = arena_.tensor(inputs.values.shape);
  backend_.recurrent()->delta_rule(inputs, states, out);
  return out;
}

Tensor Ops::delta_states(const DeltaInputs& inputs, const States& states, std::span<const int32_t> tokens) {
  const int64_t heads = inputs.values.shape[1];
  const int64_t rows = inputs.keys.shape[2];
  const int64_t width = inputs.values.shape[2];
  const Tensor out = arena_.tensor({std::ssize(tokens), heads, rows * width});
  const Arena::Scope scope(arena_);
  std::vector<SlotId> snapshots(states.snapshots.shape[0], -1);
  for (size_t i = 0; i < tokens.size(); ++i) snapshots[tokens[i]] = static_cast<SlotId>(i);
  const Tensor strips = arena_.tensor(out.shape).join_last();
  delta_rule(inputs, {states.slots, states.query_starts, states.moves, integers(snapshots), strips});

  const Shape piece{std::ssize(tokens) * heads, rows, kStateColumns};
  for (int64_t column = 0; column < width; column += kStateColumns) {
    backend_.convert({strips.address(0, column * rows), DType::f32, piece, {rows * width, kStateColumns, 1}},
                     {out.address(0, 0, column), DType::f32, piece, {rows * width, width, 1}});
  }
  return out;
}

void Ops::gate(const Tensor& x, const Tensor& gates, Gate kind) {
  expect("gated values", x, {kAny, kAny, kAny});
  expect("gates", gates, x.shape);
  backend_.recurrent()->gate(x, gates, kind);
}

Norm Ops::checked(const Norm& norm, int64_t width) const {
  if (norm.weight) expect("rms_norm weight", norm.weight, {width});
  return {constant(norm.weight), norm.eps};
}

Tensor Ops::normed_linear(const Tensor& x, const Norm& norm, const Matrix& matrix) {
  expect("linear input", x, {kAny, matrix.inputs});
  const Tensor out = arena_.tensor({x.shape[0], matrix.outputs});
  fused_->normed_linear(x, checked(norm, matrix.inputs), matrix, out);
  return out;
}

std::pair<Tensor, Tensor> Ops::normed_linears(const Tensor& x, const Norm& norm, const Matrix& first,
                                              const Matrix& second) {
  expect("linear input", x, {kAny, first.inputs});
  expect("linear input", x, {kAny, second.inputs});
  const std::array projections{Projection{&first, arena_.tensor({x.shape[0], first.outputs})},
                               Projection{&second, arena_.tensor({x.shape[0], second.outputs})}};
  fused_->normed_linears(x, checked(norm, first.inputs), projections);
  return {projections[0].out, projections[1].out};
}

Tensor Ops::try_gated_delta(const GatedDelta& layer, const States& inputs, const States& matrices) {
  expect("convolution input", layer.x, {inputs.snapshots.shape[0], kAny});
  expect("convolution taps", layer.taps, {kAny, layer.x.shape[1]});
  expect("beta logits", layer.b, {layer.x.shape[0], kAny, kAny});
  expect("decay logits", layer.a, layer.b.shape);
  expect("gates", layer.gates, {layer.x.shape[0], layer.b.shape[1] * layer.b.shape[2], kAny});
  GatedDelta on_device = layer;
  for (Tensor* values : {&on_device.taps, &on_device.a_log, &on_device.dt_bias}) *values = constant(*values);
  on_device.norm = checked(layer.norm, layer.gates.shape[2]);
  Arena::Scope attempt(arena_);
  const Tensor out = arena_.tensor(layer.gates.shape);
  if (!fused_->try_gated_delta(on_device, inputs, matrices, out)) return {};
  attempt.keep();
  return out;
}

void Ops::add_normed_mlp(const Tensor& x, const Norm& norm, const GatedMlp& mlp, const Marks& marks) {
  expect_mlp(x, x, mlp);
  expect("marks", marks.marks, {x.shape[0]}, DType::i32);
  fused_->add_normed_mlp(x, checked(norm, x.shape[1]), mlp, marks);
}

void Ops::rotate_and_write(const Heads& heads, const Pages& pages, const Sequences& sequences,
                           const Tensor& rows) {
  expect_rows(pages, rows, heads.keys, heads.values);
  const int64_t width = heads.keys.shape[2];
  expect("queries", heads.queries, {rows.shape[0], kAny, width});
  expect("rope angles", heads.angles, {rows.shape[0], 2, kAny});
  const int64_t rotated = 2 * heads.angles.shape[2];
  FARSPAN_INVARIANT(rotated <= width);
  Heads on_device = heads;
  on_device.query_norm = checked(heads.query_norm, width);
  on_device.key_norm = checked(heads.key_norm, width);
  if (device_ == nullptr || rotated == width)
    return fused_->rotate_and_write(on_device, pages, sequences, rows);
  // A device's fused kernel rotates whole heads only.
  for (const auto& [x, norm] :
       {std::pair{heads.queries, on_device.query_norm}, {heads.keys, on_device.key_norm}}) {
    if (norm.weight) backend_.rms_norm(x, norm.weight, norm.eps, x);
    backend_.rope(x.slice(2, 0, rotated), heads.angles, Rotation::half_split);
  }
  backend_.write_rows(pages, sequences, rows, heads.keys, heads.values);
}

Tensor Ops::attention(const Tensor& queries, const Source& source, float scale) {
  const Tensor out = arena_.tensor(attended_shape(queries, source));
  fused_->attention(queries, source, scale, out);
  return out;
}

}  // namespace farspan
