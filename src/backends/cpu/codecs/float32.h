#pragma once

// Floats are multiplied as they are.

constexpr MatrixCodec kFloat32Matrices{.format = WeightFormat::float32,
                                       .name = "float32",
                                       .geometry = Float32::kGeometry,
                                       .round_row = round_row<Float32>,
                                       .multiply_panel = multiply_panel<Float32>,
                                       .pack_floats = pack_strip<Float32>};

constexpr PageCodec kFloat32Pages{.format = CacheFormat::float32,
                                  .name = "float32",
                                  .rounds = false,
                                  .round_query = round_left<Float32>,
                                  .write_row = write_row<Float32, Float32>,
                                  .attend_tile = attend_tile<Float32, Float32>,
                                  .pack_blocks = pack_blocks<Float32>,
                                  .index_tile = index_tile<Float32>};
