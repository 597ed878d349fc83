// The scales and zero points of a weight, as floats, whatever their types and the size of their blocks.
#pragma once

#include "core/weight.h"

namespace hmc {

// The most columns, up to 32, that never cross the edge of a block.
inline i64 span_of(const Quantization& quantization) {
  return quantization.block_columns == 1 ? 1 : quantization.block_columns % kScaleBlock ? kScaleBlock / 2 : kScaleBlock;
}

// Goes through contiguous rows of codes, and gives a scale for every `span` columns. It converts many rows at a time.
class RowScales {
 public:
  // The floats to give it, for rows of this many scales. With more than the least, it reads more rows at a time.
  static constexpr i64 room(i64 count) { return 2 * (std::max<i64>(round_up(count, kLanes), 512) + 2 * kScaleBlock); }

  RowScales(const Weight& weight, i64 row, i64 rows, i64 column, i64 columns, i64 span, float* floats, i64 room)
      : quantization_(weight.quantization),
        first_((weight.first_column + column) / span),
        count_(ceil_div(columns, span)),
        repeats_(quantization_.block_columns / span),
        pitch_(round_up(count_, kLanes)),
        step_(quantization_.block_rows == 1 ? pitch_ : 0),
        half_(room / 2),
        end_(row + rows),
        row_(row),
        floats_(floats) {}

  // Zeros follow the scales, up to a whole vector.
  HMC_INLINE const float* next() {
    if (rows_left_ == 0) read();
    --rows_left_;
    return std::exchange(at_, at_ + step_);
  }
  // Those that go with these scales. Only integers have them.
  HMC_INLINE const float* zero_points(const float* scales) const { return scales + half_; }

 private:
  void read();
  template <ScaleType Type>
  void read_rows(i64 rows);
  template <ScaleType Type>
  bool read_run(i64 rows);
  float global_scale(i64 row) const {
    return static_cast<const float*>(quantization_.global_scales.data)[row * quantization_.global_scales.row_stride];
  }

  const Quantization quantization_;
  const i64 first_, count_, repeats_, pitch_, step_, half_, end_;
  i64 row_, rows_left_ = 0;
  float* const floats_;
  const float* at_ = nullptr;
};

}  // namespace hmc
