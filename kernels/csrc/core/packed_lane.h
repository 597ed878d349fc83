// The unit that matrix products multiply: a 32-bit word holding kDepth consecutive values of the
// contracted axis. Words are stored as floats whatever they hold.
#pragma once

#include "core/simd.h"

namespace hmc {

// One float to a word. Narrower types are widened as they are loaded.
struct Widened {
  static constexpr int kDepth = 1;
  using Value = float;
  static constexpr Dtype kDtype = Dtype::f32;
  // kLanes words from one run along the contracted axis.
  template <class T>
  static HMC_INLINE Vec load_run(const T* from, i64 count = kLanes) {
    return load(from, count);
  }
  // One word for each of kLanes columns, from kDepth rows. A null row is zeros.
  template <class T>
  static HMC_INLINE Vec load_columns(const T* const* rows, i64 column, i64 count = kLanes) {
    return load(rows[0] + column, count);
  }
  static HMC_INLINE Vec multiply_add(Vec total, Vec a, Vec b) { return total + a * b; }
};

#if defined(__AVX512BF16__)
// Two bf16 values to a word, for the dot-product instruction. Wider types are rounded as they are loaded.
struct Paired {
  static constexpr int kDepth = 2;
  using Value = BF16;
  static constexpr Dtype kDtype = Dtype::bf16;
  static HMC_INLINE Vec load_run(const BF16* from, i64 count = 2 * kLanes) { return read_raw<Vec>(from, 2 * count); }
  template <class T>
  static HMC_INLINE Vec load_run(const T* from, i64 count = 2 * kLanes) {
    return (Vec)_mm512_cvtne2ps_pbh(load(from + kLanes, count - kLanes), load(from, count));
  }
  template <class T>
  static HMC_INLINE Vec load_columns(const T* const* rows, i64 column, i64 count = kLanes) {
    const Bits low = bits(rows[0] + column, count);
    return (Vec)(rows[1] ? low | bits(rows[1] + column, count) << 16 : low);
  }
  static HMC_INLINE Vec multiply_add(Vec total, Vec a, Vec b) {
    return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b);
  }

 private:
  static HMC_INLINE Bits bits(const BF16* from, i64 count) { return widen(read_raw<Halves>(from, 2 * count)); }
  template <class T>
  static HMC_INLINE Bits bits(const T* from, i64 count) {
    return widen(Codec<BF16>::encode(load(from, count)));
  }
};
#endif

// A word in every lane. It moves bits, because arithmetic could alter a pair that looks like a NaN.
HMC_INLINE Vec broadcast_word(const float* word) {
  std::uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  return (Vec)(Bits{} + bits);
}

// Calls `body` with the fastest kind of word for activations of this dtype.
template <class Body>
void with_packed_lane([[maybe_unused]] Dtype dtype, Body&& body) {
#if defined(__AVX512BF16__)
  if (dtype == Dtype::bf16) return body(Paired{});
#endif
  body(Widened{});
}

}  // namespace hmc
