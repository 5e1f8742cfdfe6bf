// Convolution along time, with the channels last. Time is cut into tiles, and a thread takes a block of them through
// the transforms of toom_cook.h and one GEMM for each point, while they are in its cache.
#include "gemm.h"
#include "toom_cook.h"

namespace {

constexpr Index kBlockTiles = 8 * kTileRows, kBlockChannels = 8;

// x is (lines, height, length, channels), the weight (outputs, channels, height, taps), y (lines, length, outputs).
struct Shape {
  Index lines, height, length, channels, taps, outputs;
};

// One matrix for each point. Both strides are odd numbers of cache lines, so that rows do not evict one another.
struct Stack {
  float* data;
  Index points, row_stride, point_stride;

  // With `copies`, one for each thread, so that no parallel region has to allocate.
  Stack(Scratch& scratch, Index points, Index rows, Index columns, Index copies = 1)
      : points(points), row_stride(round_up(columns, 16) | 16), point_stride(rows * row_stride | 16) {
    data = scratch.reserve(copies * points * point_stride);
  }
  Stack of(Index thread) const {
    Stack copy = *this;
    copy.data = at(thread * points);
    return copy;
  }
  float* at(Index point, Index row = 0) const { return data + point * point_stride + row * row_stride; }
};

// In panels of nearly equal width, since a narrow last one would run at half speed.
void multiply_evenly(Index rows, Index columns, Index depth, Strided a, const Stack& b, Index b_point, const Stack& c,
                     Index c_point, bool accumulate) {
  const Index whole = round_up(columns, kLanes), step = round_up(ceil_div(whole, ceil_div(whole, kPanel)), kLanes);
  for (Index j = 0; j < whole; j += step)
    multiply(rows, std::min(step, whole - j), depth, a, b.at(b_point) + j, b.row_stride, c.at(c_point) + j,
             c.row_stride, accumulate);
}

template <const auto& kMethod>
struct Convolution : Shape {
  static constexpr Index kPoints = kMethod.kPoints, kOutputs = kMethod.kOutputs;
  Index per_line = ceil_div(length, kOutputs), tiles = lines * per_line;
  Index threads = omp_get_max_threads();
  Index step = std::clamp(round_up(ceil_div(tiles, threads), kTileRows), kTileRows, kBlockTiles);

  // Calls body(row of the block, line, first time) for each tile.
  template <class Body>
  INLINE void each_tile(Index first, Index count, Body body) const {
    for (Index row = 0, line = first / per_line, tile = first % per_line; row < count; ++row) {
      body(row, line, tile * kOutputs);
      if (++tile == per_line) tile = 0, ++line;
    }
  }

  // Transforms the samples of each tile, from `lead` before it. Those beyond a line's ends are zero.
  template <const auto kMatrix>
  __attribute__((flatten)) void spread(const float* x, Index line_stride, Index width, Index lead, Index first,
                                       Index count, const Stack to) const {
    const Index end = length;
    each_tile(first, count, [=](Index row, Index line, Index time) {
      each_vector(width, [=](Index c, auto n) {
        auto sample = [=](Index j) {
          const Index t = time - lead + j;
          return t >= 0 && t < end ? load(x + line * line_stride + t * width + c, n) : Vec{};
        };
        transform<false>(kMethod.*kMatrix, sample, [=](Index p, Vec v) { store(to.at(p, row) + c, v); });
      });
    });
  }

  void spread_inputs(const float* x, Index h, Index first, Index count, const Stack& to) const {
    constexpr auto kInputs = &std::decay_t<decltype(kMethod)>::inputs;
    spread<kInputs>(x + h * length * channels, height * length * channels, channels, taps / 2, first, count, to);
  }

  __attribute__((flatten)) void gather(const Stack from, const float* bias, Index first, Index count, float* y,
                                       Index line_stride) const {
    const Index end = length, width = outputs;
    each_tile(first, count, [=](Index row, Index line, Index time) {
      each_vector(width, [=](Index o, auto n) {
        const Vec offset = bias ? load(bias + o, n) : Vec{};
        auto write = [=](Index i, Vec v) {
          if (time + i < end) store(y + line * line_stride + (time + i) * width + o, v + offset, n);
        };
        transform<true>(kMethod.outputs, [=](Index p) { return load(from.at(p, row) + o); }, write);
      });
    });
  }

  // Each thread's room for a block of channels of the weight, transposed.
  Stack filter_room(Scratch& scratch) const { return {scratch, 1, kBlockChannels * height * taps, outputs, threads}; }

  // Splits the channels across the threads, and calls body(first, count, filters).
  template <class Body>
  void each_channel_block(const Stack& room, Body body) const {
    const Stack filters = room.of(omp_get_thread_num());
#pragma omp for
    for (Index c = 0; c < channels; c += kBlockChannels) body(c, std::min(kBlockChannels, channels - c), filters);
  }

