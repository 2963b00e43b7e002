#include "backends/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "backends/reference/recurrence.h"
#include "formats/numbers.h"
#include "ops/host_backend.h"
#include "ops/shortlist.h"

namespace farspan {
namespace {

using Row = std::vector<float>;

double dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

struct PlainMatrix final : Matrix {
  std::vector<Weight> parts;
  bool transposed = false;
  Row bias;
};

Row product(const Matrix& matrix, const float* x) {
  const auto& plain = static_cast<const PlainMatrix&>(matrix);
  Row weights(plain.parts[0].inputs());
  if (plain.transposed) {
    std::vector<double> sums(plain.bias.begin(), plain.bias.end());
    for (int64_t row = 0; row < matrix.inputs; ++row) {
      plain.parts[0].read(row, 0, matrix.outputs, weights.data());
      for (int64_t i = 0; i < matrix.outputs; ++i) sums[i] += double{weights[i]} * x[row];
    }
    return {sums.begin(), sums.end()};
  }
  Row out;
  for (const Weight& part : plain.parts) {
    for (int64_t row = 0; row < part.outputs(); ++row) {
      part.read(row, 0, matrix.inputs, weights.data());
      out.push_back(static_cast<float>(dot(weights.data(), x, matrix.inputs) + plain.bias[out.size()]));
    }
  }
  return out;
}

Row apply(const GatedMlp& mlp, const float* x) {
  Row hidden = product(*mlp.gate_up, x);
  const int64_t width = mlp.down->inputs;
  for (int64_t i = 0; i < width; ++i) {
    const double gate = std::min(hidden[i], mlp.limit);
    hidden[i] = static_cast<float>(gate / (1 + std::exp(-gate)) *
                                   std::clamp(hidden[width + i], -mlp.limit, mlp.limit));
  }
  return product(*mlp.down, hidden.data());
}

void add(float* sum, const Row& row, float weight = 1) {
  for (size_t i = 0; i < row.size(); ++i) sum[i] += weight * row[i];
}

// A page is f32 [rows, heads, key_width + value_width].
float* stored_row(const PackedPages& pages, const Sequences& sequences, int64_t sequence, int64_t row,
                  int64_t head) {
  const TrackSpec& spec = pages.spec;
  return reinterpret_cast<float*>(page_of(pages, sequences, sequence, row)) +
         (row % pages.page_rows * spec.heads + head) * (spec.key_width + spec.value_width);
}

// The key of one row, then its value.
Row key_and_value(const Pages& pages, const Sequences& sequences, int64_t sequence, int64_t row,
                  int64_t head) {
  const TrackSpec spec = spec_of(pages);
  Row both(spec.key_width + spec.value_width);
  if (const auto* packed = std::get_if<PackedPages>(&pages)) {
    std::copy_n(stored_row(*packed, sequences, sequence, row, head), both.size(), both.begin());
    return both;
  }
  const auto& plain = std::get<RowPages>(pages);
  const RowSlot place = place_of(plain, sequences, sequence, row);
  read_channels(plain.key, place, head, both.data());
  if (plain.key_rope) read_channels(plain.key_rope, place, head, &both[plain.key.width()]);
  if (plain.value) {
    read_channels(plain.value, place, head, &both[spec.key_width]);
  } else {
    std::copy_n(both.begin(), spec.value_width, both.begin() + spec.key_width);
  }
  return both;
}

// Calls visit(key, row) on what one query sees, where `key` is what segments go by.
template <class Visit>
void for_each_key(const Source& source, int64_t token, const Visit& visit) {
  if (!source.indices) {
    const int32_t* range = source.ranges.at<int32_t>(token);
    for (int32_t row = range[0]; row < range[1]; ++row) visit(row, row);
    return;
  }
  int32_t index = 0;
  for (const int32_t row : std::span(source.indices.at<int32_t>(token), source.indices.shape[1])) {
    if (row >= 0) visit(index++, row);
  }
}

// One row of a Partial, in double while keys are added.
class RunningSoftmax {
 public:
  RunningSoftmax(const Partial& partial, int64_t token, int64_t head)
      : stored_max_(*partial.max.at<float>(token, head)),
        stored_sum_(*partial.sum.at<float>(token, head)),
        stored_values_(partial.values.at<float>(token, head)),
        max_(stored_max_),
        sum_(stored_sum_),
        values_(partial.values.shape[2]) {
    if (sum_ != 0) std::copy_n(stored_values_, values_.size(), values_.begin());
  }

