#include "backends/cpu/cpu_backend.h"

#include <algorithm>
#include <array>

#include "backends/cpu/attention/attention.h"
#include "backends/cpu/attention/page_rows.h"
#include "backends/cpu/indexer/indexer.h"
#include "backends/cpu/linear/linear.h"
#include "backends/cpu/linear/matrix.h"
#include "backends/cpu/recurrence/recurrence.h"
#include "core/error.h"
#include "ops/host_backend.h"

namespace farspan {
namespace {

constexpr int kMaxThreads = 1024;
constexpr std::array kPackings{"", ", packed at first use", ", packed at each use"};

class CpuBackend final : public HostBackend, public FusedOps {
 public:
  explicit CpuBackend(const CpuOptions& options)
      : options_(options), context_(options), attention_(context_), indexer_(context_) {}

  std::map<std::string, std::string> kernels(WeightFormat weights, CacheFormat cache) const override {
    const cpu::KernelTable& table = context_.table;
    const cpu::PageCodec& pages = format_info(cache).packs ? table.codec(cache) : context_.row_codec();
    std::map<std::string, std::string> kernels{
        {"attention", text("{} {}", table.name, pages.name)},
        {"linear", text("{} {}{}", table.name, context_.matrix_codec(weights).name,
                        kPackings[static_cast<size_t>(options_.packing)])}};
    for (const auto& [type, in_bytes] : block_types_)
      kernels[text("linear {}", block_info(type).name)] =
          text("{} {}", table.name, in_bytes ? "int8" : "int16");
    return kernels;
  }

  FusedOps* fused() override { return this; }
  ThreadPool* thread_pool() override { return &context_.pool; }

  std::unique_ptr<Matrix> prepare(const MatrixSource& source) override {
    for (const Weight& part : source.parts) {
      if (cpu::stays_in_blocks(part, source, context_))
        block_types_[*part.blocks] = rounds_to_bytes(source.activations, *part.blocks);
    }
    return std::make_unique<cpu::StackedMatrix>(source, context_, options_.packing);
  }

  void convert(const Tensor& x, const Tensor& out) override {
    const cpu::RowKernels& kernels = context_.table.rows;
    for_each_head(x, [&](int64_t t, int64_t h) {
      constexpr int64_t kChunk = 512;
      alignas(cpu::kLineBytes) float between[kChunk];
      for (int64_t at = 0; at < x.shape[2]; at += kChunk) {
        const int64_t width = std::min(kChunk, x.shape[2] - at);
        const std::byte* codes = x.address(t, h, at);
        float* wide = out.dtype == DType::f32 ? out.at<float>(t, h, at) : between;
        kernels.widen({.dtype = x.dtype, .width = width, .group = width, .codes = &codes}, 0, wide);
        if (out.dtype != DType::f32) kernels.narrow(wide, width, out.dtype, out.address(t, h, at));
      }
    });
  }

  void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out) override {
    for_each_head(x, [&](int64_t t, int64_t h) {
      if (t + 1 < x.shape[0]) cpu::prefetch(x.at<float>(t + 1, h), x.shape[2]);
      context_.table.rows.rms_norm(x.at<float>(t, h), weight.at<float>(), eps, x.shape[2],
                                   out.at<float>(t, h));
    });
  }

  void rope(const Tensor& x, const Tensor& angles, Rotation rotation) override {
    const cpu::RowKernels& kernels = context_.table.rows;
    for_each_head(x, [&](int64_t t, int64_t h) {
      const float* cos = angles.at<float>(t, 0);
      const float* sin = angles.at<float>(t, 1);
      if (rotation == Rotation::half_split) return kernels.rope(x.at<float>(t, h), cos, sin, angles.shape[2]);
      kernels.rope_interleaved(x.at<float>(t, h), cos, sin, angles.shape[2],
                               rotation == Rotation::interleaved ? 1 : -1);
    });
  }

  void mix(const Tensor& weights, const Tensor& x, const Tensor& out, Write write) override {
    context_.pool.for_each(x.shape[0], (x.shape[1] + out.shape[1]) * x.shape[2], [&](int64_t t) {
      context_.table.rows.mix(weights[t], x[t], out[t], write == Write::add);
    });
  }

  void linear(const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out,
              Write write) override {
    cpu::linear(context_, x, matrices, out, write);
  }
  void partial_linear(const Tensor& x, const Matrix* matrix, std::span<const Interval> wanted,
                      const Tensor& out) override {
    cpu::partial_linear(context_, x, *matrix, wanted, out);
  }
  void gated_mlp(const Tensor& x, const GatedMlp& mlp, const Tensor& out) override {
    cpu::gated_mlp(context_, x, {}, mlp, out);
  }
  void experts(const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing,
               const Tensor& out) override {
    cpu::mixtures(context_, x, std::array{Mixture{experts, routing}}, out);
  }

  void convolve(const Tensor& x, const Tensor& taps, const States& states, const Tensor& out) override {
    cpu::convolve(context_, x, taps, states, out);
  }
  void delta_rule(const DeltaInputs& inputs, const States& states, const Tensor& out) override {
    cpu::delta_rule(context_, inputs, states, out);
  }
  void gate(const Tensor& x, const Tensor& gates, Gate kind) override {
    for_each_head(x, [&](int64_t t, int64_t h) {
      if (t + 1 < x.shape[0]) cpu::prefetch(gates.at<float>(t + 1, h), x.shape[2]);
      context_.table.recurrence.gate(x.at<float>(t, h), gates.at<float>(t, h), x.shape[2],
                                     kind == Gate::silu);
    });
  }

