// The attention block. On each side of attention itself, a thread takes a block of tokens through all of the work.
// The norm, QK-Norm and RoPE are recomputed in the backward pass, and not kept.
#include "attention.h"
#include "formulas.h"
#include "gemm.h"
#include "parallel.h"

namespace {

struct Weights {
  const float *norm, *query, *key, *value, *query_norm, *key_norm, *output;
};
struct Kept {
  float *raw_q, *raw_k, *v, *attended, *lse;  // raw: before QK-Norm

  Kept(float* memory, const Shape& s)
      : raw_q(memory),
        raw_k(raw_q + s.query_size()),
        v(raw_k + s.kv_size()),
        attended(v + s.kv_size()),
        lse(attended + s.query_size()) {}
};
struct Work {
  float *q, *k, *dattended, *dq, *dk, *dv, *normed;  // forward has room for only the first two

  Work(float* memory, const Shape& s)
      : q(memory),
        k(q + s.query_size()),
        dattended(k + s.kv_size()),
        dq(dattended + s.query_size()),
        dk(dq + s.query_size()),
        dv(dk + s.kv_size()),
        normed(dv + s.kv_size()) {}
};
struct Gradients {
  float *x, *norm, *stacked, *head_norms, *output;
};

void norm_rope_tokens(Index first, Index rows, const Weights& w, const Kept& kept, const Work& work, const float* cos,
                      const float* sin, const Shape& s, float eps) {
  for (Index t = first; t < first + rows; ++t) {
    const Index q = t * s.query_stride(), k = t * s.kv_stride(), angle = t * s.width / 2;
    norm_rope(kept.raw_q + q, w.query_norm, cos + angle, sin + angle, work.q + q, s.query_heads, s.width, eps);
    norm_rope(kept.raw_k + k, w.key_norm, cos + angle, sin + angle, work.k + k, s.kv_heads, s.width, eps);
  }
}

}  // namespace

EXPORT void attention_block_forward(const float* x, const Weights& w, const float* cos, const float* sin,
                                    const int32_t* offsets, float* y, float* kept_memory, float* work_memory,
                                    const Shape& s, Index width, double eps, Precision precision) try {
  const Kept kept(kept_memory, s);
  const Work work(work_memory, s);
  const Index queries = s.query_stride(), keys = s.kv_stride();
  const auto panels = pack({Operand::forward(w.query, queries, width), Operand::forward(w.key, keys, width),
                            Operand::forward(w.value, keys, width), Operand::forward(w.output, width, queries)},
                           precision);
  each_block(s.tokens, [&](Index first, Index rows) {
    static thread_local Scratch scratch;
    float* normed = scratch.reserve(rows * width);
    for (Index r = 0; r < rows; ++r) rms_norm(x + (first + r) * width, w.norm, normed + r * width, width, eps);
    panels[0].multiply(rows, {normed, width}, kept.raw_q + first * queries);
    panels[1].multiply(rows, {normed, width}, kept.raw_k + first * keys);
    panels[2].multiply(rows, {normed, width}, kept.v + first * keys);
    norm_rope_tokens(first, rows, w, kept, work, cos, sin, s, eps);
  });
  attention_forward(work.q, work.k, kept.v, offsets, kept.attended, kept.lse, s);
  each_block(s.tokens, [&](Index first, Index rows) {
    std::copy_n(x + first * width, rows * width, y + first * width);
    panels[3].multiply(rows, {kept.attended + first * queries, queries}, y + first * width, true);
  });
} catch (...) {
  out_of_memory = true;
}

EXPORT void attention_block_backward(const float* dy, const float* x, const Weights& w, const float* cos,
                                     const float* sin, const int32_t* offsets, float* kept_memory, const Gradients& d,
                                     float* work_memory, const Shape& s, Index width, double eps,
                                     Precision precision) try {
  const Kept kept(kept_memory, s);
  const Work work(work_memory, s);
  const Index queries = s.query_stride(), keys = s.kv_stride();
  const auto panels = pack({Operand::backward(w.query, queries, width), Operand::backward(w.key, keys, width),
                            Operand::backward(w.value, keys, width), Operand::backward(w.output, width, queries)},
                           precision);
  each_block(s.tokens, [&](Index first, Index rows) {
    panels[3].multiply(rows, {dy + first * width, width}, work.dattended + first * queries);
    norm_rope_tokens(first, rows, w, kept, work, cos, sin, s, eps);
  });
  attention_backward(work.dattended, work.q, work.k, kept.v, kept.attended, kept.lse, offsets, work.dq, work.dk,
                     work.dv, s);

  Sums dnorm(s.tokens, width, block_rows(s.tokens)), dhead_norms(s.tokens, 2 * s.width, block_rows(s.tokens));
  each_block(s.tokens, [&](Index first, Index rows) {
    for (Index t = first; t < first + rows; ++t) {
      const float *c = cos + t * s.width / 2, *n = sin + t * s.width / 2;
      float *dq = work.dq + t * queries, *dk = work.dk + t * keys, *sums = dhead_norms.of(t);
      norm_rope_gradients(dq, kept.raw_q + t * queries, w.query_norm, c, n, dq, sums, s.query_heads, s.width, eps);
      norm_rope_gradients(dk, kept.raw_k + t * keys, w.key_norm, c, n, dk, sums + s.width, s.kv_heads, s.width, eps);
    }
    panels[0].multiply(rows, {work.dq + first * queries, queries}, d.x + first * width);
    panels[1].multiply(rows, {work.dk + first * keys, keys}, d.x + first * width, true);
    panels[2].multiply(rows, {work.dv + first * keys, keys}, d.x + first * width, true);
    for (Index t = first, at = first * width; t < first + rows; ++t, at += width) {
      rms_norm(x + at, w.norm, work.normed + at, width, eps);
      rms_norm_backward(d.x + at, x + at, w.norm, d.x + at, dnorm.of(t), width, eps, dy + at);
    }
  });
  dnorm.total(d.norm);
  dhead_norms.total(d.head_norms);
  matmul({Gemm::weight_gradient(work.dq, queries, d.stacked),
          Gemm::weight_gradient(work.dk, keys, d.stacked + queries * width),
          Gemm::weight_gradient(work.dv, keys, d.stacked + (queries + keys) * width)},
         {{work.normed, width}, s.tokens, width}, false, precision);
  matmul({Gemm::weight_gradient(dy, width, d.output)}, {{kept.attended, queries}, s.tokens, queries}, false, precision);
} catch (...) {
  out_of_memory = true;
}
