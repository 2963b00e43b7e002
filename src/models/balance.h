#pragma once

// Powers of two that even out the channels of a product's two operands without changing the product. A back
// end that rounds a row to fixed point would otherwise spend its bits on one outlier channel.

#include <cstdint>
#include <span>
#include <vector>

namespace farspan {

// MatrixSource::input_balance for what reads a norm's output; empty if no channel stands out.
std::vector<float> input_balance(std::span<const float> norm_weight);

// TrackSpec::key_balance [Hkv, D] from the typical sizes of the channels of queries [H, D] and keys [Hkv, D].
// RoPE mixes channels i and i + D / 2, so they share a factor.
std::vector<float> key_balance(std::span<const float> query_sizes, std::span<const float> key_sizes,
                               int64_t width);

}  // namespace farspan