  void add(double score, const float* value) {
    const double max = std::max<double>(max_, static_cast<float>(score));
    const double kept = std::exp2(max_ - max);
    const double weight = std::exp2(score - max);
    for (size_t i = 0; i < values_.size(); ++i) values_[i] = values_[i] * kept + weight * value[i];
    sum_ = sum_ * kept + weight;
    max_ = max;
  }

  // Rounds to f32, as a cut of the source at this point would.
  void store() {
    max_ = stored_max_ = static_cast<float>(max_);
    sum_ = stored_sum_ = static_cast<float>(sum_);
    for (size_t i = 0; i < values_.size(); ++i)
      values_[i] = stored_values_[i] = static_cast<float>(values_[i]);
  }

 private:
  float& stored_max_;
  float& stored_sum_;
  float* stored_values_;
  double max_;
  double sum_;
  std::vector<double> values_;
};

class ReferenceBackend final : public HostBackend {
 public:
  std::map<std::string, std::string> kernels(WeightFormat /*weights*/, CacheFormat /*cache*/) const override {
    return {{"attention", "reference"}, {"linear", "reference"}};
  }

  std::unique_ptr<Matrix> prepare(const MatrixSource& source) override {
    auto matrix = std::make_unique<PlainMatrix>();
    matrix->parts = source.parts;
    matrix->inputs = source.parts[0].inputs();
    for (const Weight& part : source.parts) {
      matrix->outputs += part.outputs();
      matrix->bytes += part.bytes();
    }
    matrix->transposed = source.transposed;
    if (source.transposed) std::swap(matrix->inputs, matrix->outputs);
    matrix->bias.resize(matrix->outputs);
    if (source.bias) std::copy_n(source.bias.at<float>(), matrix->outputs, matrix->bias.begin());
    return matrix;
  }

  void convolve(const Tensor& x, const Tensor& taps, const States& states, const Tensor& out) override {
    reference::convolve(x, taps, states, out);
  }
  void delta_rule(const DeltaInputs& inputs, const States& states, const Tensor& out) override {
    reference::delta_rule(inputs, states, out);
  }
  void gate(const Tensor& x, const Tensor& gates, Gate kind) override { reference::gate(x, gates, kind); }

  void convert(const Tensor& x, const Tensor& out) override {
    Row row(x.shape[2]);
    for (int64_t t = 0; t < x.shape[0]; ++t) {
      for (int64_t h = 0; h < x.shape[1]; ++h) {
        widen(x.address(t, h), x.dtype, x.shape[2], row.data());
        narrow(row.data(), x.shape[2], out.dtype, out.address(t, h));
      }
    }
  }

  void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out) override {
    const int64_t width = x.shape[2];
    for (int64_t t = 0; t < x.shape[0]; ++t) {
      for (int64_t h = 0; h < x.shape[1]; ++h) {
        const float* row = x.at<float>(t, h);
        const double rms = std::sqrt(dot(row, row, width) / static_cast<double>(width) + eps);
        for (int64_t i = 0; i < width; ++i) {
          *out.at<float>(t, h, i) = static_cast<float>(row[i] / rms * (weight ? *weight.at<float>(i) : 1));
        }
      }
    }
  }

  void linear(const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out,
              Write write) override {
    for_each_head(x, [&](int64_t t, int64_t group) {
      if (write == Write::replace) std::fill_n(out.at<float>(t, group), out.shape[2], 0.0F);
      add(out.at<float>(t, group), product(*matrices[group], x.at<float>(t, group)));
    });
  }

  void rope(const Tensor& x, const Tensor& angles, Rotation rotation) override {
    const int64_t pairs = angles.shape[2];
    const bool split = rotation == Rotation::half_split;
    for_each_head(x, [&](int64_t t, int64_t h) {
      for (int64_t i = 0; i < pairs; ++i) {
        const double cos = *angles.at<float>(t, 0, i);
        const double sin = *angles.at<float>(t, 1, i) * (rotation == Rotation::interleaved_back ? -1.0 : 1.0);
        float& first = *x.at<float>(t, h, split ? i : 2 * i);
        float& second = *x.at<float>(t, h, split ? i + pairs : 2 * i + 1);
        const double turned = first * cos - second * sin;
        second = static_cast<float>(second * cos + first * sin);
        first = static_cast<float>(turned);
      }
    });
  }

