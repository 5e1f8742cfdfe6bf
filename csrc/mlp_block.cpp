// The MLP block. A thread takes a block of tokens through all of it, so the norm and SwiGLU find their inputs in cache.
// Only the gates and ups are kept: the norm and SwiGLU are cheaper to recompute than to fetch from memory.
#include "formulas.h"
#include "gemm.h"
#include "parallel.h"

namespace {

struct Weights {
  const float *norm, *gate, *up, *down;
};
struct Gradients {
  float *x, *norm, *stacked, *down;
};

}  // namespace

EXPORT void mlp_block_forward(const float* x, const Weights& w, float* y, float* kept, Index tokens, Index width,
                              Index inner, double eps, Precision precision) try {
  const auto panels = pack({Operand::forward(w.gate, inner, width), Operand::forward(w.up, inner, width),
                            Operand::forward(w.down, width, inner)},
                           precision);
  each_block(tokens, [&](Index first, Index rows) {
    static thread_local Scratch scratch;
    float *hidden = scratch.reserve(rows * std::max(inner, width)), *normed = hidden;
    float *gates = kept + first * inner, *ups = gates + tokens * inner;
    for (Index r = 0; r < rows; ++r) rms_norm(x + (first + r) * width, w.norm, normed + r * width, width, eps);
    panels[0].multiply(rows, {normed, width}, gates);
    panels[1].multiply(rows, {normed, width}, ups);
    each_vector(rows * inner,
                [&](Index i, auto n) { store(hidden + i, swiglu(load(gates + i, n), load(ups + i, n)), n); });
    std::copy_n(x + first * width, rows * width, y + first * width);
    panels[2].multiply(rows, {hidden, inner}, y + first * width, true);
  });
} catch (...) {
  out_of_memory = true;
}

// `work` holds (width + 3 inner) floats for each of `chunk` tokens. A chunk's weight gradients are taken while it is
// still in the shared cache.
EXPORT void mlp_block_backward(const float* dy, const float* x, const Weights& w, float* kept, const Gradients& d,
                               float* work, Index chunk, Index tokens, Index width, Index inner, double eps,
                               Precision precision) try {
  float *normed = work, *hidden = normed + chunk * width, *dgates = hidden + chunk * inner,
        *dups = dgates + chunk * inner;
  const auto panels = pack({Operand::backward(w.gate, inner, width), Operand::backward(w.up, inner, width),
                            Operand::backward(w.down, width, inner)},
                           precision);
  for (Index start = 0; start < tokens || start == 0; start += chunk) {
    const Index size = std::min(chunk, tokens - start);
    Sums dnorm(size, width, block_rows(size));
    each_block(size, [&](Index first, Index rows) {
      const Index token = start + first;
      const float *gates = kept + token * inner, *ups = gates + tokens * inner;
      float *h = hidden + first * inner, *dg = dgates + first * inner, *du = dups + first * inner,
            *dx = d.x + token * width;
      panels[2].multiply(rows, {dy + token * width, width}, h);  // its gradient, until the next loop replaces it
      each_vector(rows * inner, [&](Index i, auto n) {
        const auto [value, dgate, dup] = swiglu_gradients(load(h + i, n), load(gates + i, n), load(ups + i, n));
        store(h + i, value, n), store(dg + i, dgate, n), store(du + i, dup, n);
      });
      panels[0].multiply(rows, {dg, inner}, dx);
      panels[1].multiply(rows, {du, inner}, dx, true);
      for (Index r = 0; r < rows; ++r) {
        const Index at = (token + r) * width;
        rms_norm(x + at, w.norm, normed + (first + r) * width, width, eps);
        rms_norm_backward(d.x + at, x + at, w.norm, d.x + at, dnorm.of(first + r), width, eps, dy + at);
      }
    });
    matmul({Gemm::weight_gradient(dgates, inner, d.stacked),
            Gemm::weight_gradient(dups, inner, d.stacked + inner * width)},
           {{normed, width}, size, width}, start > 0, precision);
    matmul({Gemm::weight_gradient(dy + start * width, width, d.down)}, {{hidden, inner}, size, inner}, start > 0,
           precision);
    dnorm.total(d.norm, start > 0);
  }
} catch (...) {
  out_of_memory = true;
}
