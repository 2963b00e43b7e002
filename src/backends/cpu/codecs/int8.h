#pragma once

// Both operands are rotated and rounded to bytes; see kernels/rotating.h. Only a cache's values are
// multiplied as int16, and for many rows in the arithmetic E.

constexpr MatrixCodec kInt8Matrices{.format = WeightFormat::int8,
                                    .name = "int8",
                                    .geometry = Fixed8::kGeometry,
                                    .round_row = round_row_to_bytes,
                                    .multiply_panel = multiply_panel<Fixed8>,
                                    .pack_floats = pack_strip<Fixed8>,
                                    .balances = true};

template <class E>
constexpr PageCodec kInt8Pages{.format = CacheFormat::int8,
                               .name = "int8",
                               .round_query = round_left_to_bytes,
                               .write_row = write_row<Fixed8, ByteValues>,
                               .attend_tile = attend_tile<Fixed8, ByteValues, E>};
