// QK-Norm + RoPE, for q or for k.
#include "formulas.h"
#include "parallel.h"

EXPORT void norm_rope_forward(const float* x, const float* weight, const float* cos, const float* sin, float* y,
                              Index tokens, Index heads, Index width, double eps) {
  each_row(tokens, heads * width, [=](Index token) {
    const Index at = token * heads * width, angle = token * width / 2;
    norm_rope(x + at, weight, cos + angle, sin + angle, y + at, heads, width, eps);
  });
}

EXPORT void norm_rope_backward(const float* dy, const float* x, const float* weight, const float* cos, const float* sin,
                               float* dx, float* dweight, Index tokens, Index heads, Index width, double eps) try {
  sum_rows(tokens, width, dweight, [=](Index token, float* sums) {
    const Index at = token * heads * width, angle = token * width / 2;
    norm_rope_gradients(dy + at, x + at, weight, cos + angle, sin + angle, dx + at, sums, heads, width, eps);
  });
} catch (...) {
  out_of_memory = true;
}
