// Toom-Cook filtering, known in deep learning as Winograd's: n multiplications give n - taps + 1 outputs.
//
//   y = outputs^T ((taps w) * (inputs x))
//
// Each of the three matrices has a row for each of n points, at which polynomials are evaluated.
#pragma once

#include "simd.h"

template <Index kRows, Index kColumns>
using Matrix = std::array<std::array<float, kColumns>, kRows>;

// The point a / b, which is infinity where b is zero.
struct Point {
  double a, b;

  constexpr double power(Index exponent, Index terms) const {
    double product = 1;
    for (Index i = 0; i + 1 < terms; ++i) product *= i < exponent ? a : b;
    return product;
  }
};

template <Index kPointCount, Index kTapCount>
struct ToomCook {
  static constexpr Index kPoints = kPointCount, kTaps = kTapCount, kOutputs = kPoints - kTaps + 1;
  Matrix<kPoints, kPoints> inputs{};
  Matrix<kPoints, kTaps> taps{};
  Matrix<kPoints, kOutputs> outputs{};

  constexpr ToomCook(std::array<Point, kPoints> points) {
    for (Index p = 0; p < kPoints; ++p) {
      std::array<double, kPoints> polynomial{1};  // zero at every other point, and `value` at this one
      double value = 1;
      for (Index q = 0; q < kPoints; ++q) {
        if (q == p) continue;
        const auto [a, b] = points[q];
        for (Index j = kPoints - 1; j >= 0; --j) polynomial[j] = (j ? b * polynomial[j - 1] : 0) - a * polynomial[j];
        value *= points[p].a * b - a * points[p].b;
      }
      for (Index j = 0; j < kPoints; ++j) inputs[p][j] = polynomial[j];
      for (Index k = 0; k < kTaps; ++k) taps[p][k] = points[p].power(k, kTaps) / value;
      for (Index i = 0; i < kOutputs; ++i) outputs[p][i] = points[p].power(i, kOutputs);
    }
  }
};

// Ten multiplications in place of 28. These points keep the error near 3e-6; the usual powers of two give three times
// that.
constexpr double kLow = 7. / 16, kHigh = 13. / 16;
inline constexpr ToomCook<10, 7> kSevenTaps(
    {{{0, 1}, {1, 0}, {kLow, 1}, {-kLow, 1}, {kHigh, 1}, {-kHigh, 1}, {1, kHigh}, {-1, kHigh}, {1, kLow}, {-1, kLow}}});
inline constexpr ToomCook<1, 1> kOneTap(std::array{Point{0, 1}});

// Calls put(i, row i of the matrix or its transpose, times the vectors get(j)). Unrolled, so that zeros cost nothing.
template <bool kTransposed, size_t kRows, size_t kColumns, class Get, class Put>
INLINE void transform(const std::array<std::array<float, kColumns>, kRows>& matrix, Get get, Put put) {
  constexpr Index kFrom = kTransposed ? kRows : kColumns, kTo = kTransposed ? kColumns : kRows;
  Vec values[kFrom];
#pragma GCC unroll 16
  for (Index j = 0; j < kFrom; ++j) values[j] = get(j);
#pragma GCC unroll 16
  for (Index i = 0; i < kTo; ++i) {
    Vec total = -Vec{};
#pragma GCC unroll 16
    for (Index j = 0; j < kFrom; ++j)
      if (const float factor = kTransposed ? matrix[j][i] : matrix[i][j]; factor != 0) total += factor * values[j];
    put(i, total);
  }
}
