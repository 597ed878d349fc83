// One vector of floats, as wide as the build's instruction set, and its conversions to and from storage.
// Instruction-set conditionals belong here and elsewhere in core/; the operators have none.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "api.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define HMC_INLINE inline __attribute__((always_inline))
#define HMC_UNROLL _Pragma("GCC unroll 16")

namespace hmc {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

enum class BF16 : std::uint16_t {};
enum class F16 : std::uint16_t {};

constexpr i64 kCacheLine = 64;

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

HMC_INLINE Vec splat(float x) { return x - Vec{}; }
// These two keep a NaN in `x`, as torch's clamp does.
HMC_INLINE Vec at_most(Vec x, float bound) { return x > bound ? splat(bound) : x; }
HMC_INLINE Vec at_least(Vec x, float bound) { return x < bound ? splat(bound) : x; }
HMC_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, int... I>
HMC_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::at(I)...});
#endif
}
template <class Pick>
HMC_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Parity>
struct Unzip {
  static constexpr int at(int i) { return 2 * i + Parity; }
};
template <int Half>
struct Zip {
  static constexpr int at(int i) { return (i % 2) * kLanes + Half * kLanes / 2 + i / 2; }
};
template <int Size>
struct SwapBlocks {
  static constexpr int at(int i) { return i ^ Size; }
};
template <int Size, int Half>
struct Butterfly {
  static constexpr int at(int i) { return (i & Size ? kLanes + i - Size : i) + Half * Size; }
};

template <int Size = kLanes / 2>
HMC_INLINE float sum(Vec x) {
  if constexpr (Size == 0)
    return x[0];
  else
    return sum<Size / 2>(x + shuffle<SwapBlocks<Size>>(x, x));
}

template <int Size = kLanes / 2>
HMC_INLINE float maximum(Vec x) {
  if constexpr (Size == 0) {
    return x[0];
  } else {
    const Vec other = shuffle<SwapBlocks<Size>>(x, x);
    return maximum<Size / 2>(other > x ? other : x);
  }
}

HMC_INLINE Ints lane_numbers() {
  Ints numbers{};
  HMC_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <int Size = kLanes / 2>
HMC_INLINE void transpose(Vec (&rows)[kLanes]) {
  HMC_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    const Vec a = rows[i], b = rows[i | Size];
    rows[i] = shuffle<Butterfly<Size, 0>>(a, b);
    rows[i | Size] = shuffle<Butterfly<Size, 1>>(a, b);
  }
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}

// Lane i is the sum of vector i. They are overwritten.
template <int Size = kLanes / 2>
HMC_INLINE Vec sums(Vec (&vectors)[kLanes]) {
  HMC_UNROLL
  for (int i = 0; i < Size; ++i) {
    const Vec a = vectors[i], b = vectors[i + Size];
    vectors[i] = shuffle<Butterfly<Size, 0>>(a, b) + shuffle<Butterfly<Size, 1>>(a, b);
  }
  if constexpr (Size > 1) return sums<Size / 2>(vectors);
  return vectors[0];
}

HMC_INLINE Vec sqrt(Vec x) {
  HMC_UNROLL
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// To the nearest, and ties to even.
HMC_INLINE Ints round_to_int(Vec x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtps_epi32(x);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(x);
#else
  asm("" : "+m"(x));  // or a product would fuse with the sum, and be rounded once
  return (Ints)(x + 0x1.8p23f) - (Ints)splat(0x1.8p23f);
#endif
}
// Keeps the compiler from reordering sums of integers, after which their terms would not fit the registers.
template <class V>
HMC_INLINE void keep_in_register([[maybe_unused]] V& x) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(x));
#endif
}
HMC_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

HMC_INLINE Bits widen(Halves h) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Bits);
#endif
}

// Every lane must be below 2^16.
HMC_INLINE Halves narrow(Bits b) {
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtepi32_epi16((__m512i)b);
#elif defined(__AVX2__)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)b), _mm256_extracti128_si256((__m256i)b, 1));
#else
  return __builtin_convertvector(b, Halves);
#endif
}

// How kLanes values of a storage type become floats, and back, rounding to nearest even.
template <class T>
struct Codec;

template <>
struct Codec<float> {
  using Raw = Vec;
  static HMC_INLINE Vec decode(Vec x) { return x; }
  static HMC_INLINE Vec encode(Vec x) { return x; }
};

// Unlike the processor's conversion, this keeps subnormals.
HMC_INLINE Halves to_bf16_exactly(Vec x) {
  const Bits b = (Bits)x, rounded = (b + 0x7fffu + ((b >> 16) & 1u)) >> 16;
  return narrow(x == x ? rounded : Bits{} + 0x7fc0u);
}

