// The SIMD layer: one vector type, as wide as the instruction set that this build is for.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// AddressSanitizer does not see into a masked load or store.
#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
#define MASKS
#include <immintrin.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }

// Lanes past `count` load as zero, and are not stored.
INLINE Vec load(const float* from, Index count = kLanes) {
#if defined(MASKS) && defined(__AVX512F__)
  if (!__builtin_constant_p(count)) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#elif defined(MASKS)
  if (!__builtin_constant_p(count)) return _mm256_maskload_ps(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int(count)));
#endif
  Vec v{};
  std::memcpy(&v, from, 4 * count);
  return v;
}

INLINE void store(float* to, Vec v, Index count = kLanes) {
#if defined(MASKS) && defined(__AVX512F__)
  if (!__builtin_constant_p(count)) return _mm512_mask_storeu_ps(to, (1 << count) - 1, v);
#elif defined(MASKS)
  if (!__builtin_constant_p(count))
    return _mm256_maskstore_ps(to, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int(count)), v);
#endif
  std::memcpy(to, &v, 4 * count);
}

// Calls body(start, count) across [0, size). The count is a compile-time constant for all but a last, partial vector.
template <class Body>
INLINE void each_vector(Index size, Body body) {
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, std::integral_constant<Index, kLanes>{});
  if (i < size) body(i, size - i);
}

INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

INLINE Vec sqrt(Vec v) {
#pragma omp simd
  for (Index lane = 0; lane < kLanes; ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
}

template <Index kSize>
struct Floats {
  typedef float Vector __attribute__((vector_size(4 * kSize)));
};

template <Index kSize = kLanes>
INLINE float sum(typename Floats<kSize>::Vector v) {
  if constexpr (kSize == 2) {
    return v[0] + v[1];
  } else {
    typename Floats<kSize / 2>::Vector halves[2];
    std::memcpy(halves, &v, sizeof(v));
    return sum<kSize / 2>(halves[0] + halves[1]);
  }
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, by Taylor's series. NaN stays NaN, and results that would be denormal are zero.
INLINE Vec exp(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Vec shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first exact
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  Vec result = series * (Vec)(((Ints)shifted + 127) << 23);
  return x < -87.f ? Vec{} : x > 88.f ? splat(INFINITY) : result;
}

template <Index kFirst, size_t... kLane>
INLINE Vec interleave(Vec a, Vec b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Transposes a square in registers, by log2(kLanes) perfect shuffles.
INLINE void transpose(std::array<Vec, kLanes>& rows) {
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
#pragma GCC unroll 4
  for (Index stage = 1; stage < kLanes; stage *= 2) {
    auto before = rows;
#pragma GCC unroll 8
    for (Index i = 0; i < kLanes / 2; ++i) {
      rows[2 * i] = interleave<0>(before[i], before[i + kLanes / 2], lanes);
      rows[2 * i + 1] = interleave<kLanes / 2>(before[i], before[i + kLanes / 2], lanes);
    }
  }
}

// to(j)[i] = from(i)[j] for i < rows and j < columns, where from and to give the address of a row.
template <class From, class To>
INLINE void transpose(Index rows, Index columns, From from, To to) {
  each_vector(rows, [&](Index i, auto height) {
    each_vector(columns, [&](Index j, auto width) {
      std::array<Vec, kLanes> square{};
      for (Index k = 0; k < height; ++k) square[k] = load(from(i + k) + j, width);
      transpose(square);
      for (Index k = 0; k < width; ++k) store(to(j + k) + i, square[k], height);
    });
  });
}
