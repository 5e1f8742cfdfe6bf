// Norms and AdamW over lists of tensors, cut into chunks so that large and small tensors share the threads.
#include "parallel.h"

namespace {

struct Chunk {
  Index tensor, start, size;
};

// Calls body(chunk) on every chunk, and adds what it returns to the total of the chunk's tensor, in a fixed order.
template <class Body>
std::vector<double> sum_chunks(const Index* sizes, Index tensors, Body body) {
  std::vector<Chunk> chunks;
  for (Index tensor = 0; tensor < tensors; ++tensor)
    for (Index start = 0; start < sizes[tensor]; start += kGrain)
      chunks.push_back({tensor, start, std::min(kGrain, sizes[tensor] - start)});
  std::vector<double> parts(chunks.size()), totals(tensors);
  each_row(chunks.size(), kGrain, [&](Index i) { parts[i] = body(chunks[i]); });
  for (size_t i = 0; i < chunks.size(); ++i) totals[chunks[i].tensor] += parts[i];
  return totals;
}

struct Settings {
  double learning_rate, beta1, beta2, eps, weight_decay;
};

}  // namespace

EXPORT void norms(const float* const* values, const Index* sizes, double* out, Index tensors) {
  auto squares = sum_chunks(sizes, tensors, [=](Chunk chunk) {
    const float* x = values[chunk.tensor] + chunk.start;
    double total = 0;
#pragma omp simd reduction(+ : total) simdlen(2 * kLanes)
    for (Index i = 0; i < chunk.size; ++i) total += double(x[i]) * x[i];
    return total;
  });
  for (Index tensor = 0; tensor < tensors; ++tensor) out[tensor] = std::sqrt(squares[tensor]);
}

EXPORT void adamw_update(float* const* parameters, const float* const* gradients, float* const* means,
                         float* const* squares, float* const* steps, const Index* sizes, const Settings* settings,
                         const float* gradient_scale, const bool* proceed, bool* finite, Index tensors) {
  std::fill_n(finite, tensors, true);
  if (!*proceed) return;
  for (Index tensor = 0; tensor < tensors; ++tensor) *steps[tensor] += 1;
  auto probes = sum_chunks(sizes, tensors, [=](Chunk chunk) {
    const Index t = chunk.tensor;
    const Settings s = settings[t];
    const float step_size = s.learning_rate / (1 - std::pow(s.beta1, *steps[t]));
    const float correction = 1 / std::sqrt(1 - std::pow(s.beta2, *steps[t]));
    const float decay = 1 - s.learning_rate * s.weight_decay, eps = s.eps, scale = *gradient_scale;
    const float rate1 = 1 - s.beta1, rate2 = 1 - s.beta2;
    float *p = parameters[t], *m = means[t], *v = squares[t];
    const float* g = gradients[t];
    float probe = 0;  // x - x is zero where x is finite, and NaN elsewhere
#pragma omp simd reduction(+ : probe) simdlen(kLanes)
    for (Index i = chunk.start; i < chunk.start + chunk.size; ++i) {
      const float gradient = g[i] * scale;
      const float mean = m[i] + rate1 * (gradient - m[i]), square = v[i] + rate2 * (gradient * gradient - v[i]);
      const float parameter = p[i] * decay - step_size * mean / (std::sqrt(square) * correction + eps);
      p[i] = parameter, m[i] = mean, v[i] = square;
      probe += (parameter - parameter) + (square - square);
    }
    return probe;
  });
  for (Index tensor = 0; tensor < tensors; ++tensor) finite[tensor] = probes[tensor] == 0;
}
