// GEMM, from one tile of registers up to one that all threads share.
#pragma once

#include <vector>

#include "bf16.h"
#include "parallel.h"

// A tile of the result lives in registers: kTileRows x kTileVectors of them, with a few to spare for the operands.
constexpr Index kTileRows = 6, kTileVectors = kRegisters / 8, kPanel = kTileVectors * kLanes;

// The most rows that a thread takes at once. They stay in its L2 cache while the weights stream past.
constexpr Index kBlockRows = 16 * kTileRows;

// Nearly equal blocks of whole tiles, and as many for each thread.
inline Index block_rows(Index rows) {
  const Index blocks = round_up(ceil_div(std::max<Index>(rows, 1), kBlockRows), omp_get_max_threads());
  return round_up(ceil_div(std::max<Index>(rows, 1), blocks), kTileRows);
}

// Calls body(first, rows) for each block.
template <class Body>
void each_block(Index rows, Body body) {
  const Index step = block_rows(rows);
  each_task(ceil_div(rows, step), [&](Index block) { body(block * step, std::min(step, rows - block * step)); });
}

// A matrix in any layout.
struct Strided {
  const float* data;
  Index row_stride, column_stride = 1;

  Strided at(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Strided transposed() const { return {data, column_stride, row_stride}; }
};

// What a GEMM's operands are rounded to. Sums are always float32. A bf16 operand is stored as words that each hold
// two neighbours in depth, which is what the dot-product instruction takes. A build without it never rounds.
enum class Precision : Index { kFloat32, kBf16 };

// c (rows x columns) = or += a (rows x depth) b (depth x columns), on one thread, for operands that are in cache. The
// rows of b and of c are contiguous, and those of b are readable up to a whole number of vectors.
void multiply(Index rows, Index columns, Index depth, Strided a, const float* b, Index b_stride, float* c,
              Index c_stride, bool accumulate, Precision precision = Precision::kFloat32);

// A right-hand operand, of which one stride is 1.
struct Operand {
  Strided matrix;
  Index depth, columns;

  // For x weight^T and for dout weight, where the weight is (outputs, inputs).
  static Operand forward(const float* weight, Index outputs, Index inputs) {
    return {{weight, 1, inputs}, inputs, outputs};
  }
  static Operand backward(const float* weight, Index outputs, Index inputs) {
    return {{weight, inputs}, outputs, inputs};
  }
};

// The same, copied into panels of kPanel columns that are read front to back.
struct Panels {
  float* data;
  Index depth, columns;
  Precision precision;

  // c (rows x columns, contiguous) = or += a this, on one thread, for at most kBlockRows rows.
  void multiply(Index rows, Strided a, float* c, bool accumulate = false) const;
};

// All threads pack. The panels last until this thread's next call.
std::vector<Panels> pack(const std::vector<Operand>& operands, Precision precision);

// c (rows x columns of b, contiguous) = or += a b.
struct Gemm {
  Index rows;
  Strided a;
  float* c;

  // dweight (outputs, inputs) = dout^T x, where x is the right-hand operand.
  static Gemm weight_gradient(const float* dout, Index outputs, float* dweight) {
    return {outputs, {dout, 1, outputs}, dweight};
  }
};

// GEMMs that share b, on all threads.
void matmul(const std::vector<Gemm>& gemms, const Operand& b, bool accumulate, Precision precision);
