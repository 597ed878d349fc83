// One matrix that a product reads: plain values, or codes with a scale for each block.
#pragma once

#include "core/codes.h"
#include "core/view.h"

namespace hmc {

// Where a weight is rounded to MXFP8, so is the other operand of every product.
inline bool rounds(const Packing& packing) { return packing.coding == Coding::rounded; }
// bf16 holds every MXFP8 value, whatever it was rounded from.
inline Dtype product_dtype(const View& x, const Packing& packing) { return rounds(packing) ? Dtype::bf16 : x.dtype; }

struct Weight {
  View view;
  Packing packing;
  i64 first_column = 0;  // added to every column that is asked for

  Weight(const View& view) : view(view), packing{} {}
  // Matrix `batch` of a stack.
  Weight(const View& stack, const Packing& how, i64 batch) : view(stack), packing(how) {
    view.data = static_cast<char*>(view.data) + bytes(batch * view.batch_stride);
    if (has_codes())
      packing.scales = static_cast<const char*>(how.scales) + batch * how.batch_stride * (how.float_scales ? 4 : 1);
  }

  bool has_codes() const { return packing.coding >= Coding::e4m3; }
  // Whether rows are contiguous. Otherwise columns are.
  bool along() const { return view.column_stride == 1; }
  i64 bytes(i64 elements) const {
    return packing.coding == Coding::e2m1 ? elements / 2 : has_codes() ? elements : elements * size_of(view.dtype);
  }
  const char* address(i64 row, i64 column) const {
    return static_cast<const char*>(view.data) +
           bytes(row * view.row_stride + (first_column + column) * view.column_stride);
  }
  Weight from_column(i64 column) const {
    Weight rest = *this;
    rest.first_column += column;
    return rest;
  }
};

// Of a weight that starts at its first column.
inline Weight transposed(Weight weight) {
  weight.view = transposed(weight.view);
  std::swap(weight.packing.row_stride, weight.packing.column_stride);
  std::swap(weight.packing.block_rows, weight.packing.block_columns);
  return weight;
}

// The scales of one row of codes after another, as floats: one for every 32 columns, or for every column where
// blocks are one column wide. `floats` has room for them rounded up to a multiple of 32.
class RowScales {
 public:
  RowScales(const Weight& weight, i64 row, i64 column, i64 columns, float* floats)
      : packing_(weight.packing),
        span_(packing_.block_columns == 1 ? 1 : kScaleBlock),
        first_((weight.first_column + column) / span_),
        count_(ceil_div(columns, span_)),
        repeats_(packing_.block_columns / span_),
        offset_(row / packing_.block_rows * packing_.row_stride),
        skipped_(row % packing_.block_rows),
        floats_(floats) {}

  HMC_INLINE const float* next() {
    if (rows_left_ == 0) {
      read();
      offset_ += packing_.row_stride;
      rows_left_ = packing_.block_rows - std::exchange(skipped_, 0);
    }
    --rows_left_;
    return floats_;
  }

 private:
  HMC_INLINE void read() {
    const auto* bytes = static_cast<const std::uint8_t*>(packing_.scales);
    if (!packing_.float_scales && repeats_ == 1 && packing_.column_stride == 1) {
      for (i64 i = 0; i < count_; i += kLanes) {
        const std::uint8_t* from = bytes + offset_ + first_ + i;
        __builtin_prefetch(from + kRowsAhead * packing_.row_stride);
        store(floats_ + i, scale_value(load_flags(from, count_ - i)));
      }
      return;
    }
    for (i64 i = 0; i < count_; ++i) {
      const i64 at = offset_ + (first_ + i) / repeats_ * packing_.column_stride;
      floats_[i] =
          packing_.float_scales ? static_cast<const float*>(packing_.scales)[at] : scale_value(Ints{} + bytes[at])[0];
    }
  }

  static constexpr i64 kRowsAhead = 16;
  const Packing packing_;
  const i64 span_, first_, count_, repeats_;
  i64 offset_, skipped_, rows_left_ = 0;
  float* const floats_;
};

}  // namespace hmc
