// Many rows of 8-bit activations times a weight's codes, in integers. A block of the codes is packed as bytes, and
// the sum over each span is scaled in floats. A zero point multiplies the sum of the span's activations.
#pragma once

#include "core/int8_rows.h"
#include "core/tile.h"

namespace hmc {

class Int8Gemm {
 public:
  static constexpr i64 kColumns = 64;

  explicit Int8Gemm(Scratch& scratch)
      : packed_(scratch.take<float>(kColumns * kDepth / 16 * 6)), scales_(scratch.take<float>(kScaleRoom)) {}

  // out = x times at most kColumns rows of the weight, plus what it held if it `adds`. `next` is as in Gemm.
  void multiply(const Int8Rows& x, i64 rows, i64 depth, const Weight& weight, i64 column, i64 columns, i64 next,
                Totals out, bool adds, RowsDone done);

 private:
  static constexpr i64 kDepth = 1024, kScaleRoom = RowScales::room(kLanes * kDepth / 16);

  template <class Codes>
  void pack(const Weight& weight, i64 column, i64 columns, i64 k, i64 depth);

  float *packed_, *scales_;
};

}  // namespace hmc
