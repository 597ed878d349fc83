// The arithmetic of narrow formats: E8M0 scales, and E4M3, E5M2, E2M1 and integer codes.
#pragma once

#include "core/simd.h"

namespace hmc {

// Values that share an MXFP8 scale, and the vectors that hold them.
constexpr i64 kScaleBlock = 32;
constexpr int kBlockVectors = kScaleBlock / kLanes;

// 2^(b - 127). Byte 0 is a subnormal and byte 255 is NaN: both take the top fraction bit.
HMC_INLINE Vec scale_value(Ints b) { return (Vec)(((b + 1) & 0xfe) == 0 ? b << 23 | 0x400000 : b << 23); }

// Magnitudes compare as integers, which also puts NaN above infinity.
HMC_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
HMC_INLINE Ints magnitude(Vec x) { return (Ints)abs(x); }

// The largest lane, in every lane.
template <int Size = kLanes / 2>
HMC_INLINE Ints spread_largest(Ints x) {
  if constexpr (Size == 0)
    return x;
  else
    return spread_largest<Size / 2>(larger(x, (Ints)shuffle<SwapBlocks<Size>>((Vec)x, (Vec)x)));
}

// Reads one block, of which `count` values exist, and returns its largest magnitude in every lane.
template <class T>
HMC_INLINE Ints load_block(const T* from, i64 count, Vec (&block)[kBlockVectors]) {
  Ints largest{};
  HMC_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    block[v] = load(from + v * kLanes, count - v * kLanes);
    largest = v ? larger(largest, magnitude(block[v])) : magnitude(block[v]);
  }
  return spread_largest(largest);
}

// An 8-bit float.
struct Element {
  int fraction_bits, bias, top_exponent;
  float largest;

  // Both formats end at 1.75 times a power of two, so a fraction above 0.75 carries into the ceil scale.
  HMC_INLINE Ints scale_byte(Ints amax, bool ceil) const {
    const Ints b = (Ints)(((Bits)amax + (ceil ? 0x1fffffu : 0u)) >> 23) - top_exponent;
    return amax >= 0x7f800000 ? Ints{} + 255 : larger(b, Ints{});
  }
  static HMC_INLINE Vec inverse_scale(Ints b) { return (Vec)((Bits)(254 - b) << 23); }

  HMC_INLINE Bits encode(Vec x, Ints b) const {
    const int dropped = 23 - fraction_bits;
    const Vec size = at_most(abs(x * inverse_scale(b)), largest);
    const Bits bits = (Bits)size;
    // Floats just above `anchor` are as far apart as the subnormal codes, so the addition does the rounding.
    const Bits anchor = Bits{} + (std::uint32_t(128 - bias + dropped) << 23);
    const Bits subnormal = (Bits)(size + (Vec)anchor) - anchor;
    const std::uint32_t rebias = std::uint32_t(127 - bias) << 23;
    const Bits normal = (bits - rebias + ((1u << (dropped - 1)) - 1) + ((bits >> dropped) & 1u)) >> dropped;
    const Bits code = ((Ints)bits < std::int32_t(rebias + (1u << 23)) ? subnormal : normal) | ((Bits)x >> 24 & 0x80u);
    return b == 255 ? Bits{} + 0x7fu : code;
  }
};
constexpr Element kE4M3{3, 7, 8, 448.0f}, kE5M2{2, 15, 15, 57344.0f};

// Takes a block's values to E4M3 under its ceil scale and back, without making the codes.
class Rounder {
 public:
  Rounder() = default;
  HMC_INLINE explicit Rounder(Ints amax) {
    // Any scale keeps zeros, and their own is a subnormal, which some processors multiply slowly.
    const Ints b = amax == 0 ? Ints{} + 127 : kE4M3.scale_byte(amax, true);
    scale_ = scale_value(b), inverse_ = Element::inverse_scale(b);
  }
  HMC_INLINE Vec operator()(Vec x) const {
    constexpr std::int32_t kLeastNormal = (128 - kE4M3.bias) << 23,
                           kToAnchor = (23 - kE4M3.fraction_bits) << 23 | 1 << 22;
    const Vec scaled = x * inverse_;
    // Floats around the anchor are as far apart as the codes around `scaled`.
    const Vec anchor = (Vec)((Bits)larger((Ints)scaled & 0x7f800000, Ints{} + kLeastNormal) + kToAnchor);
    return ((scaled + anchor) - anchor) * scale_;
  }

 private:
  Vec scale_, inverse_;
};

// Two vectors' worth of 16-bit lanes.
typedef std::uint16_t HalfPairs __attribute__((vector_size(4 * kLanes)));

