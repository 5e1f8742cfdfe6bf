// The microkernel: one tile of the result, summed in registers.
#include "gemm.h"

namespace {

// Broadcasts each element of a against a row of b. Only the last vector of a row of c may be partial.
template <bool kPairs, Index kRows, Index kVectors>
void tile(Index columns, Index depth, const Strided& a, const float* b, Index b_stride, float* c, Index c_stride,
          bool accumulate) {
  Vec sums[kRows][kVectors] = {};
  const float* column = a.data;
  const Index row_stride = a.row_stride, column_stride = a.column_stride;
  for (Index i = 0; i < kRows; ++i)
    for (Index j = 0; j < kVectors * kLanes; j += 16) __builtin_prefetch(c + i * c_stride + j, 1);
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, column += column_stride, b += b_stride) {
#pragma GCC unroll 8
    for (Index i = 0; i < kRows; ++i)
#pragma GCC unroll 4
      for (Index j = 0; j < kVectors; ++j)
        sums[i][j] = multiply_add<kPairs>(column + i * row_stride, load(b + j * kLanes), sums[i][j]);
  }
  if (columns == kVectors * kLanes) {
#pragma GCC unroll 8
    for (Index i = 0; i < kRows; ++i)
#pragma GCC unroll 4
      for (Index j = 0; j < kVectors; ++j) {
        float* to = c + i * c_stride + j * kLanes;
        store(to, accumulate ? load(to) + sums[i][j] : sums[i][j]);
      }
    return;
  }
  float spilled[kRows][kVectors * kLanes];  // a copy, so that the sums above are only ever indexed by constants
#pragma GCC unroll 8
  for (Index i = 0; i < kRows; ++i)
#pragma GCC unroll 4
    for (Index j = 0; j < kVectors; ++j) store(&spilled[i][j * kLanes], sums[i][j]);
  for (Index i = 0; i < kRows; ++i, c += c_stride)
    for (Index j = 0; j < columns; ++j) c[j] = accumulate ? c[j] + spilled[i][j] : spilled[i][j];
}

template <bool kPairs, size_t... kShape>
constexpr auto every_tile(std::index_sequence<kShape...>) {
  return std::array{tile<kPairs, kShape / kTileVectors + 1, kShape % kTileVectors + 1>...};
}

constexpr auto kShapes = std::make_index_sequence<kTileRows * kTileVectors>{};
constexpr std::array kTiles = {every_tile<false>(kShapes), every_tile<kHasBf16>(kShapes)};  // by Precision

}  // namespace

void multiply(Index rows, Index columns, Index depth, Strided a, const float* b, Index b_stride, float* c,
              Index c_stride, bool accumulate, Precision precision) {
  for (Index j = 0; j < columns; j += kPanel) {
    const Index width = std::min(kPanel, columns - j);
    for (Index i = 0; i < rows; i += kTileRows) {
      const Index shape = (std::min(kTileRows, rows - i) - 1) * kTileVectors + ceil_div(width, kLanes) - 1;
      kTiles[Index(precision)][shape](width, depth, a.at(i, 0), b + j, b_stride, c + i * c_stride + j, c_stride,
                                      accumulate);
    }
  }
}
