// Norms and AdamW over the rows of flat buffers.
#include "parallel.h"

EXPORT void squared_norms(const float* x, double* out, Index rows, Index width) {
  each_row(rows, width, [=](Index row) {
    double total = 0;
#pragma omp simd reduction(+ : total) simdlen(2 * kLanes)
    for (Index i = row * width; i < (row + 1) * width; ++i) total += double(x[i]) * x[i];
    out[row] = total;
  });
}

struct Factors {
  float active, scale, rate1, rate2, decay, step_size, correction, eps;
};

EXPORT void adamw_update(float* p, const float* g, float* m, float* v, const Factors* factors, bool* finite, Index rows,
                         Index width) {
  each_row(rows, width, [=](Index row) {
    const Factors f = factors[row];
    float probe = 0;  // x - x is zero where x is finite, and NaN elsewhere
    if (f.active) {
#pragma omp simd reduction(+ : probe) simdlen(kLanes)
      for (Index i = row * width; i < (row + 1) * width; ++i) {
        const float gradient = g[i] * f.scale;
        const float mean = m[i] + f.rate1 * (gradient - m[i]), square = v[i] + f.rate2 * (gradient * gradient - v[i]);
        const float parameter = p[i] * f.decay - f.step_size * mean / (std::sqrt(square) * f.correction + f.eps);
        p[i] = parameter, m[i] = mean, v[i] = square;
        probe += (parameter - parameter) + (square - square);
      }
    }
    finite[row] = probe == 0;
  });
}
