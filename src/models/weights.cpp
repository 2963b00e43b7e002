#include "models/weights.h"

#include <array>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/numbers.h"

namespace farspan {

Tensor Weights::mapped(const std::string& name, const Shape& shape) const {
  const Tensor tensor = checkpoint_.tensor(name);
  if (!is_float(tensor.dtype)) {
    refuse("tensor {} has dtype {}; weights must be bfloat16, float16 or float32", name,
           name_of(tensor.dtype));
  }
  if (tensor.shape != shape) {
    refuse("tensor {} has shape {}, but the config implies {}", name, tensor.shape.str(), shape.str());
  }
  return tensor;
}

Vector Weights::vector(const std::string& name, int64_t size) const {
  const Tensor tensor = mapped(name, {size});
  Vector values(size);
  widen(tensor.data, tensor.dtype, size, values.data());
  checkpoint_.release(tensor);
  return values;
}

Linear Weights::linear(const std::string& name, const Shape& shape, bool biased) const {
  return {mapped(name + ".weight", shape), biased ? vector(name + ".bias", shape[0]) : Vector{}};
}

std::unique_ptr<Matrix> Weights::matrix(const std::vector<Linear>& layers, const MatrixOptions& options) {
  if (backend_ == nullptr) return std::make_unique<Matrix>();
  MatrixSource source{
      .parts = {}, .exact = options.exact, .done_with = [&checkpoint = checkpoint_](const Tensor& run) {
        checkpoint.release(run);
      }};
  Vector bias;
  for (const Linear& layer : layers) {
    source.parts.push_back(layer.weight);
    FARSPAN_INVARIANT(layer.bias.empty() == layers[0].bias.empty());
    bias.insert(bias.end(), layer.bias.begin(), layer.bias.end());
  }
  source.bias = view(bias);
  if (const std::span<const float> balance = options.input_balance; !balance.empty()) {
    source.input_balance = Tensor::dense(balance.data(), DType::f32, {std::ssize(balance)});
  }
  std::unique_ptr<Matrix> matrix = backend_->prepare(source);
  bytes_ += matrix->bytes;
  return matrix;
}

Vector Weights::output_sizes(const Linear& layer, std::span<const float> input_sizes) const {
  Vector sizes(layer.weight.shape[0], 1);
  if (backend_ == nullptr) return sizes;
  // Sums side by side, which the compiler may put in one vector without reordering any.
  constexpr int64_t kSums = 16;
  const int64_t inputs = layer.weight.shape[1];
  Vector row(round_up(inputs, kSums));
  for (int64_t output = 0; output < std::ssize(sizes); ++output) {
    widen(layer.weight.address(output), layer.weight.dtype, inputs, row.data());
    for (int64_t i = 0; i < inputs; ++i) row[i] *= input_sizes[i];
    std::array<float, kSums> sums{};
    for (int64_t first = 0; first < inputs; first += kSums) {
      for (int64_t i = 0; i < kSums; ++i) sums[i] += row[first + i] * row[first + i];
    }
    const float bias = layer.bias.empty() ? 0 : layer.bias[output];
    sizes[output] = std::sqrt(std::accumulate(sums.begin(), sums.end(), bias * bias));
  }
  return sizes;
}

}  // namespace farspan
