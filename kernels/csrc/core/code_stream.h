// A few rows times a packed weight, as in decoding. The codes go from memory through the multiplier and are never
// stored, and a block's scale multiplies its partial sums rather than its values.
#pragma once

#include "core/scales.h"
#include "core/scratch.h"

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

// For many streams, it goes through the next four pages side by side while these four are read in order.
HMC_INLINE void prefetch_codes(const std::uint8_t* codes, bool many_streams) {
  constexpr std::uintptr_t kPage = 4096, kPages = 4;
  const auto at = reinterpret_cast<std::uintptr_t>(codes), line = at % (kPages * kPage) / kCacheLine;
  const auto spread = (at | (kPages * kPage - 1)) + 1 + line % kPages * kPage + line / kPages * kCacheLine;
  __builtin_prefetch(reinterpret_cast<const void*>(many_streams ? spread : at + kPage));
}

template <int Rows = kFewRows, class Body>
void with_rows(i64 rows, Body&& body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>{});
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

// out[r, c] = row r of the activations times row `column + c` of the weight.
struct StreamJob {
  const Weight& weight;
  i64 rows, depth, column, columns;
  float* out;
  i64 out_stride;
  float *arranged, *scales;  // room for the activations in the order of the loop, and for RowScales
  i64 scale_room;

  RowScales row_scales(i64 span) const { return {weight, column, columns, 0, depth, span, scales, scale_room}; }
  const std::uint8_t* codes() const { return reinterpret_cast<const std::uint8_t*>(weight.address(column, 0)); }
};

class Int8Rows;

// `x` is bf16 or float. The first takes 8-bit floats, and the others the rest.
void stream_fp8(const View& x, const StreamJob& job);
void stream_words(const View& x, const StreamJob& job);
void stream_words(const Int8Rows& x, const StreamJob& job);

class CodeStream {
 public:
  CodeStream(Scratch& scratch, i64 most_depth)
      : scale_room_(RowScales::room(ceil_div(most_depth, kScaleBlock / 2))),
        x_(scratch.take<float>(kFewRows * 2 * round_up(most_depth, kLanes * kScaleBlock))),
        scales_(scratch.take<float>(scale_room_)) {}

  static bool takes(const Weight& weight) {
    return weight.has_codes() && weight.row_major() &&
           (!is_fp8(weight.quantization.coding) || span_of(weight.quantization) == kScaleBlock);
  }

  // Lanes beyond the columns are zero.
  template <class Activations>
  void multiply(const Activations& x, i64 rows, i64 depth, const Weight& weight, i64 column, i64 columns, float* out,
                i64 out_stride) {
    for (i64 r = 0; r < rows; ++r)
      std::fill(out + r * out_stride + columns, out + r * out_stride + round_up(columns, kLanes), 0.0f);
    const StreamJob job{weight, rows, depth, column, columns, out, out_stride, x_, scales_, scale_room_};
    if constexpr (std::is_same_v<Activations, View>)
      if (is_fp8(weight.quantization.coding)) return stream_fp8(x, job);
    stream_words(x, job);
  }

 private:
  i64 scale_room_;
  float *x_, *scales_;
};

}  // namespace hmc
