// Words that hold two bf16 values each, for processors with a dot-product instruction that takes them.
#pragma once

#include "simd.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
constexpr bool kHasBf16 = true;
#else
constexpr bool kHasBf16 = false;
#endif

// Words of neighbours: (a[0], a[1]), (a[2], a[3]), ..., and then the same from b.
INLINE Vec pair_along(Vec a, Vec b) {
#ifdef __AVX512BF16__
  return (Vec)_mm512_cvtne2ps_pbh(b, a);
#else
  __builtin_trap();
#endif
}

// The words (a[i], b[i]).
INLINE Vec pair_across(Vec a, Vec b) {
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
  return pair_along(interleave<0>(a, b, lanes), interleave<kLanes / 2>(a, b, lanes));
}

// sums + *a b, in floats or in words.
template <bool kPairs>
INLINE Vec multiply_add(const float* a, Vec b, Vec sums) {
#ifdef __AVX512BF16__
  if (kPairs) return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(*a), (__m512bh)b);
#endif
  return sums + *a * b;
}
