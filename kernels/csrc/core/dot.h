// Products of bytes: each lane sums four codes times four activations, which lie between -127 and 127.
#pragma once

#include "core/scales.h"

namespace hmc {

typedef std::int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef std::int8_t Chars __attribute__((vector_size(4 * kLanes)));

// Unsigned times signed bytes, summed in pairs.
HMC_INLINE Shorts multiply_bytes(Ints a, Ints b) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  const Shorts low = (Shorts)((HalfPairs)b << 8) >> 8;
  return ((Shorts)a & 255) * low + (Shorts)((HalfPairs)a >> 8) * ((Shorts)b >> 8);
#endif
}

HMC_INLINE Ints sum_pairs(Shorts x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
  return ((Ints)((Bits)x << 16) >> 16) + ((Ints)x >> 16);
#endif
}

// Each kind has partial sums in a form of its own. Its codes are the stored ones less kBias.

// For codes of four bits, whose sums over a span fit in 16 bits.
struct ShortDot {
  static constexpr int kBias = 0;
  static HMC_INLINE Ints multiply(Ints codes, Ints x) { return (Ints)multiply_bytes(codes, x); }
  static HMC_INLINE Ints combine(Ints a, Ints b) { return (Ints)((Shorts)a + (Shorts)b); }
  static HMC_INLINE Ints multiply_add(Ints total, Ints codes, Ints x) { return combine(total, multiply(codes, x)); }
  static HMC_INLINE Ints finish(Ints total) { return sum_pairs((Shorts)total); }
};

// For codes of eight bits. A pair of products would saturate, unless the codes hand their signs to the activations.
struct SignedDot {
  static constexpr int kBias = 128;
  static HMC_INLINE Ints multiply(Ints codes, Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return sum_pairs(
        multiply_bytes((Ints)_mm256_abs_epi8((__m256i)codes), (Ints)_mm256_sign_epi8((__m256i)x, (__m256i)codes)));
#else
    typedef std::uint8_t Wrapping __attribute__((vector_size(4 * kLanes)));
    const Wrapping a = (Wrapping)codes, b = (Wrapping)x;
    return sum_pairs(multiply_bytes((Ints)((Chars)a < 0 ? -a : a), (Ints)((Chars)a < 0 ? -b : b)));
#endif
  }
  static HMC_INLINE Ints combine(Ints a, Ints b) { return a + b; }
  static HMC_INLINE Ints multiply_add(Ints total, Ints codes, Ints x) { return total + multiply(codes, x); }
  static HMC_INLINE Ints finish(Ints total) { return total; }
};

#if defined(__AVX512F__)
// Skylake lacks VNNI, so it is asked for at run time.
struct VnniDot {
  static constexpr int kBias = 0;
  static HMC_INLINE Ints multiply(Ints codes, Ints x) { return multiply_add(Ints{}, codes, x); }
  static HMC_INLINE Ints combine(Ints a, Ints b) { return a + b; }
  static HMC_INLINE Ints multiply_add(Ints total, Ints codes, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(x));
    return total;
  }
  static HMC_INLINE Ints finish(Ints total) { return total; }
};
#endif

// E2M1 values are whole numbers of halves, from -12 to 12. This gives those plus 12.
HMC_INLINE Ints e2m1_bytes(Ints nibbles) {
  typedef std::int8_t Table __attribute__((vector_size(16)));
  constexpr Table table{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512F__)
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)nibbles);
#elif defined(__AVX2__)
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)nibbles);
#else
  Chars bytes = (Chars)nibbles;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return (Ints)bytes;
#endif
}

// How the codes of a weight enter integer products. `Span` columns share a scale.
template <Coding C, int Span, class D>
struct IntegerCodes {
  using Dot = D;
  static constexpr Coding kCoding = C;
  // A word of codes gives this many words of bytes: for four bits, its even columns and its odd ones.
  static constexpr int kParts = 8 / bits_of(C), kSpan = Span, kWords = Span / 4 / kParts;

  static HMC_INLINE Ints part(Ints words, int which) {
    if constexpr (C == Coding::uint8) return Dot::kBias ? (Ints)((Bits)words ^ 0x80808080u) : words;
    const Ints nibbles = (Ints)((Bits)words >> 4 * which) & 0x0f0f0f0f;
    return C == Coding::e2m1 ? e2m1_bytes(nibbles) : nibbles;
  }
  // A value is (its byte - zero_point) * scale.
  static HMC_INLINE Vec scale(Vec scales) { return C == Coding::e2m1 ? scales * 0.5f : scales; }
  static HMC_INLINE Vec zero_point(Vec zeros) { return C == Coding::e2m1 ? splat(12) : zeros - float(Dot::kBias); }
};

// 32 products of E2M1 codes would overflow 16 bits.
inline i64 integer_span_of(const Quantization& quantization) {
  return quantization.coding == Coding::e2m1 ? kScaleBlock / 2 : span_of(quantization);
}

// Calls `body` with the IntegerCodes that suit this weight and this processor.
template <class Body>
void with_integer_codes(const Quantization& quantization, Body&& body) {
  auto with_dots = [&](auto four, auto eight) {
    using Four = decltype(four);
    using Eight = decltype(eight);
    const bool whole = integer_span_of(quantization) == kScaleBlock;
    if (quantization.coding == Coding::e2m1) return body(IntegerCodes<Coding::e2m1, 16, Four>{});
    if (quantization.coding == Coding::uint4)
      return whole ? body(IntegerCodes<Coding::uint4, 32, Four>{}) : body(IntegerCodes<Coding::uint4, 16, Four>{});
    whole ? body(IntegerCodes<Coding::uint8, 32, Eight>{}) : body(IntegerCodes<Coding::uint8, 16, Eight>{});
  };
#if defined(__AVX512BF16__)  // which no processor has without VNNI
  with_dots(VnniDot{}, VnniDot{});
#else
#if defined(__AVX512F__)
  if (__builtin_cpu_supports("avx512vnni")) return with_dots(VnniDot{}, VnniDot{});
#endif
  with_dots(ShortDot{}, SignedDot{});
#endif
}

}  // namespace hmc
