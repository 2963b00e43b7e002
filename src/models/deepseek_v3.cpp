// T tokens of width D; H heads on this rank. A head's query and key have N channels without RoPE and P with
// it, and its value has V. All heads' keys and values come from one latent of width C, and their queries from
// one of width R.

#include "models/deepseek_v3.h"

#include <cmath>
#include <utility>

#include "core/error.h"
#include "models/head_sharding.h"
#include "models/layers.h"
#include "models/mtp_head.h"

namespace farspan {
namespace {

// The norms within attention do not follow rms_norm_eps.
constexpr float kInnerEps = 1e-6F;
constexpr Coding kFp8By128{DType::e4m3, 128};

// Picks the tokens that a query attends to, with Hi heads of width Di.
class Indexer {
 public:
  Indexer(const DeepSeekV3Config& c, const IndexerShape& shape, Weights& weights, const std::string& name,
          const RmsNorm& query_input, std::vector<TrackSpec>& tracks)
      : c_(c), shape_(shape), track_(tracks.size()) {
    const Linear queries = weights.linear(name + ".wq_b", {shape.heads * shape.width, c.query_rank});
    key_ = weights.matrix({weights.linear(name + ".wk", {shape.width, c.width})});
    head_weights_ = weights.matrix({weights.plain_linear(name + ".weights_proj", {shape.heads, c.width})});
    norm_weight_ = weights.vector(name + ".k_norm.weight", {shape.width});
    norm_bias_ = weights.vector(name + ".k_norm.bias", {shape.width});
    Vector key_sizes(shape.width);
    for (int64_t i = 0; i < shape.width; ++i) key_sizes[i] = std::hypot(norm_weight_[i], norm_bias_[i]);
    balance_ = index_key_balance(weights, std::move(key_sizes), queries, query_input.weight,
                                 {.width = shape.width, .count = c.rope_width});
    queries_ = weights.matrix({queries}, query_input.reader());
    tracks.push_back({.key_width = shape.width,
                      .key_balance = view(balance_, shape.width),
                      .name = "index keys",
                      .coding = kFp8By128});
  }

  // x [T, D], r [T, R] -> i32 [T, top_k]
  Tensor operator()(const Pass& pass, const Tensor& x, const Tensor& r, const Tensor& angles) const {
    Ops& ops = pass.ops;
    const Tensor q = ops.linear(r, *queries_).split_last(shape_.width);  // [T, Hi, Di]
    ops.rope(q.slice(2, 0, c_.rope_width), angles, Rotation::half_split);
    const Tensor k = keys_of(ops, x, angles);
    return choose_keys(pass, pass.tracks[track_], q, k, ops.linear(x, *head_weights_), shape_.top_k);
  }

  void append(const Pass& pass, const Tensor& x, const Tensor& angles) const {
    append_index_keys(pass, pass.tracks[track_], keys_of(pass.ops, x, angles));
  }

 private:
  // x [T, D] -> [T, Di]
  Tensor keys_of(Ops& ops, const Tensor& x, const Tensor& angles) const {
    const Tensor k = ops.layer_norm(ops.linear(x, *key_), view(norm_weight_), view(norm_bias_), kInnerEps);
    ops.rope(k.slice(1, 0, c_.rope_width), angles, Rotation::half_split);
    return k;
  }

  const DeepSeekV3Config& c_;
  IndexerShape shape_;
  std::unique_ptr<Matrix> queries_;
  std::unique_ptr<Matrix> key_;
  std::unique_ptr<Matrix> head_weights_;
  Vector norm_weight_;
  Vector norm_bias_;
  Vector balance_;
  size_t track_;
};

// The matrices that make this rank's keys and values from the latent. Both are in kv_b_proj [H * (N + V), C].
// A checkpoint may instead have them absorbed, as k_b_proj [H * C, N] and v_b_proj [H * V, C].
struct LatentReaders {
  static LatentReaders load(const DeepSeekV3Config& c, Weights& weights, const std::string& name,
                            Interval heads) {
    const auto own_rows = [&](const char* module, int64_t per_head, int64_t inputs) {
      return weights.rows(weights.linear(name + module, {c.heads * per_head, inputs}), heads * per_head)
          .weight;
    };
    if (!weights.contains(name + ".kv_b_proj.weight") && weights.contains(name + ".k_b_proj.weight")) {
      return {own_rows(".k_b_proj", c.latent_width, c.nope_width),
              {.size = c.latent_width},
              own_rows(".v_b_proj", c.value_width, c.latent_width),
              {.size = c.value_width},
              false};
    }
    const int64_t per_head = c.nope_width + c.value_width;
    const Weight both = own_rows(".kv_b_proj", per_head, c.latent_width);
    return {
        both, {.size = per_head, .end = c.nope_width}, both, {.size = per_head, .begin = c.nope_width}, true};
  }

