// Each lane follows a window of its own, so the recurrences stay scalar.
#include "prepare.h"

#include "parallel.h"

// Squares of floats may overflow or vanish in float32.
using Wide = double __attribute__((vector_size(8 * kLanes)));
#define WIDE(v) __builtin_convertvector(v, Wide)

struct Complex {
  Wide re, im;
  INLINE Complex operator*(const Complex& z) const { return {re * z.re - im * z.im, re * z.im + im * z.re}; }
  INLINE void operator+=(const Complex& z) { re += z.re, im += z.im; }
};

INLINE double ramp(double x) { return std::min(std::max(x, 0.0), 1.0); }

void prepare_patches(const float* patches, const int64_t* lengths, float* out, bool* mask, float* offsets,
                     Index windows, Index count, Index width, Index remove_carrier, double dc_f) {
  const bool remove_dc = dc_f > 0;  // the F statistic from which a mean is removed
  each_row(ceil_div(windows, kLanes), kLanes * count * width, [=](Index group) {
    const Index first = group * kLanes, lanes = std::min(kLanes, windows - first), size = width / 2;
    std::vector<Vec> patch(width);
    auto across = [&](Index element) { return reinterpret_cast<float*>(&patch[element]); };
    auto sample = [&](Index element) { return Complex{WIDE(patch[element]), WIDE(patch[element + 1])}; };
    Wide seen{}, patches_seen{}, energy{}, between{};
    Complex sum{}, square{}, dc{}, lagged{}, last{}, turn{Wide{} + 1, {}}, step = turn;

    for (Index i = 0; i < count; ++i) {
      auto start = [&](Index lane) { return ((first + lane) * count + i) * width; };
      auto valid = [&](Index lane) { return std::clamp<Index>(lengths[first + lane] - i * size, 0, size); };
      auto clear_padding = [&] {
        for (Index lane = 0; lane < lanes; ++lane)
          for (Index at = 2 * valid(lane); at < width; ++at) across(at)[lane] = 0;
      };
      // Spare lanes repeat the last window, since a masked store is slow.
      transpose(kLanes, width, [&](Index lane) { return patches + start(std::min(lane, lanes - 1)); }, across);
      clear_padding();
      Complex own{};
      for (Index at = 0; at < width; at += 2) {
        const Complex x = sample(at);
        energy += x.re * x.re + x.im * x.im;
        if (remove_carrier) lagged += last * Complex{x.re, -x.im}, last = x;
        if (remove_dc) own += x, square += x * x;
      }
      sum += own;

      Wide samples{}, removed{}, gain;
      for (Index lane = 0; lane < lanes; ++lane) samples[lane] = valid(lane);
      seen += samples;
      if (remove_dc) {
#pragma omp simd
        for (Index lane = 0; lane < kLanes; ++lane) {
          patches_seen[lane] += std::min(samples[lane], 1.0);
          between[lane] += (own.re[lane] * own.re[lane] + own.im[lane] * own.im[lane]) / std::max(samples[lane], 1.0);
          const double n = std::max(seen[lane], 1.0), re = sum.re[lane] / n, im = sum.im[lane] / n;
          const double power = energy[lane] / n, line = re * re + im * im, variance = power - line;
          const double f = (patches_seen[lane] - 1) * line / std::max(between[lane] / n - line, variance / size);
          const double real = (square.re[lane] / n - re * re + im * im) / variance;
          const double imaginary = (square.im[lane] / n - 2 * re * im) / variance;
          const double noncircular = real * real + imaginary * imaginary - 6 / n;
          const double fraction = variance > 1e-10 * power ? ramp(f / dc_f - 1) * ramp((0.08 - noncircular) / 0.06) : 0;
          dc.re[lane] = fraction * re;
          dc.im[lane] = fraction * im;
          removed[lane] = line * fraction * (2 - fraction);
        }
      }
      if (!out) continue;

#pragma omp simd
      for (Index lane = 0; lane < kLanes; ++lane) {
        const double re = lagged.re[lane] - (seen[lane] - 1) * removed[lane], im = lagged.im[lane];
        const double length = std::sqrt(re * re + im * im), rest = energy[lane] - seen[lane] * removed[lane];
        const bool turns = remove_carrier && length > 0;
        step.re[lane] = turns ? re / length : 1;
        step.im[lane] = turns ? im / length : 0;
        gain[lane] = rest == 0 ? 0 : std::sqrt(seen[lane] / rest);
      }
      for (Index at = 0; at < width; at += 2) {
        turn = turn * step;
        const Complex x = sample(at), y = Complex{x.re - dc.re, x.im - dc.im} * turn;
        patch[at] = __builtin_convertvector(y.re * gain, Vec);
        patch[at + 1] = __builtin_convertvector(y.im * gain, Vec);
      }
      clear_padding();
      transpose(width, lanes, across, [&](Index lane) { return out + start(lane); });
    }

    for (Index lane = 0, window = first; lane < lanes; ++lane, ++window) {
      const Index elements = count * width, valid = std::clamp<Index>(2 * lengths[window], 0, elements);
      if (mask) std::fill_n(std::fill_n(mask + window * elements, valid, true), elements - valid, false);
      if (offsets) offsets[2 * window] = dc.re[lane], offsets[2 * window + 1] = dc.im[lane];
    }
  });
}
