#include "core/scales.h"

namespace hmc {
namespace {

constexpr i64 kBytesAhead = 1024;

template <ScaleType Type>
HMC_INLINE Vec load_scales(const std::uint8_t* from, i64 count) {
  if constexpr (Type == ScaleType::float32) return load(reinterpret_cast<const float*>(from), count);
  if constexpr (Type == ScaleType::bfloat16) return load(reinterpret_cast<const BF16*>(from), count);
  if constexpr (Type == ScaleType::float16) return load(reinterpret_cast<const F16*>(from), count);
  const Ints bytes = load_flags(from, count);
  if constexpr (Type == ScaleType::e8m0) return scale_value(bytes);
  const Ints size = bytes & 0x7f, half = (size == 0x7f ? Ints{} + 0x7e00 : size << 7) | (bytes & 0x80) << 8;
  return Codec<F16>::decode(narrow((Bits)half)) * kCodeUnit<Coding::e4m3>;
}

template <ScaleType Type>
Vec gather_scales(const std::uint8_t* from, i64 stride, i64 count) {
  std::uint8_t together[kLanes * size_of(Type)] = {};
  for (i64 i = 0; i < std::min<i64>(count, kLanes); ++i)
    std::memcpy(together + i * size_of(Type), from + i * stride * size_of(Type), size_of(Type));
  return load_scales<Type>(together, kLanes);
}

// From number `first` on, in a row after whose start `count` bytes may be read.
HMC_INLINE Vec load_zero_points(const std::uint8_t* row, i64 first, i64 count, Coding coding) {
  __builtin_prefetch(row + kBytesAhead / 4);
  if (coding == Coding::uint8) return to_floats(load_flags(row + first, count - first));
  row += first / 2, count -= first / 2;
  if (first % 2 == 0) return to_floats(load_nibbles(row, count) & 15);
  struct Shifted {
    static constexpr int at(int i) { return i + 1 < kLanes ? i + 1 : 2 * kLanes - 2; }
  };
  return to_floats((Ints)shuffle<Shifted>((Vec)load_nibbles(row, count), (Vec)load_nibbles(row + 1, count - 1)) & 15);
}

}  // namespace

// Scales that fill whole vectors and follow each other from row to row, as most do, are one long run.
template <ScaleType Type>
bool RowScales::read_run(i64 rows) {
  const Quantization& q = quantization_;
  const auto* zeros = static_cast<const std::uint8_t*>(q.zero_points.data);
  const bool is_run =
      repeats_ == 1 && q.column_stride == 1 && q.row_stride == count_ && count_ == pitch_ && first_ == 0;
  if (!is_run || q.block_rows > 1 || (zeros && (q.coding != Coding::uint4 || 2 * q.zero_points.row_stride != count_)))
    return false;
  const i64 count = rows * count_, width = count_;
  const auto* from = static_cast<const std::uint8_t*>(q.scales) + row_ * count_ * size_of(Type);
  float *const to = floats_, *const zeros_to = floats_ + half_;
  for (i64 i = 0; i < count; i += kLanes) {
    __builtin_prefetch(from + (i + 2 * count) * size_of(Type));
    store(to + i, load_scales<Type>(from + i * size_of(Type), kLanes));
  }
  for (i64 r = 0; q.global_scales.data && r < rows; ++r) {
    const float global = global_scale(row_ + r);
    for (i64 i = r * width; i < (r + 1) * width; i += kLanes)
      store(to + i, q.divides ? load(to + i) / global : load(to + i) * global);
  }
  if (zeros) {
    zeros += row_ * width / 2;
    for (i64 i = 0; i < count / 2; i += kCacheLine) __builtin_prefetch(zeros + count + i);
    for (i64 i = 0; i < count / 2; i += kLanes / 2)
      store(zeros_to + 2 * i, to_floats(load_nibbles(zeros + i, kLanes / 2) & 15));
  } else if (is_integer(q.coding) && !at_) {  // no later batch is longer than the first
    for (i64 i = 0; i < count; i += kLanes) store(zeros_to + i, splat(1 << (bits_of(q.coding) - 1)));
  }
  return true;
}

// A vector may reach into the rows that follow, because a partial load is slow. Those lanes are dropped.
template <ScaleType Type>
void RowScales::read_rows(i64 rows) {
  if (read_run<Type>(rows)) return;
  const Quantization q = quantization_;
  const i64 first = first_ / repeats_, blocks = ceil_div(first_ + count_, repeats_) - first;
  const i64 count = count_, repeats = repeats_, skipped = first_ % repeats_, half = half_;
  const i64 first_row = row_ / q.block_rows, rows_after = (end_ - 1) / q.block_rows - first_row;
  const i64 zero_bytes = ceil_div((first + blocks) * bits_of(q.coding), 8);
  const auto* from =
      static_cast<const std::uint8_t*>(q.scales) + (first_row * q.row_stride + first * q.column_stride) * size_of(Type);
  float* to = floats_;
  for (i64 r = 0; r < rows; ++r, from += q.row_stride * size_of(Type), to += pitch_) {
    for (i64 i = 0; i < blocks; i += kLanes) {
      const std::uint8_t* at = from + i * q.column_stride * size_of(Type);
      __builtin_prefetch(at + kBytesAhead);
      Vec scales = q.column_stride == 1 || blocks == 1
                       ? load_scales<Type>(at, (rows_after - r) * q.row_stride + blocks - i)
                       : gather_scales<Type>(at, q.column_stride, blocks - i);
      if (q.global_scales.data) {
        const float global = global_scale(row_ + r);
        scales = q.divides ? scales / global : scales * global;
      }
      Vec zeros = splat(1 << (bits_of(q.coding) - 1));
      if (const auto* all = static_cast<const std::uint8_t*>(q.zero_points.data))
        zeros = load_zero_points(all + (row_ + r) * q.zero_points.row_stride, first + i,
                                 (rows_after - r) * q.zero_points.row_stride + zero_bytes, q.coding);
      if (repeats == 1) {
        store(to + i, scales), store(to + half + i, zeros);
        continue;
      }
      for (i64 b = i; b < std::min(i + kLanes, blocks); ++b)
        for (i64 j = std::max<i64>(0, b * repeats - skipped); j < std::min(count, (b + 1) * repeats - skipped);
             j += kLanes)
          store(to + j, splat(scales[b - i])), store(to + half + j, splat(zeros[b - i]));
    }
    if (count % kLanes) store(to + count, Vec{}), store(to + half + count, Vec{});
  }
}

void RowScales::read() {
  const i64 height = quantization_.block_rows;
  rows_left_ = std::min(end_ - row_, height == 1 ? (half_ - kScaleBlock) / pitch_ : height - row_ % height);
  const i64 rows = height == 1 ? rows_left_ : 1;
  switch (quantization_.scale_type) {
    case ScaleType::e8m0: read_rows<ScaleType::e8m0>(rows); break;
    case ScaleType::float32: read_rows<ScaleType::float32>(rows); break;
    case ScaleType::bfloat16: read_rows<ScaleType::bfloat16>(rows); break;
    case ScaleType::float16: read_rows<ScaleType::float16>(rows); break;
    case ScaleType::e4m3: read_rows<ScaleType::e4m3>(rows);
  }
  row_ += rows_left_, at_ = floats_;
}

}  // namespace hmc
