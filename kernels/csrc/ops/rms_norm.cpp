// RMSNorm in one pass for each direction. Backward recomputes the norm, so only x is kept.
#include <cmath>

#include "core/entry.h"
#include "core/scratch.h"
#include "core/tasks.h"

namespace hmc {
namespace {

// Rows are cut by their count alone, so the weight's gradient is summed alike on any number of threads.
constexpr i64 kMostShards = 128, kLeastShardRows = 16;

i64 shard_rows(const RmsNormArgs& args) { return std::max(kLeastShardRows, ceil_div(args.rows, kMostShards)); }

// Calls body(row, shard) for every row.
template <class Body>
void for_each_row(const RmsNormArgs& args, int threads, Body&& body) {
  const i64 step = shard_rows(args);
  parallel_for(ceil_div(args.rows, step), workers_for(args.rows * args.width, threads), [&](i64 shard, int) {
    const i64 bytes = size_of(args.y.dtype) + (args.grad_x.data ? 2 : 1) * size_of(args.x.dtype);
    profile::count(0, std::min(step, args.rows - shard * step) * args.width * bytes);
    for (i64 r = shard * step; r < std::min(args.rows, (shard + 1) * step); ++r) body(r, shard);
  });
}

float inverse_rms(Row x, float epsilon) {
  Vec squares{};
  for (i64 c = 0; c < x.size; c += kLanes) squares += x.get(c) * x.get(c);
  return 1 / std::sqrt(sum(squares) / x.size + epsilon);
}

const float* read_gain(const RmsNormArgs& args, Scratch& scratch) {
  float* gain = scratch.take<float>(round_up(args.width, kLanes));
  const Row weight(args.weight, 0, args.width);
  for (i64 c = 0; c < args.width; c += kLanes) store(gain + c, weight.get(c) + float(args.weight_offset));
  return gain;
}

void forward(const RmsNormArgs& args, int threads) {
  Scratch scratch;
  const float* gain = read_gain(args, scratch);
  const Dtype precision = args.round_before_weight ? args.x.dtype : Dtype::f32;
  for_each_row(args, threads, [&](i64 r, i64) {
    const Row x(args.x, r, args.width), y(args.y, r, args.width);
    const float scale = inverse_rms(x, args.epsilon);
    for (i64 c = 0; c < x.size; c += kLanes) y.set(c, load(gain + c) * round_to(precision, x.get(c) * scale));
  });
}

void backward(const RmsNormArgs& args, int threads) {
  Scratch scratch;
  const float* gain = read_gain(args, scratch);
  const i64 shards = ceil_div(args.rows, shard_rows(args)), stride = round_up(args.width, kLanes);
  float* partial = args.grad_weight.data ? scratch.take<float>(shards * stride) : nullptr;
  if (partial) std::fill_n(partial, shards * stride, 0.0f);
  for_each_row(args, threads, [&](i64 r, i64 shard) {
    const Row x(args.x, r, args.width), grad_y(args.y, r, args.width), grad_x(args.grad_x, r, args.width);
    const float scale = inverse_rms(x, args.epsilon);
    Vec dots{};
    for (i64 c = 0; c < x.size; c += kLanes) dots += grad_y.get(c) * load(gain + c) * (x.get(c) * scale);
    const float mean = sum(dots) / x.size;
    for (i64 c = 0; c < x.size; c += kLanes) {
      const Vec normed = x.get(c) * scale, grad = grad_y.get(c);
      grad_x.set(c, scale * (grad * load(gain + c) - normed * mean));
      if (partial) store(partial + shard * stride + c, load(partial + shard * stride + c) + grad * normed);
    }
  });
  for (i64 c = 0; partial && c < args.width; c += kLanes) {
    Vec total{};
    for (i64 shard = 0; shard < shards; ++shard) total += load(partial + shard * stride + c);
    Row(args.grad_weight, 0, args.width).set(c, total);
  }
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_rms_norm_forward, RmsNormArgs) { return hmc::enter(args, size, threads, hmc::forward); }
HMC_KERNEL(hmc_rms_norm_backward, RmsNormArgs) { return hmc::enter(args, size, threads, hmc::backward); }
