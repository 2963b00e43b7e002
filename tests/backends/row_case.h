#pragma once

#include <numeric>

#include "backends/harness.h"
#include "core/dtype.h"

namespace farspan::test {

struct Format {
  DType dtype = DType::f32;
  int64_t width = 0;  // 0: absent
  int64_t groups = 0;
  DType scale_dtype = DType::f32;
  Scaling scaling = Scaling::power_of_two;
};

struct Layout {
  int64_t heads = 1;
  int64_t page_rows = 0;
  int64_t value_width = 0;
  Format key;
  Format key_rope{};
  Format value{};
};

// One sequence of random rows in shuffled pages, with NaN in every unused slot.
class Cache {
 public:
  Cache(Workbench& bench, const Layout& layout, int32_t length) : bench_(bench), length_(length) {
    std::vector<int32_t> ids(ceil_div(length, layout.page_rows) + 1);
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::shuffle(ids, bench.random());
    ids.back() = 1 << 30;
    table_ = bench.integers(ids, {1, std::ssize(ids)});
    const auto unwritten = [&](int64_t width, DType dtype) {
      const Tensor made =
          bench.arena().tensor({std::ssize(ids), layout.page_rows, layout.heads, width}, dtype);
      std::memset(made.data, 0xFF, made.bytes());
      return made;
    };
    const auto channels = [&](const Format& format) {
      if (format.width == 0) return Channels{};
      return Channels{unwritten(format.width / values_per_element(format.dtype), format.dtype),
                      format.groups > 0 ? unwritten(format.groups, format.scale_dtype) : Tensor{},
                      format.scaling};
    };
    pages = {channels(layout.key), channels(layout.key_rope), channels(layout.value), layout.value_width};
    keys = bench.normal({length, layout.heads, spec_of(pages).key_width});
    values_ = bench.normal({length, layout.heads, layout.value_width});
    write();
  }

  void write() { write_with(*make_reference_backend()); }
  void write_with(Backend& backend) {
    backend.write_rows(pages, sequences(length_), all_rows(), keys, values_);
  }
  Sequences sequences(int64_t tokens) const {
    return {bench_.integers({0, static_cast<int32_t>(tokens)}), table_};
  }
  Tensor all_rows() const {
    std::vector<int32_t> rows(length_);
    std::iota(rows.begin(), rows.end(), 0);
    return bench_.integers(rows);
  }
  Source ranges(const std::vector<int32_t>& bounds) const {
    const int64_t tokens = std::ssize(bounds) / 2;
    return {.pages = pages, .sequences = sequences(tokens), .ranges = bench_.integers(bounds, {tokens, 2})};
  }
  Source lists(const std::vector<int32_t>& indices, int64_t tokens = 1) const {
    return {.pages = pages,
            .sequences = sequences(tokens),
            .indices = bench_.integers(indices, {tokens, std::ssize(indices) / tokens})};
  }

  RowPages pages;
  Tensor keys;

 private:
  Workbench& bench_;
  int32_t length_;
  Tensor table_;
  Tensor values_;
};

template <class AnyBackend>
Values attend(AnyBackend& backend, const Tensor& queries, const Source& source) {
  Workbench bench;
  const Shape rows{queries.shape[0], queries.shape[1]};
  const Partial partial{bench.filled(rows, NAN), bench.filled(rows, NAN),
                        bench.filled({rows[0], rows[1], spec_of(source.pages).value_width}, NAN)};
  backend.clear(partial);
  backend.attend(queries, source, 0.125F, partial);
  backend.finish(partial, {}, {});
  return values_of(partial.values);
}

}  // namespace farspan::test
