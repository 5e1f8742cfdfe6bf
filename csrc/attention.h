// Variable-length grouped-query causal flash attention.
#pragma once

#include "simd.h"

struct Shape {
  Index sequences, tokens, query_heads, kv_heads, width;

  Index group() const { return query_heads / kv_heads; }
  Index query_stride() const { return query_heads * width; }
  Index kv_stride() const { return kv_heads * width; }
  Index query_size() const { return tokens * query_stride(); }
  Index kv_size() const { return tokens * kv_stride(); }
  float scale() const { return 1 / std::sqrt(float(width)); }
};

EXPORT void attention_forward(const float* q, const float* k, const float* v, const int32_t* offsets, float* out,
                              float* lse, const Shape& s);

EXPORT void attention_backward(const float* dout, const float* q, const float* k, const float* v, const float* out,
                               const float* lse, const int32_t* offsets, float* dq, float* dk, float* dv,
                               const Shape& s);
