// Bias-free linear layers: matrix products that are blocked for the caches and shared among the threads.
#include "gemm.h"
#include "parallel.h"

namespace {

constexpr Index kBlockRows = 16 * kTileRows, kBlockColumns = 384, kBlockDepth = 512;

// Copies `columns` columns of b into a panel of contiguous rows.
void pack(Strided b, Index depth, Index columns, float* panel, Index panel_width) {
  if (b.column_stride != 1) {
    return transpose(
        columns, depth, [=](Index j) { return b.at(0, j).data; }, [=](Index k) { return panel + k * panel_width; });
  }
  for (Index k = 0; k < depth; ++k)
    each_vector(columns, [&](Index j, auto n) { store(panel + k * panel_width + j, load(b.at(k, j).data, n)); });
}

// c (rows x columns, contiguous) = or += a b, where one stride of each operand is 1.
void matmul(Index rows, Index columns, Index depth, Strided a, Strided b, float* c, bool accumulate) {
  if (depth == 0 && !accumulate) std::fill_n(c, rows * columns, 0.f);
  if (rows * columns * depth == 0) return;
  const Index step = ceil_div(depth, ceil_div(depth, kBlockDepth));
  static thread_local Scratch shared, own;
  float* panels = shared.reserve(step * round_up(columns, kPanel));
#pragma omp parallel if (rows * columns * depth > 16 * kGrain)
  for (Index k = 0; k < depth; k += step) {
    const Index deep = std::min(step, depth - k);
#pragma omp for schedule(static)
    for (Index j = 0; j < columns; j += kPanel)
      pack(b.at(k, j), deep, std::min(kPanel, columns - j), panels + j * deep, kPanel);
#pragma omp for schedule(dynamic) collapse(2)
    for (Index i = 0; i < rows; i += kBlockRows)
      for (Index first = 0; first < columns; first += kBlockColumns) {
        const Index height = std::min(kBlockRows, rows - i);
        Strided block = a.at(i, k);
        if (a.column_stride != 1) {  // each step in depth would be a page of its own
          float* packed = own.reserve(deep * kBlockRows);
          pack(block.transposed(), deep, height, packed, kBlockRows);
          block = {packed, 1, kBlockRows};
        }
        for (Index j = first; j < std::min(columns, first + kBlockColumns); j += kPanel)
          multiply(height, std::min(kPanel, columns - j), deep, block, panels + j * deep, kPanel, c + i * columns + j,
                   columns, accumulate || k > 0);
      }
  }
}

}  // namespace

// x is (rows, width), and weight i is (sizes[i], width).
EXPORT void project_forward(const float* x, const float* const* weights, float* const* outs, const Index* sizes,
                            Index count, Index rows, Index width) {
  for (Index i = 0; i < count; ++i)
    matmul(rows, sizes[i], width, {x, width, 1}, {weights[i], 1, width}, outs[i], false);
}

EXPORT void project_backward(const float* const* douts, const float* x, const float* const* weights, float* dx,
                             float* const* dweights, const Index* sizes, Index count, Index rows, Index width) {
  for (Index i = 0; i < count; ++i) {
    const Strided dout{douts[i], sizes[i], 1};
    matmul(rows, width, sizes[i], dout, {weights[i], width, 1}, dx, i > 0);
    matmul(sizes[i], width, rows, dout.transposed(), {x, width, 1}, dweights[i], false);
  }
}
