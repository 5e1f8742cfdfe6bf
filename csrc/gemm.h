// The matrix product that projections and attention are built on, for one thread and operands that are in cache.
#pragma once

#include "simd.h"

// A tile of the result lives in registers: kTileRows x kTileVectors of them, with a few to spare for the operands.
constexpr Index kTileRows = 6, kTileVectors = kRegisters / 8, kPanel = kTileVectors * kLanes;

// A matrix in any layout.
struct Strided {
  const float* data;
  Index row_stride, column_stride;

  Strided at(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Strided transposed() const { return {data, column_stride, row_stride}; }
};

// c (rows x columns) = or += a (rows x depth) b (depth x columns). The rows of b and of c are contiguous, and those of
// b are readable up to a whole number of vectors.
void multiply(Index rows, Index columns, Index depth, Strided a, const float* b, Index b_stride, float* c,
              Index c_stride, bool accumulate);
