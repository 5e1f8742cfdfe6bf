// Squared error against a patch that is normalized over its valid elements.
#include "parallel.h"

// Calls use(i, error) for each element of one patch. The error is zero where the mask is false.
template <class Use>
static INLINE void each_error(const float* prediction, const float* target, const uint8_t* mask, Index width, float eps,
                              Use use) {
  // The mean is summed in double: a constant patch must normalize to exactly zero, and eps would magnify any residue.
  double total = 0;
  float count = 0, squares = 0;
#pragma omp simd reduction(+ : total, count)
  for (Index i = 0; i < width; ++i) {
    const float value = target[i];
    total += mask[i] ? value : 0;
    count += mask[i];
  }
  count = std::max(count, 1.f);
  const float mean = total / count;
#pragma omp simd reduction(+ : squares)
  for (Index i = 0; i < width; ++i) {
    const float centered = target[i] - mean;
    squares += mask[i] ? centered * centered : 0;
  }
  const float scale = 1 / std::sqrt(squares / count + eps);
  for (Index i = 0; i < width; ++i) {
    const float error = prediction[i] - (target[i] - mean) * scale;
    use(i, mask[i] ? error : 0);
  }
}

EXPORT void patch_errors_forward(const float* prediction, const float* target, const uint8_t* mask, float* errors,
                                 Index rows, Index width, double eps) {
  each_row(rows, width, [=](Index row) {
    const Index at = row * width;
    float total = 0;
    each_error(prediction + at, target + at, mask + at, width, eps,
               [&](Index, float error) { total += error * error; });
    errors[row] = total;
  });
}

EXPORT void patch_errors_backward(const float* derrors, const float* prediction, const float* target,
                                  const uint8_t* mask, float* dprediction, Index rows, Index width, double eps) {
  each_row(rows, width, [=](Index row) {
    const Index at = row * width;
    const float factor = 2 * derrors[row];
    each_error(prediction + at, target + at, mask + at, width, eps,
               [&](Index i, float error) { dprediction[at + i] = factor * error; });
  });
}