  void mix(const Tensor& weights, const Tensor& x, const Tensor& out, Write write) override {
    for (int64_t t = 0; t < x.shape[0]; ++t) {
      std::vector<Row> sums(out.shape[1], Row(x.shape[2]));
      for (int64_t to = 0; to < out.shape[1]; ++to) {
        if (write == Write::add) std::copy_n(out.at<float>(t, to), x.shape[2], sums[to].begin());
        for (int64_t from = 0; from < x.shape[1]; ++from) {
          add(sums[to].data(), Row(x.at<float>(t, from), x.at<float>(t, from, x.shape[2])),
              *weights.at<float>(t, to, from));
        }
      }
      for (int64_t to = 0; to < out.shape[1]; ++to) std::ranges::copy(sums[to], out.at<float>(t, to));
    }
  }

  void gated_mlp(const Tensor& x, const GatedMlp& mlp, const Tensor& out) override {
    for (int64_t t = 0; t < x.shape[0]; ++t) add(out.at<float>(t), apply(mlp, x.at<float>(t)));
  }

  void experts(const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing,
               const Tensor& out) override {
    for (int64_t t = 0; t < x.shape[0]; ++t) {
      for (int64_t index = 0; index < routing.experts.shape[1]; ++index) {
        const int64_t expert = *routing.experts.at<int32_t>(t, index) - routing.first_expert;
        if (expert < 0 || expert >= std::ssize(experts)) continue;
        add(out.at<float>(t), apply(experts[expert], x.at<float>(t)), *routing.weights.at<float>(t, index));
      }
    }
  }

  PageRules page_rules() const override { return reference_page_rules(); }

  void write_packed_rows(const PackedPages& pages, const Sequences& sequences, const Tensor& rows,
                         const Tensor& keys, const Tensor& values) override {
    for_each_token(sequences, [&](int64_t sequence, int64_t t) {
      for (int64_t h = 0; h < pages.spec.heads; ++h) {
        float* row = stored_row(pages, sequences, sequence, *rows.at<int32_t>(t), h);
        row = std::copy_n(keys.at<float>(t, h), pages.spec.key_width, row);
        std::copy_n(values.at<float>(t, h), pages.spec.value_width, row);
      }
    });
  }

  void read_rows(const RowPages& pages, const Sequences& sequences, const Tensor& rows,
                 const Tensor& keys) override {
    for_each_token(sequences, [&](int64_t sequence, int64_t t) {
      const int64_t row = *rows.at<int32_t>(t);
      for (int64_t h = 0; h < keys.shape[1]; ++h) {
        const Row both = row < 0 ? Row(keys.shape[2]) : key_and_value(pages, sequences, sequence, row, h);
        std::copy_n(both.begin(), keys.shape[2], keys.at<float>(t, h));
      }
    });
  }

  void attend(const Tensor& queries, const Source& source, float scale, const Partial& partial) override {
    const int64_t width = queries.shape[2];
    const int64_t group = queries.shape[1] / spec_of(source.pages).heads;
    for_each_token(source.sequences, [&](int64_t sequence, int64_t t) {
      for (int64_t h = 0; h < queries.shape[1]; ++h) {
        RunningSoftmax softmax(partial, t, h);
        for_each_key(source, t, [&](int64_t key, int64_t row) {
          if (key % kSegmentKeys == 0) softmax.store();
          const Row both = key_and_value(source.pages, source.sequences, sequence, row, h / group);
          softmax.add(dot(queries.at<float>(t, h), both.data(), width) * scale * std::numbers::log2e,
                      &both[width]);
        });
        softmax.store();
      }
    });
  }

  void select_top_k(const Tensor& queries, const Tensor& weights, const Source& source,
                    const TopK& topk) override {
    Arena memory;
    Shortlist best(memory, topk.rows.shape[1]);
    for_each_token(source.sequences, [&](int64_t sequence, int64_t t) {
      best.clear();
      best.offer(topk, t);
      for_each_key(source, t, [&](int32_t place, int32_t row) {
        const Row key = key_and_value(source.pages, source.sequences, sequence, row, 0);
        double sum = 0;
        for (int64_t h = 0; h < queries.shape[1]; ++h) {
          sum += *weights.at<float>(t, h) *
                 std::max(dot(queries.at<float>(t, h), key.data(), queries.shape[2]), 0.0);
        }
        const auto score = static_cast<float>(sum);
        best.offer({&score, 1}, place);
      });
      best.store(topk, t);
    });
  }

  void for_each(int64_t items, int64_t /*item_values*/, FunctionRef<void(int64_t)> body) override {
    for (int64_t item = 0; item < items; ++item) body(item);
  }
};

}  // namespace

PageRules reference_page_rules() {
  return {[](const TrackSpec& spec, CacheFormat /*format*/, int64_t page_rows) {
    return page_rows * spec.heads * (spec.key_width + spec.value_width) * size_of(DType::f32);
  }};
}

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace farspan
