// Quantizes a weight: for each group, the candidate scale and zero point with the least squared error.
// A lane holds one group, so that no sum crosses lanes.
#include "core/codes.h"
#include "core/entry.h"
#include "core/tasks.h"
#include "core/view.h"

namespace hmc {
namespace {

constexpr i64 kTaskGroups = 1024;

// The nearest number with this many fraction bits, whose exponent is at least that of `least_normal`.
HMC_INLINE Vec round_fraction(Vec x, int fraction_bits, float least_normal) {
  const Ints exponent = larger((Ints)x & 0x7f800000, (Ints)splat(least_normal));
  const Vec anchor = (Vec)(exponent + ((23 - fraction_bits) << 23 | 1 << 22));
  return (x + anchor) - anchor;
}

HMC_INLINE Vec clamp(Vec x, Vec low, Vec high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

HMC_INLINE Vec nearest_scale(Vec x, ScaleType type) {
  if (type == ScaleType::e4m3) return round_fraction(clamp(x, splat(0x1p-9f), splat(kE4M3.largest)), 3, 0x1p-6f);
  if (type == ScaleType::float16) return round_to(Dtype::f16, clamp(x, splat(0x1p-24f), splat(65504)));
  x = at_least(x, 0x1p-126f);
  if (type == ScaleType::e8m0) return (Vec)((Bits)x & 0x7f800000u);  // rounded down
  return type == ScaleType::bfloat16 ? round_to(Dtype::bf16, x) : x;
}

template <Coding C>
struct Grid {
  static constexpr float kTop = (1 << bits_of(C)) - 1;
  Vec scale, zero, inverse, low, high;

  HMC_INLINE Grid(Vec scale, Vec zero) : scale(scale), zero(zero), inverse(1.0f / scale) {
    low = is_integer(C) ? -zero : splat(-6), high = is_integer(C) ? kTop - zero : splat(6);
  }
  // In units of the scale.
  HMC_INLINE Vec nearest(Vec x) const {
    x = clamp(x * inverse, low, high);
    return is_integer(C) ? (x + 0x1.8p23f) - 0x1.8p23f : round_fraction(x, 1, 1);
  }
  HMC_INLINE Bits code(Vec x) const {
    const Vec value = nearest(x), size = abs(value);
    if (is_integer(C)) return (Bits)round_to_int(value + zero);
    return (size < 1 ? (Bits)round_to_int(2 * size) : ((Bits)size >> 22) - 252) | (value < 0 ? Bits{} + 8 : Bits{});
  }
};

template <Coding C>
void search(const ScaleSearchArgs& args, i64 first) {
  const i64 size = args.size, count = std::min<i64>(kLanes, args.groups - first);
  Vec x[kScaleBlock], least{}, most{};
  for (i64 k = 0; k < size; k += kLanes) {
    Vec block[kLanes] = {};
    for (i64 g = 0; g < count; ++g) block[g] = Row(args.x, first + g, size).get(k);
    transpose(block);
    std::copy_n(block, kLanes, x + k);
  }
  for (i64 k = 0; k < size; ++k) least = x[k] < least ? x[k] : least, most = x[k] > most ? x[k] : most;
  constexpr float kTop = Grid<C>::kTop;
  const Vec amax = -least > most ? -least : most;
  const Vec spanning = args.zero_points ? most / kTop - least / kTop : amax / (is_integer(C) ? (kTop - 1) / 2 : 6);

  Vec best_error = splat(__builtin_inff()), best_scale = nearest_scale(spanning, args.scale_type),
      best_zero = splat((kTop + 1) / 2);
  const Vec unit = 1.0f / best_scale;  // so that squares neither overflow nor vanish
  for (i64 i = 0; i < args.candidates; ++i) {
    const Vec scale = nearest_scale(spanning * args.factors[i], args.scale_type);
    // The two zero points around the one that centres the group.
    const Vec below = to_floats(round_to_int((kTop - 1) / 2 - (least / scale + most / scale) / 2));
    for (int above = 0; above <= (args.zero_points != nullptr); ++above) {
      const Grid<C> grid(scale, args.zero_points ? clamp(below + float(above), Vec{}, splat(kTop)) : best_zero);
      Vec errors[4] = {};
      for (i64 k = 0; k < size; k += 4) {
        HMC_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Vec error = x[k + j] * grid.inverse - grid.nearest(x[k + j]);
          errors[j] += error * error;
        }
      }
      const Vec error = ((errors[0] + errors[1]) + (errors[2] + errors[3])) * ((scale * unit) * (scale * unit));
      const Ints better = error < best_error;
      best_error = better ? error : best_error, best_scale = better ? scale : best_scale;
      best_zero = better ? grid.zero : best_zero;
    }
  }

  const Grid<C> grid(best_scale, best_zero);
  constexpr int kPerWord = 32 / bits_of(C);
  for (i64 k = 0; k < size; k += kPerWord) {
    Bits words{};
    for (int j = 0; j < kPerWord; ++j) words |= grid.code(x[k + j]) << j * bits_of(C);
    for (i64 g = 0; g < count; ++g) {
      const std::uint32_t word = words[g];
      std::memcpy(args.codes + ((first + g) * size + k) * bits_of(C) / 8, &word, sizeof word);
    }
  }
  store(args.scales + first, best_scale, count);
  if (args.zero_points) store_bytes(args.zero_points + first, (Bits)round_to_int(best_zero), count);
}

void search_all(const ScaleSearchArgs& args, int threads) {
  parallel_for(ceil_div(args.groups, kTaskGroups), threads, [&](i64 task, int) {
    const i64 end = std::min(args.groups, (task + 1) * kTaskGroups);
    profile::count(0, (end - task * kTaskGroups) * args.size * size_of(args.x.dtype));
    with_coding(args.coding, [&](auto coding) {
      if constexpr (!is_fp8(coding))
        for (i64 first = task * kTaskGroups; first < end; first += kLanes) search<coding>(args, first);
    });
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_scale_search, ScaleSearchArgs) { return hmc::enter(args, size, threads, hmc::search_all); }
