// One matrix that a product reads: plain values, or codes with a scale for each block.
#pragma once

#include "core/codes.h"
#include "core/view.h"

namespace hmc {

// Where a weight is rounded to MXFP8, so is the other operand of every product.
inline bool rounds(const Quantization& quantization) { return quantization.coding == Coding::rounded; }
// bf16 holds every MXFP8 value, whatever it was rounded from.
inline Dtype gemm_dtype(const View& x, const Quantization& quantization) {
  return rounds(quantization) ? Dtype::bf16 : x.dtype;
}

struct Weight {
  View view;
  Quantization quantization;
  i64 first_column = 0;  // added to every column that is asked for

  Weight(const View& view) : view(view), quantization{} {}
  // Matrix `batch` of a stack.
  Weight(const View& stack, const Quantization& how, i64 batch) : view(stack), quantization(how) {
    view.data = static_cast<char*>(view.data) + bytes(batch * view.batch_stride);
    if (has_codes())
      quantization.scales =
          static_cast<const char*>(how.scales) + batch * how.batch_stride * (how.float_scales ? 4 : 1);
  }

  bool has_codes() const { return quantization.coding >= Coding::e4m3; }
  // Whether rows are contiguous. Otherwise columns are.
  bool row_major() const { return view.column_stride == 1; }
  i64 bytes(i64 elements) const {
    return quantization.coding == Coding::e2m1 ? elements / 2 : has_codes() ? elements : elements * size_of(view.dtype);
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
  std::swap(weight.quantization.row_stride, weight.quantization.column_stride);
  std::swap(weight.quantization.block_rows, weight.quantization.block_columns);
  return weight;
}

// The scales of one row of codes after another, as floats: one for every 32 columns, or for every column where
// blocks are one column wide. `floats` has room for them rounded up to a multiple of 32.
class RowScales {
 public:
  RowScales(const Weight& weight, i64 row, i64 column, i64 columns, float* floats)
      : quantization_(weight.quantization),
        span_(quantization_.block_columns == 1 ? 1 : kScaleBlock),
        first_((weight.first_column + column) / span_),
        count_(ceil_div(columns, span_)),
        repeats_(quantization_.block_columns / span_),
        offset_(row / quantization_.block_rows * quantization_.row_stride),
        skipped_(row % quantization_.block_rows),
        floats_(floats) {}

  HMC_INLINE const float* next() {
    if (rows_left_ == 0) {
      read();
      offset_ += quantization_.row_stride;
      rows_left_ = quantization_.block_rows - std::exchange(skipped_, 0);
    }
    --rows_left_;
    return floats_;
  }

 private:
  HMC_INLINE void read() {
    const auto* bytes = static_cast<const std::uint8_t*>(quantization_.scales);
    if (!quantization_.float_scales && repeats_ == 1 && quantization_.column_stride == 1) {
      for (i64 i = 0; i < count_; i += kLanes) {
        const std::uint8_t* from = bytes + offset_ + first_ + i;
        __builtin_prefetch(from + kRowsAhead * quantization_.row_stride);
        store(floats_ + i, scale_value(load_flags(from, count_ - i)));
      }
      return;
    }
    for (i64 i = 0; i < count_; ++i) {
      const i64 at = offset_ + (first_ + i) / repeats_ * quantization_.column_stride;
      floats_[i] = quantization_.float_scales ? static_cast<const float*>(quantization_.scales)[at]
                                              : scale_value(Ints{} + bytes[at])[0];
    }
  }

  static constexpr i64 kRowsAhead = 16;
  const Quantization quantization_;
  const i64 span_, first_, count_, repeats_;
  i64 offset_, skipped_, rows_left_ = 0;
  float* const floats_;
};

}  // namespace hmc
