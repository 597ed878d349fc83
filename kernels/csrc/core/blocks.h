// Turns a piece of a coded matrix into plain values, and back.
#pragma once

#include "core/weight.h"

namespace hmc {

// The values of contiguous rows of codes. `column` is a multiple of 32, unless blocks are one column wide.
// bf16 keeps its subnormals only with `exactly`, which is slower.
void decode(const Weight& weight, i64 row, i64 rows, i64 column, i64 columns, const View& out, bool exactly = false);

void quantize_row(Row row, Element element, bool ceil, std::uint8_t* codes, std::uint8_t* scales);

// These round to MXFP8 and back: in blocks along each row, or in one block across up to 32 rows.
// `out` is bf16 or float. Its rows are filled with zeros up to a multiple of 32 columns.
void round_rowwise(GatheredRows from, i64 rows, i64 columns, const View& out);
void round_columnwise(GatheredRows from, i64 rows, i64 columns, const View& out);

// Rows row..row + rows of a coded weight, at `depth` steps of the contracted axis from k on. They lie in `out` as they
// do in the weight. Where columns are contiguous, `depth` is at most 32.
inline void read_piece(const Weight& weight, i64 row, i64 rows, i64 k, i64 depth, const View& out) {
  if (weight.has_codes()) {
    if (weight.row_major()) return decode(weight, row, rows, k, depth, out);
    return decode(transposed(weight.from_column(-weight.first_column)), weight.first_column + k, depth, row, rows, out);
  }
  const View corner = offset(weight.view, 0, row, weight.first_column + k);
  if (weight.row_major()) return round_rowwise({corner, nullptr}, rows, depth, out);
  round_columnwise({transposed(corner), nullptr}, depth, rows, out);
}

}  // namespace hmc
