#pragma once

// An index score is the sum over heads, in order, of factor * relu(product); then times the key's scale.

template <class A>
struct IndexProduct {
  const TileIndex& tile;
  int64_t key;  // the first of kTileColumns

  template <int kRows>
  __attribute__((noinline)) void run(int64_t head) const {
    const Word* strips[kTileStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kTileStrips; ++s) strips[s] = tile.blocks[key / kBlockRows + s] + kStripColumns;
    const float* factors = tile.factors + head;
    float* scores = tile.scores + key;
    NoPrefetcher none;
    Tile<A, kRows> product;
    product.add(tile.queries + head * tile.query_stride, tile.query_stride, strips, tile.layout.key_words,
                none);
    FARSPAN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      Floats sum = load(scores + v * kLanes);
      FARSPAN_UNROLL
      for (int r = 0; r < kRows; ++r)
        sum = fused(larger(Floats{}, A::result(product.sums[r][v])), splat(factors[r]), sum);
      store(scores + v * kLanes, sum);
    }
  }
};

template <class A>
void index_tile(const TileIndex& tile) {
  const KeyRange span = widened(tile.keys, kTileColumns);
  std::fill(tile.scores + span.begin, tile.scores + span.end, 0.0F);
  for (int key = span.begin; key < span.end; key += kTileColumns) {
    for_each_row_tile(IndexProduct<A>{tile, key}, 0, tile.heads);
  }
  for (int key = span.begin; key < span.end; key += kLanes) {
    store(tile.scores + key,
          load(tile.scores + key) * load(tile.blocks[key / kBlockRows] + key % kBlockRows));
  }
}
