// The register tile that every matrix product ends in, and the packing of its right operand.
#pragma once

#include "core/packed_lane.h"
#include "core/view.h"

namespace hmc {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
// A packed operand is a series of strips, each laid out as [word][kStrip columns].
constexpr int kStrip = kTileVectors * kLanes;

// The spare row keeps neighbouring strips out of the same cache sets.
constexpr i64 strip_size(i64 words) { return (round_up(words, kLanes) + 1) * kStrip; }
constexpr i64 packed_size(i64 columns, i64 words) { return ceil_div(columns, kStrip) * strip_size(words); }

// Where a column starts in an operand of `depth` packed values.
template <class PackedLane>
constexpr i64 packed_column(i64 column, i64 depth) {
  return column / kStrip * strip_size(ceil_div(depth, PackedLane::kDepth)) + column % kStrip;
}

// Fills kLanes columns from as many runs of `depth` values, by transposing them. Runs beyond `runs` are zeros.
template <class PackedLane, class T>
void pack_runs(const T* from, i64 stride, i64 runs, i64 depth, float* to) {
  i64 k = 0;
  // Transposing bf16 values in pairs, and widening them afterwards, takes two fifths of the shuffles.
  if constexpr (PackedLane::kDepth == 1 && std::is_same_v<T, BF16>)
    for (; runs >= kLanes && k + 2 * kLanes <= depth; k += 2 * kLanes, to += 2 * kLanes * kStrip) {
      Vec pairs[kLanes];
      HMC_UNROLL
      for (int i = 0; i < kLanes; ++i) pairs[i] = read_raw<Vec>(from + i * stride + k, sizeof(Vec));
      transpose(pairs);
      HMC_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        store(to + 2 * i * kStrip, (Vec)((Bits)pairs[i] << 16));
        store(to + (2 * i + 1) * kStrip, (Vec)((Bits)pairs[i] & 0xffff0000u));
      }
    }
  for (; k < depth; k += kLanes * PackedLane::kDepth, to += kLanes * kStrip) {
    const T* corner = from + k;
    auto emit = [&](Vec(&block)[kLanes]) __attribute__((always_inline)) {
      transpose(block);
      HMC_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to + i * kStrip, block[i]);
    };
    if (runs >= kLanes && k + kLanes * PackedLane::kDepth <= depth) {
      Vec block[kLanes];
      HMC_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = PackedLane::load_run(corner + i * stride);
      emit(block);
    } else {
      Vec edge[kLanes] = {};
      for (i64 i = 0; i < std::min<i64>(kLanes, runs); ++i)
        edge[i] = PackedLane::load_run(corner + i * stride, depth - k);
      emit(edge);
    }
  }
}

// Packs `columns` runs of `depth` values that lie along the contracted axis.
template <class PackedLane, class T>
void pack_row_major(const T* from, i64 stride, i64 columns, i64 depth, float* packed) {
  for (i64 c = 0; c < round_up(columns, kStrip); c += kLanes)
    pack_runs<PackedLane>(from + c * stride, stride, columns - c, depth, packed + packed_column<PackedLane>(c, depth));
}

// Packs `depth` rows of `columns` values; `row_at(k)` points to step k of the contracted axis.
// If they are only a piece of the packed operand, `whole_depth` is its depth.
template <class PackedLane, class RowAt>
void pack_column_major(RowAt row_at, i64 columns, i64 depth, float* packed, i64 whole_depth = 0) {
  const i64 words = ceil_div(std::max(depth, whole_depth), PackedLane::kDepth), stride = strip_size(words);
  for (i64 k = 0; k < depth; k += PackedLane::kDepth, packed += kStrip) {
    decltype(row_at(0)) rows[PackedLane::kDepth];
    for (int i = 0; i < PackedLane::kDepth; ++i) rows[i] = k + i < depth ? row_at(k + i) : nullptr;
    float* to = packed;
    i64 column = 0;
    for (; column + kStrip <= columns; column += kStrip, to += stride) {
      HMC_UNROLL
      for (int v = 0; v < kStrip; v += kLanes) store(to + v, PackedLane::load_columns(rows, column + v));
    }
    if (column < columns)
      for (int v = 0; v < kStrip; v += kLanes)
        store(to + v, PackedLane::load_columns(rows, column + v, columns - column - v));
  }
}

// The stride of a left operand: an odd number of cache lines, so that a tile's rows fall in different sets.
template <class PackedLane>
constexpr i64 row_words(i64 depth) {
  return round_up(ceil_div(depth, PackedLane::kDepth), 32) + 16;
}

// Copies rows of `depth` values into a left operand: its row r is row `row_of(r)` of `x`.
template <class PackedLane, class RowOf>
void gather_words(const View& x, i64 rows, i64 depth, RowOf row_of, float* to) {
  with_type(x.dtype, [&](auto type) {
    auto row_at = [&](i64 r) { return static_cast<const decltype(type)*>(x.data) + row_of(r) * x.row_stride; };
    for (i64 r = 0; r < rows; ++r, to += row_words<PackedLane>(depth)) {
      const auto *from = row_at(r), *ahead = row_at(std::min(r + 2, rows - 1));
      for (i64 k = 0; k < depth; k += kLanes * PackedLane::kDepth) {
        __builtin_prefetch(ahead + k);
        store(to + k / PackedLane::kDepth, PackedLane::load_run(from + k, depth - k));
      }
    }
  });
}

// Pulls the next block of weights towards the cache a few lines at a time, under the current block's arithmetic.
struct Prefetch {
  static constexpr i64 kWordsPerStep = 8;
  const char* run = nullptr;
  i64 position = 0, run_bytes = 0, stride = 0, runs = 0, lines_per_step = 0;

