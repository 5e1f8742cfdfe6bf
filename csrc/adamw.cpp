// Norms and AdamW over the rows of flat buffers.
#include <functional>
#include <numeric>

#include "parallel.h"

EXPORT void squared_norms(const float* x, double* out, Index rows, Index width) {
  each_row(rows, width, [=](Index row) {
    const float* values = x + row * width;
    Vec squares{};
    each_vector(width, [&](Index i, auto n) { squares += load(values + i, n) * load(values + i, n); });
    out[row] = sum(squares);
    if (std::isinf(out[row]))  // perhaps only an overflow, which no float causes in double
      out[row] = std::inner_product(values, values + width, values, 0., std::plus(), std::multiplies<double>());
  });
}

struct Factors {
  float active, scale, rate1, rate2, decay, step_size, correction, eps;
};

EXPORT void adamw_update(float* p, const float* g, float* m, float* v, const Factors* factors, bool* finite, Index rows,
                         Index width) {
  each_row(rows, width, [=](Index row) {
    const Factors f = factors[row];
    Vec probe{};  // x - x is zero where x is finite, and NaN elsewhere
    each_vector(f.active ? width : 0, [&](Index column, auto n) {
      const Index i = row * width + column;
      const Vec gradient = load(g + i, n) * f.scale;
      const Vec mean = load(m + i, n) + f.rate1 * (gradient - load(m + i, n));
      const Vec square = load(v + i, n) + f.rate2 * (gradient * gradient - load(v + i, n));
      const Vec parameter = load(p + i, n) * f.decay - f.step_size * mean / (sqrt(square) * f.correction + f.eps);
      store(p + i, parameter, n), store(m + i, mean, n), store(v + i, square, n);
      probe += (load(p + i, n) - load(p + i, n)) + (square - square);  // loaded, so that lanes past the row are zero
    });
    finite[row] = sum(probe) == 0;
  });
}
