#include "backends/reference/recurrence.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "core/function_ref.h"

namespace farspan::reference {
namespace {

using Values = std::vector<float>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Runs a recurrence over each sequence. `row_of` gives the draft_values of a token. `advance` takes the state
// over such a row, and is given its token, or -1 for a draft of the step before.
void recur(const StateSpec& spec, const States& states, FunctionRef<Values(int64_t)> row_of,
           FunctionRef<void(Values&, const float*, int64_t)> advance) {
  for (int64_t sequence = 0; sequence < states.sequences(); ++sequence) {
    const StateMove& move = states.move(sequence);
    const auto draft_at = [&](SlotId slot, int64_t draft) {
      return states.slots.at<float>(slot, spec.values + draft * spec.draft_values);
    };
    Values state(spec.values);
    if (move.from >= 0) std::copy_n(states.slots.at<float>(move.from), spec.values, state.begin());
    for (int64_t draft = 0; draft < move.accepted; ++draft) advance(state, draft_at(move.from, draft), -1);

    const int64_t certain = states.start(sequence + 1) - move.drafts;
    for (int64_t token = states.start(sequence); token < states.start(sequence + 1); ++token) {
      const Values row = row_of(token);
      advance(state, row.data(), token);
      if (token + 1 == certain) std::ranges::copy(state, states.slots.at<float>(move.to));
      if (token >= certain) std::ranges::copy(row, draft_at(move.to, token - certain));
      if (const SlotId slot = *states.snapshots.at<SlotId>(token); slot >= 0)
        std::ranges::copy(state, states.snapshot_slots.at<float>(slot));
    }
  }
}

double inverse_length(const float* x, int64_t width) {
  return 1 / std::sqrt(std::inner_product(x, x + width, x, double{kDeltaEps}));
}

}  // namespace

void convolve(const Tensor& x, const Tensor& taps, const States& states, const Tensor& out) {
  const int64_t channels = x.shape[1];
  const auto row_of = [&](int64_t token) { return Values(x.at<float>(token), x.at<float>(token, channels)); };
  recur(convolution_state(taps.shape[0], channels), states, row_of,
        [&](Values& inputs, const float* row, int64_t token) {
          inputs.insert(inputs.end(), row, row + channels);
          for (int64_t i = 0; token >= 0 && i < channels; ++i) {
            double sum = 0;
            for (int64_t j = 0; j < taps.shape[0]; ++j)
              sum += double{*taps.at<float>(j, i)} * inputs[j * channels + i];
            *out.at<float>(token, i) = static_cast<float>(sum * sigmoid(sum));
          }
          inputs.erase(inputs.begin(), inputs.begin() + channels);
        });
}

void delta_rule(const DeltaInputs& inputs, const States& states, const Tensor& out) {
  const int64_t heads = inputs.values.shape[1];
  const int64_t group = heads / inputs.keys.shape[1];
  const int64_t key_width = inputs.keys.shape[2];
  const int64_t width = inputs.values.shape[2];
  const auto row_of = [&](int64_t token) {
    Values row;
    for (int64_t head = 0; head < heads; ++head) {
      const float* key = inputs.keys.at<float>(token, head / group);
      const float* value = inputs.values.at<float>(token, head);
      row.insert(row.end(), key, key + key_width);
      row.insert(row.end(), value, value + width);
      row.insert(row.end(),
                 {*inputs.betas.at<float>(token, head), *inputs.log_decays.at<float>(token, head)});
    }
    return row;
  };
  const auto advance = [&](Values& state, const float* row, int64_t token) {
    for (int64_t head = 0; head < heads; ++head) {
      const float* key = row + head * (key_width + width + 2);
      const float* value = key + key_width;
      const double key_scale = inverse_length(key, key_width);
      const double decay = std::exp(double{value[width + 1]});
      const float* query = token >= 0 ? inputs.queries.at<float>(token, head / group) : key;
      const double query_scale = inverse_length(query, key_width) / std::sqrt(key_width);
      for (int64_t j = 0; j < width; ++j) {
        float* column =
            &state[(head * width + j / kStateColumns * kStateColumns) * key_width] + j % kStateColumns;
        double recalled = 0;
        for (int64_t i = 0; i < key_width; ++i) recalled += decay * column[i * kStateColumns] * key[i];
        const double delta = value[width] * (value[j] - recalled * key_scale);
        double result = 0;
        for (int64_t i = 0; i < key_width; ++i) {
          float& entry = column[i * kStateColumns];
          entry = static_cast<float>(decay * entry + key[i] * key_scale * delta);
          result += double{entry} * query[i];
        }
        if (token >= 0) *out.at<float>(token, head, j) = static_cast<float>(result * query_scale);
      }
    }
  };
  recur(delta_state(heads, key_width, width), states, row_of, advance);
}

void gate(const Tensor& x, const Tensor& gates, Gate kind) {
  for (int64_t t = 0; t < x.shape[0]; ++t) {
    for (int64_t h = 0; h < x.shape[1]; ++h) {
      for (int64_t i = 0; i < x.shape[2]; ++i) {
        const double z = *gates.at<float>(t, h, i);
        *x.at<float>(t, h, i) *= static_cast<float>(kind == Gate::silu ? z * sigmoid(z) : sigmoid(z));
      }
    }
  }
}

}  // namespace farspan::reference
