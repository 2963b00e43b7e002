#include "ops/host_backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "formats/numbers.h"
#include "platform/thread_pool.h"

namespace farspan {
namespace {

// About how many plain values cost as much as one that takes an exponential.
constexpr int64_t kSlowValue = 16;

template <class... Index>
std::span<float> row_at(const Tensor& x, Index... index) {
  return {x.at<float>(index...), static_cast<size_t>(x.shape[-1])};
}

}  // namespace

void HostBackend::take_rows(const Weight& table, const Tensor& ids, const Tensor& out) {
  for_each(ids.shape[0], 4 * table.inputs(), [&](int64_t t) {
    if (table.codes.dtype == DType::i32) {
      std::memcpy(out.address(t), table.row_at(*ids.at<int32_t>(t)), table.inputs() * sizeof(int32_t));
    } else {
      table.read(*ids.at<int32_t>(t), 0, table.inputs(), out.at<float>(t));
    }
  });
}

void HostBackend::rope_angles(const Tensor& positions, const Tensor& frequencies, float scale,
                              const Tensor& out) {
  for_each(positions.shape[0], 4 * frequencies.shape[0] * kSlowValue, [&](int64_t t) {
    for (int64_t i = 0; i < frequencies.shape[0]; ++i) {
      const double angle = static_cast<float>(*positions.at<int32_t>(t)) * *frequencies.at<float>(i);
      *out.at<float>(t, 0, i) = static_cast<float>(std::cos(angle)) * scale;
      *out.at<float>(t, 1, i) = static_cast<float>(std::sin(angle)) * scale;
    }
  });
}

void HostBackend::layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps,
                             const Tensor& out) {
  for_each(x.shape[0], x.shape[1] * kSlowValue, [&](int64_t t) {
    farspan::layer_norm(row_at(x, t), weight.at<float>(), bias.at<float>(), eps, out.at<float>(t));
  });
}

void HostBackend::hadamard(const Tensor& x) {
  for_each_head(x, [&](int64_t t, int64_t h) { farspan::hadamard(row_at(x, t, h)); });
}

void HostBackend::round_as(const Tensor& x, const Coding& coding) {
  for_each_head(x, [&](int64_t t, int64_t h) { farspan::round_as(coding, row_at(x, t, h)); });
}

void HostBackend::mark_non_finite(const Tensor& x, int32_t mark, const Tensor& marks) {
  for_each(x.shape[0], x.shape[1] * x.shape[2], [&](int64_t t) {
    for (int64_t h = 0; h < x.shape[1] && *marks.at<int32_t>(t) == 0; ++h) {
      if (!all_finite(row_at(x, t, h))) *marks.at<int32_t>(t) = mark;
    }
  });
}

void HostBackend::choose_experts(const Tensor& logits, const Tensor& bias, const RouterOptions& options,
                                 const Tensor& chosen) {
  for_each(logits.shape[0], logits.shape[1] * kSlowValue, [&](int64_t t) {
    farspan::choose_experts(logits.at<float>(t), logits.shape[1], bias.at<float>(), options,
                            chosen.at<int32_t>(t));
  });
}

void HostBackend::routing_weights(const Tensor& logits, const RouterOptions& options,
                                  const Routing& routing) {
  for_each(logits.shape[0], logits.shape[1], [&](int64_t t) {
    farspan::routing_weights(logits.at<float>(t), logits.shape[1], options, routing.experts.at<int32_t>(t),
                             routing.weights.at<float>(t));
  });
}

void HostBackend::stream_weights(const Tensor& y, const Tensor& base, const Tensor& scales,
                                 const StreamOptions& options, const Tensor& out) {
  for_each(y.shape[0], y.shape[1] * options.rounds * kSlowValue, [&](int64_t t) {
    farspan::stream_weights(row_at(y, t), base.at<float>(), scales.at<float>(), options, out.at<float>(t));
  });
}

void HostBackend::pool(const Tensor& fresh, const Source& earlier, const Tensor& biases, const Tensor& out) {
  const auto& pages = std::get<RowPages>(earlier.pages);
  const int64_t ratio = biases.shape[0];
  const int64_t width = out.shape[1];
  for_each(out.shape[0], biases.shape[1] * kSlowValue, [&](int64_t t) {
    const int64_t begin = *earlier.ranges.at<int32_t>(t, 0);
    const int64_t end = *earlier.ranges.at<int32_t>(t, 1);
    std::fill_n(out.at<float>(t), width, 0.0F);
    if (end % ratio != 0) return;
    const int64_t sequence = sequence_of(earlier.sequences, t);
    std::array<PooledRow, 2 * kMaxRatio> rows{};
    for (int64_t row = begin; row < end; ++row) {
      const int64_t token = t + 1 - (end - row);
      const float* values = nullptr;
      if (token >= *earlier.sequences.query_starts.at<int32_t>(sequence)) {
        values = fresh.at<float>(token);
      } else {
        const RowSlot place = place_of(pages, earlier.sequences, sequence, row);
        values = pages.key.codes.at<float>(place.page, place.slot);
      }
      const int64_t first = row < end - ratio ? 0 : biases.shape[1] - width;
      rows[row - begin] = {values + first, values + biases.shape[1] + first,
                           biases.at<float>(row % ratio, first)};
    }
    farspan::pool(std::span(rows).first(end - begin), row_at(out, t));
  });
}

