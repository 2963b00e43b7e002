#include "models/layers.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"

namespace farspan {
namespace {

// Whole tiles of quantised weights keep to the fast kernels, if there are enough to go round.
Interval inner_shard(const Sharding& sharding, const Weight& down) {
  int64_t unit = down.blocks ? block_info(*down.blocks).columns : down.scales ? kE4m3Tile : 16;
  while (unit > 2 && unit * sharding.ranks > down.inputs()) unit /= 2;
  return sharding.of(down.inputs(), unit);
}

struct MlpLayers {
  static MlpLayers load(Weights& weights, const std::string& name, const MlpShape& shape) {
    return {weights.linear(name + ".gate_proj", {shape.inner, shape.width}, shape.biased),
            weights.linear(name + ".up_proj", {shape.inner, shape.width}, shape.biased),
            weights.linear(name + ".down_proj", {shape.width, shape.inner}, shape.biased), shape.limit};
  }
  GatedMlp prepare(Weights& weights, const RmsNorm& norm, Use use) const {
    return {weights.matrix({gate, up}, norm.reader(use)), weights.matrix({down}, {.use = use}), limit};
  }

  Linear gate;
  Linear up;
  Linear down;
  float limit;
};

// Loads this rank's shard of an MLP's inner width, if it has any.
std::optional<GatedMlp> load_mlp(Weights& weights, const std::string& name, const MlpShape& shape,
                                 const RmsNorm& norm) {
  const MlpLayers whole = MlpLayers::load(weights, name, shape);
  const Interval own = inner_shard(weights.sharding(), whole.down.weight);
  if (own.size() == 0) return std::nullopt;
  return MlpLayers{weights.rows(whole.gate, own), weights.rows(whole.up, own),
                   weights.columns(whole.down, own), shape.limit}
      .prepare(weights, norm, Use::always);
}

// Loads this rank's experts, each whole. They are stored one by one as NAME.0 and so on, or stacked as
// NAME.gate_up_proj and NAME.down_proj.
std::vector<GatedMlp> load_experts(Weights& weights, const std::string& name, int64_t count,
                                   const MlpShape& shape, const RmsNorm& norm) {
  const Interval own = weights.sharding().of(count);
  std::vector<GatedMlp> experts;
  if (!weights.contains(name + ".gate_up_proj") && !weights.contains(name + ".down_proj")) {
    for (int64_t expert = own.begin; expert < own.end; ++expert) {
      // NOLINTNEXTLINE(performance-inefficient-vector-operation): the count is not checked yet
      experts.push_back(
          MlpLayers::load(weights, text("{}.{}", name, expert), shape).prepare(weights, norm, Use::seldom));
    }
    return experts;
  }
  const std::vector<Weight> gate_up =
      weights.stack(name + ".gate_up_proj", {count, 2 * shape.inner, shape.width}, own);
  const std::vector<Weight> down = weights.stack(name + ".down_proj", {count, shape.width, shape.inner}, own);
  experts.reserve(own.size());
  for (int64_t expert = 0; expert < own.size(); ++expert) {
    experts.push_back({weights.matrix({Linear{gate_up[expert]}}, norm.reader(Use::seldom)),
                       weights.matrix({Linear{down[expert]}}, {.use = Use::seldom}), shape.limit});
  }
  return experts;
}

}  // namespace

RmsNorm RmsNorm::load(Weights& weights, const std::string& name, int64_t width, float eps) {
  return {weights.vector(name + ".weight", {width}), eps};
}

Vector for_each_head(const Vector& values, int64_t heads) {
  Vector repeated;
  for (int64_t head = 0; head < heads; ++head) repeated.insert(repeated.end(), values.begin(), values.end());
  return repeated;
}

RmsNorm RmsNorm::load(const DecoderConfig& c, Weights& weights, const std::string& name, int64_t width) {
  RmsNorm norm = load(weights, name, width, c.eps);
  for (float& weight : norm.weight) weight = c.norm_offset != 0 ? weight + c.norm_offset : weight;
  return norm;
}

FeedForward::FeedForward(const DecoderConfig& c, Weights& weights, const std::string& layer, MlpKind kind)
    : routing_(c.router), norm_(RmsNorm::load(c, weights, layer + ".post_attention_layernorm", c.width)) {
  const std::string name = layer + ".mlp";
  if (kind == MlpKind::dense) {
    mlp_ = load_mlp(weights, name, c.mlp, norm_);
    return;
  }
  Linears gates{weights.plain_linear(name + ".gate", {c.experts, c.width})};
  if (c.gates_shared_expert)
    gates.push_back(weights.plain_linear(name + ".shared_expert_gate", {1, c.width}));
  router_ = weights.matrix(gates, {.exact = true});
  routed_ = c.experts;
  if (kind == MlpKind::by_token) {
    experts_of_token_ = weights.indices(name + ".gate.tid2eid", {c.vocab_size, routing_.top_k}, c.experts);
  } else if (kind == MlpKind::by_biased_score) {
    router_bias_ = weights.vector(name + ".gate.e_score_correction_bias", {c.experts});
    // A NaN here would show in no result: the expert would only be chosen always or never.
    require(std::ranges::none_of(router_bias_, [](float bias) { return std::isnan(bias); }),
            "tensor {}.gate.e_score_correction_bias holds a NaN", name);
  }
  const char* shared = c.gates_shared_expert ? ".shared_expert" : ".shared_experts";
  if (c.shared_expert.inner > 0) mlp_ = load_mlp(weights, name + shared, c.shared_expert, norm_);
  experts_ = load_experts(weights, name + ".experts", c.experts, c.expert, norm_);
  first_expert_ = weights.sharding().of(c.experts).begin;
}

void FeedForward::add_to(const Tensor& sum, const Tensor& x, const Pass& pass) const {
  Ops& ops = pass.ops;
  const auto scope = ops.scope();
  const Tensor normed = norm_(ops, x);
  Routing routing;
  Tensor shared_gate;
  if (router_) {
    const Tensor gates = ops.linear(normed, *router_);
    pass.check_finite(gates);
    const Tensor logits = gates.slice(1, 0, routed_);  // [T, E]
    if (gates.shape[1] > routed_) shared_gate = gates.slice(1, routed_, routed_ + 1);
    const Tensor table = Tensor::dense(experts_of_token_.data(), DType::i32, {std::ssize(experts_of_token_)});
    const Tensor chosen = experts_of_token_.empty()
                              ? ops.choose_experts(logits, view(router_bias_), routing_)
                              : ops.take_rows(table.split_last(routing_.top_k), pass.tokens);
    pass.tap({.name = "experts", .choices = routed_}, chosen);
    routing = ops.routing_weights(logits, chosen, routing_);
    routing.first_expert = first_expert_;
  }
  // A gated shared expert is a mixture of one expert, which every token chooses.
  constexpr RouterOptions kSigmoid{.top_k = 1, .renormalize = false, .affinity = Affinity::sigmoid};
  Routing shared;
  if (mlp_ && shared_gate)
    shared = ops.routing_weights(shared_gate, ops.choose_experts(shared_gate, {}, kSigmoid), kSigmoid);
  ops.add_over_ranks(sum, [&] {
    if (!experts_.empty())
      return ops.add_experts(sum, normed, experts_, routing, mlp_ ? &*mlp_ : nullptr, shared);
    if (shared.experts) return ops.add_experts(sum, normed, {&*mlp_, 1}, shared);
    if (mlp_) ops.add_gated_mlp(sum, normed, *mlp_);
  });
}

void FeedForward::end_layer(const Tensor& x, const Pass& pass) const {
  if (pass.fuses() && mlp_ && !router_ && !pass.ops.has_ranks())
    return pass.ops.add_normed_mlp(x, norm_.fused(), *mlp_, pass.marks());
  add_to(x, x, pass);
  pass.tap({"out"}, x);
  pass.check_finite(x);
}

Vocabulary Vocabulary::load(const DecoderConfig& c, Weights& weights) {
  const std::string embedding_name = "model.embed_tokens.weight";
  const Shape shape{c.vocab_size, c.width};
  // Either table may stand for the other. As in transformers, one that is stored counts even if it is tied.
  const bool has_head = weights.contains("lm_head.weight");
  const bool one_table = c.tied && !(has_head && weights.contains(embedding_name));
  Table embedding = weights.table(one_table && has_head ? "lm_head.weight" : embedding_name, shape);
  Weights& last = weights.of_head();
  RmsNorm norm = RmsNorm::load(c, last, "model.norm", c.width);
  require(weights.sharding().ranks <= c.vocab_size,
          "tensor_parallel_size must be at most the vocabulary's {}", c.vocab_size);
  const Interval own = weights.sharding().of(c.vocab_size);
  auto head = last.matrix({one_table ? Linear{embedding.stored.rows(own.begin, own.end)}
                                     : last.rows(last.plain_linear("lm_head", shape), own)},
                          norm.reader());
  return {std::move(embedding), std::move(norm), std::move(head)};
}

Matrices matrices_by_group(Weights& weights, const Weight& all, const RowGroups& groups,
                           const MatrixOptions& options) {
  Matrices matrices;
  for (int64_t first = 0; first < all.outputs(); first += groups.size) {
    matrices.push_back(weights.matrix({Linear{all.rows(first + groups.begin, first + groups.end)}}, options));
  }
  return matrices;
}

}  // namespace farspan
