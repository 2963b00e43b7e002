#include "backends/cuda/attention/attention.h"

#include <algorithm>
#include <numbers>

#include "backends/cuda/attention/attention_views.h"
#include "backends/cuda/attention/latent_views.h"
#include "backends/cuda/attention/rotation_args.h"
#include "backends/cuda/attention/row_pages.h"
#include "backends/cuda/device/hopper.h"
#include "backends/cuda/rows/rows.h"
#include "core/error.h"
#include "core/integers.h"

namespace farspan::cuda {
namespace {

constexpr int64_t kMaxKeys = int64_t{1} << 30;
// Hopper first copies row pages into packed ones if a sequence has this many query rows for each KV head.
constexpr int64_t kPackFromRows = 512;
constexpr int kPackedCopyShift = 7;  // log2 of the rows of that copy's pages

bool is_empty(const Partial& partial) { return partial.max.shape.elements() == 0; }

bool packs_float16(const TrackSpec& spec, CacheFormat format) {
  return format != CacheFormat::float32 && suits_tensor_cores(spec);
}

template <class Float>
bool is_in_pairs(const Rows<Float>& rows, int width) {
  return (width | rows.token_stride | rows.head_stride) % 2 == 0 &&
         reinterpret_cast<uintptr_t>(rows.data) % 8 == 0;
}

// The kernels for packed pages give the same bits, so the shape of the batch may choose among them.
void launch_on_packed(const AttendArgs& args, const PackedView& pages, const Queue& queue) {
  if (args.partial.tokens * ceil_div(args.group, kDecodeRows) <= 2 * int64_t{args.sequences.count})
    return launch_attend_decode(args, pages, queue.stream);
  if (!has_hopper()) return launch_attend_packed(args, pages, queue.stream);
  const Arena::Scope scope(queue.scratch);
  launch_attend_prefill(args, pages, queue.scratch.array<int32_t>(1), queue.stream);
}

// Chooses the arithmetic with which a source's pages are read. Nothing but their format decides it.
class PageReader {
 public:
  PageReader(const Source& source, const AttentionOptions& options) {
    if (const auto* rows = std::get_if<RowPages>(&source.pages)) {
      pages_ = view_of(*rows);
      on_tensor_cores_ = !options.exact && !source.exact && suits_tensor_cores(*rows);
      if (on_tensor_cores_) latents_ = latent_view_of(*rows);
      page_rows_ = rows->page_rows();
      return;
    }
    const auto& packed = std::get<PackedPages>(source.pages);
    on_tensor_cores_ = packs_float16(packed.spec, packed.format);
    page_rows_ = packed.page_rows;
    if (on_tensor_cores_) {
      pages_ = float16_view_of(packed);
    } else {
      pages_ = view_of(float32_rows_of(packed));
    }
  }

  explicit PageReader(const PackedView& pages)
      : pages_(pages), on_tensor_cores_(true), page_rows_(1 << pages.page_shift) {}

  int64_t page_rows() const { return page_rows_; }
  // See AttendArgs::whole.
  bool takes_whole(int64_t width) const {
    return on_tensor_cores_ && (std::holds_alternative<PackedView>(pages_) || width <= kMaxWholeRowWidth);
  }
  // Such a kernel takes all of AttentionOperands. It leaves only a split-K to be finished.
  bool works_in_place() const { return latents_.has_value(); }

  bool can_store(const PartialView& into) const {
    return !on_tensor_cores_ || is_in_pairs(into.values, into.width);
  }

  // Returns the row pages if a packed copy of them pays, and else null.
  const RowPagesView* worth_packing(const AttendArgs& args) const {
    const bool pays = int64_t{args.partial.tokens} * args.group >= kPackFromRows * args.sequences.count;
    const bool fits = std::max(args.key_width, args.partial.width) <= kMaxPackedCopyWidth;
    return on_tensor_cores_ && pays && fits && has_hopper() ? std::get_if<RowPagesView>(&pages_) : nullptr;
  }

