// Squared error against a patch that is normalized over its valid elements.
#include "parallel.h"

// x where the mask holds, and zero elsewhere.
static INLINE Vec valid(Vec x, const uint8_t* mask, Index count) {
  int32_t wide[kLanes] = {};
  std::copy_n(mask, count, wide);
  Ints flags;
  std::memcpy(&flags, wide, sizeof(flags));
  return flags != 0 ? x : Vec{};
}

// Calls use(i, count, errors) across one patch. An error is zero where the mask is false.
template <class Use>
static INLINE void each_error(const float* prediction, const float* target, const uint8_t* mask, Index width, float eps,
                              Use use) {
  // The mean is corrected by that of what it leaves over: a constant patch must normalize to exactly zero, since eps
  // would magnify any residue.
  auto total = [&](auto term) {
    Vec terms{};
    each_vector(width, [&](Index i, auto n) { terms += valid(term(load(target + i, n)), mask + i, n); });
    return sum(terms);
  };
  const float count = std::max(1.f, total([](Vec) { return splat(1); }));
  const float rough = total([](Vec x) { return x; }) / count;
  const float mean = rough + total([=](Vec x) { return x - rough; }) / count;
  const float scale = 1 / std::sqrt(total([=](Vec x) { return (x - mean) * (x - mean); }) / count + eps);
  each_vector(width, [&](Index i, auto n) {
    use(i, n, valid(load(prediction + i, n) - (load(target + i, n) - mean) * scale, mask + i, n));
  });
}

EXPORT void patch_errors_forward(const float* prediction, const float* target, const uint8_t* mask, float* errors,
                                 Index rows, Index width, double eps) {
  each_row(rows, width, [=](Index row) {
    const Index at = row * width;
    Vec squares{};
    each_error(prediction + at, target + at, mask + at, width, eps,
               [&](Index, auto, Vec error) { squares += error * error; });
    errors[row] = sum(squares);
  });
}

EXPORT void patch_errors_backward(const float* derrors, const float* prediction, const float* target,
                                  const uint8_t* mask, float* dprediction, Index rows, Index width, double eps) {
  each_row(rows, width, [=](Index row) {
    const Index at = row * width;
    each_error(prediction + at, target + at, mask + at, width, eps,
               [&](Index i, auto n, Vec error) { store(dprediction + at + i, 2 * derrors[row] * error, n); });
  });
}
