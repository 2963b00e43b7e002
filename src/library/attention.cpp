// The three attention calls and merge. They differ only in their sources.

#include <algorithm>
#include <initializer_list>
#include <string>

#include "core/dtype.h"
#include "core/error.h"
#include "library/arguments.h"
#include "library/functions.h"
#include "library/sources.h"
#include "ops/fused_ops.h"

namespace farspan::library {
namespace {

// Returns the sink as float32.
Tensor check_result(const Call& call, const Shape& shape, const Tensor& sink, const AttentionResult& result) {
  const int64_t heads = shape[1];
  if (sink) check_floats("sink", sink, "[H]", {heads});
  check_floats("out", result.out, "[T, H, Dv]", shape);
  check_writable("out", result.out);
  if (result.lse) {
    check_floats("lse", result.lse, "[T, H]", {shape[0], heads});
    require(result.lse.dtype == DType::f32, "lse: expected dtype float32, got {}", name_of(result.lse.dtype));
    check_writable("lse", result.lse);
  }
  call.check_device("sink", sink);
  call.check_device("out", result.out);
  call.check_device("lse", result.lse);
  return sink ? call.as_float32(sink) : sink;
}

using Fill = FunctionRef<void(int64_t, int64_t, const Partial&)>;

// Gives `fill` each chunk of tokens, with an empty partial result.
void for_each_partial(const Call& call, const Shape& shape, int64_t input_width, Fill fill) {
  call.for_each_chunk(shape[0], shape[1] * (input_width + shape[2]), [&](int64_t begin, int64_t end) {
    const Shape rows{end - begin, shape[1]};
    const Partial partial{call.memory.tensor(rows), call.memory.tensor(rows),
                          call.memory.tensor({end - begin, shape[1], shape[2]})};
    call.backend.clear(partial);
    fill(begin, end, partial);
  });
}

void write_result(const Call& call, const Tensor& sink, const AttentionResult& result, int64_t input_width,
                  Fill fill) {
  for_each_partial(
      call, result.out.shape, input_width, [&](int64_t begin, int64_t end, const Partial& partial) {
        fill(begin, end, partial);
        call.backend.finish(partial, sink, result.lse ? result.lse.slice(0, begin, end) : Tensor{});
        call.backend.convert(partial.values, result.out.slice(0, begin, end));
      });
}

// Returns whether a GPU's kernel could read the queries and write the result where they lie.
bool attend_in_place(const Call& call, const AttentionOperands& all, std::initializer_list<Source> sources) {
  const auto suits = [&](const Source& source) { return call.cuda->attends_in_place(all, source); };
  if (call.cuda == nullptr || all.queries.dtype == DType::f32 || !std::ranges::all_of(sources, suits))
    return false;
  for_each_partial(call, all.out.shape, 0, [&](int64_t begin, int64_t end, const Partial& partial) {
    for (const Source& source : sources) {
      AttentionOperands operands = all.slice(begin, end);
      operands.partial = partial;
      if (&source != sources.end() - 1) operands.out = {};
      call.cuda->attend_in_place(operands, part_of(call, source, begin, end));
    }
  });
  return true;
}

// Each query is the concatenation of `q` and, if there are any, `tails`.
void attend(const Call& call, const Tensor& q, const Tensor& tails, std::initializer_list<Source> sources,
            float scale, const Tensor& given_sink, const AttentionResult& result) {
  const TrackSpec spec = spec_of(sources.begin()->pages);
  const Tensor sink = check_result(call, {q.shape[0], q.shape[1], spec.value_width}, given_sink, result);
  if (attend_in_place(call, {q, tails, scale, {}, result.out, sink, result.lse}, sources)) return;
  const auto queries_of = [&](int64_t begin, int64_t end) {
    const Tensor queries = call.memory.tensor({end - begin, q.shape[1], spec.key_width});
    call.backend.convert(q.slice(0, begin, end), queries.slice(2, 0, q.shape[2]));
    if (tails) call.backend.convert(tails.slice(0, begin, end), queries.slice(2, q.shape[2], spec.key_width));
    return queries;
  };
  const auto rows_of = [&](const Source& source, int64_t begin, int64_t end) {
    Source part = part_of(call, source, begin, end);
    part.exact = q.dtype == DType::f32;
    return part;
  };
  if (FusedOps* fused = call.backend.fused();
      fused != nullptr && sources.size() == 1 && !sink && !result.lse) {
    return call.for_each_chunk(
        q.shape[0], q.shape[1] * (spec.key_width + spec.value_width), [&](int64_t begin, int64_t end) {
          const Tensor values = call.memory.tensor({end - begin, q.shape[1], spec.value_width});
          const Source rows = rows_of(*sources.begin(), begin, end);
          fused->attention(queries_of(begin, end), rows, scale, values);
          call.backend.convert(values, result.out.slice(0, begin, end));
        });
  }
  write_result(call, sink, result, spec.key_width, [&](int64_t begin, int64_t end, const Partial& partial) {
    const Tensor queries = queries_of(begin, end);
    for (const Source& source : sources)
      call.backend.attend(queries, rows_of(source, begin, end), scale, partial);
  });
}

RowPages one_head(std::string_view name, const PagedRows& cache, const Tensor& q) {
  const RowPages pages = row_pages(name, cache);
  check_readable(name, cache, q);
  require(pages.key.codes.shape[2] == 1, "{}: expected one head, got {}", name, pages.key.codes.shape[2]);
  return pages;
}

RowPages latent_pages(const MlaAttentionArguments& a) {
  RowPages pages = one_head("latent_cache", a.latent_cache, a.q_nope);
  if (const auto* fp8 = std::get_if<Fp8Pages>(&a.latent_cache)) {
    require(!a.rope_cache, "rope_cache: expected none, since Fp8Pages hold the RoPE channels");
    const int64_t width = a.q_nope.shape[2] + a.q_rope.shape[2];
    require(width == pages.value_width,
            "q_nope and q_rope: expected {} channels in all, as latent_cache has, got {}", pages.value_width,
            width);
    pages.value_width = fp8->latent_width();
    return pages;
  }
  const Shape& shape = pages.key.codes.shape;
  require(shape[3] == a.q_nope.shape[2], "latent_cache: expected a width of {}, as q_nope has, got {}",
          a.q_nope.shape[2], shape[3]);
  pages.key_rope = one_head("rope_cache", a.rope_cache, a.q_nope).key;
  check_shape("rope_cache", pages.key_rope.codes, "[P, B, 1, Dr]",
              {shape[0], shape[1], 1, a.q_rope.shape[2]});
  return pages;
}

RowPages entry_pages(std::string_view name, const PagedRows& cache, const Tensor& q) {
  const RowPages pages = one_head(name, cache, q);
  require(pages.value_width == q.shape[2], "{}: expected a width of {}, as q has, got {}", name, q.shape[2],
          pages.value_width);
  return pages;
}

}  // namespace

void paged_attention(const Call& call, const PagedAttentionArguments& arguments,
                     const AttentionResult& result) {
  const auto& [q, k_cache, v_cache, batch, scale, window, sink] = arguments;
  check_queries("q", q);
  check_floats("k_cache", k_cache, "[P, B, Hkv, D]", {kAnySize, kAnySize, kAnySize, q.shape[2]});
  const Shape& shape = k_cache.shape;
  check_floats("v_cache", v_cache, "[P, B, Hkv, Dv]", {shape[0], shape[1], shape[2], kAnySize});
  check_readable("k_cache", k_cache, q);
  require(v_cache.dtype == k_cache.dtype, "v_cache: expected dtype {}, as k_cache has, got {}",
          name_of(k_cache.dtype), name_of(v_cache.dtype));
  RowPages pages = row_pages("k_cache", k_cache);
  pages.value = row_pages("v_cache", v_cache).key;
  pages.value_width = v_cache.shape[3];
  require(q.shape[1] % shape[2] == 0, "q: expected a multiple of the {} heads of k_cache, got {} heads",
          shape[2], q.shape[1]);
  const int64_t reach = window.value_or(INT32_MAX);
  require(reach >= 1, "window: expected at least 1, got {}", reach);
  call.check_device("q", q);
  call.check_device("k_cache", k_cache);
  call.check_device("v_cache", v_cache);

  const Source source =
      CheckedBatch(call, batch, "q", q.shape[0])
          .ranges({"k_cache", pages, "block_table", batch.block_table}, [&](int64_t, int64_t position) {
            return RowRange{std::max<int64_t>(0, position + 1 - reach), position + 1};
          });
  attend(call, q, {}, {source}, checked_scale(scale, q.shape[2]), sink, result);
}

void mla_attention(const Call& call, const MlaAttentionArguments& arguments, const AttentionResult& result) {
  const Tensor& q = arguments.q_nope;
  check_queries("q_nope", q);
  check_floats("q_rope", arguments.q_rope, "[T, H, Dr]", {q.shape[0], q.shape[1], kAnySize});
  require(arguments.q_rope.dtype == q.dtype, "q_rope: expected dtype {}, as q_nope has, got {}",
          name_of(q.dtype), name_of(arguments.q_rope.dtype));
  const NamedPages pages{"latent_cache", latent_pages(arguments), "block_table", arguments.batch.block_table};
  call.check_device("q_nope", q);
  call.check_device("q_rope", arguments.q_rope);
  call.check_device("latent_cache", arguments.latent_cache);
  call.check_device("rope_cache", arguments.rope_cache);
  const Source source =
      CheckedBatch(call, arguments.batch, "q_nope", q.shape[0]).causal(pages, arguments.indices, 1);
  attend(call, q, arguments.q_rope, {source}, checked_scale(arguments.scale, 1), {}, result);
}

void compressed_attention(const Call& call, const CompressedAttentionArguments& arguments,
                          const AttentionResult& result) {
  const Tensor& q = arguments.q;
  check_queries("q", q);
  call.check_device("q", q);
  call.check_device("entries", arguments.entries);
  call.check_device("window", arguments.window);
  const CheckedBatch batch(call, arguments.batch, "q", q.shape[0]);
  const Source entries = batch.causal(
      {"entries", entry_pages("entries", arguments.entries, q), "block_table", arguments.batch.block_table},
      arguments.indices, arguments.ratio);

  require(arguments.window_size >= 0, "window_size: expected at least 0, got {}", arguments.window_size);
  Tensor written = arguments.window_lens;
  if (written) {
    check_shape("window_lens", written, "[S]", {batch.sequences()});
    written = call.read_int32("window_lens", written);
    for (int64_t s = 0; s < batch.sequences(); ++s) {
      if (*written.at<int32_t>(s) < 0 || *written.at<int32_t>(s) > batch.length(s)) {
        refuse("window_lens[{}]: expected 0 to seq_lens[{}] = {}, got {}", s, s, batch.length(s),
               call.integer_at(arguments.window_lens, 0, s));
      }
    }
  }
  const Source window = batch.ranges(
      {"window", entry_pages("window", arguments.window, q), "window_table", arguments.window_table},
      [&](int64_t s, int64_t position) {
        const int64_t oldest = written ? batch.length(s) - *written.at<int32_t>(s) : 0;
        return RowRange{std::max(oldest, position + 1 - arguments.window_size), position + 1};
      });
  attend(call, q, {}, {window, entries}, checked_scale(arguments.scale, q.shape[2]), arguments.sink, result);
}

void merge(const Call& call, std::span<const AttentionResult> parts, const AttentionResult& result,
           const Tensor& sink) {
  require(!parts.empty(), "outs: expected at least one result, got none");
  check_queries("outs[0]", parts[0].out);
  const Shape& shape = parts[0].out.shape;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string out = text("outs[{}]", i);
    const std::string lse = text("lses[{}]", i);
    check_floats(out, parts[i].out, "[T, H, Dv]", shape);
    check_floats(lse, parts[i].lse, "[T, H]", {shape[0], shape[1]});
    call.check_device(out, parts[i].out);
    call.check_device(lse, parts[i].lse);
  }
  write_result(call, check_result(call, shape, sink, result), result, shape[2],
               [&](int64_t begin, int64_t end, const Partial& partial) {
                 for (const AttentionResult& part : parts) {
                   const Arena::Scope scope(call.memory);
                   call.backend.merge(call.as_float32(part.out.slice(0, begin, end)),
                                      call.as_float32(part.lse.slice(0, begin, end)), partial);
                 }
               });
}

}  // namespace farspan::library