void HostBackend::delta_gates(const Tensor& b, const Tensor& a, const Tensor& a_log, const Tensor& dt_bias,
                              const Tensor& betas, const Tensor& log_decays) {
  const int64_t group = b.shape[2];
  for_each(b.shape[0], 4 * betas.shape[1] * kSlowValue, [&](int64_t t) {
    for (int64_t h = 0; h < betas.shape[1]; ++h) {
      *betas.at<float>(t, h) = delta_beta(*b.at<float>(t, h / group, h % group));
      *log_decays.at<float>(t, h) =
          delta_log_decay(*a.at<float>(t, h / group, h % group), *a_log.at<float>(h), *dt_bias.at<float>(h));
    }
  });
}

void HostBackend::clear(const Partial& partial) {
  for (int64_t t = 0; t < partial.max.shape[0]; ++t) {
    std::fill_n(partial.max.at<float>(t), partial.max.shape[1], -std::numeric_limits<float>::infinity());
    std::fill_n(partial.sum.at<float>(t), partial.sum.shape[1], 0.0F);
  }
}

void HostBackend::merge(const Tensor& values, const Tensor& lse, const Partial& partial) {
  const int64_t width = values.shape[2];
  for_each_head(values, [&](int64_t t, int64_t h) {
    const double score = *lse.at<float>(t, h) * std::numbers::log2e;
    if (std::isinf(score)) return;
    float& max = *partial.max.at<float>(t, h);
    float& sum = *partial.sum.at<float>(t, h);
    float* into = partial.values.at<float>(t, h);
    if (sum == 0) std::fill_n(into, width, 0.0F);
    const float new_max = std::max(max, static_cast<float>(score));
    const float kept = std::exp2(max - new_max);
    const auto added = static_cast<float>(std::exp2(score - new_max));
    const float* from = values.at<float>(t, h);
    for (int64_t i = 0; i < width; ++i) into[i] = into[i] * kept + from[i] * added;
    sum = sum * kept + added;
    max = new_max;
  });
}

void HostBackend::finish(const Partial& partial, const Tensor& sink, const Tensor& lse) {
  const int64_t width = partial.values.shape[2];
  for_each_head(partial.values, [&](int64_t t, int64_t h) {
    const double max = *partial.max.at<float>(t, h);
    double sum = *partial.sum.at<float>(t, h);
    float* values = partial.values.at<float>(t, h);
    if (lse) *lse.at<float>(t, h) = static_cast<float>(max * std::numbers::ln2 + std::log(sum));
    if (sum == 0) return void(std::fill_n(values, width, 0.0F));
    if (sink) sum += std::exp2(*sink.at<float>(h) * std::numbers::log2e - max);
    const auto factor = static_cast<float>(1 / sum);
    for (int64_t i = 0; i < width; ++i) values[i] *= factor;
  });
}

void HostBackend::clear(const TopK& topk) {
  for (int64_t t = 0; t < topk.rows.shape[0]; ++t)
    std::fill_n(topk.rows.at<int32_t>(t), topk.rows.shape[1], -1);
}

void HostBackend::write_rows(const Pages& pages, const Sequences& sequences, const Tensor& rows,
                             const Tensor& keys, const Tensor& values) {
  if (const auto* packed = std::get_if<PackedPages>(&pages))
    return write_packed_rows(*packed, sequences, rows, keys, values);
  const auto& plain = std::get<RowPages>(pages);
  // In a ring, a later row replaces an earlier one, so each place is one thread's.
  const int64_t tasks = thread_pool() != nullptr ? 2 * thread_pool()->threads() : 1;
  for_each(tasks, keys.shape.elements() * 4 / tasks, [&](int64_t task) {
    for_each_token(sequences, [&](int64_t sequence, int64_t t) {
      const int64_t row = *rows.at<int32_t>(t);
      if (row < 0) return;
      const RowSlot place = place_of(plain, sequences, sequence, row);
      if ((place.page * plain.page_rows() + place.slot) / 2 % tasks != task) return;
      for (int64_t h = 0; h < keys.shape[1]; ++h) {
        write_channels(plain.key, place, h, keys.at<float>(t, h));
        if (plain.key_rope) write_channels(plain.key_rope, place, h, keys.at<float>(t, h, plain.key.width()));
        if (plain.value) write_channels(plain.value, place, h, values.at<float>(t, h));
      }
    });
  });
}

}  // namespace farspan
