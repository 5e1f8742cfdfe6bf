// From windows to a Qwen3 model's embeddings in one call, for inference: the preparation, the two blocks of each layer,
// and the pooling. Tokens lie along the vector lanes, so the GEMMs broadcast the weights from where they are: no weight
// is packed, and no copy of one can go stale.
#include "attention.h"
#include "formulas.h"
#include "gemm.h"
#include "prepare.h"

namespace {

constexpr Index kBlockTokens = 64;  // that a thread takes at once, and that stay in its L2 cache
constexpr Index kChunkBlocks = 4;   // for each thread, that pass through all layers before the next ones start

struct Layer {
  const float *norm, *query, *key, *value, *query_norm, *key_norm, *output, *mlp_norm, *gate, *up, *down;
};
struct Ends {
  const float *projection, *bias, *norm;
};
struct Sizes {
  Index samples, patch_size, remove_carrier, dc_blocks, width, inner, depth;
};

// A block of tokens, transposed: panels of (features, up to kPanel tokens). The last token fills out the last vector.
struct Columns {
  float* data;
  Index tokens, features;

  Index size() const { return round_up(tokens, kLanes) * features; }

  // Calls body(first, lanes) for each panel.
  template <class Body>
  void each_panel(Body body) const {
    for (Index first = 0; first < tokens; first += kPanel)
      body(first, round_up(std::min(kPanel, tokens - first), kLanes));
  }
  float* panel(Index first) const { return data + first * features; }