  void launch(AttendArgs args, const AttentionOperands& operands, const Queue& queue) const {
    const Stream stream = queue.stream;
    if (latents_) return launch_attend_latents(latent_arguments(args, *latents_, operands), stream);
    args.in_pairs = is_in_pairs(args.queries, args.key_width);
    if (const auto* packed = std::get_if<PackedView>(&pages_)) {
      args.in_pairs &= is_in_pairs(packed->balance, args.key_width);
      return launch_on_packed(args, *packed, queue);
    }
    const auto& rows = std::get<RowPagesView>(pages_);
    on_tensor_cores_ ? launch_attend_rows(args, rows, stream) : launch_attend_float32(args, rows, stream);
  }

 private:
  std::variant<PackedView, RowPagesView> pages_{PackedView{}};
  std::optional<LatentPagesView> latents_;
  bool on_tensor_cores_ = false;
  int64_t page_rows_ = 0;
};

WriteArgs write_args(const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                     const Tensor& values) {
  return {.sequences = view_of(sequences),
          .rows = rows.at<int32_t>(),
          .keys = rows_of<const float>(keys),
          .values = rows_of<const float>(values),
          .tokens = static_cast<int>(rows.shape[0]),
          .heads = static_cast<int>(keys.shape[1]),
          .key_width = static_cast<int>(keys.shape[2]),
          .value_width = static_cast<int>(values.shape[2])};
}

AttendArgs arguments(const AttentionOperands& operands, const Source& source, int64_t max_keys) {
  require(max_keys <= kMaxKeys, "CUDA attention takes at most 2^30 rows of a sequence, got room for {}",
          max_keys);
  const TrackSpec spec = spec_of(source.pages);
  return {.queries = rows_of<const float>(operands.queries),
          .key_width = static_cast<int>(spec.key_width),
          .group = static_cast<int>(operands.queries.shape[1] / spec.heads),
          .scale = static_cast<float>(operands.scale * std::numbers::log2e),
          .sequences = view_of(source.sequences),
          .ranges = rows_of<const int32_t>(source.ranges),
          .lists = {},
          .partial = view_of(operands.partial),
          .split = {},
          .max_keys = static_cast<int>(max_keys)};
}

void write_result(const AttentionOperands& operands, Stream stream) {
  if (!operands.out) return;
  launch_finish(view_of(operands.partial), operands.sink.at<float>(), rows_of<float>(operands.lse), stream);
  if (operands.out.data != operands.partial.values.data)
    convert(operands.partial.values, operands.out, stream);
}

// Split-K takes as many segments in a round as fit
// the scratch memory. It changes no bit, so it also serves a partial result that the kernel cannot store
// itself.
void launch_attention(AttendArgs args, const AttentionOperands& operands, const PageReader& reader,
                      const AttentionOptions& options, const Queue& queue) {
  const int64_t heads = args.partial.heads;
  const int64_t width = round_up(args.partial.width, 2);
  const int64_t rows = args.partial.tokens * heads;
  const int64_t segments = ceil_div(args.max_keys, kSegment);
  const int64_t room = options.scratch_bytes / (rows * (width + 2) * size_of(DType::f32));
  const int64_t per_round = std::max<int64_t>(1, std::min(segments, room));
  if ((rows >= options.split_below_rows || per_round == 1) && reader.can_store(args.partial)) {
    reader.launch(args, operands, queue);
    if (!reader.works_in_place()) write_result(operands, queue.stream);
    return;
  }

  const Arena::Scope scope(queue.scratch);
  SplitKeys& split = args.split;
  split = {
      .segments = static_cast<int>(per_round), .max_blocks = options.split_blocks, .results = args.partial};
  split.results.values = {queue.scratch.array<float>(rows * per_round * width), heads * width, width};
  split.results.max = {queue.scratch.array<float>(rows * per_round), heads, 1};
  split.results.sum = {queue.scratch.array<float>(rows * per_round), heads, 1};
  for (; split.first_segment < segments; split.first_segment += split.segments) {
    reader.launch(args, operands, queue);
    launch_fold_segments(args, queue.stream);
  }
  write_result(operands, queue.stream);
}

// Each round copies as many KV heads as the scratch memory has room for. Returns false if that is none.
bool attend_packed_copy(const AttendArgs& all, const RowPagesView& rows, const AttentionOptions& options,
                        const Queue& queue) {
  const TrackSpec head{.heads = 1, .key_width = all.key_width, .value_width = all.partial.width};
  const int64_t entries = ceil_div(all.max_keys, 1 << kPackedCopyShift);
  const int64_t pages = all.sequences.count * entries;
  const int64_t head_bytes = float16_row_bytes(head) << kPackedCopyShift;
  const int64_t table_bytes = pages * size_of(DType::i32);
  const int heads = all.partial.heads / all.group;
  const int64_t room = std::min<int64_t>(heads, (options.scratch_bytes - table_bytes) / (pages * head_bytes));
  if (room <= 0) return false;

  const auto per_round = static_cast<int>(ceil_div(heads, ceil_div(heads, room)));
  const Arena::Scope scope(queue.scratch);
  AttentionOptions rest = options;
  rest.scratch_bytes -= table_bytes + pages * per_round * head_bytes;
  PackedCopy copy{.pages = float16_view_of({head, queue.scratch.bytes(pages * per_round * head_bytes),
                                            1 << kPackedCopyShift, per_round * head_bytes}),
                  .table = {queue.scratch.array<int32_t>(pages), entries}};
  for (; copy.first_head < heads; copy.first_head += per_round) {
    copy.heads = std::min(per_round, heads - copy.first_head);
    launch_pack_rows(all, rows, copy, queue.stream);
    AttendArgs args = all;
    args.sequences.block_table = {copy.table.data, entries};
    args.partial.heads = copy.heads * all.group;
    args.queries.data += copy.first_head * all.group * args.queries.head_stride;
    for (Rows<float>* part : {&args.partial.max, &args.partial.sum, &args.partial.values})
      part->data += copy.first_head * all.group * part->head_stride;
    launch_attention(args, {}, PageReader(copy.pages), rest, queue);
  }
  return true;
}

// Source::first_row moves neither a segment nor a tile.
void attend_ranges(const AttentionOperands& operands, const Source& source, bool whole,
                   const AttentionOptions& options, const Queue& queue) {
  const PageReader reader(source, options);
  AttendArgs args = arguments(operands, source, source.sequences.block_table.shape[1] * reader.page_rows());
  args.whole = whole;
  const RowPagesView* rows = reader.worth_packing(args);
  if (rows != nullptr && attend_packed_copy(args, *rows, options, queue))
    return write_result(operands, queue.stream);
  launch_attention(args, operands, reader, options, queue);
}

// Sparse attention. Each round takes as many tokens as the scratch memory has room for, with their lists.
void attend_lists(const AttentionOperands& operands, const Source& source, const AttentionOptions& options,
                  const Queue& queue) {
  const PageReader reader(source, options);
  const int64_t width = source.indices.shape[1];
  const int64_t token_bytes = width * int64_t{sizeof(PageSlot)} + 2 * size_of(DType::i32);
  const int64_t per_round = options.scratch_bytes / token_bytes;
  require(per_round > 0, "CUDA attention needs {} bytes of scratch memory for a list of {} rows, got {}",
          token_bytes, width, options.scratch_bytes);
  const int64_t tokens = operands.queries.shape[0];
  for (int64_t first = 0; first < tokens; first += per_round) {
    const int64_t end = std::min(first + per_round, tokens);
    const AttentionOperands part = operands.slice(first, end);
    AttendArgs args = arguments(part, source, width);
    const Arena::Scope scope(queue.scratch);
    AttentionOptions rest = options;
    rest.scratch_bytes -= (end - first) * token_bytes;
    const ListArgs lists{.indices = rows_of<const int32_t>(source.indices),
                         .width = static_cast<int>(width),
                         .first_token = static_cast<int>(first),
                         .tokens = args.partial.tokens,
                         .sequences = args.sequences,
                         .page_rows = static_cast<int>(reader.page_rows()),
                         .lists = {queue.scratch.array<PageSlot>((end - first) * width), width},
                         .ranges = {queue.scratch.array<int32_t>((end - first) * 2), 2}};
    launch_resolve_lists(lists, queue.stream);
    args.lists = {lists.lists.data, width};
    args.ranges = {lists.ranges.data, 2};
    launch_attention(args, part, reader, rest, queue);
  }
}

}  // namespace

int64_t packed_page_bytes(const TrackSpec& spec, CacheFormat format, int64_t page_rows) {
  return page_rows * spec.heads *
         (packs_float16(spec, format) ? float16_row_bytes(spec) : float32_row_bytes(spec));
}

void Attention::write_rows(const PackedPages& pages, const Sequences& sequences, const Tensor& rows,
                           const Tensor& keys, const Tensor& values, const Queue& queue) const {
  if (!packs_float16(pages.spec, pages.format))
    return cuda::write_rows(float32_rows_of(pages), sequences, rows, keys, values, queue.stream);
  if (rows.shape[0] == 0) return;
  launch_write(write_args(sequences, rows, keys, values), float16_view_of(pages), queue.stream);
}

bool Attention::rotate_and_write(const Heads& heads, const PackedPages& pages, const Sequences& sequences,
                                 const Tensor& rows, const Queue& queue) const {
  if (!packs_float16(pages.spec, pages.format) || rows.shape[0] == 0) return false;
  launch_rotate_and_write({.queries = rows_of<float>(heads.queries),
                           .heads = static_cast<int>(heads.queries.shape[1]),
                           .query_norm = {heads.query_norm.weight.at<float>(), heads.query_norm.eps},
                           .key_norm = {heads.key_norm.weight.at<float>(), heads.key_norm.eps},
                           .angles = rows_of<const float>(heads.angles)},
                          write_args(sequences, rows, heads.keys, heads.values), float16_view_of(pages),
                          queue.stream);
  return true;
}

void Attention::clear(const Partial& partial, const Queue& queue) const {
  if (!is_empty(partial)) launch_clear(view_of(partial), queue.stream);
}

void Attention::attend(const Tensor& queries, const Source& source, float scale, const Partial& partial,
                       const Queue& queue) const {
  attend({.queries = queries, .scale = scale, .partial = partial}, source, queue);
}

bool Attention::attends_in_place(const AttentionOperands& operands, const Source& source) const {
  return PageReader(source, options_).works_in_place() && suits_latent_kernel(operands);
}

void Attention::attend(const AttentionOperands& operands, const Source& source, const Queue& queue) const {
  const Partial& partial = operands.partial;
  if (is_empty(partial)) return;
  if (source.sequences.block_table.shape.elements() == 0) return write_result(operands, queue.stream);
  const int64_t width = partial.values.shape[2];
  require(width >= 1 && width <= kMaxValueWidth, "CUDA attention takes values of 1 to {} channels, got {}",
          kMaxValueWidth, width);
  if (source.indices) return attend_lists(operands, source, options_, queue);
  attend_ranges(operands, source, /*whole=*/false, options_, queue);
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

void Attention::attention(const Tensor& queries, const Source& source, float scale, const Tensor& out,
                          const Queue& queue) const {
  const Arena::Scope scope(queue.scratch);
  const Shape rows{out.shape[0], out.shape[1]};
  const Partial partial{queue.scratch.tensor(rows), queue.scratch.tensor(rows), out};
  const bool has_work = out.shape.elements() > 0 && source.sequences.block_table.shape.elements() > 0;
  if (has_work && !source.indices &&
      PageReader(source, options_).takes_whole(std::max(queries.shape[2], out.shape[2])))
    return attend_ranges({.queries = queries, .scale = scale, .partial = partial}, source, /*whole=*/true,
                         options_, queue);
  clear(partial, queue);
  attend({.queries = queries, .scale = scale, .partial = partial, .out = out}, source, queue);
}

}  // namespace farspan::cuda
