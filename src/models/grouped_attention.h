#pragma once

// Grouped-query attention with half-split RoPE, as Llama and all Qwens have it. T tokens of width D. This
// rank has H query heads and Hkv key and value heads of width Dh.

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/head_sharding.h"
#include "models/layers.h"

namespace farspan {

// The first half of a layer: a norm, then attention.
class GroupedAttention {
 public:
  // Adds its track to `tracks`.
  GroupedAttention(const DecoderConfig& config, const GroupedAttentionShape& shape, Weights& weights,
                   const std::string& layer, std::vector<TrackSpec>& tracks);

  // x [T, D] += W_o softmax(q k / sqrt(Dh)) v
  void add_to(const Tensor& x, const Pass& pass, const Tensor& angles) const;
  // Only appends the keys and values of x.
  void append(const Tensor& x, const Pass& pass, const Tensor& angles) const { project(x, pass, angles); }

 private:
  struct Projections {
    Tensor queries;  // [T, H, Dh]
    Tensor keys;     // [T, Hkv, Dh]
    Tensor values;   // [T, Hkv, Dh]
    Tensor gates{};  // optional [T, H, Dh]
  };

  // These two also append the keys and values.
  Projections project(const Tensor& x, const Pass& pass, const Tensor& angles) const;
  Projections project_fused(const Tensor& x, const Pass& pass, const Tensor& angles) const;
  Projections split(const Tensor& projected) const;
  int64_t heads() const { return own_.queries.size(); }
  int64_t kv_heads() const { return std::ssize(own_.kv); }

  GroupedAttentionShape shape_;
  HeadSharding own_;
  RmsNorm norm_;
  std::optional<RmsNorm> q_norm_;
  std::optional<RmsNorm> k_norm_;
  Vector key_balance_;
  Vector value_balance_;
  std::unique_ptr<Matrix> qkv_;
  std::unique_ptr<Matrix> output_;
  size_t track_;
};

}  // namespace farspan