  PageRules page_rules() const override { return cpu_page_rules(); }
  void write_rows(const Pages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                  const Tensor& values) override {
    const auto* plain = std::get_if<RowPages>(&pages);
    if (plain == nullptr) return HostBackend::write_rows(pages, sequences, rows, keys, values);
    const Arena::Scope scope(context_.scratch);
    HostBackend::write_rows(pages, sequences, rows, cpu::balanced(context_, keys, plain->key_balance),
                            cpu::balanced(context_, values, plain->value_balance));
  }
  void read_rows(const RowPages& pages, const Sequences& sequences, const Tensor& rows,
                 const Tensor& keys) override {
    cpu::read_rows(context_, pages, sequences, rows, keys);
  }
  void attend(const Tensor& queries, const Source& source, float scale, const Partial& partial) override {
    attention_.attend(queries, source, scale, partial);
  }
  void select_top_k(const Tensor& queries, const Tensor& weights, const Source& source,
                    const TopK& topk) override {
    indexer_.select_top_k(queries, weights, source, topk);
  }

  void normed_linear(const Tensor& x, const Norm& norm, const Matrix& matrix, const Tensor& out) override {
    normed_linears(x, norm, std::array{Projection{&matrix, out}});
  }
  void normed_linears(const Tensor& x, const Norm& norm, std::span<const Projection> projections) override {
    cpu::normed_linears(context_, x, norm, projections);
  }
  void add_normed_mlp(const Tensor& x, const Norm& norm, const GatedMlp& mlp, const Marks& marks) override {
    cpu::gated_mlp(context_, x, norm, mlp, x);
    mark_non_finite(x.split_last(x.shape[1]), marks.mark, marks.marks);
  }
  bool try_mixtures(const Tensor& x, std::span<const Mixture> mixtures, const Tensor& out) override {
    cpu::mixtures(context_, x, mixtures, out);
    return true;
  }
  bool try_gated_delta(const GatedDelta& layer, const States& inputs, const States& matrices,
                       const Tensor& out) override {
    return cpu::try_gated_delta(context_, layer, inputs, matrices, out);
  }

  void rotate_and_write(const Heads& heads, const Pages& pages, const Sequences& sequences,
                        const Tensor& rows) override {
    const int64_t group = heads.queries.shape[1] / heads.keys.shape[1];
    const auto rotate_group = [&](int64_t t, int64_t h) {
      rotate(heads.keys, t, h, heads.key_norm, heads.angles);
      for (int64_t query = h * group; query < (h + 1) * group; ++query)
        rotate(heads.queries, t, query, heads.query_norm, heads.angles);
    };
    if (const auto* packed = std::get_if<PackedPages>(&pages)) {
      return cpu::write_packed_rows(context_, *packed, sequences, rows, heads.keys, heads.values,
                                    {rotate_group, 2 * (1 + group) * heads.keys.shape[2]});
    }
    for_each_head(heads.keys, rotate_group);
    write_rows(pages, sequences, rows, heads.keys, heads.values);
  }

  void attention(const Tensor& queries, const Source& source, float scale, const Tensor& out) override {
    const Arena::Scope scope(context_.scratch);
    const Shape rows{out.shape[0], out.shape[1]};
    const Partial partial{context_.scratch.tensor(rows), context_.scratch.tensor(rows), out};
    clear(partial);
    attend(queries, source, scale, partial);
    finish(partial, {}, {});
  }

 private:
  void rotate(const Tensor& x, int64_t t, int64_t h, const Norm& norm, const Tensor& angles) const {
    float* row = x.at<float>(t, h);
    if (t + 2 < x.shape[0]) cpu::prefetch(x.at<float>(t + 2, h), x.shape[2]);
    if (norm.weight) context_.table.rows.rms_norm(row, norm.weight.at<float>(), norm.eps, x.shape[2], row);
    context_.table.rows.rope(row, angles.at<float>(t, 0), angles.at<float>(t, 1), angles.shape[2]);
  }

  void write_packed_rows(const PackedPages& pages, const Sequences& sequences, const Tensor& rows,
                         const Tensor& keys, const Tensor& values) override {
    cpu::write_packed_rows(context_, pages, sequences, rows, keys, values);
  }
  void for_each(int64_t items, int64_t item_values, FunctionRef<void(int64_t)> body) override {
    context_.pool.for_each(items, item_values, body);
  }

  CpuOptions options_;
  cpu::Context context_;
  cpu::Attention attention_;
  cpu::Indexer indexer_;
  std::map<BlockType, bool> block_types_;  // those in use, and whether their inputs are bytes
};

}  // namespace

PageRules cpu_page_rules() { return {cpu::packed_page_bytes}; }

std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options) {
  require(options.threads >= 1 && options.threads <= kMaxThreads, "threads: expected 1 to {}, got {}",
          kMaxThreads, options.threads);
  return std::make_unique<CpuBackend>(options);
}

}  // namespace farspan
