#pragma once

// Both operands are rounded to bytes. All but a cache's values and their probabilities are rotated first; see
// kernels/rotating.h. Many rows multiply in the arithmetic E.

template <class E = Fixed8>
constexpr MatrixCodec kInt8Matrices{.format = WeightFormat::int8,
                                    .name = "int8",
                                    .geometry = Fixed8::kGeometry,
                                    .round_row = round_row_to_bytes,
                                    .multiply_panel = multiply_panel<Fixed8, E>,
                                    .pack_floats = pack_strip<Fixed8>,
                                    .balances = true};

template <class E = Fixed8>
constexpr PageCodec kInt8Pages{.format = CacheFormat::int8,
                               .name = "int8",
                               .round_query = round_left_to_bytes,
                               .write_row = write_row<Fixed8, ByteValues>,
                               .attend_tile = attend_tile<Fixed8, ByteValues, E>};
