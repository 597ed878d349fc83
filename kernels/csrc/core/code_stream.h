// A few rows times a packed weight, as in decoding. The codes go from memory through the multiplier and are never
// stored, and a block's scale multiplies its partial sums rather than its values.
#pragma once

#include <array>

#include "core/scales.h"
#include "core/scratch.h"

namespace hmc {

// Up to this many rows, weights are streamed through the multiplier without packing.
constexpr i64 kFewRows = 4;
// Up to this many, several such passes are faster than packing codes is.
constexpr i64 kStreamedRows = 8;

// A weight is read in several distant places at once. Beside one place, an Ice Lake core then reads a third faster,
// and a Zen 3 core half as fast again.
constexpr int kStreams = 4;
// More rows need the registers.
constexpr int streams_for(int rows) { return rows == 1 ? kStreams : 2; }

// For plain weights, whose loads are dense enough to keep the processor's own prefetcher busy. Ice Lake's stops at each
// page; on Zen 3, ours costs a sixth of the rate.
inline bool gains_from_prefetching() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

constexpr i64 kCodesAhead = 1024;
HMC_INLINE void prefetch_codes(const std::uint8_t* at) { __builtin_prefetch(at + kCodesAhead); }

// `Streams` runs of `each` columns that cover them all. The last ones may overlap.
template <int Streams>
struct Runs {
  explicit Runs(i64 columns) : each(ceil_div(columns, Streams)) {
    for (int s = 0; s < Streams; ++s) first[s] = std::min(s * each, columns - each);
  }
  i64 each, first[Streams];
};

// Writes the sums of a column of each run, for each row.
template <int Streams, int Rows>
HMC_INLINE void store_sums(const Vec (&totals)[Streams][Rows], const Runs<Streams>& runs, float* out, i64 stride) {
  constexpr int kCount = Streams * Rows;
  HMC_UNROLL
  for (int first = 0; first < kCount; first += kLanes) {
    Vec some[kLanes];
    HMC_UNROLL
    for (int i = 0; i < kLanes; ++i) some[i] = totals[(first + i) % kCount / Rows][(first + i) % kCount % Rows];
    const Vec found = sums(some);
    HMC_UNROLL
    for (int i = 0; i < kLanes; ++i)
      if (const int at = first + i; at < kCount) out[at % Rows * stride + runs.first[at / Rows]] = found[i];
  }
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

  const std::uint8_t* codes(i64 first) const {
    return reinterpret_cast<const std::uint8_t*>(weight.address(column + first, 0));
  }
};

// The scales of each run's present row, of any type and any blocks.
template <int Streams>
class RunScales {
 public:
  RunScales(const StreamJob& job, const Runs<Streams>& runs, i64 span)
      : all_(make(std::make_integer_sequence<int, Streams>{}, job, runs, span)) {}

  HMC_INLINE void next_row() {
    HMC_UNROLL
    for (int s = 0; s < Streams; ++s) rows_[s] = all_[s].next();
  }
  HMC_INLINE const float* row(int stream) const { return rows_[stream]; }
  // A vector of them, from span `first` on. `count` are left in the row.
  HMC_INLINE Vec scales(int stream, i64 first, i64) const { return load(rows_[stream] + first); }
  HMC_INLINE Vec zero_points(int stream, i64 first, i64) const {
    return load(all_[0].zero_points(rows_[stream]) + first);
  }

 private:
  template <int... S>
  static std::array<RowScales, Streams> make(std::integer_sequence<int, S...>, const StreamJob& job,
                                             const Runs<Streams>& runs, i64 span) {
    return {RowScales(job.weight, job.column + runs.first[S], runs.each, 0, job.depth, span,
                      job.scales + S * job.scale_room, job.scale_room)...};
  }

  std::array<RowScales, Streams> all_;
  const float* rows_[Streams];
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
        scales_(scratch.take<float>(kStreams * scale_room_)) {}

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
    // With more rows than one pass takes, a piece of the weight stays in L2 for the others.
    const i64 piece = rows <= kFewRows ? columns : ceil_div(kPieceBytes, weight.bytes(depth));
    for (i64 c = 0, count; c < columns; c += count)
      for (i64 r = 0, some; r < rows; r += some) {
        count = ceil_div(columns - c, ceil_div(columns - c, piece)),
        some = ceil_div(rows - r, ceil_div(rows - r, kFewRows));
        const StreamJob job{weight,     some, depth,   column + c, count, out + r * out_stride + c,
                            out_stride, x_,   scales_, scale_room_};
        if constexpr (std::is_same_v<Activations, View>)
          is_fp8(weight.quantization.coding) ? stream_fp8(offset(x, 0, r, 0), job)
                                             : stream_words(offset(x, 0, r, 0), job);
        else
          stream_words(x.from(r), job);
      }
  }

 private:
  static constexpr i64 kPieceBytes = 256 << 10;
  i64 scale_room_;
  float *x_, *scales_;
};

}  // namespace hmc
