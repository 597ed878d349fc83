// The rotary embedding of queries and keys: y = x cos + rotate_half(x) sin on the first values of each head.
#include "core/entry.h"
#include "core/tasks.h"
#include "core/view.h"

namespace hmc {
namespace {

constexpr i64 kPositionsPerTask = 16;

template <class T>
void rotate(const RotaryArgs& args, const Heads& in, const Heads& out, i64 heads, i64 batch, i64 position) {
  const i64 half = args.rotated / 2;
  const T* cos = static_cast<T*>(offset(args.cos, batch, position, 0).data);
  const T* sin = static_cast<T*>(offset(args.sin, batch, position, 0).data);
  const T* x = static_cast<T*>(offset(head_of(in, batch, 1), 0, position, 0).data);
  T* y = static_cast<T*>(offset(head_of(out, batch, 1), 0, position, 0).data);
  for (i64 h = 0; h < heads; ++h, x += in.view.batch_stride, y += out.view.batch_stride) {
    for (i64 c = 0; c < half; c += kLanes) {
      const i64 left = half - c;
      const Vec a = load(x + c, left), b = load(x + half + c, left);
      const Vec low = load(sin + c, left), high = load(sin + half + c, left);
      store(y + c, a * load(cos + c, left) + b * (args.transposed ? high : -low), left);
      store(y + half + c, b * load(cos + half + c, left) + a * (args.transposed ? -low : high), left);
    }
    std::copy(x + args.rotated, x + args.width, y + args.rotated);
  }
}

void rotary(const RotaryArgs& args, int threads) {
  const i64 count = args.batch * args.positions;
  parallel_for(
      ceil_div(count, kPositionsPerTask), workers_for(count * args.heads * args.width, threads), [&](i64 task, int) {
        const i64 rows = std::min(kPositionsPerTask, count - task * kPositionsPerTask) * (args.heads + args.key_heads);
        profile::count(0, 2 * rows * args.width * size_of(args.q.view.dtype));
        with_type(args.q.view.dtype, [&](auto type) {
          for (i64 i = task * kPositionsPerTask; i < std::min(count, (task + 1) * kPositionsPerTask); ++i) {
            rotate<decltype(type)>(args, args.q, args.q_out, args.heads, i / args.positions, i % args.positions);
            rotate<decltype(type)>(args, args.k, args.k_out, args.key_heads, i / args.positions, i % args.positions);
          }
        });
      });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_rotary, RotaryArgs) { return hmc::enter(args, size, threads, hmc::rotary); }
