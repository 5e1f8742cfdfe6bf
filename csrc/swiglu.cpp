// SwiGLU: silu(gate) * up.
#include "parallel.h"

static INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

template <class Body>
static void each_vector_in_parallel(Index size, Body body) {
  constexpr Index kRow = 1024;
  each_row(ceil_div(size, kRow), kRow, [=](Index row) {
    each_vector(std::min(kRow, size - row * kRow), [&](Index i, auto n) { body(row * kRow + i, n); });
  });
}

EXPORT void swiglu_forward(const float* gate, const float* up, float* out, Index size) {
  each_vector_in_parallel(size, [=](Index i, auto n) {
    Vec g = load(gate + i, n);
    store(out + i, g * sigmoid(g) * load(up + i, n), n);
  });
}

EXPORT void swiglu_backward(const float* dout, const float* gate, const float* up, float* dgate, float* dup,
                            Index size) {
  each_vector_in_parallel(size, [=](Index i, auto n) {
    Vec g = load(gate + i, n), s = sigmoid(g), d = load(dout + i, n);
    store(dgate + i, d * load(up + i, n) * s * (1 + g * (1 - s)), n);
    store(dup + i, d * g * s, n);
  });
}
