// farspan/ops describes arrays by address, since DLPack cannot carry NumPy's bfloat16, and nanobind's import
// of it cannot name a stream.

#include "farspan/kernels.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/dtype.h"
#include "gil.h"

namespace farspan::python {
namespace {

using nb::literals::operator""_a;
using Released = nb::call_guard<GilRelease>;
using Stream = std::optional<CudaStream>;

void bind_views(nb::module_& core) {
  nb::enum_<DType> dtypes(core, "DType");
  for (const DType dtype :
       {DType::f32, DType::f16, DType::bf16, DType::i32, DType::i64, DType::u8, DType::e4m3, DType::e8m0}) {
    dtypes.value(name_of(dtype).data(), dtype);  // a literal, so it ends with a zero
  }
  nb::class_<Tensor>(core, "Tensor")
      .def("__init__", [](Tensor* self, uintptr_t address, DType dtype, const std::vector<int64_t>& shape,
                          const std::vector<int64_t>& strides) {
        new (self) Tensor{reinterpret_cast<void*>(address), dtype, Shape(shape), Shape(strides)};
      });
  nb::class_<Fp8Pages>(core, "Fp8Pages")
      .def("__init__",
           [](Fp8Pages* self, const Tensor& codes, const Tensor& rope, const Tensor& scales) {
             new (self) Fp8Pages{codes, rope, scales};
             self->validate();
           })
      .def_static("from_bytes",
                  [](const Tensor& buffer, uint16_t layout, int64_t page_size) {
                    return Fp8Pages::from_bytes(buffer, Fp8Layout{layout}, page_size);
                  })
      .def_prop_ro("shape",
                   [](const Fp8Pages& pages) {
                     const Shape& shape = pages.codes.shape;
                     return nb::make_tuple(shape[0], shape[1], shape[2] + pages.rope.shape[2]);
                   })
      .def_prop_ro("latent_width", &Fp8Pages::latent_width);
  nb::class_<CudaStream>(core, "CudaStream").def("__init__", [](CudaStream* self, int gpu, uintptr_t handle) {
    new (self) CudaStream{gpu, reinterpret_cast<CUstream_st*>(handle)};
  });
  nb::class_<PagedBatch>(core, "PagedBatch").def(nb::init<Tensor, Tensor, Tensor>());
  nb::class_<AttentionResult>(core, "AttentionResult").def(nb::init<Tensor, Tensor>());
}

}  // namespace

void bind_kernels(nb::module_& core) {
  bind_views(core);
  core.attr("ABSENT") = Tensor{};
  nb::class_<Kernels>(core, "Kernels")
      .def(
          "__init__", [](Kernels* self, std::optional<int> threads) { new (self) Kernels({threads}); },
          "threads"_a.none())
      .def_prop_ro("threads", &Kernels::threads)
      .def(
          "paged_attention",
          [](Kernels& self, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
             const PagedBatch& batch, std::optional<double> scale, std::optional<int64_t> window,
             const Tensor& sink, const AttentionResult& result, const Stream& stream) {
            self.paged_attention({q, k_cache, v_cache, batch, scale, window, sink}, result, stream);
          },
          "q"_a, "k_cache"_a, "v_cache"_a, "batch"_a, "scale"_a.none(), "window"_a.none(), "sink"_a,
          "result"_a, "stream"_a.none(), Released())
      .def(
          "mla_attention",
          [](Kernels& self, const Tensor& q_nope, const Tensor& q_rope, const PagedRows& latent_cache,
             const Tensor& rope_cache, const PagedBatch& batch, double scale, const Tensor& indices,
             const AttentionResult& result, const Stream& stream) {
            self.mla_attention({q_nope, q_rope, latent_cache, rope_cache, batch, scale, indices}, result,
                               stream);
          },
          "q_nope"_a, "q_rope"_a, "latent_cache"_a, "rope_cache"_a, "batch"_a, "scale"_a, "indices"_a,
          "result"_a, "stream"_a.none(), Released())
      .def(
          "compressed_attention",
          [](Kernels& self, const Tensor& q, const PagedRows& entries, const PagedRows& window,
             const Tensor& window_table, const PagedBatch& batch, int64_t ratio, std::optional<double> scale,
             const Tensor& indices, int64_t window_size, const Tensor& window_lens, const Tensor& sink,
             const AttentionResult& result, const Stream& stream) {
            self.compressed_attention({q, entries, window, window_table, batch, ratio, scale, indices,
                                       window_size, window_lens, sink},
                                      result, stream);
          },
          "q"_a, "entries"_a, "window"_a, "window_table"_a, "batch"_a, "ratio"_a, "scale"_a.none(),
          "indices"_a, "window_size"_a, "window_lens"_a, "sink"_a, "result"_a, "stream"_a.none(), Released())
      .def(
          "merge",
          [](Kernels& self, const std::vector<AttentionResult>& parts, const Tensor& sink,
             const AttentionResult& result,
             const Stream& stream) { self.merge(parts, result, sink, stream); },
          "parts"_a, "sink"_a, "result"_a, "stream"_a.none(), Released())
      .def(
          "index_topk",
          [](Kernels& self, const Tensor& q, const Tensor& weights, const Tensor& key_cache,
             const PagedBatch& batch, int64_t ratio, const Tensor& out, const Stream& stream) {
            self.index_topk({q, weights, key_cache, batch, ratio}, out, stream);
          },
          "q"_a, "weights"_a, "key_cache"_a, "batch"_a, "ratio"_a, "out"_a, "stream"_a.none(), Released())
      .def("write_rows", &Kernels::write_rows, "pages"_a, "batch"_a, "rows"_a, "stream"_a.none(), Released())
      .def("gather", &Kernels::gather, "pages"_a, "block_table"_a, "indices"_a, "out"_a, "stream"_a.none(),
           Released());
}

}  // namespace farspan::python
