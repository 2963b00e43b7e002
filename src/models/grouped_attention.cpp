#include "models/grouped_attention.h"

#include <cmath>

#include "ops/balance.h"

namespace farspan {

GroupedAttention::GroupedAttention(const DecoderConfig& c, const GroupedAttentionShape& shape,
                                   Weights& weights, const std::string& layer, std::vector<TrackSpec>& tracks)
    : shape_(shape),
      own_(HeadSharding::of(weights.sharding(), c.heads, shape.kv_heads)),
      norm_(RmsNorm::load(c, weights, layer + ".input_layernorm", c.width)),
      track_(tracks.size()) {
  const std::string name = layer + ".self_attn";
  const int64_t width = shape.head_width;
  const int64_t query_rows = shape.gated ? 2 * width : width;
  const Shape keys{shape.kv_heads * width, c.width};
  const Linear q =
      weights.rows(weights.linear(name + ".q_proj", {c.heads * query_rows, c.width}, shape.qkv_biased),
                   own_.queries * query_rows);
  const Linears k =
      weights.rows(weights.linear(name + ".k_proj", keys, shape.qkv_biased), own_.kv_channels(width));
  const Linears v =
      weights.rows(weights.linear(name + ".v_proj", keys, shape.qkv_biased), own_.kv_channels(width));
  const Linear o = weights.linear(name + ".o_proj", {c.width, c.heads * width}, shape.output_biased);
  if (shape.qk_norms) {
    q_norm_ = RmsNorm::load(c, weights, name + ".q_norm", width);
    k_norm_ = RmsNorm::load(c, weights, name + ".k_norm", width);
  }
  const Linear own_o = weights.columns(o, own_.queries * width);
  const auto sizes_of = [&](const Linears& projection, const std::optional<RmsNorm>& norm, int64_t heads) {
    return sizes_by_pair(
        norm ? for_each_head(norm->weight, heads) : weights.output_sizes(projection, norm_.weight),
        {.width = width, .count = shape.rotated_width()});
  };
  key_balance_ = cache_balance(sizes_of(k, k_norm_, kv_heads()), sizes_of({q}, q_norm_, heads()), width);
  value_balance_ =
      cache_balance(weights.output_sizes(v, norm_.weight), weights.input_weight_sizes(own_o.weight), width);
  qkv_ = weights.matrix(stacked({{q}, k, v}), norm_.reader());
  output_ = weights.matrix({own_o});
  tracks.push_back({.heads = kv_heads(),
                    .key_width = width,
                    .value_width = width,
                    .key_balance = view(key_balance_, width),
                    .value_balance = view(value_balance_, width),
                    .name = "keys and values"});
}

void GroupedAttention::add_to(const Tensor& x, const Pass& pass, const Tensor& angles) const {
  Ops& ops = pass.ops;
  const auto scope = ops.scope();
  const Projections projected = pass.fuses() ? project_fused(x, pass, angles) : project(x, pass, angles);
  const auto scale = static_cast<float>(1 / std::sqrt(shape_.head_width));
  const Tensor out = pass.tracks[track_].attention(projected.queries, scale);  // [T, H, Dh]
  if (projected.gates) ops.gate(out, projected.gates, Gate::sigmoid);
  pass.tap({"attn_out"}, out.join_last());
  ops.add_over_ranks(x, [&] { ops.add_linear(x, out.join_last(), *output_); });
}

GroupedAttention::Projections GroupedAttention::project(const Tensor& x, const Pass& pass,
                                                        const Tensor& angles) const {
  Ops& ops = pass.ops;
  const Tensor normed = norm_(ops, x);
  pass.tap({"x_normed"}, normed);
  auto [q, k, v, gates] = split(ops.linear(normed, *qkv_));
  if (q_norm_) q = (*q_norm_)(ops, q);
  if (k_norm_) k = (*k_norm_)(ops, k);
  pass.tap({"q_normed"}, q);
  pass.tap({"k_normed"}, k);
  ops.rope(q.slice(2, 0, shape_.rotated_width()), angles, Rotation::half_split);
  ops.rope(k.slice(2, 0, shape_.rotated_width()), angles, Rotation::half_split);
  pass.tap({"q_roped"}, q);
  pass.tap({"k_roped"}, k);
  pass.tap({"v"}, v);
  pass.tap({"qkv"}, q, k, v);
  if (gates) pass.tap({"gate"}, gates);
  pass.tracks[track_].append(k, v);
  return {q, k, v, gates};
}

GroupedAttention::Projections GroupedAttention::project_fused(const Tensor& x, const Pass& pass,
                                                              const Tensor& angles) const {
  const Projections all = split(pass.ops.normed_linear(x, norm_.fused(), *qkv_));
  pass.tracks[track_].rotate_and_append({all.queries, all.keys, all.values,
                                         q_norm_ ? q_norm_->fused() : Norm{},
                                         k_norm_ ? k_norm_->fused() : Norm{}, angles});
  return all;
}

// A head's gate follows its query.
GroupedAttention::Projections GroupedAttention::split(const Tensor& projected) const {
  const int64_t width = shape_.head_width;
  const int64_t query_rows = shape_.gated ? 2 * width : width;
  const Tensor queries = projected.slice(1, 0, heads() * query_rows).split_last(query_rows);
  const Tensor kv = projected.slice(1, heads() * query_rows, projected.shape[1]).split_last(width);
  return {queries.slice(2, 0, width), kv.slice(1, 0, kv_heads()), kv.slice(1, kv_heads(), 2 * kv_heads()),
          shape_.gated ? queries.slice(2, width, query_rows) : Tensor{}};
}

}  // namespace farspan
