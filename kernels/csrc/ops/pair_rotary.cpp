// An optional RMSNorm of each head, without a weight, and then a rotation of neighbouring pairs in its tail.
#include <cmath>

#include "core/entry.h"
#include "core/scratch.h"
#include "core/tasks.h"

namespace hmc {
namespace {

HMC_INLINE Vec swap_pairs(Vec x) { return shuffle<SwapBlocks<1>>(x, x); }

template <class T>
class Rotation {
 public:
  Rotation(Scratch& scratch, const PairRotaryArgs* args)
      : args_(*args),
        unrotated_(args->width - args->rotated),
        cos_(scratch.take<float>(args->rotated + kLanes)),
        sin_(scratch.take<float>(args->rotated + kLanes)),
        row_(scratch.take<float>(args->width + 2 * kLanes)) {}

  void run(i64 token) {
    const i64 batch = token / args_.positions, position = token % args_.positions;
    profile::count(0, (args_.grad_x.data && args_.normalize ? 3 : 2) * args_.heads * args_.width * sizeof(T));
    Row(offset(args_.cos, batch, 0, 0), position, args_.rotated).read(cos_);
    const Row sin(offset(args_.sin, batch, 0, 0), position, args_.rotated);
    const Vec sign = (lane_numbers() & 1) == std::int32_t(args_.inverse) ? splat(-1) : splat(1);
    for (i64 c = 0; c < args_.rotated; c += kLanes) store(sin_ + c, sin.get(c) * sign);
    for (i64 head = 0; head < args_.heads; ++head) {
      auto at = [&](const View& view) { return static_cast<T*>(offset(view, token, head, 0).data); };
      args_.grad_x.data ? backward(at(args_.y), at(args_.x), at(args_.grad_x)) : forward(at(args_.x), at(args_.y));
    }
  }

 private:
  float inverse_rms(const T* x) const {
    Vec squares{};
    for (i64 c = 0; c < args_.width; c += kLanes) {
      const Vec value = load(x + c, args_.width - c);
      squares += value * value;
    }
    return 1 / std::sqrt(sum(squares) / args_.width + float(args_.epsilon));
  }

  void forward(const T* x, T* y) const {
    const i64 unrotated = unrotated_, rotated = args_.rotated;
    const float scale = args_.normalize ? inverse_rms(x) : 1;
    for (i64 c = 0; c < unrotated; c += kLanes) store(y + c, load(x + c, unrotated - c) * scale, unrotated - c);
    for (i64 c = 0; c < rotated; c += kLanes) {
      const Vec value = load(x + unrotated + c, rotated - c) * scale;
      store(y + unrotated + c, value * load(cos_ + c) + swap_pairs(value) * load(sin_ + c), rotated - c);
    }
  }

  void backward(const T* grad, const T* x, T* grad_x) const {
    const i64 unrotated = unrotated_, rotated = args_.rotated, width = args_.width;
    for (i64 c = 0; c < unrotated; c += kLanes) store(row_ + c, load(grad + c, unrotated - c));
    for (i64 c = 0; c < rotated; c += kLanes) {
      const Vec value = load(grad + unrotated + c, rotated - c);
      store(row_ + unrotated + c, value * load(cos_ + c) + swap_pairs(value * load(sin_ + c)));
    }
    if (!args_.normalize) {
      for (i64 c = 0; c < width; c += kLanes) store(grad_x + c, load(row_ + c, width - c), width - c);
      return;
    }
    Vec dot{};
    for (i64 c = 0; c < width; c += kLanes) dot += load(row_ + c, width - c) * load(x + c, width - c);
    const float scale = inverse_rms(x), projection = sum(dot) * scale * scale / width;
    for (i64 c = 0; c < width; c += kLanes)
      store(grad_x + c, scale * (load(row_ + c, width - c) - load(x + c, width - c) * projection), width - c);
  }

  const PairRotaryArgs& args_;
  i64 unrotated_;
  float *cos_, *sin_, *row_;  // sin_ carries the sign of its side of the pair
};

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_pair_rotary, PairRotaryArgs) {
  using namespace hmc;
  return enter(args, size, threads, [](const PairRotaryArgs& rotary, int count) {
    with_type(rotary.y.dtype, [&](auto type) {
      constexpr i64 kTokens = 16;
      const i64 tokens = rotary.batch * rotary.positions;
      const int workers = workers_for(tokens * rotary.heads * rotary.width / 4, count);
      prefer_huge_pages(rotary.grad_x.data ? rotary.grad_x : rotary.y, tokens * rotary.heads * rotary.width);
      Scratch scratch;
      auto rotations = scratch.each<Rotation<decltype(type)>>(workers, &rotary);
      parallel_for(ceil_div(tokens, kTokens), workers, [&](i64 task, int worker) {
        for (i64 t = task * kTokens; t < std::min(tokens, (task + 1) * kTokens); ++t) rotations[worker].run(t);
      });
    });
  });
}
