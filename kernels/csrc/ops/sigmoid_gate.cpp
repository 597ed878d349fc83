// x * sigmoid(gate), in one pass for each direction: the gate of an attention's output, or of a shared expert.
#include "core/entry.h"
#include "core/math.h"
#include "core/scratch.h"
#include "core/tasks.h"

namespace hmc {
namespace {

constexpr i64 kValuesPerTask = 1 << 15;

void run_row(const SigmoidGateArgs& args, i64 r) {
  const Row x(args.x, r, args.width), y(args.y, r, args.width), gate(args.gate, r, args.gate_width);
  const Row grad_x(args.grad_x, r, args.width), grad_gate(args.grad_gate, r, args.gate_width);
  const bool shared = args.gate_width == 1;
  Vec open = sigmoid(splat(gate.get(0)[0])), total{};
  for (i64 c = 0; c < args.width; c += kLanes) {
    if (!shared) open = sigmoid(gate.get(c));
    if (!grad_x) {
      y.set(c, x.get(c) * open);
      continue;
    }
    const Vec grad = y.get(c) * open, slope = grad * x.get(c) * (1 - open);
    grad_x.set(c, grad);
    shared ? void(total += slope) : grad_gate.set(c, slope);
  }
  if (grad_x && shared) grad_gate.set(0, splat(sum(total)));
}

void sigmoid_gate(const SigmoidGateArgs& args, int threads) {
  const i64 step = ceil_div(kValuesPerTask, args.width), passes = args.grad_x.data ? 3 : 2;
  parallel_for(ceil_div(args.rows, step), workers_for(args.rows * args.width, threads), [&](i64 task, int) {
    const i64 begin = task * step, end = std::min(args.rows, begin + step);
    profile::count(0, (end - begin) * (passes * args.width + (passes - 1) * args.gate_width) * size_of(args.x.dtype));
    for (i64 r = begin; r < end; ++r) run_row(args, r);
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_sigmoid_gate, SigmoidGateArgs) { return hmc::enter(args, size, threads, hmc::sigmoid_gate); }
