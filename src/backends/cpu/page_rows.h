#pragma once

#include "backends/cpu/machine.h"
#include "ops/attention.h"

namespace farspan::cpu {

// Rows [T, heads, width] over their track's balance, in the machine's scratch if that changes them.
Tensor balanced(Machine& machine, const Tensor& rows, const Tensor& balance);

// The back end's ops of the same names.
int64_t page_bytes(const Machine& machine, const TrackSpec& spec, int64_t page_rows);
void write_packed_rows(Machine& machine, const PackedPages& pages, const Sequences& sequences,
                       const Tensor& rows, const Tensor& keys, const Tensor& values);
void read_rows(Machine& machine, const RowPages& pages, const Sequences& sequences, const Tensor& rows,
               const Tensor& keys);

}  // namespace farspan::cpu
