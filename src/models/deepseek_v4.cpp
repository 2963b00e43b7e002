// T tokens, each n streams of width D. This rank's H heads of width Dh, whose last P channels have RoPE,
// attend to entries that are both key and value. Their queries come from one latent of width R.

#include "models/deepseek_v4.h"

#include <cmath>
#include <optional>
#include <utility>

#include "core/error.h"
#include "models/head_sharding.h"
#include "models/layers.h"
#include "models/mtp_head.h"

namespace farspan {
namespace {

using AttentionKind = DeepSeekV4Config::AttentionKind;

// RoPE is interleaved, on the last P channels. A layer has one table for everything in it.
class LayerRope {
 public:
  LayerRope(const RopeConfig& rope, int64_t width)
      : frequencies_(rope.frequencies(width)), scale_(rope.scale) {}

  Tensor angles(const Pass& pass, const Tensor& positions) const {
    return pass.rope_angles(positions, frequencies_, scale_);
  }
  static void rotate(Ops& ops, const Tensor& x, const Tensor& angles,
                     Rotation rotation = Rotation::interleaved) {
    ops.rope(x.slice(x.rank() - 1, x.shape[-1] - 2 * angles.shape[2], x.shape[-1]), angles, rotation);
  }

 private:
  Vector frequencies_;
  float scale_;
};

RotatedChannels rotated_channels(const DeepSeekV4Config& c, int64_t width) {
  return {width, width - c.rope_width, c.rope_width, Rotation::interleaved};
}

// Makes one entry of each group of `ratio` tokens. If groups overlap, an entry also takes from the group
// before.
class Compressor {
 public:
  Compressor(const DeepSeekV4Config& c, Weights& weights, const std::string& name, const TrackSpec& entries,
             bool overlap, std::vector<TrackSpec>& tracks)
      : ratio_(entries.ratio), width_(entries.key_width), track_(tracks.size()) {
    const int64_t part = overlap ? 2 * width_ : width_;
    projection_ = weights.matrix({weights.plain_linear(name + ".kv_proj", {part, c.width}),
                                  weights.plain_linear(name + ".gate_proj", {part, c.width})});
    position_bias_ = weights.vector(name + ".position_bias", {ratio_, part});
    norm_ = RmsNorm::load(weights, name + ".kv_norm", width_, c.eps);
    tracks.push_back(
        {.key_width = 2 * part, .name = "compressor state", .window = Window::of_groups(ratio_, overlap)});
    tracks.push_back(entries);
  }

  const Vector& entry_sizes() const { return norm_.weight; }
  const TrackHandle& entries(const Pass& pass) const { return pass.tracks[track_ + 1]; }

  // x [T, D] -> [T, width]. Where a token ends a group: RoPE(norm(sum over tokens of softmax(gate + bias) *
  // value)).
  Tensor operator()(const Pass& pass, const Tensor& x, const LayerRope& rope) const {
    Ops& ops = pass.ops;
    const Tensor biases = view(position_bias_).split_last(std::ssize(position_bias_) / ratio_);
    const Tensor state = ops.linear(x, *projection_);
    pass.check_finite(state);
    const Tensor entry = norm_(ops, pass.tracks[track_].pool(state, biases, width_));
    LayerRope::rotate(ops, entry, rope.angles(pass, entries(pass).group_starts()));
    return entry;
  }

 private:
  int64_t ratio_;
  int64_t width_;
  std::unique_ptr<Matrix> projection_;  // values, then gates
  Vector position_bias_;
  RmsNorm norm_;
  size_t track_;
};

// Picks the compressed entries that a query attends to, with Hi heads of width Di and a compressor of its
// own.
class EntryIndexer {
 public:
  EntryIndexer(const DeepSeekV4Config& c, Weights& weights, const std::string& name, int64_t ratio,
               const RmsNorm& query_input, std::vector<TrackSpec>& tracks)
      : shape_(c.indexer),
        keys_(
            c, weights, name,
            {.key_width = shape_.width, .name = "index keys", .ratio = ratio, .coding = {DType::e2m1x2, 32}},
            true, tracks) {
    const Linear queries = weights.linear(name + ".q_b_proj", {shape_.heads * shape_.width, c.query_rank});
    balance_ = index_key_balance(weights, keys_.entry_sizes(), queries, query_input.weight,
                                 rotated_channels(c, shape_.width));
    tracks.back().key_balance = view(balance_, shape_.width);
    queries_ = weights.matrix({queries}, query_input.reader());
    head_weights_ =
        weights.matrix({weights.plain_linear(name + ".scorer.weights_proj", {shape_.heads, c.width})});
  }

