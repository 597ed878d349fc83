// A weight gradient: out[m, n] = sum over rows r of left[r, m] * right[r, n], summed in float and rounded once.
#pragma once

#include "core/blocks.h"
#include "core/profile.h"
#include "core/scratch.h"
#include "core/tile.h"

namespace hmc {

template <class PackedLane>
class OuterProduct {
 public:
  // With `rounds`, both operands are rounded to MXFP8 in blocks of rows.
  explicit OuterProduct(Scratch& scratch, bool rounds = false)
      : block_(rounds || PackedLane::kDepth > 1 ? kBlock : kBlock / 2),
        words_(kPackedWords / block_),
        left_(scratch.take<float>(packed_size(block_, words_))),
        right_(scratch.take<float>(packed_size(block_, words_))),
        totals_(scratch.take<float>(kBlock * kTotalsStride)),
        rounded_(rounds ? scratch.matrix(PackedLane::kDtype, kScaleBlock, kBlock + kScaleBlock) : View{}) {}

  // Writes rows begin..end of `out`, whose `columns` columns are contiguous.
  void multiply(GatheredRows left, GatheredRows right, i64 rows, const View& out, i64 begin, i64 end, i64 columns) {
    const i64 read = rows * ((end - begin) * size_of(left.view.dtype) + columns * size_of(right.view.dtype));
    profile::count(2 * rows * (end - begin) * columns, read + (end - begin) * columns * size_of(out.dtype),
                   PackedLane::kDtype);
    if (rows == 0) {
      for (i64 m = begin; m < end; ++m) Row(out, m, columns).clear();
      return;
    }
    const i64 step =
        round_up(even_piece(rows, words_ * PackedLane::kDepth), rounded_.data ? kScaleBlock : PackedLane::kDepth);
    for (i64 m = begin; m < end; m += block_) {
      const i64 height = std::min(block_, end - m);
      for (i64 n = 0; n < columns; n += block_) {
        const i64 width = std::min(block_, columns - n);
        for (i64 r = 0; r < rows; r += step) {
          const i64 depth = std::min(step, rows - r);
          if (n == 0 || step < rows) pack(left, r, depth, m, height, left_);
          pack(right, r, depth, n, width, right_);
          const bool last = r + step >= rows;
          const View to = last ? offset(out, 0, m, n) : View{totals_, Dtype::f32, 0, kTotalsStride, 1};
          with_type(to.dtype, [&](auto type) {
            multiply_packed<PackedLane>(left_, right_, depth, height, last ? width : round_up(width, kStrip),
                                        r ? totals_ : nullptr, kTotalsStride, static_cast<decltype(type)*>(to.data),
                                        to.row_stride, last);
          });
        }
      }
    }
  }

 private:
  static constexpr i64 kBlock = 512, kPackedWords = 160 * kBlock, kTotalsStride = kBlock + 16;

  void pack(GatheredRows from, i64 row, i64 rows, i64 column, i64 columns, float* to) {
    from = from.from(row, column);
    if (!rounded_.data)
      return with_type(from.view.dtype, [&](auto type) {
        pack_column_major<PackedLane>([&](i64 r) { return from.row<decltype(type)>(r); }, columns, rows, to);
      });
    auto row_at = [&](i64 r) { return GatheredRows{rounded_, nullptr}.row<typename PackedLane::Value>(r); };
    for (i64 r = 0; r < rows; r += kScaleBlock) {
      const i64 count = std::min(kScaleBlock, rows - r);
      round_columnwise(from.from(r, 0), count, columns, rounded_);
      pack_column_major<PackedLane>(row_at, columns, count, to + r / PackedLane::kDepth * kStrip, rows);
    }
  }

  // Wide blocks are packed less often, and narrow ones leave room for more rows in one pass over the totals.
  i64 block_, words_;
  float *left_, *right_, *totals_;
  View rounded_;
};

}  // namespace hmc