  Weight keys;
  RowGroups key_rows;
  Weight values;
  RowGroups value_rows;
  bool is_whole;
};

// Multi-head latent attention, absorbed: a head's key is U c and its value V c, so U goes to the query's side
// and V to the output's, and all heads attend to c itself.
class LatentAttention {
 public:
  LatentAttention(const DeepSeekV3Config& c, Weights& weights, const std::string& layer,
                  std::vector<TrackSpec>& tracks)
      : c_(c),
        norm_(RmsNorm::load(weights, layer + ".input_layernorm", c.width, c.eps)),
        track_(tracks.size()) {
    const std::string name = layer + ".self_attn";
    const Interval own = HeadSharding::of(weights.sharding(), c.heads).queries;
    const int64_t query_width = c.nope_width + c.rope_width;
    const int64_t queries = c.heads * query_width;
    const int64_t row = c.latent_width + c.rope_width;
    const Linear kv_a = weights.linear(name + ".kv_a_proj_with_mqa", {row, c.width}, c.biased);
    const Linear q_a =
        c.query_rank > 0
            ? weights.linear(name + ".q_a_proj", {c.query_rank, c.width}, c.biased)
            : weights.rows(weights.linear(name + ".q_proj", {queries, c.width}), own * query_width);
    Linear q_b = q_a;
    if (c.query_rank > 0) {
      q_norm_ = RmsNorm::load(weights, name + ".q_a_layernorm", c.query_rank, kInnerEps);
      q_b = weights.rows(weights.linear(name + ".q_b_proj", {queries, c.query_rank}), own * query_width);
    }
    latent_norm_ = RmsNorm::load(weights, name + ".kv_a_layernorm", c.latent_width, kInnerEps);
    const LatentReaders kv_b = LatentReaders::load(c, weights, name, own);
    balance_ = row_balance(weights, kv_a, q_b, kv_b.values);
    down_ = weights.matrix({kv_a, q_a}, norm_.reader());
    if (c.query_rank > 0) q_up_ = weights.matrix({q_b}, q_norm_.reader());
    key_up_ = matrices_by_group(weights, kv_b.keys, kv_b.key_rows, {.transposed = kv_b.is_whole});
    value_up_ = matrices_by_group(weights, kv_b.values, kv_b.value_rows);
    const Linear o = weights.linear(name + ".o_proj", {c.width, c.heads * c.value_width}, c.biased);
    output_ = weights.matrix({weights.columns(o, own * c.value_width)});

    tracks.push_back({.key_width = row,
                      .value_width = c.latent_width,
                      .key_balance = view(balance_, row),
                      .value_balance = view(balance_, row).slice(1, 0, c.latent_width),
                      .name = "latent",
                      .value_in_key = true,
                      .top_k = c.indexer ? c.indexer->top_k : 0,
                      .coding = kFp8By128,
                      .uncoded_width = c.rope_width});
    if (c.indexer) indexer_.emplace(c, *c.indexer, weights, name + ".indexer", q_norm_, tracks);
  }

  // x [T, D] += W_o V softmax(scale * (U' qn . c + qp . kp)) c
  void add_to(const Tensor& x, const Pass& pass, const Tensor& angles) const {
    Ops& ops = pass.ops;
    const auto scope = ops.scope();
    const int64_t row = c_.latent_width + c_.rope_width;
    const int64_t head_width = c_.nope_width + c_.rope_width;
    const Tensor normed = norm_(ops, x);
    pass.tap({"x_normed"}, normed);
    const Tensor down = ops.linear(normed, *down_);  // [T, C + P + R]

    Tensor r = down.slice(1, row, down.shape[1]);
    if (q_up_) r = q_norm_(ops, r);
    const Tensor q = (q_up_ ? ops.linear(r, *q_up_) : r).split_last(head_width);  // [T, H, N + P]
    const Tensor qp = q.slice(2, c_.nope_width, head_width);
    pass.tap({"q_normed"}, q);
    ops.rope(qp, angles, c_.rotation);
    pass.tap({"q_roped"}, q);

    append_latent(down, pass, angles);
    const TrackHandle& cache = pass.tracks[track_];
    const Tensor chosen = indexer_ ? (*indexer_)(pass, normed, r, angles) : Tensor{};
    const Tensor absorbed =
        ops.concat(ops.linear(q.slice(2, 0, c_.nope_width), key_up_), qp);  // [T, H, C + P]
    const auto scale = static_cast<float>(c_.rope.softmax_scale_factor / std::sqrt(head_width));
    const Tensor out =
        ops.linear(cache.attention(absorbed, scale, chosen), value_up_).join_last();  // [T, H * V]
    pass.tap({"attn_out"}, out);
    ops.add_over_ranks(x, [&] { ops.add_linear(x, out, *output_); });
  }

  // Only appends the cached rows of x.
  void append(const Tensor& x, const Pass& pass, const Tensor& angles) const {
    const Tensor normed = norm_(pass.ops, x);
    append_latent(pass.ops.linear(normed, *down_), pass, angles);
    if (indexer_) indexer_->append(pass, normed, angles);
  }