  // x [T, D], r [T, R] -> i32 [T, top_k]
  Tensor operator()(const Pass& pass, const Tensor& x, const Tensor& r, const LayerRope& rope,
                    const Tensor& angles) const {
    Ops& ops = pass.ops;
    const Tensor q = ops.linear(r, *queries_).split_last(shape_.width);  // [T, Hi, Di]
    LayerRope::rotate(ops, q, angles);
    const Tensor k = keys_(pass, x, rope);  // [T, Di]
    return choose_keys(pass, keys_.entries(pass), q, k, ops.linear(x, *head_weights_), shape_.top_k);
  }

 private:
  IndexerShape shape_;
  Compressor keys_;
  Vector balance_;
  std::unique_ptr<Matrix> queries_;
  std::unique_ptr<Matrix> head_weights_;
};

class CompressedAttention {
 public:
  CompressedAttention(const DeepSeekV4Config& c, Weights& weights, const std::string& layer,
                      const DeepSeekV4Config::Layer& kind, std::vector<TrackSpec>& tracks)
      : c_(c),
        rope_(kind.attention == AttentionKind::window ? c.window_rope : c.compressed_rope, c.rope_width),
        norm_(RmsNorm::load(weights, layer + ".input_layernorm", c.width, c.eps)),
        window_track_(tracks.size()) {
    const std::string name = layer + ".self_attn";
    const Interval own = HeadSharding::of(weights.sharding(), c.heads, 1, c.output_groups).queries;
    const int64_t queries = c.heads * c.head_width;
    const int64_t between = c.output_groups * c.output_rank;
    down_ = weights.matrix({weights.linear(name + ".q_a_proj", {c.query_rank, c.width}),
                            weights.linear(name + ".kv_proj", {c.head_width, c.width})},
                           norm_.reader());
    q_norm_ = RmsNorm::load(weights, name + ".q_a_norm", c.query_rank, c.eps);
    q_up_ = weights.matrix(
        {weights.rows(weights.linear(name + ".q_b_proj", {queries, c.query_rank}), own * c.head_width)},
        q_norm_.reader());
    entry_norm_ = RmsNorm::load(weights, name + ".kv_norm", c.head_width, c.eps);
    const Vector sinks = weights.vector(name + ".sinks", {c.heads});
    sinks_.assign(sinks.begin() + own.begin, sinks.begin() + own.end);

    // A rank has whole groups, or some columns of one.
    const int64_t group = queries / c.output_groups;
    const auto [begin, end] = own * c.head_width;
    const Interval rows = Interval{begin / group, ceil_div(end, group)} * c.output_rank;
    const Linear by_group =
        weights.columns(weights.rows(weights.linear(name + ".o_a_proj", {between, group}), rows),
                        {begin % group, (end - 1) % group + 1});
    const RotatedChannels rotated = rotated_channels(c, c.head_width);
    const Vector readers = sizes_by_pair(weights.input_weight_sizes(by_group.weight), rotated);
    const auto balance = [&](TrackSpec& track, const Vector& sizes, Vector& factors) {
      factors = cache_balance(sizes_by_pair(sizes, rotated), readers, c.head_width);
      track.key_balance = track.value_balance = view(factors, c.head_width);
    };

    TrackSpec entries{.key_width = c.head_width,
                      .value_width = c.head_width,
                      .name = "window",
                      .value_in_key = true,
                      .window = Window::of_last(c.window),
                      .coding = {DType::e4m3, 64},
                      .uncoded_width = c.rope_width};
    balance(tracks.emplace_back(entries), entry_norm_.weight, window_balance_);
    if (kind.attention != AttentionKind::window) {
      const bool sparse = kind.attention == AttentionKind::sparse;
      entries.name = "compressed";
      entries.window.reset();
      entries.ratio = kind.ratio;
      entries.top_k = sparse ? c.indexer.top_k : 0;
      compressor_.emplace(c, weights, name + ".compressor", entries, sparse, tracks);
      balance(tracks.back(), compressor_->entry_sizes(), compressed_balance_);
      if (sparse) indexer_.emplace(c, weights, name + ".compressor.indexer", kind.ratio, q_norm_, tracks);
    }

    output_down_ = matrices_by_group(weights, by_group.weight, {.size = c.output_rank});
    output_up_ =
        weights.matrix({weights.columns(weights.linear(name + ".o_b_proj", {c.width, between}), rows)});
  }

