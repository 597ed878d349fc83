// The experts' activation, A = f(gate) * h(up), and where gate and up lie in a projected row.
#pragma once

#include <cmath>

#include "core/math.h"
#include "core/view.h"

namespace hmc {

struct GateUp {
  Vec gate, up;
};

class Activation {
 public:
  Activation(const ActivationArgs& args, i64 width)
      : gated(args.function != Function::relu2),
        interleaved(args.interleaved),
        width(width),
        projected_width(gated ? 2 * width : width),
        function_(args.function),
        alpha_(args.alpha),
        up_offset_(args.up_offset),
        limit_(args.limit),
        limit_before_(args.limit_after ? INFINITY : args.limit),
        limit_after_(args.limit_after ? args.limit : INFINITY),
        gate_cap_(args.gate_cap),
        up_cap_(args.up_cap) {}

  const bool gated, interleaved;
  const i64 width, projected_width;

  static HMC_INLINE GateUp unzip(Vec low, Vec high) {
    return {shuffle<Unzip<0>>(low, high), shuffle<Unzip<1>>(low, high)};
  }

  // The inputs of outputs i..i + kLanes in a projected row. Without a gate, `gate` is the only input.
  HMC_INLINE GateUp get(Row row, i64 i) const {
    if (interleaved) return unzip(row.get(2 * i), row.get(2 * i + kLanes));
    const Vec up = gated ? row.get(width + i) : Vec{};
    row.size = width;
    return {row.get(i), up};
  }

  HMC_INLINE void set(Row row, i64 i, GateUp value) const {
    if (interleaved) {
      row.set(2 * i, shuffle<Zip<0>>(value.gate, value.up));
      row.set(2 * i + kLanes, shuffle<Zip<1>>(value.gate, value.up));
      return;
    }
    if (gated) row.set(width + i, value.up);
    row.size = width;
    row.set(i, value.gate);
  }

  struct Result {
    Vec value;
    GateUp slope;  // the value's derivatives; the compiler drops them where they go unused
  };

  HMC_INLINE Result operator()(GateUp in) const {
    if (!gated) {
      const Vec positive = at_least(in.gate, 0);
      return {positive * positive, {2 * positive, Vec{}}};
    }
    // Both gates are cap(g) * sigmoid(inner(g)).
    const Vec g = at_most(in.gate, limit_before_);
    Vec inner = alpha_ * g, inner_slope = splat(alpha_);
    if (function_ == Function::gelu_tanh) {
      constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
      inner = g * (kLinear + kCubic * g * g);
      inner_slope = kLinear + 3 * kCubic * g * g;
    }
    const Vec s = sigmoid(inner);
    const auto [outer, outer_slope] = cap(g, gate_cap_);
    const Vec unlimited = outer * s, gate = at_most(unlimited, limit_after_);
    const auto [capped, up_slope] = cap(at_least(at_most(in.up, limit_), -limit_), up_cap_);
    const Vec up = capped + up_offset_;
    const Vec gate_slope = s * (outer_slope + outer * (1 - s) * inner_slope);
    const auto gate_limited = (in.gate > limit_before_) | (unlimited > limit_after_);
    return {gate * up, {gate_limited ? Vec{} : gate_slope * up, abs(in.up) > limit_ ? Vec{} : gate * up_slope}};
  }

 private:
  struct Capped {
    Vec value, slope;
  };
  static HMC_INLINE Capped cap(Vec x, float bound) {
    if (bound == 0) return {x, splat(1)};
    const Vec t = tanh(x / bound);
    return {bound * t, 1 - t * t};
  }

  Function function_;
  float alpha_, up_offset_, limit_, limit_before_, limit_after_, gate_cap_, up_cap_;
};

}  // namespace hmc
