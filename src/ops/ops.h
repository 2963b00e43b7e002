#pragma once

#include <span>

#include "core/memory.h"
#include "ops/backend.h"

namespace farspan {

// The ops as a model writes them: shapes are checked here, once for all back ends, and results come from the
// arena. backend.h defines each op.
class Ops {
 public:
  explicit Ops(Backend& backend) : backend_(backend) {}

  // Results made while it lives are given back when it ends.
  [[nodiscard]] Arena::Scope scope() { return Arena::Scope(arena_); }
  // A copy of host integers that ops can read.
  Tensor integers(std::span<const int32_t> values, const Shape& shape);
  Tensor integers(std::span<const int32_t> values) { return integers(values, {std::ssize(values)}); }

  Tensor take_rows(const Tensor& table, const Tensor& ids);
  // Over the last axis of [T, D] or [T, H, D].
  Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps);
  Tensor linear(const Tensor& x, const Matrix& matrix);
  // sum += matrix x
  void add_linear(const Tensor& sum, const Tensor& x, const Matrix& matrix);
  Tensor rope_angles(const Tensor& positions, const Tensor& frequencies, float scale);
  void rope(const Tensor& x, const Tensor& angles);
  void add_gated_mlp(const Tensor& sum, const Tensor& x, const GatedMlp& mlp);
  Routing route(const Tensor& logits, const RouterOptions& options);
  void add_experts(const Tensor& sum, const Tensor& x, std::span<const GatedMlp> experts,
                   const Routing& routing);

  void write_rows(const Pages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                  const Tensor& values);
  Partial empty_partial(const Shape& shape);  // [T, H, Dv]
  void attend(const Tensor& queries, const Source& source, float scale, const Partial& partial);
  Tensor finish(const Partial& partial, const Tensor& sink = {});
  Ranking empty_ranking(int64_t tokens, int64_t k);
  void rank(const Tensor& queries, const Tensor& weights, const Source& source, const Ranking& ranking);

 private:
  Backend& backend_;
  Arena arena_;
};

}  // namespace farspan
