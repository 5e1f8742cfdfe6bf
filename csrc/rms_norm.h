// RMSNorm of one row, shared by the residual norm and QK-Norm.
#pragma once

#include "simd.h"

INLINE float inverse_rms(const float* x, Index width, float eps) {
  Vec squares{};
  each_vector(width, [&](Index i, auto n) { squares += load(x + i, n) * load(x + i, n); });
  return 1 / std::sqrt(sum(squares) / width + eps);
}

INLINE void rms_norm(const float* x, const float* weight, float* y, Index width, float eps) {
  const float scale = inverse_rms(x, width, eps);
  each_vector(width, [&](Index i, auto n) { store(y + i, load(x + i, n) * scale * load(weight + i, n), n); });
}

// Writes dx, which may be dy, and adds to dweight.
INLINE void rms_norm_backward(const float* dy, const float* x, const float* weight, float* dx, float* dweight,
                              Index width, float eps) {
  const float scale = inverse_rms(x, width, eps);
  Vec along{};
  each_vector(width, [&](Index i, auto n) {
    Vec product = load(dy + i, n) * (load(x + i, n) * scale);
    along += product * load(weight + i, n);
    store(dweight + i, load(dweight + i, n) + product, n);
  });
  const float mean = sum(along) / width * scale;
  each_vector(width, [&](Index i, auto n) {
    store(dx + i, (load(dy + i, n) * load(weight + i, n) - load(x + i, n) * mean) * scale, n);
  });
}
