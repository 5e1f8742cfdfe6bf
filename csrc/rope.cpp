// QK-Norm + RoPE. A row is one head of one token.
#include "parallel.h"
#include "rms_norm.h"

// Turns each pair (x[i], x[half + i]) by its angle, or back where direction is -1. y may be x.
static INLINE void rotate(const float* x, const float* cos, const float* sin, float direction, float* y, Index half) {
  each_vector(half, [&](Index i, auto n) {
    Vec a = load(x + i, n), b = load(x + half + i, n), c = load(cos + i, n), s = direction * load(sin + i, n);
    store(y + i, a * c - b * s, n);
    store(y + half + i, b * c + a * s, n);
  });
}

EXPORT void norm_rope_forward(const float* x, const float* weight, const float* cos, const float* sin, float* y,
                              Index tokens, Index heads, Index width, double eps) {
  const Index half = width / 2;
  each_row(tokens, heads * width, [=](Index token) {
    for (Index at = token * heads * width; at < (token + 1) * heads * width; at += width) {
      rms_norm(x + at, weight, y + at, width, eps);
      rotate(y + at, cos + token * half, sin + token * half, 1, y + at, half);
    }
  });
}

EXPORT void norm_rope_backward(const float* dy, const float* x, const float* weight, const float* cos, const float* sin,
                               float* dx, float* dweight, Index tokens, Index heads, Index width, double eps) {
  const Index half = width / 2;
  sum_rows(tokens, width, dweight, [=](Index token, float* sums) {
    for (Index at = token * heads * width; at < (token + 1) * heads * width; at += width) {
      rotate(dy + at, cos + token * half, sin + token * half, -1, dx + at, half);
      rms_norm_backward(dx + at, x + at, weight, dx + at, sums, width, eps);
    }
  });
}
