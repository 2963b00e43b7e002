#pragma once

// Both operands are rounded to int16. Many rows multiply in the arithmetic E.

template <class E = Fixed16>
constexpr MatrixCodec kInt16Matrices{.format = WeightFormat::bits16,
                                     .name = "int16",
                                     .geometry = Fixed16::kGeometry,
                                     .round_row = round_row<Fixed16>,
                                     .multiply_panel = multiply_panel<Fixed16, E>,
                                     .pack_floats = pack_strip<Fixed16>,
                                     .balances = true};

template <class E = Fixed16>
constexpr PageCodec kInt16Pages{.format = CacheFormat::bits16,
                                .name = "int16",
                                .round_query = round_left<Fixed16>,
                                .write_row = write_row<Fixed16, Fixed16>,
                                .attend_tile = attend_tile<Fixed16, Fixed16, E>,
                                .pack_blocks = pack_blocks<Fixed16>,
                                .index_tile = index_tile<Fixed16>,
                                .stream_tile = stream_tile};
