#include "parallel/ranks/whole_tap.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "models/head_sharding.h"

namespace farspan {
namespace {

using Splits = decltype(TapSpec::parts);

// Where a rank's entries lie on the second axis of the whole value.
struct ShardLayout {
  ShardLayout(const ModelSpec& spec, const Splits& splits, std::span<const Tensor> parts,
              const Sharding& sharding) {
    for (size_t i = 0; i < parts.size(); ++i) {
      if (splits[i] == Split::own_kv_heads) {
        for (const int64_t head : HeadSharding::of(sharding, spec.heads, spec.kv_heads).kv)
          indices.push_back(width + head);
        width += spec.kv_heads;
        continue;
      }
      const Sharding cut = splits[i] == Split::own_heads ? sharding : Sharding{};
      const int64_t own = parts[i].shape[1];
      for (int64_t entry = 0; entry < own; ++entry) indices.push_back(width + cut.rank * own + entry);
      width += cut.ranks * own;
    }
  }

  // Calls `visit` with each entry's bytes in a rank's dense value, and in the whole.
  void pair_up(std::byte* own, const Tensor& whole,
               FunctionRef<void(std::byte*, std::byte*, size_t)> visit) const {
    const size_t bytes = whole.strides[1] * size_of(whole.dtype);
    for (int64_t row = 0; row < whole.shape[0]; ++row) {
      for (const int64_t index : indices)
        visit(std::exchange(own, own + bytes), whole.address(row, index), bytes);
    }
  }

  std::vector<int64_t> indices;
  int64_t width = 0;
};

}  // namespace

std::vector<float> whole_logits(ProcessGroup& process_group, const Tensor& own, int64_t vocab_size) {
  FARSPAN_INVARIANT(own.is_dense());
  const auto shards =
      process_group.gather<std::vector<float>>(std::span(own.at<float>(), own.shape.elements()));
  std::vector<float> whole;
  if (!process_group.is_leader()) return whole;
  const int64_t rows = own.shape[0];
  whole.reserve(rows * vocab_size);
  for (int64_t row = 0; row < rows; ++row) {
    for (const std::vector<float>& shard : shards) {
      const int64_t width = std::ssize(shard) / rows;
      whole.insert(whole.end(), shard.begin() + row * width, shard.begin() + (row + 1) * width);
    }
  }
  return whole;
}

bool show_whole(ProcessGroup& process_group, const ModelSpec& spec, const LayerTap& tap,
                std::span<const Tensor> parts, const Tensor& own, FunctionRef<bool(const Tensor&)> show) {
  const auto known = std::ranges::find(spec.taps[tap.layer], tap.stage, &TapSpec::name);
  const Splits splits = known != spec.taps[tap.layer].end() ? known->parts : Splits{};
  const ShardLayout layout(spec, splits, parts, process_group.rank_info().world);
  Shape shape = own.shape;
  shape[1] = layout.width;

  // Rank 0 has all of a value that is not split.
  const bool sends = process_group.is_leader() || splits != Splits{};
  std::vector<Message> sent =
      process_group.gather<Message>(std::span(own.address(0), sends ? own.bytes() : 0));
  Message whole(process_group.is_leader() ? shape.elements() * size_of(own.dtype) : 0);
  const auto value = [&] { return Tensor::dense(whole.data(), own.dtype, shape); };
  for (int64_t rank = 0; rank < std::ssize(sent) && !sent[rank].empty(); ++rank) {
    ShardLayout(spec, splits, parts, {rank, process_group.size()})
        .pair_up(sent[rank].data(), value(),
                 [](std::byte* from, std::byte* to, size_t bytes) { std::memcpy(to, from, bytes); });
  }
  if (process_group.all(!(process_group.is_leader() && show(value())))) return false;
  whole = process_group.broadcast(whole);
  layout.pair_up(own.address(0), value(),
                 [](std::byte* to, std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); });
  return true;
}

}  // namespace farspan