  // x [T, D] -> [T, D]: one softmax over the window, the compressed entries and a sink.
  Tensor operator()(const Pass& pass, const Tensor& x) const {
    Ops& ops = pass.ops;
    const Tensor normed = norm_(ops, x);
    pass.tap({"x_normed"}, normed);
    const Tensor down = ops.linear(normed, *down_);  // [T, R + Dh]
    const Tensor angles = rope_.angles(pass, pass.positions);

    const Tensor r = q_norm_(ops, down.slice(1, 0, c_.query_rank));
    const Tensor q = ops.rms_norm(ops.linear(r, *q_up_).split_last(c_.head_width), {}, c_.eps);  // [T, H, Dh]
    pass.tap({"q_normed"}, q);
    LayerRope::rotate(ops, q, angles);
    pass.tap({"q_roped"}, q);

    append_entry(pass, down, angles);
    const auto scale = static_cast<float>(1 / std::sqrt(c_.head_width));
    const Partial attended = ops.empty_partial(q.shape);
    pass.tracks[window_track_].attend(q, scale, attended);
    if (compressor_) {
      const TrackHandle& entries = compressor_->entries(pass);
      const Tensor compressed = (*compressor_)(pass, normed, rope_);  // [T, Dh]
      pass.tap({.name = "compressed", .ratio = entries.spec().ratio}, compressed);
      pass.check_finite(compressed);
      entries.append(compressed);
      entries.attend(q, scale, attended, indexer_ ? (*indexer_)(pass, normed, r, rope_, angles) : Tensor{});
    }

    // Entries are values too, so the output carries their rotation. This makes it relative to the query.
    const Tensor heads = ops.finish(attended, view(sinks_));
    LayerRope::rotate(ops, heads, angles, Rotation::interleaved_back);
    const Tensor out = heads.join_last();  // [T, H * Dh]
    pass.tap({"attn_out"}, out);
    const Tensor between = ops.linear(out.split_last(out.shape[1] / std::ssize(output_down_)), output_down_);
    const Tensor result = ops.linear(between.join_last(), *output_up_);
    ops.sum_over_ranks(result);
    return result;
  }

  // Only appends the window's entries of x.
  void append(const Pass& pass, const Tensor& x) const {
    append_entry(pass, pass.ops.linear(norm_(pass.ops, x), *down_), rope_.angles(pass, pass.positions));
  }

 private:
  void append_entry(const Pass& pass, const Tensor& down, const Tensor& angles) const {
    const Tensor entry = entry_norm_(pass.ops, down.slice(1, c_.query_rank, down.shape[1]));  // [T, Dh]
    LayerRope::rotate(pass.ops, entry, angles);
    pass.tap({"window_entry"}, entry);
    pass.tracks[window_track_].append(entry);
  }

  const DeepSeekV4Config& c_;
  LayerRope rope_;
  RmsNorm norm_;
  RmsNorm q_norm_;
  RmsNorm entry_norm_;
  std::unique_ptr<Matrix> down_;
  std::unique_ptr<Matrix> q_up_;
  Vector sinks_;
  Vector window_balance_;
  Vector compressed_balance_;
  std::optional<Compressor> compressor_;
  std::optional<EntryIndexer> indexer_;
  Matrices output_down_;  // one matrix for each group of heads
  std::unique_ptr<Matrix> output_up_;
  size_t window_track_;
};

// Hyper-connections replace the residual connection: a block reads a mixture of the streams, and adds its
// result to each of them while they are mixed anew.
class HyperConnection {
 public:
  enum class Use : uint8_t { around_block, read_only };

  HyperConnection(const DeepSeekV4Config& c, Weights& weights, const std::string& prefix, Use use) : c_(c) {
    const int64_t n = c.streams.streams;
    const int64_t outputs = use == Use::read_only ? n : n * (n + 2);
    projection_ = weights.matrix({Linear{weights.mapped(prefix + "fn", {outputs, n * c.width})}});
    base_ = weights.vector(prefix + "base", {outputs});
    scales_ = weights.vector(prefix + "scale", {use == Use::read_only ? 1 : 3});
  }

