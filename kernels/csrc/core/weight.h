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

constexpr i64 size_of(ScaleType type) {
  return type == ScaleType::float32 ? 4 : type == ScaleType::e8m0 || type == ScaleType::e4m3 ? 1 : 2;
}

struct Weight {
  View view;
  Quantization quantization;
  i64 first_column = 0;  // added to every column that is asked for

  Weight(const View& view) : view(view), quantization{} {}
  // Matrix `batch` of a stack.
  Weight(const View& stack, const Quantization& how, i64 batch) : view(stack), quantization(how) {
    view.data = static_cast<char*>(view.data) + bytes(batch * view.batch_stride);
    if (!has_codes()) return;
    quantization.scales = static_cast<const char*>(how.scales) + batch * how.batch_stride * size_of(how.scale_type);
    quantization.global_scales = offset(how.global_scales, batch, 0, 0);
    if (how.zero_points.data)
      quantization.zero_points.data = static_cast<char*>(how.zero_points.data) + batch * how.zero_points.batch_stride;
  }

  bool has_codes() const { return quantization.coding >= Coding::e4m3; }
  // Whether rows are contiguous. Otherwise columns are.
  bool row_major() const { return view.column_stride == 1; }
  i64 bytes(i64 elements) const {
    return has_codes() ? elements * bits_of(quantization.coding) / 8 : elements * size_of(view.dtype);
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

}  // namespace hmc
