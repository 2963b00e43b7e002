#pragma once

// Weights, keys and values are stored in 12 bits and multiplied as int16. For many rows they are expanded
// first, and multiplied in the arithmetic E.

// A group's error grows with its peak. The peak's square is about 9 times the mean square for
// normal weights, and up to 256 times where one weight dwarfs its neighbours. No balance mends that.
constexpr float kMaxSpreadOf12Bits = 40;

template <class E>
constexpr MatrixCodec kInt12Matrices{.format = WeightFormat::bits12,
                                     .name = "int16 from 12 bits",
                                     .geometry = Fixed12::kGeometry,
                                     .round_row = round_row<E, Fixed12>,
                                     .multiply_panel = multiply_panel<Fixed12, E>,
                                     .pack_floats = pack_strip<Fixed12>,
                                     .balances = true,
                                     .max_spread = kMaxSpreadOf12Bits};

template <class E>
constexpr PageCodec kInt12Pages{.format = CacheFormat::bits12,
                                .name = "int16 from 12 bits",
                                .round_query = round_left<E>,
                                .write_row = write_row<Fixed12, Fixed12>,
                                .attend_tile = attend_tile<Fixed12, Fixed12, E>};
