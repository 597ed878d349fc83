// A few rows times a packed weight, as in decoding. The codes go from memory through the multiplier and are never
// stored, and a block's scale multiplies its partial sums rather than its values.
#pragma once

#include "core/scratch.h"
#include "core/weight.h"

namespace hmc {

// Up to this many rows, weights are streamed through the multiplier without packing.
constexpr i64 kFewRows = 4;

// Measured: an Ice Lake core reads a third faster from eight distant places at once than from one, and a Zen 4
// core reaches its limit on one.
inline bool prefers_many_streams() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

class CodeStream {
 public:
  CodeStream(Scratch& scratch, i64 most_depth)
      : x_(scratch.take<float>(kFewRows * round_up(most_depth, 2 * kScaleBlock))),
        scales_(scratch.take<float>(round_up(most_depth / kScaleBlock + 2, kScaleBlock))) {}

  static bool takes(const Weight& weight) {
    return weight.has_codes() && weight.row_major() && weight.quantization.block_columns > 1;
  }

  // out[r, c] = row r of `x`, which is bf16 or float, times row `column + c` of the weight. Lanes beyond are zero.
  void multiply(const View& x, i64 rows, i64 depth, const Weight& weight, i64 column, i64 columns, float* out,
                i64 out_stride);

 private:
  float *x_, *scales_;
};

}  // namespace hmc
