// V4's compressor in decoding: new tokens join the tail, and each group that they complete becomes an entry.
#include <cmath>

#include "core/entry.h"
#include "core/math.h"
#include "core/tasks.h"
#include "core/view.h"

namespace hmc {
namespace {

// The softmax of a group's gates weighs its values. With an overlap, the group before gives its first half, and the
// group itself its second. `group` starts at the earlier one, of which the first group has none.
void pool(const CompressArgs& args, const View& group, bool is_first, Row entry) {
  const i64 halves = 1 + args.overlaps, begin = args.overlaps && is_first ? args.ratio : 0, end = halves * args.ratio;
  for (i64 c = 0; c < args.width; c += kLanes) {
    auto at = [&](const View& view, i64 row, i64 column) {
      return Row(offset(view, 0, 0, column), row, args.width).get(c);
    };
    auto gate = [&](i64 r) {
      const i64 half = r / args.ratio * args.width;
      return at(group, r, halves * args.width + half) + at(args.position_bias, r % args.ratio, half);
    };
    Vec largest = splat(-INFINITY), mass{}, total{};
    for (i64 r = begin; r < end; ++r) largest = gate(r) > largest ? gate(r) : largest;
    for (i64 r = begin; r < end; ++r) {
      const Vec share = exp_nonpositive(gate(r) - largest);
      mass += share, total += share * at(group, r, r / args.ratio * args.width);
    }
    entry.set(c, total / mass);
  }
}

void compress_sequence(const CompressArgs& args, i64 b) {
  const i64 half = (1 + args.overlaps) * args.width, history = (1 + args.overlaps) * args.ratio;
  const i64 entries = ceil_div(args.tokens, args.ratio), pending = args.counts[b] % args.ratio;
  const i64 complete = (pending + args.tokens) / args.ratio, first_new = args.overlaps * args.ratio + pending;
  const View window = offset(args.window, b, 0, 0);
  auto copy = [&](const View& to, const View& from, i64 count) {
    std::memcpy(to.data, from.data, count * size_of(to.dtype));
  };
  for (i64 r = 0; r < history + entries * args.ratio; ++r) {
    if (r < first_new) {
      copy(offset(window, 0, r, 0), offset(args.tail, b, r, 0), 2 * half);
    } else if (r < first_new + args.tokens) {
      copy(offset(window, 0, r, 0), offset(args.kv, b, r - first_new, 0), half);
      copy(offset(window, 0, r, half), offset(args.gate, b, r - first_new, 0), half);
    } else {
      Row(window, r, 2 * half).clear();
    }
  }
  for (i64 r = 0; r < history; ++r)
    copy(offset(args.next_tail, b, r, 0), offset(window, 0, complete * args.ratio + r, 0), 2 * half);
  for (i64 e = 0; e < entries; ++e) {
    const Row entry(offset(args.entries, b, 0, 0), e, args.width);
    if (e < complete)
      pool(args, offset(window, 0, e * args.ratio, 0), e == 0 && args.counts[b] < args.ratio, entry);
    else
      entry.clear();
  }
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_compress, CompressArgs) {
  using namespace hmc;
  return enter(args, size, threads, [](const CompressArgs& compress, int count) {
    for (i64 b = 0; b < compress.batch; ++b)
      if (compress.counts[b] < 0) throw std::invalid_argument("a count of tokens is negative");
    parallel_for(compress.batch, workers_for(compress.batch * compress.ratio * compress.width, count),
                 [&](i64 b, int) { compress_sequence(compress, b); });
  });
}
