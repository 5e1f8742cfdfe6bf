// Threads and scratch memory. The OpenMP pool is torch's, since torch is loaded first.
#pragma once

#include <omp.h>

#include <atomic>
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

// An exception that leaves a parallel region or the C interface ends the process. So a kernel that allocates catches
// it and sets this flag on the calling thread, and Python raises MemoryError.
extern thread_local std::atomic<bool> out_of_memory;

// Runs a task of a parallel region. It is made before the region, on the calling thread.
class Guard {
 public:
  template <class Task>
  INLINE void operator()(Task task) const {
    try {
      if (!failed_.load(std::memory_order_relaxed)) task();
    } catch (...) {
      failed_ = true;
    }
  }

 private:
  std::atomic<bool>& failed_ = out_of_memory;
};

// Calls body(row) for each row of `width` elements.
template <class Body>
void each_row(Index rows, Index width, Body body) {
  const Guard guard;
#pragma omp parallel for schedule(static) if (rows * width > kGrain)
  for (Index row = 0; row < rows; ++row) guard([&] { body(row); });
}

// Calls body(task) for each of `count` tasks, on whichever thread is free.
template <class Body>
void each_task(Index count, Body body, bool worth_threads = true) {
  const Guard guard;
#pragma omp parallel for schedule(dynamic) if (worth_threads && count > 1)
  for (Index task = 0; task < count; ++task) guard([&] { body(task); });
}

// A sum over rows that has the same bits on every run: each fixed group of rows adds to a part of its own.
// One thread must take a whole group, in order.
class Sums {
 public:
  Sums(Index rows, Index width, Index group)
      : width_(width), stride_(round_up(width, 16)), group_(group), parts_(ceil_div(rows, group) * stride_) {}

  float* of(Index row) { return &parts_[row / group_ * stride_]; }

  void total(float* totals, bool accumulate = false) const {
    if (!accumulate) std::fill_n(totals, width_, 0.f);
    for (size_t at = 0; at < parts_.size(); at += stride_)
      for (Index i = 0; i < width_; ++i) totals[i] += parts_[at + i];
  }

 private:
  Index width_, stride_, group_;
  std::vector<float> parts_;
};

// Calls body(row, sums), which adds to `width` sums, and writes their totals.
template <class Body>
void sum_rows(Index rows, Index width, float* totals, Body body) {
  constexpr Index kGroup = 64;
  Sums sums(rows, width, kGroup);
  each_row(ceil_div(rows, kGroup), kGroup * width, [&](Index group) {
    for (Index row = group * kGroup; row < std::min(rows, (group + 1) * kGroup); ++row) body(row, sums.of(row));
  });
  sums.total(totals);
}
