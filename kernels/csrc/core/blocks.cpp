#include "core/blocks.h"

#include "core/scales.h"

namespace hmc {
namespace {

enum class ExactBF16 : std::uint16_t {};

}  // namespace

template <>
struct Codec<ExactBF16> {
  static HMC_INLINE Halves encode(Vec x) { return to_bf16_exactly(x); }
};

namespace {

constexpr i64 kMostColumns = 1024;

template <class T>
HMC_INLINE void store_block(T* to, const Vec (&block)[kBlockVectors]) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, BF16>)
    return store(reinterpret_cast<float*>(to), (Vec)_mm512_cvtne2ps_pbh(block[1], block[0]));
#endif
  HMC_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) store(to + v * kLanes, block[v]);
}

template <Coding C, bool ByColumn, class T>
void decode_rows(const Weight& weight, i64 row, i64 rows, i64 column, i64 columns, T* to, i64 stride) {
  float floats[RowScales::room(kMostColumns)];
  const i64 span = span_of(weight.quantization), halves = span < kScaleBlock;
  RowScales row_scales(weight, row, rows, column, columns, span, floats, std::size(floats));
  const auto* from = reinterpret_cast<const std::uint8_t*>(weight.address(row, column));
  const i64 from_stride = weight.bytes(weight.view.row_stride), whole = columns / kScaleBlock,
            rest = columns % kScaleBlock;
  for (i64 r = 0; r < rows; ++r, from += from_stride, to += stride) {
    const float* scales = row_scales.next();
    auto convert = [&](const std::uint8_t* codes, i64 b, T* values) __attribute__((always_inline)) {
      Vec block[kBlockVectors];
      decode_block<C>(codes, block);
      HMC_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const float* own = scales + (b << halves) + (halves & (2 * v / kBlockVectors));
        const Vec scale = ByColumn ? load(scales + b * kScaleBlock + v * kLanes) : splat(*own);
        if constexpr (is_integer(C)) block[v] -= *row_scales.zero_points(own);
        // The first order is a multiplication less, and overflows only for scales above 2^119.
        block[v] = std::is_same_v<T, BF16> ? block[v] * (scale * kCodeUnit<C>) : block[v] * kCodeUnit<C> * scale;
      }
      store_block(values, block);
    };
    for (i64 b = 0; b < whole; ++b) convert(from + b * kBlockBytes<C>, b, to + b * kScaleBlock);
    if (rest) {
      std::uint8_t codes[kScaleBlock] = {};
      T values[kScaleBlock];
      std::memcpy(codes, from + whole * kBlockBytes<C>, weight.bytes(rest));
      convert(codes, whole, values);
      std::memcpy(to + whole * kScaleBlock, values, rest * sizeof(T));
    }
  }
}

// Calls `body` with values of the type of `from`, and a pointer to `out`.
template <class Body>
void with_types(const View& from, const View& out, Body&& body) {
  with_type(from.dtype, [&](auto type) {
    if (out.dtype == Dtype::bf16) return body(type, static_cast<BF16*>(out.data));
    body(type, static_cast<float*>(out.data));
  });
}

}  // namespace

void decode(const Weight& weight, i64 row, i64 rows, i64 column, i64 columns, const View& out, bool exactly) {
  auto run = [&](auto type) {
    with_coding(weight.quantization.coding, [&](auto coding) {
      for (i64 c = 0; c < columns; c += kMostColumns) {
        auto* to = static_cast<decltype(type)*>(out.data) + c;
        const i64 count = std::min(kMostColumns, columns - c);
        if constexpr (is_fp8(coding))
          if (weight.quantization.block_columns == 1) {
            decode_rows<coding, true>(weight, row, rows, column + c, count, to, out.row_stride);
            continue;
          }
        decode_rows<coding, false>(weight, row, rows, column + c, count, to, out.row_stride);
      }
    });
  };
  if (exactly && out.dtype == Dtype::bf16) return run(ExactBF16{});
  with_type(out.dtype, run);
}

void quantize_row(Row row, Element element, bool ceil, std::uint8_t* codes, std::uint8_t* scales) {
  with_type(row.dtype, [&](auto type) {
    auto convert = [&](i64 c, i64 count) __attribute__((always_inline)) {
      Vec block[kBlockVectors];
      const Ints b = element.scale_byte(load_block(static_cast<decltype(type)*>(row.data) + c, count, block), ceil);
      *scales++ = b[0];
      HMC_UNROLL
      for (int v = 0; v < kBlockVectors; ++v)
        store_bytes(codes + c + v * kLanes, element.encode(block[v], b), count - v * kLanes);
    };
    i64 c = 0;
    for (; c + kScaleBlock <= row.size; c += kScaleBlock) convert(c, kScaleBlock);
    if (c < row.size) convert(c, row.size - c);
  });
}

void round_rowwise(GatheredRows from, i64 rows, i64 columns, const View& out) {
  with_types(from.view, out, [&](auto type, auto* to) {
    for (i64 r = 0; r < rows; ++r, to += out.row_stride) {
      const auto* row = from.row<decltype(type)>(r);
      auto convert = [&](i64 c, i64 count) __attribute__((always_inline)) {
        Vec block[kBlockVectors];
        const Rounder round(load_block(row + c, count, block));
        HMC_UNROLL
        for (Vec& values : block) values = round(values);
        store_block(to + c, block);
      };
      i64 c = 0;
      for (; c + kScaleBlock <= columns; c += kScaleBlock) convert(c, kScaleBlock);
      if (c < columns) convert(c, columns - c);
    }
  });
}

void round_columnwise(GatheredRows from, i64 rows, i64 columns, const View& out) {
  with_types(from.view, out, [&](auto type, auto* to) {
    const decltype(type)* starts[kScaleBlock];
    for (i64 r = 0; r < rows; ++r) starts[r] = from.row<decltype(type)>(r);
    const i64 stride = out.row_stride;
    auto convert = [&](i64 c, i64 count) __attribute__((always_inline)) {
      // A copy, because rows that lie a power of two apart evict each other before the second pass.
      Vec blocks[kScaleBlock][kBlockVectors];
      Ints largest[kBlockVectors] = {};
      for (i64 r = 0; r < rows; ++r) {
        HMC_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) {
          blocks[r][v] = load(starts[r] + c + v * kLanes, count - v * kLanes);
          largest[v] = larger(largest[v], magnitude(blocks[r][v]));
        }
      }
      Rounder round[kBlockVectors];
      HMC_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) round[v] = Rounder(largest[v]);
      for (i64 r = 0; r < rows; ++r) {
        Vec block[kBlockVectors];
        HMC_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) block[v] = round[v](blocks[r][v]);
        store_block(to + r * stride + c, block);
      }
    };
    i64 c = 0;
    for (; c + kScaleBlock <= columns; c += kScaleBlock) convert(c, kScaleBlock);
    if (c < columns) convert(c, columns - c);
  });
}

}  // namespace hmc
