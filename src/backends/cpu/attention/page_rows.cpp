#include "backends/cpu/attention/page_rows.h"

#include <algorithm>

#include "backends/cpu/attention/key_tiles.h"
#include "ops/host_backend.h"

namespace farspan::cpu {
namespace {

// About how many copied values take as long as one that is written down a column of a block.
constexpr int64_t kWrittenValue = 10;

// Writes the inverses of one head's balance, and returns them. Returns null if no balance applies.
const float* inverse_of(const Context& context, const Tensor& balance, int64_t head, float* out) {
  const float* factors = context.balance_of(balance, head);
  if (factors == nullptr) return nullptr;
  std::transform(factors, factors + balance.shape[1], out, [](float factor) { return 1 / factor; });
  return out;
}

}  // namespace

Tensor balanced(Context& context, const Tensor& rows, const Tensor& balance) {
  if (!rows || context.balance_of(balance, 0) == nullptr) return rows;
  const Tensor factors = context.scratch.tensor(balance.shape);
  for (int64_t head = 0; head < balance.shape[0]; ++head)
    inverse_of(context, balance, head, factors.at<float>(head));
  const Tensor out = context.scratch.tensor(rows.shape);
  context.pool.for_each(rows.shape[0], factors.shape.elements(), [&](int64_t token) {
    for (int64_t head = 0; head < rows.shape[1]; ++head) {
      context.table.rows.scale(rows.at<float>(token, head), factors.at<float>(head), rows.shape[2],
                               out.at<float>(token, head));
    }
  });
  return out;
}

int64_t packed_page_bytes(const TrackSpec& spec, CacheFormat format, int64_t page_rows) {
  return spec.heads * (page_rows / kBlockRows) * BlockLayout(format, spec.key_width, spec.value_width).size *
         int64_t{sizeof(Word)};
}

void write_packed_rows(Context& context, const PackedPages& pages, const Sequences& sequences,
                       const Tensor& rows, const Tensor& keys, const Tensor& values,
                       const RowPreparer& prepare) {
  const TrackSpec& spec = pages.spec;
  const PageCodec& codec = context.table.codec(pages.format);
  const BlockLayout layout = layout_of(spec, codec);
  const Arena::Scope scope(context.scratch);
  const Tensor factors =
      context.scratch.tensor({context.pool.threads(), round_up(spec.key_width + spec.value_width, kPadding)});
  // Neighbouring rows share words, so a block is one thread's.
  auto* const starts = context.scratch.array<int64_t>(rows.shape[0] + 1);
  int64_t blocks = 0;
  for_each_token(sequences, [&](int64_t sequence, int64_t token) {
    const bool goes_on = token > *sequences.query_starts.at<int32_t>(sequence) &&
                         *rows.at<int32_t>(token) / kBlockRows == *rows.at<int32_t>(token - 1) / kBlockRows;
    if (!goes_on) starts[blocks++] = token;
    starts[blocks] = token + 1;
  });
  if (blocks == 0) return;
  // The heads go to the workers in order, as in a decode's attention. So the NUMA node that first writes a
  // head's part of a page, and thereby gets it, is the one that reads it.
  const int64_t row_values = kWrittenValue * (spec.key_width + spec.value_width) + prepare.values;
  context.pool.for_each(
      spec.heads * blocks, row_values * rows.shape[0] / blocks, [&](int64_t item, int worker) {
        const int64_t head = item / blocks;
        const float* key_factors = inverse_of(context, spec.key_balance, head, factors.at<float>(worker));
        const float* value_factors =
            inverse_of(context, spec.value_balance, head, factors.at<float>(worker, spec.key_width));
        const int64_t first = starts[item % blocks];
        const int64_t sequence = sequence_of(sequences, first);
        Word* block = block_of(pages, sequences, layout, sequence, head, *rows.at<int32_t>(first));
        for (int64_t token = first; token < starts[item % blocks + 1]; ++token) {
          if (token + 2 < rows.shape[0]) {
            prefetch(keys.at<float>(token + 2, head), spec.key_width);
            prefetch(values.at<float>(token + 2, head), spec.value_width);
          }
          prepare.run(token, head);
          codec.write_row(layout, keys.at<float>(token, head), key_factors, values.at<float>(token, head),
                          value_factors, block, *rows.at<int32_t>(token) % kBlockRows);
        }
      });
}

void read_rows(Context& context, const RowPages& pages, const Sequences& sequences, const Tensor& rows,
               const Tensor& keys) {
  const auto read = [&](const Channels& channels, RowSlot place, int64_t head, float* out) {
    const std::byte* codes = channels.codes.address(place.page, place.slot, head);
    const std::byte* scales =
        channels.scales ? channels.scales.address(place.page, place.slot, head) : nullptr;
    StoredRows stored = stored_rows(channels);
    stored.codes = &codes;
    if (channels.scales) stored.scales = &scales;
    context.table.rows.widen(stored, 0, out);
  };
  context.pool.for_each(rows.shape[0], keys.shape[1] * keys.shape[2], [&](int64_t token) {
    const int64_t row = *rows.at<int32_t>(token);
    for (int64_t head = 0; head < keys.shape[1]; ++head) {
      float* key = keys.at<float>(token, head);
      if (row < 0) {
        std::fill_n(key, keys.shape[2], 0.0F);
        continue;
      }
      const RowSlot place = place_of(pages, sequences, sequence_of(sequences, token), row);
      read(pages.key, place, head, key);
      if (pages.key_rope) read(pages.key_rope, place, head, key + pages.key.width());
    }
  });
}

}  // namespace farspan::cpu
