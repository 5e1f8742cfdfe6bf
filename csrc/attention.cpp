// The query heads that share a key head are stacked as rows: row r of a sequence is head r % group of token r / group.
// A tile's rows lie along the vector lanes, so scores are (key, row): the softmax never reduces across lanes, and K and
// V are read where they are, once for the whole group.
#include "attention.h"

#include <numeric>

#include "gemm.h"
#include "parallel.h"

namespace {

constexpr Index kRows = std::max<Index>(kPanel, 32), kKeys = 16 * kTileRows;

// Up to kRows stacked query rows of one sequence and one key head.
struct Tile {
  Index rows, lanes, keys;  // lanes: rows, rounded up to whole vectors; keys: those that the last row sees
  Index kv;                 // where the sequence's first key starts in k and v
  Index head[kRows];        // each row's place among all (token, query head) pairs
  float token[kRows];       // each row's place in its sequence

  Tile(const Shape& s, Index start, Index length, Index kv_head, Index first_row) {
    const Index group = s.group();
    rows = std::min(kRows, length * group - first_row);
    lanes = round_up(rows, kLanes);
    keys = (first_row + rows - 1) / group + 1;
    kv = start * s.kv_stride() + kv_head * s.width;
    for (Index r = 0; r < kRows; ++r) {
      const Index row = first_row + std::min(r, rows - 1);
      token[r] = row / group;
      head[r] = (start + row / group) * s.query_heads + kv_head * group + row % group;
    }
  }

  // Between rows of x (tokens, query heads, width) and columns of t (width, kRows).
  void gather(const float* x, Index width, float* t) const {
    transpose(lanes, width, [&](Index r) { return x + head[r] * width; }, [&](Index i) { return t + i * kRows; });
  }
  void scatter(const float* t, Index width, float* x) const {
    transpose(width, rows, [&](Index i) { return t + i * kRows; }, [&](Index r) { return x + head[r] * width; });
  }

  // Scaled scores of one key against the rows from r on, and -inf where the key is in their future.
  Vec causal(Vec scores, float scale, Index key, Index r) const {
    return load(token + r) >= float(key) ? scores * scale : splat(-INFINITY);
  }
};

void forward_tile(const Shape& s, const Tile& tile, const float* q, const float* k, const float* v, float* out,
                  float* lse) {
  static thread_local Scratch scratch;
  float* qt = scratch.reserve((2 * s.width + kKeys) * kRows);
  float *ot = qt + s.width * kRows, *scores = ot + s.width * kRows;
  const float scale = s.scale();
  Vec peaks[kRows / kLanes], totals[kRows / kLanes] = {};
  std::fill_n(peaks, kRows / kLanes, splat(-INFINITY));
  auto scale_output = [&](Index r, Vec factor) {
    for (Index i = 0; i < s.width; ++i) store(ot + i * kRows + r, load(ot + i * kRows + r) * factor);
  };

  tile.gather(q, s.width, qt);
  for (Index first = 0; first < tile.keys; first += kKeys) {
    const Index keys = std::min(kKeys, tile.keys - first), at = tile.kv + first * s.kv_stride();
    multiply(keys, tile.lanes, s.width, {k + at, s.kv_stride(), 1}, qt, kRows, scores, kRows, false);
    for (Index r = 0; r < tile.lanes; r += kLanes) {
      Vec peak = peaks[r / kLanes], total{};
      for (Index j = 0; j < keys; ++j) {
        Vec score = tile.causal(load(scores + j * kRows + r), scale, first + j, r);
        store(scores + j * kRows + r, score);
        peak = max(score, peak);
      }
      for (Index j = 0; j < keys; ++j) {
        Vec weight = exp(load(scores + j * kRows + r) - peak);
        store(scores + j * kRows + r, weight);
        total += weight;
      }
      const Vec rescale = exp(peaks[r / kLanes] - peak);
      if (first > 0) scale_output(r, rescale);
      peaks[r / kLanes] = peak;
      totals[r / kLanes] = totals[r / kLanes] * rescale + total;
    }
    multiply(s.width, tile.lanes, keys, {v + at, 1, s.kv_stride()}, scores, kRows, ot, kRows, first > 0);
  }
  for (Index r = 0; r < tile.lanes; r += kLanes) scale_output(r, 1 / totals[r / kLanes]);
  tile.scatter(ot, s.width, out);
  for (Index r = 0; r < tile.rows; ++r)
    lse[tile.head[r]] = peaks[r / kLanes][r % kLanes] + std::log(totals[r / kLanes][r % kLanes]);
}

// Writes the tile's rows of dq, and adds to dk and dv.
void backward_tile(const Shape& s, const Tile& tile, const float* dout, const float* q, const float* k, const float* v,
                   const float* out, const float* lse, float* dq, float* dk, float* dv) {
  static thread_local Scratch scratch;
  const Index padded = round_up(s.width, kLanes), stride = s.kv_stride();
  float* qt = scratch.reserve((5 * padded + 2 * kKeys) * kRows);
  float *dot = qt + padded * kRows, *dqt = dot + padded * kRows;
  float *q_rows = dqt + padded * kRows, *do_rows = q_rows + padded * kRows;
  float *weights = do_rows + padded * kRows, *dscores = weights + kKeys * kRows;
  const float scale = s.scale();
  float row_lse[kRows], delta[kRows];

  tile.gather(q, s.width, qt);
  tile.gather(dout, s.width, dot);
  for (Index r = 0; r < tile.lanes; ++r) {
    const Index at = tile.head[r] * s.width;
    Vec products{};
    each_vector(s.width, [&](Index i, auto n) {
      store(q_rows + r * padded + i, load(q + at + i, n));
      store(do_rows + r * padded + i, load(dout + at + i, n));
      products += load(dout + at + i, n) * load(out + at + i, n);
    });
    delta[r] = sum(products);
    row_lse[r] = lse[tile.head[r]];
  }
  for (Index first = 0; first < tile.keys; first += kKeys) {
    const Index keys = std::min(kKeys, tile.keys - first), at = tile.kv + first * stride;
    multiply(keys, tile.lanes, s.width, {k + at, stride, 1}, qt, kRows, weights, kRows, false);
    multiply(keys, tile.lanes, s.width, {v + at, stride, 1}, dot, kRows, dscores, kRows, false);
    for (Index j = 0; j < keys; ++j)
      for (Index r = 0; r < tile.lanes; r += kLanes) {
        Vec weight = exp(tile.causal(load(weights + j * kRows + r), scale, first + j, r) - load(row_lse + r));
        store(weights + j * kRows + r, weight);
        store(dscores + j * kRows + r, weight * (load(dscores + j * kRows + r) - load(delta + r)) * scale);
      }
    multiply(keys, s.width, tile.rows, {weights, kRows, 1}, do_rows, padded, dv + at, stride, true);
    multiply(keys, s.width, tile.rows, {dscores, kRows, 1}, q_rows, padded, dk + at, stride, true);
    multiply(s.width, tile.lanes, keys, {k + at, 1, stride}, dscores, kRows, dqt, kRows, first > 0);
  }
  tile.scatter(dqt, s.width, dq);
}

// Zeroes the tokens from `first` on, of `size` floats each.
void clear_from(Index first, const Shape& s, float* x, Index size) {
  std::fill(x + first * size, x + s.tokens * size, 0.f);
}

}  // namespace

