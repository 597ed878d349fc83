// Access to operands whose dtype is known only at run time.
#pragma once

#include "core/simd.h"

namespace hmc {

constexpr i64 size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

// The same view, starting at another element. An absent operand stays absent.
inline View offset(View view, i64 batch, i64 row, i64 column) {
  const i64 elements = batch * view.batch_stride + row * view.row_stride + column * view.column_stride;
  if (view.data) view.data = static_cast<char*>(view.data) + elements * size_of(view.dtype);
  return view;
}

// One head's [position, width] matrix. `head` counts through the batch, which has `count` heads in each entry.
inline View head_of(const Heads& heads, i64 head, i64 count) {
  View view = offset(heads.view, head % count, 0, 0);
  view.data = static_cast<char*>(view.data) + head / count * heads.entry_stride * size_of(view.dtype);
  return view;
}

inline View transposed(View view) {
  std::swap(view.row_stride, view.column_stride);
  return view;
}

// Row r is row `order[r]` of `view`, or row r itself where `order` is null.
struct GatheredRows {
  View view;
  const i64* order;

  template <class T>
  const T* row(i64 r) const {
    return static_cast<const T*>(view.data) + (order ? order[r] : r) * view.row_stride;
  }
  // The same rows, from another corner on.
  GatheredRows from(i64 r, i64 column) const {
    return {offset(view, 0, order ? 0 : r, column), order ? order + r : nullptr};
  }
};

// The first row of a group. That of group `count` is the end of the last.
inline i64 start_of(const Groups& groups, i64 group, i64 rows) {
  return group == 0 ? 0 : groups.ends ? groups.ends[group - 1] : rows;
}
inline i64 count_of(const Groups& groups) { return groups.ends ? groups.count : 1; }

// `size` contiguous values. The dtype is tested for each vector, which costs little beside a matmul;
// loops that are hot by themselves use `with_type`.
struct Row {
  void* data;
  Dtype dtype;
  i64 size;

  Row(const View& view, i64 row, i64 size) : data(offset(view, 0, row, 0).data), dtype(view.dtype), size(size) {}
  explicit operator bool() const { return data != nullptr; }

  HMC_INLINE Vec get(i64 i) const {
    if (dtype == Dtype::bf16) return load(static_cast<BF16*>(data) + i, size - i);
    if (dtype == Dtype::f16) return load(static_cast<F16*>(data) + i, size - i);
    return load(static_cast<float*>(data) + i, size - i);
  }
  HMC_INLINE void set(i64 i, Vec x) const {
    if (dtype == Dtype::bf16)
      store(static_cast<BF16*>(data) + i, x, size - i);
    else if (dtype == Dtype::f16)
      store(static_cast<F16*>(data) + i, x, size - i);
    else
      store(static_cast<float*>(data) + i, x, size - i);
  }
  // `floats` holds `size` rounded up to whole vectors.
  void read(float* floats) const {
    for (i64 i = 0; i < size; i += kLanes) store(floats + i, get(i));
  }
  void write(const float* floats) const {
    for (i64 i = 0; i < size; i += kLanes) set(i, load(floats + i));
  }
  void clear() const { std::memset(data, 0, size * size_of(dtype)); }
};

}  // namespace hmc
