// Packing and blocking. gemm_tile.cpp has the arithmetic.
#include "gemm.h"

#include "parallel.h"

namespace {

constexpr Index kBlockDepth = 512;

bool paired(Precision precision) { return kHasBf16 && precision == Precision::kBf16; }

Index words(Index depth, Precision precision) { return paired(precision) ? ceil_div(depth, 2) : depth; }

// The size of nearly equal steps of at most `most`.
Index even_step(Index size, Index most) { return size ? ceil_div(size, ceil_div(size, most)) : 1; }

// Rounds contiguous rows of `depth` floats to rows of words.
Strided pair_rows(Strided a, Index rows, Index depth, Scratch& scratch) {
  const Index stride = round_up(ceil_div(depth, 2), kLanes);
  float* to = scratch.reserve(rows * stride);
  for (Index i = 0; i < rows; ++i) {
    const float* from = a.at(i, 0).data;
    Index k = 0;
    for (; k + 2 * kLanes <= depth; k += 2 * kLanes)
      store(to + i * stride + k / 2, pair_along(load(from + k), load(from + k + kLanes)));
    if (const Index rest = depth - k; rest > 0) {
      const Vec second = rest > kLanes ? load(from + k + kLanes, rest - kLanes) : Vec{};
      store(to + i * stride + k / 2, pair_along(load(from + k, std::min(rest, kLanes)), second));
    }
  }
  return {to, stride};
}

// Copies b (depth x columns) to rows of words that are `width` apart.
void pack_panel(Strided b, Index depth, Index columns, Precision precision, float* to, Index width) {
  if (b.column_stride != 1) {
    static thread_local Scratch scratch;
    const Strided rows = paired(precision) ? pair_rows(b.transposed(), columns, depth, scratch) : b.transposed();
    return transpose(
        columns, words(depth, precision), [=](Index j) { return rows.at(j, 0).data; },
        [=](Index k) { return to + k * width; });
  }
  constexpr Index kAhead = 8;  // rows are far apart, where the processor's own prefetcher does not follow
  const bool pairs = paired(precision);
  for (Index k = 0; k < depth; k += 1 + pairs, to += width)
    each_vector(columns, [&](Index j, auto n) {
      const float* from = b.at(k, j).data;
      __builtin_prefetch(from + kAhead * b.row_stride);
      if (!pairs) return store(to + j, load(from, n));
      __builtin_prefetch(from + (kAhead + 1) * b.row_stride);
      store(to + j, pair_across(load(from, n), k + 1 < depth ? load(from + b.row_stride, n) : Vec{}));
    });
}

// Columns `first` to `last` of Panels::multiply.
void multiply_columns(Index rows, Strided a, const Panels& b, Index first, Index last, float* c, bool accumulate) {
  static thread_local Scratch scratch;
  const Index depth = words(b.depth, b.precision), step = even_step(depth, kBlockDepth);
  if (a.column_stride != 1) {  // each step in depth would be a page of its own
    float* packed = scratch.reserve(depth * kBlockRows);
    pack_panel(a.transposed(), b.depth, rows, b.precision, packed, kBlockRows);
    a = {packed, 1, kBlockRows};
  } else if (paired(b.precision)) {
    a = pair_rows(a, rows, b.depth, scratch);
  }
  for (Index k = 0; k < depth; k += step)
    for (Index j = first; j < last; j += kPanel)
      multiply(rows, std::min(kPanel, last - j), std::min(step, depth - k), a.at(0, k), b.data + j * depth + k * kPanel,
               kPanel, c + j, b.columns, accumulate || k > 0, b.precision);
}

std::vector<Panels> pack_into(Scratch& scratch, const std::vector<Operand>& operands, Precision precision) {
  auto size = [=](const Operand& b) { return words(b.depth, precision) * round_up(b.columns, kPanel); };
  Index total = 0;
  for (const Operand& b : operands) total += size(b);
  float* next = scratch.reserve(total);
  std::vector<Panels> packed;
  for (const Operand& b : operands)
    packed.push_back({std::exchange(next, next + size(b)), b.depth, b.columns, precision});
  const Guard guard;
#pragma omp parallel if (total > kGrain)
  for (size_t i = 0; i < operands.size(); ++i) {
    // A task reads whole rows of the source, whichever way they run, so that it streams from memory.
    const Operand& b = operands[i];
    const bool by_depth = b.matrix.column_stride == 1;
    const Index deep = by_depth ? 16 : b.depth, wide = by_depth ? b.columns : kPanel;
#pragma omp for collapse(2) schedule(static) nowait
    for (Index k = 0; k < b.depth; k += deep)
      for (Index first = 0; first < b.columns; first += wide)
        for (Index j = first; j < std::min(b.columns, first + wide); j += kPanel) {
          float* to = packed[i].data + j * words(b.depth, precision) + words(k, precision) * kPanel;
          guard([&] {
            pack_panel(b.matrix.at(k, j), std::min(deep, b.depth - k), std::min(kPanel, b.columns - j), precision, to,
                       kPanel);
          });
        }
  }
  return packed;
}

}  // namespace

void Panels::multiply(Index rows, Strided a, float* c, bool accumulate) const {
  multiply_columns(rows, a, *this, 0, columns, c, accumulate);
}

std::vector<Panels> pack(const std::vector<Operand>& operands, Precision precision) {
  static thread_local Scratch scratch;
  return pack_into(scratch, operands, precision);
}

void matmul(const std::vector<Gemm>& gemms, const Operand& b, bool accumulate, Precision precision) {
  static thread_local Scratch scratch;
  std::vector<Gemm> blocks;
  for (const auto& [rows, a, c] : gemms) {
    if (b.depth == 0 && !accumulate) std::fill_n(c, rows * b.columns, 0.f);
    const Index height = block_rows(rows);
    for (Index i = 0; i < rows; i += height)
      blocks.push_back({std::min(height, rows - i), a.at(i, 0), c + i * b.columns});
  }
  // Columns are split too only where rows are few, since each split packs its own copy of a.
  const Index splits = ceil_div(omp_get_max_threads(), std::max<Index>(1, blocks.size()));
  const Index wide = round_up(ceil_div(b.columns, splits), kPanel),
              step = even_step(b.depth, kBlockDepth << paired(precision));
  for (Index k = 0; k < b.depth && b.columns && !blocks.empty(); k += step) {
    const Panels panels =
        pack_into(scratch, {{b.matrix.at(k, 0), std::min(step, b.depth - k), b.columns}}, precision)[0];
    auto task = [&](Index i) {
      const Gemm& block = blocks[i % blocks.size()];
      const Index first = i / blocks.size() * wide;
      multiply_columns(block.rows, block.a.at(0, k), panels, first, std::min(b.columns, first + wide), block.c,
                       accumulate || k > 0);
    };
    each_task(ceil_div(b.columns, wide) * blocks.size(), task, b.columns * step > kGrain / 4);
  }
}
