// Cross-entropy of a block of logits, which it overwrites with their gradient.
#include <cmath>

#include "core/entry.h"
#include "core/math.h"
#include "core/tasks.h"
#include "core/view.h"

namespace hmc {
namespace {

void cross_entropy_row(const CrossEntropyArgs& args, i64 r) {
  const Row logits(args.logits, r, args.columns);
  const float scale = args.scale, cap = args.cap, smoothing = args.label_smoothing;
  profile::count(0, (args.weights ? 2 : 1) * args.columns * size_of(args.logits.dtype));
  const i64 label = args.labels[r];
  auto score = [&](i64 c) __attribute__((always_inline)) {
    const Vec scaled = logits.get(c) * scale, value = cap ? cap * tanh(scaled / cap) : scaled;
    return c + kLanes <= args.columns ? value : lane_numbers() < int(args.columns - c) ? value : splat(-INFINITY);
  };
  if (args.losses) {
    Vec largest = splat(-INFINITY);
    for (i64 c = 0; c < args.columns; c += kLanes) {
      const Vec value = score(c);
      largest = value > largest ? value : largest;
    }
    const float top = maximum(largest);
    double mass = 0, total = 0;
    for (i64 start = 0; start < args.columns; start += 64 * kLanes) {
      Vec part{}, scores{};
      for (i64 c = start; c < std::min(args.columns, start + 64 * kLanes); c += kLanes) {
        const Vec value = score(c) - top;
        part += exp_normal(value);
        if (smoothing) scores += lane_numbers() < int(args.columns - c) ? value : Vec{};
      }
      mass += sum(part);
      total += sum(scores);
    }
    args.log_sums[r] = top + std::log(mass);
    args.losses[r] = (1 - smoothing) * (top - score(label)[0]) - smoothing * total / args.columns + std::log(mass);
  }
  if (!args.weights) return;
  const float log_sum = args.log_sums[r], weight = args.weights[r] * scale, even = smoothing / args.vocabulary;
  for (i64 c = 0; c < args.columns; c += kLanes) {
    const Vec value = score(c);
    Vec grad = exp_normal(value - log_sum) - even;
    if (c <= label && label < c + kLanes) grad[label - c] -= 1 - smoothing;
    logits.set(c, weight * (cap ? grad * (1 - value * value / (cap * cap)) : grad));
  }
}

void cross_entropy(const CrossEntropyArgs& args, int threads) {
  parallel_for(args.rows, workers_for(args.rows * args.columns, threads),
               [&](i64 r, int) { cross_entropy_row(args, r); });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_cross_entropy, CrossEntropyArgs) { return hmc::enter(args, size, threads, hmc::cross_entropy); }
