// Residual add + RMSNorm.
#include "formulas.h"
#include "parallel.h"

EXPORT void add_rms_norm_forward(const float* x, const float* update, const float* weight, float* normed, float* summed,
                                 Index rows, Index width, double eps) {
  each_row(rows, width, [=](Index row) {
    const Index at = row * width;
    each_vector(width, [&](Index i, auto n) {
      store(summed + at + i, load(x + at + i, n) + (update ? load(update + at + i, n) : Vec{}), n);
    });
    rms_norm(summed + at, weight, normed + at, width, eps);
  });
}

EXPORT void add_rms_norm_backward(const float* dnormed, const float* dsummed, const float* summed, const float* weight,
                                  float* dx, float* dweight, Index rows, Index width, double eps) try {
  sum_rows(rows, width, dweight, [=](Index row, float* sums) {
    const Index at = row * width;
    rms_norm_backward(dnormed + at, summed + at, weight, dx + at, sums, width, eps, dsummed + at);
  });
} catch (...) {
  out_of_memory = true;
}
