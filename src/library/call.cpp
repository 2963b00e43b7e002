#include "library/call.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"
#include "core/integers.h"
#include "formats/numbers.h"
#include "library/arguments.h"

namespace farspan::library {
namespace {

constexpr int64_t kCpuChunkValues = int64_t{4} << 20;
// A chunk fits an arena's first block. Even MLA's 128 heads then give each of 132 SMs ten blocks.
constexpr int64_t kGpuChunkValues = int64_t{48} << 20;

template <class Integer>
int64_t read(const void* address) {
  Integer value = 0;
  std::memcpy(&value, address, sizeof value);
  return value;
}

int64_t read_integer(DType dtype, const void* address) {
  return dtype == DType::i32 ? read<int32_t>(address) : read<int64_t>(address);
}

Tensor as_matrix(const Tensor& integers) { return integers.rank() == 1 ? with_axis(integers, 0) : integers; }

void narrow_on_host(const Tensor& integers, int32_t* out) {
  using Limits = std::numeric_limits<int32_t>;
  for (int64_t row = 0; row < integers.shape[0]; ++row) {
    for (int64_t column = 0, columns = integers.shape[1]; column < columns; ++column) {
      const int64_t value = read_integer(integers.dtype, integers.address(row, column));
      *out++ = static_cast<int32_t>(std::clamp<int64_t>(value, Limits::min(), Limits::max()));
    }
  }
}

}  // namespace

Context::Context(std::unique_ptr<Backend> host_backend, int threads)
    : backend(std::move(host_backend)),
      chunk_values(kCpuChunkValues),
      min_chunk_tokens(4 * int64_t{threads}) {}  // each thread needs tokens of its own

Context::Context(std::unique_ptr<CudaBackend> cuda_backend, int gpu_index)
    : cuda(cuda_backend.get()),
      gpu(gpu_index),
      backend(std::move(cuda_backend)),
      chunk_values(kGpuChunkValues),
      gpu_memory(&backend->device()->memory()) {}

Call::Call(Context& context)
    : backend(*context.backend),
      cuda(context.cuda),
      memory(context.gpu_memory ? *context.gpu_memory : context.host_memory),
      host_memory(context.host_memory),
      context_(context),
      scope_(memory),
      host_scope_(host_memory) {}

void Call::run(Context& context, void* stream, FunctionRef<void(const Call&)> body) {
  const std::scoped_lock lock(context.mutex);
  if (context.cuda == nullptr) return body(Call(context));
  context.cuda->device()->enter([&] {
    context.cuda->use_stream(stream);
    body(Call(context));
  });
}

std::optional<int> Call::gpu_holding(const Tensor& tensor) const {
  if (cuda == nullptr || !tensor || tensor.shape.elements() == 0) return {};
  return cuda->gpu_holding(tensor.data);
}

bool Call::is_on_gpu(std::string_view name, const Tensor& tensor) const {
  const std::optional<int> gpu = gpu_holding(tensor);
  if (!gpu) return false;
  require(*gpu == context_.gpu, "{}: expected memory of GPU {}, got that of GPU {}", name, context_.gpu,
          *gpu);
  const auto size = static_cast<uintptr_t>(size_of(tensor.dtype));
  const uintptr_t excess = reinterpret_cast<uintptr_t>(tensor.data) % size;
  require(excess == 0, "{}: a GPU needs {} at a multiple of {} bytes, got an address {} past one", name,
          name_of(tensor.dtype), size, excess);
  return true;
}

void Call::check_device(std::string_view name, const PagedRows& argument) const {
  if (cuda == nullptr) return;
  const auto check = [&](const Tensor& tensor) {
    require(!tensor || tensor.shape.elements() == 0 || is_on_gpu(name, tensor),
            "{}: expected memory of GPU {}, got the host's", name, context_.gpu);
  };
  if (const auto* fp8 = std::get_if<Fp8Pages>(&argument)) {
    for (const Tensor& part : {fp8->codes, fp8->rope, fp8->scales}) check(part);
  } else {
    check(std::get<Tensor>(argument));
  }
}

Tensor Call::as_int32(std::string_view name, const Tensor& integers) const {
  require(integers.dtype == DType::i32 || integers.dtype == DType::i64,
          "{}: expected dtype int32 or int64, got {}", name, name_of(integers.dtype));
  const bool on_gpu = is_on_gpu(name, integers);
  const bool aligned = reinterpret_cast<uintptr_t>(integers.data) % sizeof(int32_t) == 0;
  if (integers.dtype == DType::i32 && integers.strides[-1] == 1 && aligned) return integers;

  const Tensor copy = (on_gpu ? memory : host_memory).tensor(integers.shape, DType::i32);
  on_gpu ? cuda->copy_integers(as_matrix(integers), as_matrix(copy))
         : narrow_on_host(as_matrix(integers), copy.at<int32_t>());
  return copy;
}

Tensor Call::read_int32(std::string_view name, const Tensor& integers) const {
  Tensor narrow = as_int32(name, integers);
  if (!gpu_holding(narrow)) return narrow;
  if (!narrow.is_dense()) {
    narrow = memory.tensor(integers.shape, DType::i32);
    cuda->copy_integers(integers, narrow);
  }
  const Tensor copy = host_memory.tensor(integers.shape, DType::i32);
  backend.device()->download(copy.data, narrow.data, copy.bytes());
  return copy;
}

int64_t Call::integer_at(const Tensor& integers, int64_t row, int64_t column) const {
  const std::byte* address = as_matrix(integers).address(row, column);
  if (!gpu_holding(integers)) return read_integer(integers.dtype, address);
  int64_t copy = 0;
  backend.device()->download(&copy, address, size_of(integers.dtype));
  return read_integer(integers.dtype, &copy);
}

// All tensors go in one transfer, since each costs about as much as a launch.
void Call::to_device(std::initializer_list<Tensor*> tensors) const {
  if (cuda == nullptr) return;
  const auto room_for = [](const Tensor* tensor) { return round_up(tensor->bytes(), 16); };
  std::vector<Tensor*> moving;
  int64_t bytes = 0;
  for (Tensor* tensor : tensors) {
    if (!*tensor || gpu_holding(*tensor)) continue;
    moving.push_back(tensor);
    bytes += room_for(tensor);
  }
  const Arena::Scope scope(host_memory);
  std::byte* const packed = host_memory.bytes(bytes);
  std::byte* const target = memory.bytes(bytes);
  int64_t offset = 0;
  for (Tensor* tensor : moving) {
    const Tensor rows = as_matrix(*tensor);
    for (int64_t row = 0, width = rows.shape[1]; width > 0 && row < rows.shape[0]; ++row) {
      std::copy_n(rows.at<int32_t>(row), width, reinterpret_cast<int32_t*>(packed + offset) + row * width);
    }
    *tensor = Tensor::dense(target + offset, DType::i32, tensor->shape);
    offset += room_for(tensor);
  }
  backend.device()->upload(target, packed, bytes);
}

Tensor Call::as_float32(const Tensor& x) const {
  const auto by_head = [](Tensor tensor) {
    while (tensor.rank() < 3) tensor = with_axis(tensor, tensor.rank() - 1);
    return tensor;
  };
  const Tensor out = memory.tensor(x.shape);
  backend.convert(by_head(x), by_head(out));
  return out;
}

void Call::for_each_chunk(int64_t tokens, int64_t values_per_token,
                          FunctionRef<void(int64_t, int64_t)> body) const {
  const int64_t longest =
      std::max(context_.chunk_values / std::max<int64_t>(values_per_token, 1), context_.min_chunk_tokens);
  const int64_t chunks = ceil_div(tokens, longest);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const Arena::Scope scope(memory);
    const Arena::Scope host_scope(host_memory);
    body(tokens * chunk / chunks, tokens * (chunk + 1) / chunks);
  }
}

}  // namespace farspan::library