void attention_forward(const float* q, const float* k, const float* v, const int32_t* offsets, float* out, float* lse,
                       const Shape& s) try {
  std::vector<std::array<Index, 4>> tiles;  // late rows first: they take longest
  for (Index b = 0; b < s.sequences; ++b)
    for (Index head = 0, length = offsets[b + 1] - offsets[b]; head < s.kv_heads; ++head)
      for (Index row = round_up(length * s.group(), kRows) - kRows; row >= 0; row -= kRows)
        tiles.push_back({offsets[b], length, head, row});
  each_task(tiles.size(), [&](Index i) {
    forward_tile(s, Tile(s, tiles[i][0], tiles[i][1], tiles[i][2], tiles[i][3]), q, k, v, out, lse);
  });
  clear_from(offsets[s.sequences], s, out, s.query_stride());
  clear_from(offsets[s.sequences], s, lse, s.query_heads);
} catch (...) {
  out_of_memory = true;
}

// A task owns a sequence's key head, so dk and dv need no atomics and sum in a fixed order. Where that gives the
// threads too few tasks, its queries are split across threads, each with its own dk and dv accumulators.
void attention_backward(const float* dout, const float* q, const float* k, const float* v, const float* out,
                        const float* lse, const int32_t* offsets, float* dq, float* dk, float* dv, const Shape& s) try {
  const Index threads = omp_get_max_threads(), tasks = s.sequences * s.kv_heads, size = s.kv_size();
  const Index splits = tasks < 4 * threads ? std::min<Index>(threads / std::gcd(tasks, threads), 8) : 1;
  std::vector<float> accumulators(2 * size * (splits - 1));
  std::vector<Index> order(s.sequences);  // longest first, so that the threads finish together
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [=](Index a, Index b) { return offsets[a + 1] - offsets[a] > offsets[b + 1] - offsets[b]; });
  each_task(tasks * splits, [&](Index task) {
    const Index i = task / splits / s.kv_heads, head = task / splits % s.kv_heads, split = task % splits;
    const Index start = offsets[order[i]], length = offsets[order[i] + 1] - start;
    float *my_dk = split ? accumulators.data() + 2 * size * (split - 1) : dk, *my_dv = split ? my_dk + size : dv;
    for (Index token = start; token < start + length; ++token)
      for (float* x : {my_dk, my_dv}) std::fill_n(x + token * s.kv_stride() + head * s.width, s.width, 0.f);
    for (Index row = split * kRows; row < length * s.group(); row += splits * kRows)
      backward_tile(s, Tile(s, start, length, head, row), dout, q, k, v, out, lse, dq, my_dk, my_dv);
  });
  clear_from(offsets[s.sequences], s, dq, s.query_stride());
  for (float* x : {dk, dv}) clear_from(offsets[s.sequences], s, x, s.kv_stride());
  for (size_t at = 0; at < accumulators.size(); at += 2 * size)
    for (Index i = 0; i < size; ++i) dk[i] += accumulators[at + i], dv[i] += accumulators[at + size + i];
} catch (...) {
  out_of_memory = true;
}
