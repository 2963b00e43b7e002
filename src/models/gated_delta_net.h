#pragma once

// Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3.5. T tokens of width D. This rank has Hk
// key heads of width Dk, and Hv value heads of width Dv.

#include <memory>
#include <string>
#include <vector>

#include "models/layers.h"

namespace farspan {

// The first half of a layer: a norm, then linear attention.
class GatedDeltaNet {
 public:
  // Adds its two state tracks to `states`.
  GatedDeltaNet(const DecoderConfig& config, const DeltaNetShape& shape, Weights& weights,
                const std::string& layer, std::vector<StateSpec>& states);

  // x [T, D] += W_o (norm(delta_rule(silu(convolution(q, k, v)))) * silu(z))
  void add_to(const Tensor& x, const Pass& pass) const;

 private:
  Linears separate_inputs(const DecoderConfig& config, Weights& weights, const std::string& name) const;
  Linears grouped_inputs(const DecoderConfig& config, Weights& weights, const std::string& name) const;
  Linears gate_inputs(const DecoderConfig& config, Weights& weights, const std::string& name) const;
  std::vector<Interval> own_channels() const;
  GatedDelta project(const Tensor& x, const Pass& pass) const;
  // Returns [T, Hv, Dv].
  Tensor mix(const GatedDelta& layer, const Pass& pass) const;
  void tap_state(const Pass& pass, const DeltaInputs& inputs) const;

  DeltaNetShape shape_;  // the whole layer's shape, before it is split over ranks
  Interval own_;         // the key heads
  RmsNorm norm_;
  RmsNorm output_norm_;
  std::unique_ptr<Matrix> qkvz_;
  std::unique_ptr<Matrix> gates_;  // b, then a: for all heads, or for each key head if the inputs are grouped
  std::unique_ptr<Matrix> output_;
  Vector conv_weights_;  // [K, q k v]
  Vector a_log_;
  Vector dt_bias_;
  size_t state_;
};

}  // namespace farspan