 private:
  void append_latent(const Tensor& down, const Pass& pass, const Tensor& angles) const {
    Ops& ops = pass.ops;
    const Tensor kp = down.slice(1, c_.latent_width, c_.latent_width + c_.rope_width);
    ops.rope(kp, angles, c_.rotation);
    const Tensor latent = ops.concat(latent_norm_(ops, down.slice(1, 0, c_.latent_width)), kp);  // [T, C + P]
    pass.tap({"latent"}, latent);
    pass.check_finite(latent);
    pass.tracks[track_].append(latent);
  }

  // Returns the balance of a cached row [C + P]. The latent is read by kv_b, and the key's RoPE channels by
  // the queries'.
  Vector row_balance(const Weights& weights, const Linear& kv_a, const Linear& q_b,
                     const Weight& kv_b) const {
    const auto rope_sizes = [&](const Linears& rows, const RmsNorm& input) {
      return sizes_by_pair(weights.output_sizes(rows, input.weight),
                           {.width = c_.rope_width, .rotation = c_.rotation});
    };
    const int64_t head_width = c_.nope_width + c_.rope_width;
    Linears queries;
    for (int64_t end = head_width; end <= q_b.weight.outputs() && std::ssize(queries) < kSampledHeads;
         end += head_width)
      queries.push_back(q_b.rows(end - c_.rope_width, end));
    Vector balance = cache_balance(latent_norm_.weight, weights.input_weight_sizes(kv_b), c_.latent_width);
    const Vector of_rope =
        cache_balance(rope_sizes({kv_a.rows(c_.latent_width, kv_a.weight.outputs())}, norm_),
                      rope_sizes(queries, c_.query_rank > 0 ? q_norm_ : norm_), c_.rope_width);
    balance.insert(balance.end(), of_rope.begin(), of_rope.end());
    return balance;
  }

  const DeepSeekV3Config& c_;
  RmsNorm norm_;
  RmsNorm q_norm_;
  RmsNorm latent_norm_;
  Vector balance_;
  std::unique_ptr<Matrix> down_;
  std::unique_ptr<Matrix> q_up_;
  Matrices key_up_;    // U' by head
  Matrices value_up_;  // V by head
  std::unique_ptr<Matrix> output_;
  std::optional<Indexer> indexer_;
  size_t track_;
};

class DeepSeekV3 final : public Model {
 public:
  DeepSeekV3(DeepSeekV3Config config, Weights& weights) : c_(std::move(config)) {
    std::vector<TrackSpec> tracks;
    for (int64_t index = 0; index < c_.layers; ++index) {
      const std::string name = text("model.layers.{}", index);
      layers_.push_back({LatentAttention(c_, weights, name, tracks),
                         FeedForward(c_, weights.of_feed_forward(index), name, c_.mlp_kind(index))});
    }
    vocabulary_ = Vocabulary::load(c_, weights);
    rope_ = {c_.rope.frequencies(c_.rope_width), c_.rope.scale};
    spec_ = c_.spec();
    spec_.tracks = std::move(tracks);
    if (weights.layer_range().draft_head) load_draft_head(weights);
    spec_.weights = weights.sizes();
  }

  const ModelSpec& spec() const override { return spec_; }

  Tensor forward(Pass& pass) const override {
    const Tensor x = vocabulary_.embed(pass.ops, pass.tokens);  // [T, D]
    const Tensor angles = rope_.angles(pass);                   // [T, 2, P / 2]
    for (int64_t index = 0; index < c_.layers; ++index) {
      pass.enter(index);
      pass.tap({"x_input"}, x);
      layers_[index].attention.add_to(x, pass, angles);
      pass.tap({"final_out"}, x);
      layers_[index].feed_forward.end_layer(x, pass);
    }
    return x;
  }

  Tensor logits(Ops& ops, const Tensor& state) const override { return vocabulary_.logits(ops, state); }
  const DraftHead* draft_head() const override { return draft_head_.get(); }

 private:
  struct Layer {
    LatentAttention attention;
    FeedForward feed_forward;
  };

  // It is stored as one more layer.
  void load_draft_head(Weights& weights) {
    const std::string layer = text("model.layers.{}", c_.layers);
    MtpInput input(c_, weights, {layer + ".enorm", layer + ".hnorm", layer + ".eh_proj"});
    c_.add_draft_head(spec_, MlpKind::by_biased_score, c_.attention_cost());
    LatentAttention attention(c_, weights, layer, spec_.tracks);
    FeedForward feed_forward(c_, weights.of_feed_forward(c_.layers), layer, MlpKind::by_biased_score);
    draft_head_ = std::make_unique<MtpHead<LatentAttention>>(
        vocabulary_, rope_, std::move(input), std::move(attention), std::move(feed_forward),
        RmsNorm::load(c_, weights, layer + ".shared_head.norm", c_.width));
  }

  DeepSeekV3Config c_;
  std::vector<Layer> layers_;
  Vocabulary vocabulary_;
  RopeTable rope_;
  std::unique_ptr<DraftHead> draft_head_;
  ModelSpec spec_;
};

}  // namespace

std::unique_ptr<Model> load_deepseek_v3(DeepSeekV3Config config, Weights& weights) {
  return std::make_unique<DeepSeekV3>(std::move(config), weights);
}

}  // namespace farspan
