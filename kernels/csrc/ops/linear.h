// How a product with few rows is shared out, which tells a waiting worker what to fetch.
#pragma once

#include "core/gemm.h"
#include "core/tasks.h"

namespace hmc {

inline int linear_workers(const LinearArgs& args, int threads) {
  return workers_for(args.rows * args.outputs * args.inputs / kLanes, threads);
}

// The columns in each of the workers' next tasks, when this many are left. Streaming is fastest in long runs, and
// short ones at the end let the workers finish together.
inline i64 streamed_columns(const LinearArgs& args, int workers, i64 left) {
  constexpr i64 kMost = 2048, kLeastValues = 1 << 19;
  const i64 unit = args.weight.column_stride == 1 ? 16 : kColumnUnit;  // a task must not start inside a block of codes
  if (workers == 1 || count_of(args.groups) >= workers) return left;
  const i64 share = ceil_div(left, workers);
  return std::min(round_up(share * args.inputs > 2 * kLeastValues ? share / 2 : share, unit), kMost);
}

}  // namespace hmc
