#include "core/int8_rows.h"

namespace hmc {
namespace {

// A block's codes as bytes: in order, or its even columns, and a vector further on its odd ones.
#if defined(__AVX2__) && !defined(__AVX512F__)
HMC_INLINE __m256i in_order(const Ints (&codes)[kBlockVectors]) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]),
                                           _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]));
  return _mm256_permutevar8x32_epi32(bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7});
}
HMC_INLINE void store_block(std::uint8_t* to, const Ints (&codes)[kBlockVectors]) {
  store(reinterpret_cast<float*>(to), (Vec)in_order(codes));
}
HMC_INLINE void store_split(std::uint8_t* to, const Ints (&codes)[kBlockVectors]) {
  const __m128i unzip = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
  const __m256i bytes =
      _mm256_permute4x64_epi64(_mm256_shuffle_epi8(in_order(codes), _mm256_set_m128i(unzip, unzip)), 0xd8);
  _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(to + sizeof(Vec)), reinterpret_cast<__m128i*>(to), bytes);
}
#else
HMC_INLINE void store_block(std::uint8_t* to, const Ints (&codes)[kBlockVectors]) {
  HMC_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) store_bytes(to + v * kLanes, (Bits)(codes[v] & 255), kLanes);
}
HMC_INLINE void store_split(std::uint8_t* to, const Ints (&codes)[kBlockVectors]) {
  HMC_UNROLL
  for (int v = 0; v < kBlockVectors; v += 2, to += kLanes) {
    const Vec one = (Vec)(codes[v] & 255), other = (Vec)(codes[v + 1] & 255);
    store_bytes(to, (Bits)shuffle<Unzip<0>>(one, other), kLanes);
    store_bytes(to + sizeof(Vec), (Bits)shuffle<Unzip<1>>(one, other), kLanes);
  }
}
#endif

}  // namespace

// A vector of blocks at a time, so that their largest values and their sums are found side by side.
void Int8Rows::set(i64 r, Row row, const void* next) {
  auto* bytes = reinterpret_cast<std::uint8_t*>(data_ + r * stride_);
  float *scales = data_ + r * stride_ + padded_ / 4, *sums = scales + padded_ / 16;
  const bool splits = splits_, halves = span_ < kScaleBlock;
  for (i64 k = 0; k < padded_; k += kUnit) {
    Vec values[kLanes][kBlockVectors], largest[kLanes], totals[2][kLanes];
    with_type(row.dtype, [&](auto type) {
      const auto* from = static_cast<const decltype(type)*>(row.data);
      for (i64 b = 0, at = k; b < kLanes; ++b) {
        __builtin_prefetch(static_cast<const decltype(type)*>(next) + at);
        Ints most{};
        HMC_UNROLL
        for (int v = 0; v < kBlockVectors; ++v, at += kLanes)
          most = larger(most, magnitude(values[b][v] = load(from + at, row.size - at)));
        largest[b] = (Vec)most;
      }
    });
    transpose(largest);
    Ints amax = (Ints)splat(0x1p-100f);
    HMC_UNROLL
    for (int i = 0; i < kLanes; ++i) amax = larger(amax, (Ints)largest[i]);
    const Vec scale = (Vec)amax / 127.0f, inverse = 127.0f / (Vec)amax;

    for (i64 b = 0; b < kLanes; ++b) {
      Ints codes[kBlockVectors], total[2] = {};
      HMC_UNROLL
      for (int v = 0; v < kBlockVectors; ++v)
        total[2 * v / kBlockVectors] += codes[v] = round_to_int(values[b][v] * inverse[b]);
      totals[0][b] = (Vec)(halves ? total[0] : total[0] + total[1]), totals[1][b] = (Vec)total[1];
      const i64 at = k + b * kScaleBlock;
      if (splits)
        store_split(bytes + at / (8 * kLanes) * (8 * kLanes) + at % (8 * kLanes) / 2, codes);
      else
        store_block(bytes + at, codes);
    }
    auto sum_each = [&](Vec(&parts)[kLanes]) {
      transpose(parts);
      Ints total{};
      HMC_UNROLL
      for (int i = 0; i < kLanes; ++i) total += (Ints)parts[i];
      return to_floats(total) * scale;
    };
    const Vec first = sum_each(totals[0]);
    if (!halves) {
      store(scales + k / 32, scale), store(sums + k / 32, first);
      continue;
    }
    const Vec second = sum_each(totals[1]);
    store(scales + k / 16, shuffle<Zip<0>>(scale, scale)),
        store(scales + k / 16 + kLanes, shuffle<Zip<1>>(scale, scale));
    store(sums + k / 16, shuffle<Zip<0>>(first, second)), store(sums + k / 16 + kLanes, shuffle<Zip<1>>(first, second));
  }
}

}  // namespace hmc
