// SwiGLU: silu(gate) * up.
#include "formulas.h"
#include "parallel.h"

template <class Body>
static void each_vector_in_parallel(Index size, Body body) {
  constexpr Index kRow = 1024;
  each_row(ceil_div(size, kRow), kRow, [=](Index row) {
    each_vector(std::min(kRow, size - row * kRow), [&](Index i, auto n) { body(row * kRow + i, n); });
  });
}

EXPORT void swiglu_forward(const float* gate, const float* up, float* out, Index size) {
  each_vector_in_parallel(size,
                          [=](Index i, auto n) { store(out + i, swiglu(load(gate + i, n), load(up + i, n)), n); });
}

EXPORT void swiglu_backward(const float* dout, const float* gate, const float* up, float* dgate, float* dup,
                            Index size) {
  each_vector_in_parallel(size, [=](Index i, auto n) {
    const auto gradients = swiglu_gradients(load(dout + i, n), load(gate + i, n), load(up + i, n));
    store(dgate + i, gradients[1], n);
    store(dup + i, gradients[2], n);
  });
}
