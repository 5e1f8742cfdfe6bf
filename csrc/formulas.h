// Each formula once, for the ops alone and for the fused blocks.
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

// Writes dx, which may be dy, plus the gradient that bypasses the norm if there is one. Adds to dweight.
INLINE void rms_norm_backward(const float* dy, const float* x, const float* weight, float* dx, float* dweight,
                              Index width, float eps, const float* bypass = nullptr) {
  const float scale = inverse_rms(x, width, eps);
  Vec along{};
  each_vector(width, [&](Index i, auto n) {
    Vec product = load(dy + i, n) * (load(x + i, n) * scale);
    along += product * load(weight + i, n);
    store(dweight + i, load(dweight + i, n) + product, n);
  });
  const float mean = sum(along) / width * scale;
  each_vector(width, [&](Index i, auto n) {
    const Vec through = (load(dy + i, n) * load(weight + i, n) - load(x + i, n) * mean) * scale;
    store(dx + i, bypass ? through + load(bypass + i, n) : through, n);
  });
}

// Rotates each pair (x[i], x[half + i]) by its angle, or back where direction is -1. y may be x.
INLINE void rotate(const float* x, const float* cos, const float* sin, float direction, float* y, Index half) {
  each_vector(half, [&](Index i, auto n) {
    Vec a = load(x + i, n), b = load(x + half + i, n), c = load(cos + i, n), s = direction * load(sin + i, n);
    store(y + i, a * c - b * s, n);
    store(y + half + i, b * c + a * s, n);
  });
}

// QK-Norm and RoPE on the heads of one token.
inline void norm_rope(const float* x, const float* weight, const float* cos, const float* sin, float* y, Index heads,
                      Index width, float eps) {
  for (Index at = 0; at < heads * width; at += width) {
    rms_norm(x + at, weight, y + at, width, eps);
    rotate(y + at, cos, sin, 1, y + at, width / 2);
  }
}

inline void norm_rope_gradients(const float* dy, const float* x, const float* weight, const float* cos,
                                const float* sin, float* dx, float* dweight, Index heads, Index width, float eps) {
  for (Index at = 0; at < heads * width; at += width) {
    rotate(dy + at, cos, sin, -1, dx + at, width / 2);
    rms_norm_backward(dx + at, x + at, weight, dx + at, dweight, width, eps);
  }
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

INLINE Vec swiglu(Vec gate, Vec up) { return gate * sigmoid(gate) * up; }

// SwiGLU's value, and the gradients of the gate and of up.
INLINE std::array<Vec, 3> swiglu_gradients(Vec dout, Vec gate, Vec up) {
  const Vec s = sigmoid(gate);
  return {gate * s * up, dout * up * s * (1 + gate * (1 - s)), dout * gate * s};
}
