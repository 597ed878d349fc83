// Products of float matrices that are small enough to stay in cache, so that neither operand is packed.
#pragma once

#include "core/profile.h"
#include "core/scratch.h"
#include "core/tile.h"

namespace hmc {

// Its rows hold whole vectors.
struct Matrix {
  float* data;
  i64 stride;

  // An odd number of cache lines from row to row spreads a column over all sets of the cache.
  static Matrix take(Scratch& scratch, i64 rows, i64 columns) {
    const i64 stride = round_up(columns, 32) + 16;
    return {scratch.take<float>(rows * stride), stride};
  }
  float* operator[](i64 row) const { return data + row * stride; }
  Matrix from(i64 row, i64 column = 0) const { return {(*this)[row] + column, stride}; }
};

HMC_INLINE void add(float* to, Vec x) { store(to, load(to) + x); }

// The left operand of a product is read a value at a time, so either axis may be contiguous.
struct Left {
  const float* data;
  i64 row_stride, depth_stride;

  Left(Matrix matrix) : Left(matrix.data, matrix.stride, 1) {}
  Left(const float* data, i64 row_stride, i64 depth_stride)
      : data(data), row_stride(row_stride), depth_stride(depth_stride) {}
};
inline Left transposed(Matrix matrix) { return {matrix.data, 1, matrix.stride}; }

// What each row of the output is multiplied by before a product is added to it. Without factors, it is not read.
struct Keep {
  const float* factors;
  i64 stride;
};
inline constexpr float kOne = 1;
inline constexpr Keep kOverwrite{nullptr, 0}, kAdd{&kOne, 0};

namespace detail {

template <int Rows, int Vectors>
__attribute__((noinline)) void small_tile(Matrix out, Keep keep, Left a, Matrix b, i64 depth) {
  Vec total[Rows][Vectors];
  HMC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HMC_UNROLL
    for (int v = 0; v < Vectors; ++v)
      total[r][v] = keep.factors ? keep.factors[r * keep.stride] * load(out[r] + v * kLanes) : Vec{};
  }
  for (; depth > 0; --depth, a.data += a.depth_stride, b.data += b.stride) {
    Vec right[Vectors];
    HMC_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = load(b.data + v * kLanes);
    HMC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec left = broadcast_word(a.data + r * a.row_stride);
      HMC_UNROLL
      for (int v = 0; v < Vectors; ++v) total[r][v] += left * right[v];
    }
  }
  HMC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HMC_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out[r] + v * kLanes, total[r][v]);
  }
}

template <int Vectors, int Most = kTileRows>
HMC_INLINE void small_rows(i64 rows, Matrix out, Keep keep, Left a, Matrix b, i64 depth) {
  if (rows == Most) return small_tile<Most, Vectors>(out, keep, a, b, depth);
  if constexpr (Most > 1) small_rows<Vectors, Most - 1>(rows, out, keep, a, b, depth);
}

template <int Vectors = kTileVectors>
inline void small_strips(Matrix out, Keep keep, Left a, Matrix b, i64 rows, i64 vectors, i64 depth) {
  for (; vectors >= Vectors; vectors -= Vectors, out.data += Vectors * kLanes, b.data += Vectors * kLanes)
    for (i64 r = 0, count; r < rows; r += count) {
      const i64 left = rows - r;  // no last tile of one or two rows, which would wait on the multiplier's latency
      count = left >= kTileRows + 4 ? kTileRows : left > kTileRows ? left / 2 : left;
      small_rows<Vectors>(count, out.from(r), {keep.factors + r * keep.stride, keep.stride},
                          {a.data + r * a.row_stride, a.row_stride, a.depth_stride}, b, depth);
    }
  if constexpr (Vectors > 1) small_strips<Vectors / 2>(out, keep, a, b, rows, vectors, depth);
}

}  // namespace detail

// out[rows, columns] = keep * out + a[rows, depth] * b[depth, columns], to the end of the last vector.
inline void multiply(Matrix out, Keep keep, Left a, Matrix b, i64 rows, i64 columns, i64 depth) {
  profile::count(2 * rows * columns * depth, 0);
  detail::small_strips(out, keep, a, b, rows, ceil_div(columns, kLanes), depth);
}

// Copies `from` [rows, columns], or its transpose. `from` need not hold whole vectors. If `to` is `padded` it does,
// and the rest of each is zeros.
inline void copy(Matrix to, bool padded, Matrix from, i64 rows, i64 columns, bool transposes) {
  for (i64 r = 0, whole = columns / kLanes * kLanes; r < rows && !transposes; ++r) {
    if (r + 4 < rows)  // either side may be far from the cache, and its rows far apart
      for (i64 c = 0; c < columns; c += kCacheLine / sizeof(float))
        __builtin_prefetch(from[r + 4] + c), __builtin_prefetch(to[r + 4] + c, 1);
    for (i64 c = 0; c < whole; c += kLanes) store(to[r] + c, load(from[r] + c));
    if (whole < columns)
      store(to[r] + whole, load(from[r] + whole, columns - whole), padded ? kLanes : columns - whole);
  }
  for (i64 r = 0; r < rows && transposes; r += kLanes)
    for (i64 c = 0; c < columns; c += kLanes) {
      if (r + kLanes <= rows && c + kLanes <= columns) {
        Vec block[kLanes];
        HMC_UNROLL
        for (int i = 0; i < kLanes; ++i) block[i] = load(from[r + i] + c);
        transpose(block);
        HMC_UNROLL
        for (int i = 0; i < kLanes; ++i) store(to[c + i] + r, block[i]);
        continue;
      }
      for (i64 j = c; j < std::min(c + kLanes, columns); ++j) {
        if (padded) store(to[j] + r, Vec{});
        for (i64 i = r; i < std::min(r + kLanes, rows); ++i) to[j][i] = from[i][j];
      }
    }
}

}  // namespace hmc
