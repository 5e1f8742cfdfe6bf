// Threads and scratch memory. The OpenMP pool is torch's, since torch is loaded first.
#pragma once

#include <omp.h>

#include <vector>

#include "simd.h"

// Under this many elements, waking the pool costs more than it saves.
constexpr Index kGrain = 1 << 14;

// Aligned floats that are kept from call to call, so that their pages are mapped once.
class Scratch {
 public:
  float* reserve(Index count) {
    if (Index vectors = ceil_div(count, kLanes); vectors > Index(storage_.size())) storage_.resize(vectors);
    return reinterpret_cast<float*>(storage_.data());
  }

 private:
  std::vector<Vec> storage_;
};

// Calls body(row) for each row of `width` elements.
template <class Body>
void each_row(Index rows, Index width, Body body) {
#pragma omp parallel for schedule(static) if (rows * width > kGrain)
  for (Index row = 0; row < rows; ++row) body(row);
}

// Calls body(row, sums), which adds to `width` sums, and writes their totals. Rows are grouped in a fixed way, so that
// the result has the same bits at any number of threads.
template <class Body>
void sum_rows(Index rows, Index width, float* totals, Body body) {
  constexpr Index kGroup = 64;
  const Index groups = ceil_div(rows, kGroup), stride = round_up(width, 16);
  std::vector<float> sums(groups * stride);
  each_row(groups, kGroup * width, [&](Index group) {
    for (Index row = group * kGroup; row < std::min(rows, (group + 1) * kGroup); ++row)
      body(row, &sums[group * stride]);
  });
  each_vector(width, [&](Index i, auto n) {
    Vec total{};
    for (Index group = 0; group < groups; ++group) total += load(&sums[group * stride + i], n);
    store(totals + i, total, n);
  });
}