  // `count` runs of `bytes`, in this many steps.
  void cover(const char* first, i64 count, i64 bytes, i64 run_stride, i64 steps) {
    run = first, runs = count, stride = run_stride;
    run_bytes = bytes + reinterpret_cast<std::uintptr_t>(first) % kCacheLine;
    lines_per_step = ceil_div(runs * ceil_div(run_bytes, kCacheLine), steps);
  }
  HMC_INLINE void step() {
    if (runs <= 0) return;
    for (i64 i = 0; i < lines_per_step; ++i) {
      __builtin_prefetch(run + position, 0, 2);
      position += kCacheLine;
      if (position >= run_bytes) position = 0, run += stride, --runs;
    }
  }
};

// The sums of a product, by row.
struct Totals {
  float* data;
  i64 stride;
  const float* operator[](i64 row) const { return data + row * stride; }
};

// Told of rows whose sums are whole. It hides its function's type, so that a product's loops are compiled once.
struct RowsDone {
  void (*call)(const void*, Totals, i64, i64);
  const void* context;
  void operator()(Totals totals, i64 begin, i64 end) const {
    if (call) call(context, totals, begin, end);
  }
};

// out[Rows, kStrip] = start + a * b, of which `columns` are stored.
template <class T>
struct TileArgs {
  const float* a;  // rows of words, `a_stride` apart; or, if PackedA, columns of a packed strip
  i64 a_stride;
  const float* b;
  i64 words;
  const float* start;  // null for zeros
  i64 start_stride;
  T* out;
  i64 out_stride, columns;
};

// With fewer Vectors than a strip has, the rest of it is neither read nor written.
template <class PackedLane, bool PackedA, int Rows, int Vectors, class T>
__attribute__((noinline)) void multiply_tile(const TileArgs<T>& tile, Prefetch& prefetch) {
  Vec total[Rows][Vectors];
  HMC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HMC_UNROLL
    for (int v = 0; v < Vectors; ++v)
      total[r][v] = tile.start ? load(tile.start + r * tile.start_stride + v * kLanes) : Vec{};
  }
  const float *a = tile.a, *b = tile.b;
  const i64 a_stride = PackedA ? 1 : tile.a_stride;
  for (i64 left = tile.words; left > 0; left -= Prefetch::kWordsPerStep) {
    prefetch.step();
    const float* end = b + std::min(left, Prefetch::kWordsPerStep) * kStrip;
    do {
      Vec right[Vectors];
      HMC_UNROLL
      for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
      HMC_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec word = broadcast_word(a + r * a_stride);
        HMC_UNROLL
        for (int v = 0; v < Vectors; ++v) total[r][v] = PackedLane::multiply_add(total[r][v], word, right[v]);
      }
      a += PackedA ? kStrip : 1;
      b += kStrip;
    } while (b != end);
  }
  T ragged[Rows * kStrip];
  const bool whole = tile.columns >= kStrip;
  T* out = whole ? tile.out : ragged;
  const i64 out_stride = whole ? tile.out_stride : kStrip;
  HMC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HMC_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + r * out_stride + v * kLanes, total[r][v]);
  }
  if (!whole)
    for (int r = 0; r < Rows; ++r)
      std::memcpy(tile.out + r * tile.out_stride, ragged + r * kStrip, tile.columns * sizeof(T));
}

template <class PackedLane, bool PackedA, int Vectors = kTileVectors, int Most = kTileRows, class T>
HMC_INLINE void multiply_rows(i64 rows, const TileArgs<T>& tile, Prefetch& prefetch) {
  if (rows == Most) return multiply_tile<PackedLane, PackedA, Most, Vectors>(tile, prefetch);
  if constexpr (Most > 1) multiply_rows<PackedLane, PackedA, Vectors, Most - 1>(rows, tile, prefetch);
}

// The size of the next piece when `left` items are cut into even pieces of at most `most`.
// Even pieces avoid a last tile of one or two rows, which would wait on the multiplier's latency.
constexpr i64 even_piece(i64 left, i64 most) { return ceil_div(left, ceil_div(left, most)); }

// out[height, width] = start + the product of two operands that were packed across `depth` rows.
// If `out` is `cold`, it is fetched ahead of its stores.
template <class PackedLane, class T>
void multiply_packed(const float* left, const float* right, i64 depth, i64 height, i64 width, const float* start,
                     i64 start_stride, T* out, i64 out_stride, bool cold = false) {
  const i64 words = ceil_div(depth, PackedLane::kDepth);
  const i64 steps = std::max<i64>(1, ceil_div(width, kStrip) * ceil_div(words, Prefetch::kWordsPerStep));
  for (i64 m = 0, rows; m < height; m += rows) {
    rows = even_piece(std::min(height - m, kStrip - m % kStrip), kTileRows);
    Prefetch next_rows;
    if (cold && m + rows < height)
      next_rows.cover(reinterpret_cast<const char*>(out + (m + rows) * out_stride),
                      std::min<i64>(kTileRows, height - m - rows), width * sizeof(T), out_stride * sizeof(T), steps);
    const float* a = left + m / kStrip * strip_size(words) + m % kStrip;
    for (i64 n = 0; n < width; n += kStrip) {
      const TileArgs<T> tile{a,
                             0,
                             right + n / kStrip * strip_size(words),
                             words,
                             start ? start + m * start_stride + n : nullptr,
                             start_stride,
                             out + m * out_stride + n,
                             out_stride,
                             width - n};
      multiply_rows<PackedLane, true>(rows, tile, next_rows);
    }
  }
}

}  // namespace hmc