  // streams [T, n, D] -> [T, D]
  Tensor read(Ops& ops, const Tensor& streams) const {
    return ops.read_streams(weights_for(ops, streams).slice(1, 0, streams.shape[1]), streams);
  }

  // X[k] = post[k] * block(sum of pre[j] * X[j]) + sum of C[j, k] * X[j]
  template <class Block>
  void apply(Ops& ops, const Tensor& streams, const Block& block) const {
    const auto scope = ops.scope();
    const int64_t n = streams.shape[1];
    const Tensor weights = weights_for(ops, streams);  // [T, n + n + n * n]
    const Tensor result = block(ops.read_streams(weights.slice(1, 0, n), streams));
    ops.write_streams(streams, weights.slice(1, 2 * n, weights.shape[1]).split_last(n),
                      weights.slice(1, n, 2 * n), result);
  }

 private:
  Tensor weights_for(Ops& ops, const Tensor& streams) const {
    const Tensor y = ops.linear(ops.rms_norm(streams.join_last(), {}, c_.eps), *projection_);
    return ops.stream_weights(y, view(base_), view(scales_), c_.streams);
  }

  const DeepSeekV4Config& c_;
  std::unique_ptr<Matrix> projection_;
  Vector base_;
  Vector scales_;
};

class StreamLayer {
 public:
  // `second_half` has the weights of the feed-forward block.
  StreamLayer(const DeepSeekV4Config& c, Weights& weights, Weights& second_half, const std::string& name,
              const DeepSeekV4Config::Layer& kind, std::vector<TrackSpec>& tracks)
      : around_attention_(c, weights, name + ".attn_hc.", HyperConnection::Use::around_block),
        attention_(c, weights, name, kind, tracks),
        around_feed_forward_(c, second_half, name + ".ffn_hc.", HyperConnection::Use::around_block),
        feed_forward_(c, second_half, name, kind.mlp) {}

  void apply(const Pass& pass, const Tensor& streams) const {
    Ops& ops = pass.ops;
    pass.tap({"x_input"}, streams);
    around_attention_.apply(ops, streams, [&](const Tensor& x) { return attention_(pass, x); });
    pass.tap({"final_out"}, streams);
    around_feed_forward_.apply(ops, streams, [&](const Tensor& x) {
      const Tensor sum = ops.zeros(x.shape);
      feed_forward_.add_to(sum, x, pass);
      return sum;
    });
    pass.tap({"out"}, streams);
    pass.check_finite(streams);
  }

  void append_to_window(const Pass& pass, const Tensor& streams) const {
    attention_.append(pass, around_attention_.read(pass.ops, streams));
  }

 private:
  HyperConnection around_attention_;
  CompressedAttention attention_;
  HyperConnection around_feed_forward_;
  FeedForward feed_forward_;
};

// The head for multi-token prediction. Its hidden state is all the streams, [T, n * D], before they are
// joined.
class StreamDraftHead final : public DraftHead {
 public:
  static constexpr DeepSeekV4Config::Layer kKind{AttentionKind::window, 0, MlpKind::by_biased_score};

  StreamDraftHead(const DeepSeekV4Config& c, Weights& weights, const Vocabulary& vocabulary,
                  std::vector<TrackSpec>& tracks)
      : c_(c),
        vocabulary_(vocabulary),
        embedding_norm_(RmsNorm::load(c, weights, "mtp.0.enorm", c.width)),
        hidden_norm_(RmsNorm::load(c, weights, "mtp.0.hnorm", c.width)),
        of_embedding_(
            weights.matrix({weights.linear("mtp.0.e_proj", {c.width, c.width})}, embedding_norm_.reader())),
        of_hidden_(
            weights.matrix({weights.linear("mtp.0.h_proj", {c.width, c.width})}, hidden_norm_.reader())),
        layer_(c, weights, weights.of_feed_forward(c.layers), "mtp.0", kKind, tracks),
        last_(c, weights, "mtp.0.hc_head.hc_", HyperConnection::Use::read_only),
        norm_(RmsNorm::load(c, weights, "mtp.0.norm", c.width)) {}