HMC_INLINE HalfPairs load_signed_bytes(const std::uint8_t* from) {
#if defined(__AVX512F__)
  return (HalfPairs)_mm512_cvtepi8_epi16(read_raw<__m256i>(from, 2 * kLanes));
#elif defined(__AVX2__)
  return (HalfPairs)_mm256_cvtepi8_epi16(read_raw<__m128i>(from, 2 * kLanes));
#else
  typedef std::int8_t Signed __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(read_raw<Signed>(from, 2 * kLanes), HalfPairs);
#endif
}

template <int Half>
HMC_INLINE Halves half_of(HalfPairs both) {
#if defined(__AVX512F__)
  return (Halves)(Half ? _mm512_extracti64x4_epi64((__m512i)both, 1) : _mm512_castsi512_si256((__m512i)both));
#elif defined(__AVX2__)
  return (Halves)(Half ? _mm256_extracti128_si256((__m256i)both, 1) : _mm256_castsi256_si128((__m256i)both));
#else
  return read_raw<Halves>(reinterpret_cast<const Halves*>(&both) + Half, sizeof(Halves));
#endif
}

// A nibble in the low four bits of each lane, from `count` bytes that remain. Higher bits may hold anything.
HMC_INLINE Ints load_nibbles(const std::uint8_t* from, i64 count) {
#if defined(__AVX512F__)
  const Bits words =
      (Bits)_mm512_permutexvar_epi32((__m512i)(lane_numbers() >> 3), _mm512_set1_epi64(read_raw<i64>(from, count)));
#else
  const Bits words = Bits{} + read_raw<std::conditional_t<kLanes == 8, std::uint32_t, std::uint16_t>>(from, count);
#endif
  return (Ints)(words >> (Bits)((lane_numbers() & 7) * 4));
}

// The E2M1 code in the low four bits of each lane.
HMC_INLINE Vec decode_nibbles(Ints codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes, Vec{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6});
#else
#if defined(__AVX2__)
  const Bits size = (Bits)_mm256_permutevar8x32_ps(Vec{0, .5, 1, 1.5, 2, 3, 4, 6}, (__m256i)codes);
#else
  const Ints low = codes & 7;
  const Bits size = (Bits)(low == 0 ? low : ((low == 1 ? Ints{} : low) << 22) + 0x3f000000);
#endif
  return (Vec)(size | ((Bits)codes & 8u) << 28);
#endif
}

constexpr bool is_fp8(Coding coding) { return coding == Coding::e4m3 || coding == Coding::e5m2; }
constexpr bool is_integer(Coding coding) { return coding == Coding::uint4 || coding == Coding::uint8; }
constexpr int bits_of(Coding coding) { return coding == Coding::e2m1 || coding == Coding::uint4 ? 4 : 8; }

// `decode_block` gives the codes' values divided by this.
template <Coding C>
constexpr float kCodeUnit = C == Coding::e4m3 ? 256 : 1;
template <Coding C>
constexpr i64 kBlockBytes = kScaleBlock * bits_of(C) / 8;

// One whole block. The 8-bit floats pass through fp16, whose subnormals are theirs.
template <Coding C>
HMC_INLINE void decode_block(const std::uint8_t* from, Vec (&block)[kBlockVectors]) {
  HMC_UNROLL
  for (int v = 0; v < kBlockVectors; v += 2) {
    if constexpr (bits_of(C) == 4) {
      for (int i = v; i < v + 2; ++i) {
        const Ints codes = load_nibbles(from + i * kLanes / 2, kLanes / 2);
        block[i] = C == Coding::e2m1 ? decode_nibbles(codes) : to_floats(codes & 15);
      }
    } else if constexpr (C == Coding::uint8) {
      block[v] = to_floats(load_flags(from + v * kLanes, kLanes));
      block[v + 1] = to_floats(load_flags(from + (v + 1) * kLanes, kLanes));
    } else {
      HalfPairs h = load_signed_bytes(from + v * kLanes) << (C == Coding::e5m2 ? 8 : 7);
      // Bit 14 is a copy of the sign. This clears it, but sets it in NaN, the only code whose increment carries.
      if constexpr (C == Coding::e4m3) h ^= (h + 0x80) & 0x4000;
      block[v] = Codec<F16>::decode(half_of<0>(h)), block[v + 1] = Codec<F16>::decode(half_of<1>(h));
    }
  }
}

// Calls `body` with the coding as a constant.
template <class Body>
HMC_INLINE void with_coding(Coding coding, Body&& body) {
  if (coding == Coding::e2m1) return body(std::integral_constant<Coding, Coding::e2m1>{});
  if (coding == Coding::uint4) return body(std::integral_constant<Coding, Coding::uint4>{});
  if (coding == Coding::uint8) return body(std::integral_constant<Coding, Coding::uint8>{});
  if (coding == Coding::e5m2) return body(std::integral_constant<Coding, Coding::e5m2>{});
  body(std::integral_constant<Coding, Coding::e4m3>{});
}

}  // namespace hmc
