// Windows of I and Q to a model's patches. Each lane follows a window of its own, so the recurrences stay scalar.
#include "parallel.h"

// Squares of floats may overflow or vanish in float32.
using Wide = double __attribute__((vector_size(8 * kLanes)));
#define WIDE(v) __builtin_convertvector(v, Wide)

struct Complex {
  Wide re, im;
  INLINE Complex operator*(const Complex& z) const { return {re * z.re - im * z.im, re * z.im + im * z.re}; }
};

EXPORT void prepare_patches(float* patches, const int64_t* lengths, Index windows, Index count, Index width,
                            Index remove_carrier) {
  each_row(ceil_div(windows, kLanes), kLanes * count * width, [=](Index group) {
    const Index first = group * kLanes, lanes = std::min(kLanes, windows - first);
    std::vector<Vec> patch(width);
    auto across = [&](Index element) { return reinterpret_cast<float*>(&patch[element]); };
    auto sample = [&](Index element) { return Complex{WIDE(patch[element]), WIDE(patch[element + 1])}; };
    Wide length{}, energy{};
    for (Index lane = 0; lane < lanes; ++lane) length[lane] = lengths[first + lane];
    Complex lagged{}, last{}, turn{Wide{} + 1, {}}, step = turn;

    for (Index i = 0; i < count; ++i) {
      auto along = [&](Index lane) { return patches + ((first + lane) * count + i) * width; };
      transpose(lanes, width, along, across);
      for (Index at = 0; at < width; at += 2) {
        const Complex x = sample(at), product = last * Complex{x.re, -x.im};
        energy += x.re * x.re + x.im * x.im;
        lagged = {lagged.re + product.re, lagged.im + product.im};
        last = x;
      }
      Wide gain;
      const double end = (i + 1) * width / 2;
#pragma omp simd
      for (Index lane = 0; lane < kLanes; ++lane) {
        const double re = lagged.re[lane], im = lagged.im[lane], size = std::sqrt(re * re + im * im);
        const bool turns = remove_carrier && size > 0;
        step.re[lane] = turns ? re / size : 1;
        step.im[lane] = turns ? im / size : 0;
        gain[lane] = energy[lane] == 0 ? 0 : std::sqrt(std::min(end, length[lane]) / energy[lane]);
      }
      for (Index at = 0; at < width; at += 2) {
        turn = turn * step;
        const Complex y = sample(at) * turn;
        patch[at] = __builtin_convertvector(y.re * gain, Vec);
        patch[at + 1] = __builtin_convertvector(y.im * gain, Vec);
      }
      transpose(width, lanes, across, along);
    }
  });
}
