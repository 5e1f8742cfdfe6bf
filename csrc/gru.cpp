// A GRU's recurrence. The gates' inputs are (examples, length, 3, width), in the order reset, update, candidate, and
// the states are (examples, length, width). A thread takes a few examples through time together, to hide the latency.
#include "formulas.h"
#include "gemm.h"

namespace {

constexpr Index kExamples = 2 * kTileRows;

struct Gates {
  Vec reset, update, candidate;
};

// In scratch memory each gate is padded with zeros to whole vectors, and each state follows a 1, for the bias.
struct Recurrence {
  Index length, width, padded = round_up(width, kLanes), wide = 3 * padded, state_stride = padded + kLanes;
  std::vector<float> weights = std::vector<float>((1 + width) * wide);  // the bias, then the transposed weight

  Recurrence(const float* weight, const float* bias, Index length, Index width) : length(length), width(width) {
    for (Index row = 0; row < 3 * width; ++row) {
      weights[column(row)] = bias[row];
      for (Index k = 0; k < width; ++k) weights[(1 + k) * wide + column(row)] = weight[row * width + k];
    }
  }

  Index column(Index row) const { return row / width * padded + row % width; }

  // Fills `before` with the states that enter step t, and `hidden` with their part of the gates.
  void enter(const float* states, Index t, Index count, float* before, float* hidden) const {
    for (Index e = 0; e < count; ++e) {
      before[e * state_stride] = 1;
      each_vector(width, [&](Index i, auto n) {
        store(before + e * state_stride + 1 + i, t ? load(states + (e * length + t - 1) * width + i, n) : Vec{});
      });
    }
    multiply(count, wide, 1 + width, {before, state_stride}, weights.data(), wide, hidden, wide, false);
  }

  INLINE Gates gates(const float* input, const float* hidden, Index n) const {
    const Vec reset = sigmoid(load(input, n) + load(hidden));
    const Vec update = sigmoid(load(input + width, n) + load(hidden + padded));
    return {reset, update, 2 * sigmoid(2 * (load(input + 2 * width, n) + reset * load(hidden + 2 * padded))) - 1};
  }
};

}  // namespace

EXPORT void gru_forward(const float* inputs, const float* weight, const float* bias, float* states, Index examples,
                        Index length, Index width) try {
  const Recurrence r(weight, bias, length, width);
  each_task(ceil_div(examples, kExamples), [&](Index task) {
    const Index first = task * kExamples, count = std::min(kExamples, examples - first);
    std::vector<float> before(count * r.state_stride), hidden(count * r.wide);
    for (Index t = 0; t < length; ++t) {
      r.enter(states + first * length * width, t, count, before.data(), hidden.data());
      for (Index e = 0; e < count; ++e)
        each_vector(width, [&](Index i, auto n) {
          const Index at = ((first + e) * length + t) * width;
          const auto [reset, update, candidate] = r.gates(inputs + 3 * at + i, &hidden[e * r.wide + i], n);
          store(states + at + i, candidate + update * (load(&before[e * r.state_stride + 1 + i]) - candidate), n);
        });
    }
  });
} catch (...) {
  out_of_memory = true;
}

// The gates are recomputed from the states, which costs less than storing them.
EXPORT void gru_backward(const float* dstates, const float* inputs, const float* weight, const float* bias,
                         const float* states, float* dinputs, float* dweight, float* dbias, Index examples,
                         Index length, Index width) try {
  const Recurrence r(weight, bias, length, width);
  std::vector<float> back(r.wide * r.padded), dweights(r.weights.size());
  for (Index row = 0; row < 3 * width; ++row) std::copy_n(weight + row * width, width, &back[r.column(row) * r.padded]);
  Sums sums(examples, dweights.size(), kExamples);
  each_task(ceil_div(examples, kExamples), [&](Index task) {
    const Index first = task * kExamples, count = std::min(kExamples, examples - first);
    std::vector<float> before(count * r.state_stride), hidden(count * r.wide), carried(count * r.padded);
    for (Index t = length - 1; t >= 0; --t) {
      r.enter(states + first * length * width, t, count, before.data(), hidden.data());
      for (Index e = 0; e < count; ++e)
        each_vector(width, [&](Index i, auto n) {
          const Index at = ((first + e) * length + t) * width;
          float *own = &hidden[e * r.wide + i], *carry = &carried[e * r.padded + i];
          const auto [reset, update, candidate] = r.gates(inputs + 3 * at + i, own, n);
          const Vec dstate = load(dstates + at + i, n) + load(carry);
          const Vec dcandidate = dstate * (1 - update) * (1 - candidate * candidate);
          const Vec dreset = dcandidate * load(own + 2 * r.padded) * reset * (1 - reset);
          const Vec dupdate = dstate * (load(&before[e * r.state_stride + 1 + i]) - candidate) * update * (1 - update);
          const std::array dinput{dreset, dupdate, dcandidate}, dhidden{dreset, dupdate, dcandidate * reset};
          for (Index gate = 0; gate < 3; ++gate) {
            store(dinputs + 3 * at + gate * width + i, dinput[gate], n);
            store(own + gate * r.padded, dhidden[gate]);
          }
          store(carry, dstate * update);
        });
      multiply(count, r.padded, r.wide, {hidden.data(), r.wide}, back.data(), r.padded, carried.data(), r.padded, true);
      multiply(1 + width, r.wide, count, {before.data(), 1, r.state_stride}, hidden.data(), r.wide, sums.of(first),
               r.wide, true);
    }
  });
  sums.total(dweights.data());
  for (Index row = 0; row < 3 * width; ++row) {
    dbias[row] = dweights[r.column(row)];
    for (Index k = 0; k < width; ++k) dweight[row * width + k] = dweights[(1 + k) * r.wide + r.column(row)];
  }
} catch (...) {
  out_of_memory = true;
}