  Tensor hidden_of(Ops& /*ops*/, const Tensor& state) const override { return state; }

  void append(Pass& pass, const Tensor& hidden) const override {
    layer_.append_to_window(pass, joined(pass, hidden));
  }

  Tensor forward(Pass& pass, const Tensor& hidden) const override {
    const Tensor streams = joined(pass, hidden);
    layer_.apply(pass, streams);
    return streams.join_last();
  }

  Tensor logits(Ops& ops, const Tensor& hidden, std::span<const Interval> wanted) const override {
    const Tensor x = last_.read(ops, hidden.split_last(c_.width));
    return ops.partial_linear(norm_(ops, x), *vocabulary_.head, wanted);
  }

 private:
  // X[j] = e_proj norm(embedding) + h_proj norm(X[j])
  Tensor joined(const Pass& pass, const Tensor& hidden) const {
    Ops& ops = pass.ops;
    const Tensor embedding = embedding_norm_(ops, vocabulary_.embed(ops, pass.tokens));
    const Tensor streams = ops.repeat(ops.linear(embedding, *of_embedding_), c_.streams.streams);
    const auto scope = ops.scope();
    const Tensor normed = hidden_norm_(ops, hidden.split_last(c_.width));
    const Shape by_stream{hidden.shape[0] * c_.streams.streams, c_.width};
    ops.add_linear(Tensor::dense(streams.data, DType::f32, by_stream),
                   Tensor::dense(normed.data, DType::f32, by_stream), *of_hidden_);
    return streams;
  }

  const DeepSeekV4Config& c_;
  const Vocabulary& vocabulary_;
  RmsNorm embedding_norm_;
  RmsNorm hidden_norm_;
  std::unique_ptr<Matrix> of_embedding_;
  std::unique_ptr<Matrix> of_hidden_;
  StreamLayer layer_;
  HyperConnection last_;
  RmsNorm norm_;
};

class DeepSeekV4 final : public Model {
 public:
  DeepSeekV4(DeepSeekV4Config config, Weights& weights)
      : c_(std::move(config)),
        spec_(c_.spec()),
        last_(c_, weights.of_head(), "model.hc_head.hc_", HyperConnection::Use::read_only) {
    for (int64_t index = 0; index < c_.layers; ++index) {
      layers_.emplace_back(c_, weights, weights.of_feed_forward(index), text("model.layers.{}", index),
                           c_.layer_kinds[index], spec_.tracks);
    }
    vocabulary_ = Vocabulary::load(c_, weights);
    if (weights.layer_range().draft_head) {
      require_draft_head(weights, "mtp.0.e_proj.weight");
      c_.add_draft_head(spec_, StreamDraftHead::kKind.mlp, c_.attention_cost(StreamDraftHead::kKind));
      draft_head_ = std::make_unique<StreamDraftHead>(c_, weights, vocabulary_, spec_.tracks);
    }
    spec_.weights = weights.sizes();
  }

  const ModelSpec& spec() const override { return spec_; }

  // A draft head reads the streams, so with one they are the state, and `logits` joins them.
  Tensor forward(Pass& pass) const override {
    Ops& ops = pass.ops;
    const Tensor streams = ops.repeat(vocabulary_.embed(ops, pass.tokens), c_.streams.streams);  // [T, n, D]
    for (int64_t index = 0; index < c_.layers; ++index) {
      pass.enter(index);
      layers_[index].apply(pass, streams);
    }
    return draft_head_ ? streams.join_last() : last_.read(ops, streams);
  }

  Tensor logits(Ops& ops, const Tensor& state) const override {
    return vocabulary_.logits(ops, draft_head_ ? last_.read(ops, state.split_last(c_.width)) : state);
  }
  const DraftHead* draft_head() const override { return draft_head_.get(); }

 private:
  DeepSeekV4Config c_;
  ModelSpec spec_;
  HyperConnection last_;
  std::vector<StreamLayer> layers_;
  Vocabulary vocabulary_;
  std::unique_ptr<DraftHead> draft_head_;
};

}  // namespace

std::unique_ptr<Model> load_deepseek_v4(DeepSeekV4Config config, Weights& weights) {
  config.layer_kinds.resize(config.layers);
  weights.respell(deepseek_v4_spellings(weights));
  return std::make_unique<DeepSeekV4>(std::move(config), weights);
}

}  // namespace farspan