  void forward(const float* x, const float* weight, const float* bias, float* y, Index line_stride) const {
    static thread_local Scratch scratch[4];
    const Stack weights(scratch[0], kPoints * height, channels, outputs), room = filter_room(scratch[3]);
    const Stack all_inputs(scratch[1], kPoints, step, channels, threads),
        all_sums(scratch[2], kPoints, step, outputs, threads);
#pragma omp parallel
    {
      each_channel_block(room, [&](Index first, Index count, const Stack& filters) {
        transpose(
            outputs, count * height * taps, [&](Index o) { return weight + (o * channels + first) * height * taps; },
            [&](Index column) { return filters.at(0, column); });
        for (Index i = 0; i < count * height; ++i)
          each_vector(outputs, [&](Index o, auto n) {
            transform<false>(
                kMethod.taps, [&](Index k) { return load(filters.at(0, i * taps + k) + o, n); },
                [&](Index p, Vec v) { store(weights.at(i % height * kPoints + p, first + i / height) + o, v); });
          });
      });
      const Stack inputs = all_inputs.of(omp_get_thread_num()), sums = all_sums.of(omp_get_thread_num());
      const Index chunk = step < kBlockTiles ? 1 : 2;  // short blocks are one for each thread
#pragma omp for schedule(dynamic, chunk)
      for (Index first = 0; first < tiles; first += step) {
        const Index count = std::min(step, tiles - first);
        for (Index h = 0; h < height; ++h) {
          spread_inputs(x, h, first, count, inputs);
          for (Index p = 0; p < kPoints; ++p)
            multiply_evenly(count, outputs, channels, {inputs.at(p), inputs.row_stride}, weights, h * kPoints + p, sums,
                            p, h > 0);
        }
        gather(sums, bias, first, count, y, line_stride);
      }
    }
  }

  // Each thread sums a fixed part of the tiles, so the result has the same bits on every run.
  void weight_gradient(const float* dy, const float* x, float* dweight) const {
    static thread_local Scratch scratch[4];
    const Stack partials(scratch[0], kPoints * height, channels, outputs, threads), room = filter_room(scratch[3]);
    const Stack all_inputs(scratch[1], kPoints, step, channels, threads);
    const Stack all_gradients(scratch[2], kPoints, step, outputs, threads);
#pragma omp parallel
    {
      const Index thread = omp_get_thread_num(), team = omp_get_num_threads();
      const Stack partial = partials.of(thread), inputs = all_inputs.of(thread), gradients = all_gradients.of(thread);
      std::fill(partial.at(0), partial.at(kPoints * height), 0.f);
#pragma omp for schedule(static)
      for (Index first = 0; first < tiles; first += step) {
        const Index count = std::min(step, tiles - first);
        spread<&std::decay_t<decltype(kMethod)>::outputs>(dy, length * outputs, outputs, 0, first, count, gradients);
        for (Index h = 0; h < height; ++h) {
          spread_inputs(x, h, first, count, inputs);
          for (Index p = 0; p < kPoints; ++p)
            multiply_evenly(channels, outputs, count, {inputs.at(p), 1, inputs.row_stride}, gradients, p, partial,
                            h * kPoints + p, true);
        }
      }
      each_channel_block(room, [&](Index first, Index count, const Stack& filters) {
        for (Index i = 0; i < count * height; ++i)
          for (Index o = 0; o < outputs; o += kLanes) {
            auto total = [&](Index p) {
              Vec sum{};
              for (Index t = 0; t < team; ++t)
                sum += load(partials.of(t).at(i % height * kPoints + p, first + i / height) + o);
              return sum;
            };
            transform<true>(kMethod.taps, total, [&](Index k, Vec v) { store(filters.at(0, i * taps + k) + o, v); });
          }
        transpose(
            count * height * taps, outputs, [&](Index column) { return filters.at(0, column); },
            [&](Index o) { return dweight + (o * channels + first) * height * taps; });
      });
    }
  }
};

template <class Body>
void with_method(const Shape& shape, Body body) {
  shape.taps == 1 ? body(Convolution<kOneTap>{shape}) : body(Convolution<kSevenTaps>{shape});
}

}  // namespace

// Each of `banks` weights gives one row of y, which is (lines, banks, length, outputs). The bias may be null.
EXPORT void convolve(const float* x, const float* weight, const float* bias, float* y, const Shape& s,
                     Index banks) try {
  const Index bank = s.height * s.taps * s.channels * s.outputs, row = s.length * s.outputs;
  for (Index i = 0; i < banks; ++i)
    with_method(s, [=](const auto& method) { method.forward(x, weight + i * bank, bias, y + i * row, banks * row); });
} catch (...) {
  out_of_memory = true;
}

EXPORT void convolve_weight_gradient(const float* dy, const float* x, float* dweight, const Shape& shape) try {
  with_method(shape, [=](const auto& method) { method.weight_gradient(dy, x, dweight); });
} catch (...) {
  out_of_memory = true;
}
