// Vector transcendentals, good to a few units in the last place of a float. NaN passes through.
#pragma once

#include "core/simd.h"

namespace hmc {

// While it lives, this thread takes subnormals for zero. Long products of decays reach them, and some x86 processors
// take a hundred times as long over one.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(before_ | 0x8040u); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(before_); }

 private:
  const unsigned before_ = __builtin_ia32_stmxcsr();
#endif
};

// e^x * 2^Shift, where that is a normal float.
template <unsigned Shift>
HMC_INLINE Vec shifted_exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127 + Shift;  // adding it leaves the result's exponent in the low bits
  const Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec r = x - n * 0.693145752f - n * 1.42860682e-6f;  // ln 2 in two parts
  Vec series = splat(1.0f / 5040);
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + c;
  return series * (Vec)((Bits)shifted << 23);
}

// e^x for x <= 0, through the subnormals down to zero.
HMC_INLINE Vec exp_nonpositive(Vec x) { return shifted_exp<32>(at_least(x, -105.0f)) * 0x1p-32f; }

// e^x for x up to 88, with zero in place of the smallest results: arithmetic on subnormals can be very slow.
HMC_INLINE Vec exp_normal(Vec x) { return x < -69.0f ? Vec{} : shifted_exp<0>(x); }

HMC_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_nonpositive(-abs(x));
  return (x < 0 ? e : splat(1)) / (1 + e);
}

HMC_INLINE Vec tanh(Vec x) {
  const Vec e = exp_nonpositive(-2 * abs(x)), far = (1 - e) / (1 + e), square = x * x;
  Vec near = splat(62.0f / 2835);  // Taylor's series, where 1 - e would cancel
  for (float c : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) near = near * square + c;
  return square < 0.0625f ? x * near : x < 0 ? -far : far;
}

// log(1 + e^x) = max(x, 0) + 2 atanh(t), with t = e / (2 + e) at most 1/3 for e = e^-|x|.
HMC_INLINE Vec softplus(Vec x) {
  const Vec e = exp_nonpositive(-abs(x)), twice_t = e / (1 + 0.5f * e), square = 0.25f * twice_t * twice_t;
  Vec series = splat(1.0f / 15);
  for (float c : {1.0f / 13, 1.0f / 11, 1.0f / 9, 1.0f / 7, 1.0f / 5, 1.0f / 3, 1.0f}) series = series * square + c;
  return at_least(x, 0) + twice_t * series;
}

}  // namespace hmc