template <>
struct Codec<BF16> {
  using Raw = Halves;
  static HMC_INLINE Vec decode(Halves h) { return (Vec)(widen(h) << 16); }
  static HMC_INLINE Halves encode(Vec x) {
#if defined(__AVX512BF16__)
    return (Halves)_mm512_cvtneps_pbh(x);
#else
    return to_bf16_exactly(x);
#endif
  }
};

template <>
struct Codec<F16> {
  using Raw = Halves;
#if defined(__AVX512F__)
  static HMC_INLINE Vec decode(Halves h) { return _mm512_cvtph_ps((__m256i)h); }
  static HMC_INLINE Halves encode(Vec x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
  static HMC_INLINE Vec decode(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
  static HMC_INLINE Halves encode(Vec x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
  static HMC_INLINE Vec decode(Halves h) {
    const Bits b = widen(h), size = b & 0x7fffu;
    const Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
    const Bits normal = (size << 13) + kRebias;
    const Bits value = size < 0x400u ? subnormal : size < 0x7c00u ? normal : normal + kRebias;
    return (Vec)(value | (b & 0x8000u) << 16);
  }
  static HMC_INLINE Halves encode(Vec x) {
    const Vec size = abs(x);
    const Bits b = (Bits)size;
    // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);
    const Bits normal = (b - kRebias + 0xfffu + ((b >> 13) & 1u)) >> 13;
    const Bits beyond = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
    const Bits value = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : beyond;
    return narrow(value | (((Bits)x >> 16) & 0x8000u));
  }
#endif
};

// Reads `bytes` bytes, or a whole Raw if that is less; the rest is zero.
template <class Raw>
HMC_INLINE Raw read_raw(const void* from, i64 bytes) {
  Raw raw;
  if (__builtin_expect(bytes >= i64(sizeof raw), 1)) {
    std::memcpy(&raw, from, sizeof raw);
    return raw;
  }
  Raw tail{};
  if (bytes > 0) std::memcpy(&tail, from, bytes);
  return tail;
}

// `count` is how many values remain at the pointer. Lanes beyond it load as zero and are not stored.
template <class T>
HMC_INLINE Vec load(const T* from, i64 count = kLanes) {
  return Codec<T>::decode(read_raw<typename Codec<T>::Raw>(from, count * i64(sizeof(T))));
}

template <class T>
HMC_INLINE void store(T* to, Vec x, i64 count = kLanes) {
  const auto raw = Codec<T>::encode(x);
  if (__builtin_expect(count >= kLanes, 1)) {
    std::memcpy(to, &raw, sizeof raw);
  } else if (count > 0) {
    const auto tail = raw;  // a copy, so that the common path stays in registers
    std::memcpy(to, &tail, count * sizeof(T));
  }
}

// One byte to a lane.
HMC_INLINE Ints load_flags(const std::uint8_t* from, i64 count) {
#if defined(__AVX512F__)
#if !defined(HMC_SANITIZE)  // which does not check masked loads
  if (count < kLanes)
    return (Ints)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1u << std::max<i64>(count, 0)) - 1, from));
#endif
  return (Ints)_mm512_cvtepu8_epi32(read_raw<__m128i>(from, count));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_raw<i64>(from, count)));
#else
  return __builtin_convertvector(read_raw<Bytes>(from, count), Ints);
#endif
}

// Every lane must be below 2^8.
HMC_INLINE void store_bytes(std::uint8_t* to, Bits b, i64 count) {
#if defined(__AVX512F__)
  const auto raw = _mm512_cvtepi32_epi8((__m512i)b);
#elif defined(__AVX2__)
  const i64 raw = _mm_cvtsi128_si64(_mm_packus_epi16((__m128i)narrow(b), __m128i{}));
#else
  const auto raw = __builtin_convertvector(b, Bytes);
#endif
  if (__builtin_expect(count >= kLanes, 1)) {
    std::memcpy(to, &raw, kLanes);
  } else if (count > 0) {
    const auto tail = raw;
    std::memcpy(to, &tail, count);
  }
}

// Calls `body` with a value of the storage type that `dtype` names.
template <class Body>
HMC_INLINE auto with_type(Dtype dtype, Body&& body) {
  if (dtype == Dtype::bf16) return body(BF16{});
  if (dtype == Dtype::f16) return body(F16{});
  return body(float{});
}

HMC_INLINE Vec round_to(Dtype dtype, Vec x) {
#if defined(__AVX512BF16__)
  if (dtype == Dtype::bf16) return Codec<BF16>::decode(Codec<BF16>::encode(x));
#else
  const Bits b = (Bits)x;
  if (dtype == Dtype::bf16) return x == x ? (Vec)((b + 0x7fffu + ((b >> 16) & 1u)) & 0xffff0000u) : x;
#endif
  if (dtype == Dtype::f16) return Codec<F16>::decode(Codec<F16>::encode(x));
  return x;
}

}  // namespace hmc
