#include "backends/cuda/attention.h"

#include <algorithm>
#include <numbers>

#include "backends/cuda/views.h"
#include "core/error.h"
#include "core/numbers.h"

namespace farspan::cuda {
namespace {

bool is_empty(const Partial& partial) { return partial.max.shape.elements() == 0; }

AttendArgs arguments(const Tensor& queries, const Source& source, float scale, const Partial& partial) {
  return {.queries = rows_of<const float>(queries),
          .key_width = static_cast<int>(queries.shape[2]),
          .group = static_cast<int>(queries.shape[1] / spec_of(source.pages).heads),
          .scale = static_cast<float>(scale * std::numbers::log2e),
          .sequences = view_of(source.sequences),
          .ranges = rows_of<const int32_t>(source.ranges),
          .lists = {},
          .partial = view_of(partial),
          .split = {}};
}

// No query sees a key or a rank past `most_keys`.
template <class View>
void run(AttendArgs args, const View& pages, int64_t most_keys, const AttentionOptions& options,
         const Queue& queue) {
  const int64_t heads = args.partial.heads;
  const int64_t width = args.partial.width;
  const int64_t rows = args.partial.tokens * heads;
  const int64_t segments = ceil_div(most_keys, kSegment);
  const Arena::Scope scope(queue.scratch);
  if (rows >= options.split_below_rows || segments < 2 || segments >= 1 << 16 ||
      rows * segments * (width + 2) * size_of(DType::f32) > options.scratch_bytes) {
    return launch_attend(args, pages, queue.stream);
  }
  args.segments = static_cast<int>(segments);
  args.split = args.partial;
  args.split.values = {queue.scratch.array<float>(rows * segments * width), heads * width, width};
  args.split.max = {queue.scratch.array<float>(rows * segments), heads, 1};
  args.split.sum = {queue.scratch.array<float>(rows * segments), heads, 1};
  launch_attend(args, pages, queue.stream);
  launch_fold_segments(args, queue.stream);
}

// As many tokens at a time as have room for their lists.
void attend_lists(const Tensor& queries, const Source& source, float scale, const Partial& partial,
                  const AttentionOptions& options, const Queue& queue) {
  const RowPagesView pages = view_of(std::get<RowPages>(source.pages));
  const int64_t width = source.indices.shape[1];
  const int64_t token_bytes = width * int64_t{sizeof(Place)} + 2 * size_of(DType::i32);
  const int64_t at_once = options.scratch_bytes / token_bytes;
  require(at_once > 0, "CUDA attention needs {} bytes of scratch memory for a list of {} rows, got {}",
          token_bytes, width, options.scratch_bytes);
  for (int64_t first = 0; first < queries.shape[0]; first += at_once) {
    const int64_t end = std::min(first + at_once, queries.shape[0]);
    AttendArgs args = arguments(queries.slice(0, first, end), source, scale, partial.slice(first, end));
    const Arena::Scope scope(queue.scratch);
    AttentionOptions rest = options;
    rest.scratch_bytes -= (end - first) * token_bytes;
    const ListArgs lists{.indices = rows_of<const int32_t>(source.indices),
                         .width = static_cast<int>(width),
                         .first_token = static_cast<int>(first),
                         .tokens = args.partial.tokens,
                         .sequences = args.sequences,
                         .page_rows = pages.page_rows,
                         .lists = {queue.scratch.array<Place>((end - first) * width), width},
                         .ranges = {queue.scratch.array<int32_t>((end - first) * 2), 2}};
    launch_resolve_lists(lists, queue.stream);
    args.lists = {lists.lists.data, width};
    args.ranges = {lists.ranges.data, 2};
    run(args, pages, width, rest, queue);
  }
}

}  // namespace

int64_t Attention::page_bytes(const TrackSpec& spec, int64_t page_rows) const {
  return packed_page_bytes(spec, page_rows);
}

void Attention::write_rows(const PackedPages& pages, const Sequences& sequences, const Tensor& rows,
                           const Tensor& keys, const Tensor& values, const Queue& queue) const {
  if (rows.shape[0] == 0) return;
  launch_write({.sequences = view_of(sequences),
                .rows = rows.at<int32_t>(),
                .keys = rows_of<const float>(keys),
                .values = rows_of<const float>(values),
                .tokens = static_cast<int>(rows.shape[0]),
                .heads = static_cast<int>(pages.spec.heads),
                .key_width = static_cast<int>(pages.spec.key_width),
                .value_width = static_cast<int>(pages.spec.value_width)},
               view_of(pages), queue.stream);
}

void Attention::clear(const Partial& partial, const Queue& queue) const {
  if (!is_empty(partial)) launch_clear(view_of(partial), queue.stream);
}

void Attention::attend(const Tensor& queries, const Source& source, float scale, const Partial& partial,
                       const Queue& queue) const {
  require(!source.exact && !options_.exact,
          "CUDA attention rounds to float16, so it cannot read a source exactly");
  if (is_empty(partial)) return;
  if (source.indices) return attend_lists(queries, source, scale, partial, options_, queue);
  const AttendArgs args = arguments(queries, source, scale, partial);
  const int64_t pages = source.sequences.block_table.shape[1];
  if (const auto* packed = std::get_if<PackedPages>(&source.pages)) {
    return run(args, view_of(*packed), pages * packed->page_rows, options_, queue);
  }
  const auto& rows = std::get<RowPages>(source.pages);
  run(args, view_of(rows), pages * rows.page_rows(), options_, queue);
}

void Attention::merge(const Tensor& values, const Tensor& lse, const Partial& partial,
                      const Queue& queue) const {
  if (is_empty(partial)) return;
  launch_merge(rows_of<const float>(values), rows_of<const float>(lse), view_of(partial), queue.stream);
}

void Attention::finish(const Partial& partial, const Tensor& sink, const Tensor& lse,
                       const Queue& queue) const {
  if (!is_empty(partial))
    launch_finish(view_of(partial), sink.at<float>(), rows_of<float>(lse), queue.stream);
}

}  // namespace farspan::cuda
