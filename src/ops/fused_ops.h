#pragma once

#include <cstdint>
#include <span>

#include "ops/backend.h"
#include "ops/recurrence.h"

namespace farspan {

// An RMS norm. Without a weight there is none.
struct Norm {
  Tensor weight{};
  float eps = 0;
};

// See Backend::mark_non_finite.
struct Marks {
  Tensor marks{};
  int32_t mark = 0;
};

// A layer's projections, with what is still to be done to them.
struct Heads {
  Tensor queries;  // [T, H, D]
  Tensor keys;     // [T, Hkv, D]
  Tensor values;   // [T, Hkv, Dv]
  Norm query_norm;
  Norm key_norm;
  Tensor angles;  // [T, 2, n]: for the first 2n channels, which on a device are all
};

// out [T, outputs] is a matrix's product.
struct Projection {
  const Matrix* matrix = nullptr;
  Tensor out;
};

// Some experts, and the tokens' choices among them. Without a routing there is one expert, which every token
// takes with a weight of 1.
struct Mixture {
  std::span<const GatedMlp> experts;
  Routing routing{};
};

// What lies between the projections of a layer of linear attention. recurrence.h describes each part.
struct GatedDelta {
  Tensor x;  // [T, 2 * Hk * Dk + Hv * Dv]: queries, keys and values before their convolution
  Tensor taps;
  Tensor b;
  Tensor a;
  Tensor a_log;
  Tensor dt_bias;
  Tensor gates;  // [T, Hv, Dv]
  Norm norm;
};

// Each of these gives the bits of several of Backend's ops, with fewer launches, barriers and passes over
// memory.
class FusedOps {
 public:
  // out [T, outputs] = matrix rms_norm(x)
  virtual void normed_linear(const Tensor& x, const Norm& norm, const Matrix& matrix, const Tensor& out) = 0;
  // The same for several matrices.
  virtual void normed_linears(const Tensor& x, const Norm& norm, std::span<const Projection> projections) {
    for (const auto& [matrix, out] : projections) normed_linear(x, norm, *matrix, out);
  }
  // x [T, D] += mlp(rms_norm(x)), and then its rows that are not finite are marked.
  virtual void add_normed_mlp(const Tensor& x, const Norm& norm, const GatedMlp& mlp, const Marks& marks) = 0;
  // Normalises queries and keys, rotates their halves, and does write_rows. The queries change in place, and
  // the keys may.
  virtual void rotate_and_write(const Heads& heads, const Pages& pages, const Sequences& sequences,
                                const Tensor& rows) = 0;
  // Does clear, attend and finish, with `out` as the values of the partial result.
  virtual void attention(const Tensor& queries, const Source& source, float scale, const Tensor& out) = 0;

  // The next two return false, and do nothing, where the separate ops are as fast.
  // Does `experts` for each mixture in turn.
  virtual bool try_mixtures(const Tensor& /*x*/, std::span<const Mixture> /*mixtures*/,
                            const Tensor& /*out*/) {
    return false;
  }
  // Does convolve, delta_gates, delta_rule, rms_norm into out [T, Hv, Dv], and gate with silu.
  virtual bool try_gated_delta(const GatedDelta& /*layer*/, const States& /*inputs*/,
                               const States& /*matrices*/, const Tensor& /*out*/) {
    return false;
  }

 protected:
  ~FusedOps() = default;
};

}  // namespace farspan
