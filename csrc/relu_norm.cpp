// ReLU and then BatchNorm, on (rows, width) with the channels last.
#include "parallel.h"

namespace {

INLINE Vec relu(Vec x) { return x < 0 ? Vec{} : x; }  // NaN stays NaN

// The sums over the rows of the two vectors term(offset, column, count), the first for every column and then the
// second. Short runs are summed in float32, and their totals in float64.
template <class Term>
std::vector<double> column_sums(Index rows, Index width, Term term) {
  constexpr Index kRun = 32;
  const Index stride = round_up(width, kLanes);
  const Index threads = omp_get_max_threads(), apart = 2 * stride + 32;  // no cache line serves two threads
  std::vector<double> sums(threads * apart);
  static thread_local Scratch scratch;
  float* runs = scratch.reserve(threads * apart);
#pragma omp parallel if (rows * width > kGrain) firstprivate(term)
  {
    float* run = &runs[omp_get_thread_num() * apart];
    double* own = &sums[omp_get_thread_num() * apart];
#pragma omp for schedule(static) nowait
    for (Index first = 0; first < rows; first += kRun) {
      std::fill_n(run, 2 * stride, 0.f);
      for (Index row = first; row < std::min(rows, first + kRun); ++row)
        each_vector(width, [&](Index c, auto n) {
          const auto [a, b] = term(row * width + c, c, n);
          store(run + c, load(run + c) + a);
          store(run + stride + c, load(run + stride + c) + b);
        });
      for (Index c = 0; c < width; ++c) own[c] += run[c], own[width + c] += run[stride + c];
    }
  }
  for (Index i = 1; i < threads; ++i)
    for (Index c = 0; c < 2 * width; ++c) sums[c] += sums[i * apart + c];
  return sums;
}

// Calls body(offset, column, count) for each vector of each row.
template <class Body>
void each_element(Index rows, Index width, Body body) {
#pragma omp parallel for schedule(static) if (rows * width > kGrain) firstprivate(body, width)
  for (Index row = 0; row < rows; ++row) each_vector(width, [&](Index c, auto n) { body(row * width + c, c, n); });
}

}  // namespace

// Distances are taken from a first guess at the mean, so that a small variance about a large mean does not cancel.
EXPORT void relu_moments(const float* x, float* mean, float* variance, Index rows, Index width) try {
  const Index samples = std::min<Index>(rows, 61);
  std::fill_n(mean, width, 0.f);
  for (Index i = 0; i < samples; ++i)
    for (Index c = 0; c < width; ++c) mean[c] += std::max(x[i * rows / samples * width + c], 0.f) / samples;
  const auto sums = column_sums(rows, width, [=](Index at, Index c, auto n) {
    const Vec distance = relu(load(x + at, n)) - load(mean + c, n);
    return std::array{distance, distance * distance};
  });
  for (Index c = 0; c < width; ++c) {
    const double offset = sums[c] / rows;
    mean[c] += offset;
    variance[c] = std::max(sums[width + c] / rows - offset * offset, 0.);
  }
} catch (...) {
  out_of_memory = true;
}

EXPORT void relu_norm_forward(const float* x, const float* weight, const float* bias, const float* mean,
                              const float* inverse_std, float* y, Index rows, Index width) {
  each_element(rows, width, [=](Index at, Index c, auto n) {
    const Vec normal = (relu(load(x + at, n)) - load(mean + c, n)) * load(inverse_std + c, n);
    store(y + at, normal * load(weight + c, n) + load(bias + c, n), n);
  });
}

// With `of_batch`, the moments are x's own, and the gradient flows through them too.
EXPORT void relu_norm_backward(const float* dy, const float* x, const float* weight, const float* mean,
                               const float* inverse_std, Index of_batch, float* dx, float* dweight, float* dbias,
                               Index rows, Index width) try {
  auto normal = [=](Index at, Index c, auto n) {
    return (relu(load(x + at, n)) - load(mean + c, n)) * load(inverse_std + c, n);
  };
  const auto sums = column_sums(rows, width, [=](Index at, Index c, auto n) {
    return std::array{load(dy + at, n) * normal(at, c, n), load(dy + at, n)};
  });
  std::copy_n(sums.begin(), width, dweight);
  std::copy_n(sums.begin() + width, width, dbias);
  const float per_row = 1. / rows;
  each_element(rows, width, [=](Index at, Index c, auto n) {
    Vec gradient = load(dy + at, n);
    if (of_batch) gradient -= (load(dbias + c, n) + normal(at, c, n) * load(dweight + c, n)) * per_row;
    store(dx + at, load(x + at, n) <= 0 ? Vec{} : gradient * load(weight + c, n) * load(inverse_std + c, n), n);
  });
} catch (...) {
  out_of_memory = true;
}
