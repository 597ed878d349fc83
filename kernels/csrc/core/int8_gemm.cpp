#include "core/int8_gemm.h"

namespace hmc {
namespace {

// A packed strip has, for each span, its words of bytes, its scales, and those times minus its zero points.
template <class Codes>
constexpr i64 kSpanFloats = (Codes::kSpan / 4 + 2) * kStrip;
// Without VNNI the products take registers too, and so does handing over signs.
template <class Codes>
constexpr int kRows = Codes::Dot::kBias                               ? 4
                      : std::is_same_v<typename Codes::Dot, ShortDot> ? 5
                                                                      : kTileRows;

struct Int8Tile {
  const float *words, *scales;  // of the activations' first row
  i64 stride, sums;             // from row to row, and from a scale to its sum
  const float* packed;
  i64 spans;
  float* out;
  i64 out_stride;
};

// The integer sums take the registers, so the floats are summed in memory.
template <class Codes, bool Shifts, int Rows>
__attribute__((noinline)) void add_tile(const Int8Tile& given, Prefetch& prefetch) {
  const Int8Tile tile{given.words,  given.scales, given.stride, given.sums,
                      given.packed, given.spans,  given.out,    given.out_stride};
  using Dot = typename Codes::Dot;
  const float* b = tile.packed;
  for (i64 s = 0; s < tile.spans; ++s, b += kSpanFloats<Codes>) {
    if (s % 4 == 0) prefetch.step();
    const std::size_t word = s * Codes::kWords;
    const float* a[Rows];
    HMC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      a[r] = r ? a[r - 1] + tile.stride : tile.words + word / kLanes * kLanes * Codes::kParts + word % kLanes;
      asm("" : "+r"(a[r]));  // or the compiler keeps every word's offset on the stack
    }
    Ints total[Rows][kTileVectors];
    HMC_UNROLL
    for (int i = 0; i < Codes::kSpan / 4; ++i) {
      Ints codes[kTileVectors];
      HMC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) codes[v] = (Ints)load(b + i * kStrip + v * kLanes);
      HMC_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Ints x = (Ints)broadcast_word(a[r] + i / Codes::kParts + i % Codes::kParts * kLanes);
        HMC_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          total[r][v] = i ? Dot::multiply_add(total[r][v], codes[v], x) : Dot::multiply(codes[v], x);
          keep_in_register(total[r][v]);
        }
      }
    }
    const float* scales = tile.scales + s;
    float* row = tile.out;
    HMC_UNROLL
    for (int r = 0; r < Rows; ++r, scales += tile.stride, row += tile.out_stride) {
      asm("" : "+r"(scales), "+r"(row));
      const float scale = *scales, sum = Shifts ? scales[tile.sums] : 0;
      HMC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        float* to = row + v * kLanes;
        const float* own = b + Codes::kSpan / 4 * kStrip + v * kLanes;
        const Vec so_far = Shifts ? load(to) + load(own + kStrip) * sum : load(to);
        store(to, so_far + to_floats(Dot::finish(total[r][v])) * load(own) * scale);
      }
    }
  }
}

// Signed codes need no shift, unless they have zero points.
template <class Codes, int Most = kRows<Codes>>
HMC_INLINE void add_rows(i64 rows, bool has_zero_points, const Int8Tile& tile, Prefetch& prefetch) {
  if (rows == Most)
    return has_zero_points ? add_tile<Codes, true, Most>(tile, prefetch)
                           : add_tile<Codes, !Codes::Dot::kBias, Most>(tile, prefetch);
  if constexpr (Most > 1) add_rows<Codes, Most - 1>(rows, has_zero_points, tile, prefetch);
}

}  // namespace

