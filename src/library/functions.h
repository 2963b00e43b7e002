#pragma once

// The methods of Kernels, each within a Call on one device.

#include <span>

#include "farspan/kernels.h"
#include "library/call.h"

namespace farspan::library {

void paged_attention(const Call& call, const PagedAttentionArguments& arguments,
                     const AttentionResult& result);
void mla_attention(const Call& call, const MlaAttentionArguments& arguments, const AttentionResult& result);
void compressed_attention(const Call& call, const CompressedAttentionArguments& arguments,
                          const AttentionResult& result);
void merge(const Call& call, std::span<const AttentionResult> parts, const AttentionResult& result,
           const Tensor& sink);
void index_topk(const Call& call, const IndexTopkArguments& arguments, const Tensor& out);
void write_rows(const Call& call, const PagedRows& pages, const PagedBatch& batch, const Tensor& rows);
void gather(const Call& call, const PagedRows& pages, const Tensor& block_table, const Tensor& indices,
            const Tensor& out);

}  // namespace farspan::library
