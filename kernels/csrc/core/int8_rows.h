// Activations that are rounded to 8 bits in blocks of 32, laid out for the codes that they will multiply.
#pragma once

#include "core/dot.h"
#include "core/scratch.h"

namespace hmc {

class Int8Rows {
 public:
  Int8Rows(Scratch& scratch, i64 rows, i64 depth) : data_(scratch.take<float>(rows * stride_for(depth))) {}

  // Begins rows of `depth` values, for a weight that is quantized so.
  void reset(i64 depth, const Quantization& quantization) {
    padded_ = round_up(depth, kUnit), stride_ = stride_for(depth);
    span_ = integer_span_of(quantization), splits_ = bits_of(quantization.coding) == 4;
  }
  // It prefetches the row that will come `next`.
  void set(i64 r, Row row, const void* next);

  Int8Rows from(i64 r) const {
    Int8Rows rest = *this;
    rest.data_ += r * stride_;
    return rest;
  }
  i64 stride() const { return stride_; }
  // Four bytes to a word. For codes of four bits, vectors of even columns and of odd ones take turns.
  const float* words(i64 r) const { return data_ + r * stride_; }
  // One of each for a span: its scale, and the sum of its rounded values.
  const float* scales(i64 r) const { return words(r) + padded_ / 4; }
  const float* sums(i64 r) const { return scales(r) + padded_ / 16; }

 private:
  static constexpr i64 kUnit = kLanes * kScaleBlock;  // rows are filled with zeros up to a vector of spans
  // An odd number of cache lines, so that a tile's rows fall in different sets.
  static constexpr i64 stride_for(i64 depth) { return round_up(round_up(depth, kUnit) / 8 * 3, 32) + 16; }

  float* data_;
  i64 padded_ = 0, stride_ = 0, span_ = 0;
  bool splits_ = false;
};

}  // namespace hmc