template <class Codes>
void Int8Gemm::pack(const Weight& weight, i64 column, i64 columns, i64 k, i64 depth) {
  const i64 spans = ceil_div(depth, Codes::kSpan), bytes = weight.bytes(depth);
  const i64 stride = weight.bytes(weight.view.row_stride);
  for (i64 c = 0; c < round_up(columns, kStrip); c += kLanes) {
    const i64 runs = std::clamp<i64>(columns - c, 0, kLanes);
    float* to = packed_ + c / kStrip * spans * kSpanFloats<Codes> + c % kStrip;
    const char* from = weight.address(column + c, k);
    for (i64 word = 0; word < spans * Codes::kWords; word += kLanes) {
      Vec block[kLanes];
      HMC_UNROLL
      for (int i = 0; i < kLanes; ++i)
        block[i] = read_raw<Vec>(from + i * stride + 4 * word, i < runs ? bytes - 4 * word : 0);
      transpose(block);
      HMC_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const std::size_t own = word + i, span = own / Codes::kWords;
        if (i64(span) >= spans) break;
        HMC_UNROLL
        for (int part = 0; part < Codes::kParts; ++part)
          store(to + (own * Codes::kParts + part + 2 * span) * kStrip, (Vec)Codes::part((Ints)block[i], part));
      }
    }
    RowScales row_scales(weight, column + c, runs, k, depth, Codes::kSpan, scales_, kScaleRoom);
    const float* rows[kLanes];
    for (i64 i = 0; i < runs; ++i) rows[i] = row_scales.next();
    for (i64 s = 0; s < spans; s += kLanes) {
      Vec scales[kLanes] = {}, shifts[kLanes] = {};
      for (i64 i = 0; i < runs; ++i) {
        scales[i] = Codes::scale(load(rows[i] + s));
        shifts[i] = -Codes::zero_point(load(row_scales.zero_points(rows[i]) + s)) * scales[i];
      }
      transpose(scales), transpose(shifts);
      for (i64 i = s; i < std::min(s + kLanes, spans); ++i) {
        store(to + (i + 1) * kSpanFloats<Codes> - 2 * kStrip, scales[i - s]);
        store(to + (i + 1) * kSpanFloats<Codes> - kStrip, shifts[i - s]);
      }
    }
  }
}

void Int8Gemm::multiply(const Int8Rows& x, i64 all_rows, i64 whole_depth, const Weight& weight, i64 column, i64 columns,
                        i64 next, Totals out, bool adds, RowsDone done) {
  with_integer_codes(weight.quantization, [&](auto codes) {
    using Codes = decltype(codes);
    const i64 step = round_up(even_piece(whole_depth, kDepth), 8 * kLanes);
    for (i64 k = 0; k < whole_depth; k += step) {
      const i64 depth = std::min(step, whole_depth - k), spans = ceil_div(depth, Codes::kSpan);
      const bool is_last = k + step >= whole_depth;
      pack<Codes>(weight, column, columns, k, depth);

      Prefetch prefetch;
      if (!is_last || next >= 0)
        prefetch.cover(is_last ? weight.address(next, 0) : weight.address(column, k + step), columns,
                       weight.bytes(step), weight.bytes(weight.view.row_stride),
                       ceil_div(all_rows, kRows<Codes>) * ceil_div(columns, kStrip) * ceil_div(spans, 4));
      for (i64 r = 0, rows; r < all_rows; r += rows) {
        rows = even_piece(all_rows - r, kRows<Codes>);
        Int8Tile tile{x.words(r) + k / 4,
                      x.scales(r) + k / Codes::kSpan,
                      x.stride(),
                      x.sums(0) - x.scales(0),
                      packed_,
                      spans,
                      out.data + r * out.stride,
                      out.stride};
        for (i64 i = 0; k == 0 && !adds && i < rows; ++i)
          for (i64 c = 0; c < kColumns; c += kLanes) store(tile.out + i * out.stride + c, Vec{});
        for (i64 c = 0; c < columns; c += kStrip, tile.out += kStrip, tile.packed += spans * kSpanFloats<Codes>)
          add_rows<Codes>(rows, weight.quantization.zero_points.data, tile, prefetch);
        if (is_last) done(out, r, r + rows);
      }
    }
  });
}

}  // namespace hmc