  // From and to rows of (tokens, features).
  void read(const float* rows) const {
    each_panel([&](Index first, Index lanes) {
      transpose(
          lanes, features, [&](Index t) { return rows + std::min(first + t, tokens - 1) * features; },
          [&](Index i) { return panel(first) + i * lanes; });
    });
  }
  void write(float* rows) const {
    each_panel([&](Index first, Index lanes) {
      transpose(
          features, std::min(lanes, tokens - first), [&](Index i) { return panel(first) + i * lanes; },
          [&](Index t) { return rows + (first + t) * features; });
    });
  }
};

// y = RMSNorm(x).
void normalize(const Columns& x, const float* weight, const Columns& y, float eps) {
  x.each_panel([&](Index first, Index lanes) {
    for (Index t = 0; t < lanes; t += kLanes) {
      const float* from = x.panel(first) + t;
      float* to = y.panel(first) + t;
      Vec squares{};
      for (Index i = 0; i < x.features; ++i) squares += load(from + i * lanes) * load(from + i * lanes);
      const Vec scale = 1 / sqrt(squares / float(x.features) + eps);
      for (Index i = 0; i < x.features; ++i) store(to + i * lanes, load(from + i * lanes) * scale * weight[i]);
    }
  });
}

// y = or += weight x. A few rows of the weight at a time stay in cache while they meet every panel.
void linear(const Columns& x, const float* weight, const Columns& y, bool accumulate = false) {
  constexpr Index kRows = 8 * kTileRows;
  for (Index i = 0; i < y.features; i += kRows)
    x.each_panel([&](Index first, Index lanes) {
      multiply(std::min(kRows, y.features - i), lanes, x.features, {weight + i * x.features, x.features},
               x.panel(first), lanes, y.panel(first) + i * lanes, lanes, accumulate);
    });
}

// Blocks of as many tokens as x, with these features each, in the thread's own memory.
template <size_t kCount>
std::array<Columns, kCount> temporaries(const Columns& x, const Index (&features)[kCount]) {
  static thread_local Scratch scratch;
  std::array<Columns, kCount> blocks;
  Index total = 0;
  for (size_t i = 0; i < kCount; ++i) total += (blocks[i] = {nullptr, x.tokens, features[i]}).size();
  float* next = scratch.reserve(total);
  for (Columns& block : blocks) block.data = std::exchange(next, next + block.size());
  return blocks;
}

// x = the projection of these rows of patches.
void project_patches(const float* rows, Index elements, const Ends& w, const Columns& x) {
  const auto [patches] = temporaries(x, {elements});
  patches.read(rows);
  x.each_panel([&](Index first, Index lanes) {
    for (Index i = 0; i < x.features; ++i) std::fill_n(x.panel(first) + i * lanes, lanes, w.bias[i]);
  });
  linear(patches, w.projection, x, true);
}

// Writes the rows that attention takes, before QK-Norm.
void before_attention(const Columns& x, const Layer& w, float* q, float* k, float* v, const Shape& s, float eps) {
  const auto [normed, queries, keys] = temporaries(x, {x.features, s.query_stride(), s.kv_stride()});
  normalize(x, w.norm, normed, eps);
  linear(normed, w.query, queries), queries.write(q);
  linear(normed, w.key, keys), keys.write(k);
  linear(normed, w.value, keys), keys.write(v);
}

// Adds the projected rows that attention gave to x, and then the MLP's output.
void after_attention(const Columns& x, const Layer& w, const float* rows, const Shape& s, Index inner, float eps) {
  const auto [attended, normed, gates, ups] = temporaries(x, {s.query_stride(), x.features, inner, inner});
  attended.read(rows);
  linear(attended, w.output, x, true);
  normalize(x, w.mlp_norm, normed, eps);
  linear(normed, w.gate, gates);
  linear(normed, w.up, ups);
  for (float *gate = gates.data, *up = ups.data, *end = gate + gates.size(); gate < end; gate += kLanes, up += kLanes)
    store(gate, swiglu(load(gate), load(up)));
  linear(gates, w.down, x, true);
}

// Writes the mean of a window's rows of states, and then their standard deviation.
void pool(const float* states, Index length, Index width, float* embedding) {
  each_vector(width, [&](Index i, auto n) {
    Vec mean{}, squares{};
    for (Index t = 0; t < length; ++t) mean += load(states + t * width + i, n);
    mean /= float(length);
    for (Index t = 0; t < length; ++t) {
      const Vec deviation = load(states + t * width + i, n) - mean;
      squares += deviation * deviation;
    }
    store(embedding + i, mean, n);
    store(embedding + width + i, sqrt(squares / float(length) + 1e-6f), n);
  });
}

// Takes the windows of `s` from their patches through all layers.
void embed_chunk(const float* patches, const Ends& ends, const Layer* layers, const float* cos, const float* sin,
                 const Sizes& sizes, const Shape& s, float eps, float* embeddings) {
  static thread_local Scratch scratch;
  const Index length = s.tokens / s.sequences, width = sizes.width, elements = 2 * sizes.patch_size;
  const Index queries = s.query_stride(), keys = s.kv_stride(), stream_size = round_up(s.tokens, kLanes) * width;
  float* stream = scratch.reserve(2 * (stream_size + s.query_size() + s.kv_size()) + s.tokens * s.query_heads);
  float *states = stream + stream_size, *q = states + stream_size, *k = q + s.query_size(), *v = k + s.kv_size();
  float *attended = v + s.kv_size(), *lse = attended + s.query_size();
  std::vector<int32_t> offsets(s.sequences + 1);
  for (Index i = 0; i <= s.sequences; ++i) offsets[i] = i * length;

  const Index blocks = round_up(ceil_div(s.tokens, kBlockTokens), omp_get_max_threads());
  const Index step = round_up(ceil_div(s.tokens, blocks), 16);  // whole vectors of any width
  for (Index layer = 0; layer <= sizes.depth; ++layer) {
    each_task(ceil_div(s.tokens, step), [&](Index block) {  // all that lies between two layers' attention
      const Index first = block * step;
      const Columns x{stream + first * width, std::min(step, s.tokens - first), width};
      if (layer == 0) project_patches(patches + first * elements, elements, ends, x);
      if (layer > 0) after_attention(x, layers[layer - 1], attended + first * queries, s, sizes.inner, eps);
      if (layer == sizes.depth) return normalize(x, ends.norm, x, eps), x.write(states + first * width);

      const Layer& w = layers[layer];
      before_attention(x, w, q + first * queries, k + first * keys, v + first * keys, s, eps);
      for (Index t = first; t < first + x.tokens; ++t) {
        const float *c = cos + t % length * s.width / 2, *n = sin + t % length * s.width / 2;
        norm_rope(q + t * queries, w.query_norm, c, n, q + t * queries, s.query_heads, s.width, eps);
        norm_rope(k + t * keys, w.key_norm, c, n, k + t * keys, s.kv_heads, s.width, eps);
      }
    });
    if (layer < sizes.depth) attention_forward(q, k, v, offsets.data(), attended, lse, s);
  }
  each_row(s.sequences, length * width,
           [&](Index i) { pool(states + i * length * width, length, width, embeddings + 2 * i * width); });
}

// Returns the prepared patches of windows (2, samples), less each one's DC offset if there are blocks to test it on.
std::vector<float> patches_of(const float* x, Index windows, const Sizes& sizes, double dc_f) {
  const Index samples = sizes.samples;
  const std::vector<int64_t> lengths(windows, samples);
  std::vector<float> patches, dc(2 * windows);
  auto interleave = [&](Index size) {  // into patches of this size. What lies past a window's length has no effect
    patches.resize(2 * windows * round_up(samples, size));
    each_row(windows, 2 * samples, [&](Index window) {
      const float *from = x + 2 * window * samples, i = dc[2 * window], q = dc[2 * window + 1];
      float* to = &patches[2 * window * round_up(samples, size)];
      for (Index t = 0; t < samples; ++t) to[2 * t] = from[t] - i, to[2 * t + 1] = from[samples + t] - q;
    });
  };
  if (sizes.dc_blocks) {
    const Index block = ceil_div(samples, sizes.dc_blocks);
    interleave(block);
    prepare_patches(patches.data(), lengths.data(), nullptr, nullptr, dc.data(), windows, ceil_div(samples, block),
                    2 * block, false, dc_f);
  }
  interleave(sizes.patch_size);
  prepare_patches(patches.data(), lengths.data(), patches.data(), nullptr, nullptr, windows,
                  ceil_div(samples, sizes.patch_size), 2 * sizes.patch_size, sizes.remove_carrier, 0);
  return patches;
}

}  // namespace

// The tables cos and sin have a row for each of a window's patches.
EXPORT void embed(const float* x, const Ends& ends, const Layer* layers, const float* cos, const float* sin,
                  const Sizes& sizes, const Shape& s, double dc_f, double eps, float* embeddings) try {
  const std::vector<float> patches = patches_of(x, s.sequences, sizes, dc_f);
  const Index length = s.tokens / s.sequences;
  const Index most = ceil_div(kChunkBlocks * kBlockTokens * omp_get_max_threads(), length);
  for (Index first = 0; first < s.sequences; first += most) {
    const Index windows = std::min(most, s.sequences - first);
    const Shape chunk{windows, windows * length, s.query_heads, s.kv_heads, s.width};
    embed_chunk(&patches[2 * first * length * sizes.patch_size], ends, layers, cos, sin, sizes, chunk, eps,
                embeddings + 2 * first * sizes.width);
  }
} catch (...) {
  out_of_memory = true;
}
