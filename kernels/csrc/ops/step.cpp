// The decoding megakernel: all the kernels of a step, in one parallel region.
#include "core/entry.h"
#include "ops/linear.h"

namespace hmc {
namespace {

// While the first thread runs the small stages, another fetches the start of its part of the next dense weight.
class Lookahead {
 public:
  Lookahead(const StepArgs& step, const std::atomic<i64>& running, int worker, int workers)
      : step_(step), running_(running), worker_(worker), workers_(workers) {}

  bool operator()() {
    if (const i64 running = running_.load(std::memory_order_relaxed); running >= stage_) aim(running + 1);
    if (row_ >= rows_) return false;
    for (int s = 0; s < runs_; ++s) {
      const i64 row = std::min(first_ + s * each_ + row_, outputs_ - 1);
      fetch(weight_.address(row, 0), row_bytes_);
      if (const Quantization& q = weight_.quantization; weight_.has_codes())
        fetch(static_cast<const char*>(q.scales) + row / q.block_rows * q.row_stride * size_of(q.scale_type), 1);
    }
    ++row_;
    return true;
  }

 private:
  static constexpr i64 kMostBytes = 192 << 10;  // it has to stay in L2

  static void fetch(const char* from, i64 bytes) {
    for (i64 at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(from + at, 0, 2);
  }

  void aim(i64 first) {
    row_ = rows_ = 0;
    for (stage_ = first; stage_ < step_.count; ++stage_) {
      const StepStage& stage = step_.stages[stage_];
      if (stage.entry == reinterpret_cast<void*>(hmc_moe_forward)) return;  // which would evict it
      if (stage.entry != reinterpret_cast<void*>(hmc_linear_forward)) continue;
      const auto& args = *static_cast<const LinearArgs*>(stage.args);
      // A weight that the first thread multiplies alone comes sooner from a neighbour's cache than from memory.
      const int workers = linear_workers(args, workers_);
      const i64 columns = streamed_columns(args, workers, args.outputs);
      weight_ = Weight(args.weight, args.quantization, 0), outputs_ = args.outputs;
      first_ = (worker_ - (workers == 1)) * columns, row_bytes_ = weight_.bytes(args.inputs);
      runs_ = weight_.has_codes() ? kStreams : 2 * kStreams, each_ = ceil_div(columns, runs_);
      if (weight_.row_major() && first_ < outputs_) rows_ = std::min(each_, kMostBytes / runs_ / row_bytes_);
      return;
    }
  }

  const StepArgs& step_;
  const std::atomic<i64>& running_;
  const int worker_, workers_;
  Weight weight_{View{}};
  i64 stage_ = -1, outputs_ = 0, row_bytes_ = 0;
  i64 first_ = 0, runs_ = 0, each_ = 0, rows_ = 0, row_ = 0;  // it takes the first rows of each run in turn
};

Status run(const StepArgs& step, int threads) {
  using Entry = Status (*)(const void*, i64, int);
  Team team;
  alignas(kCacheLine) std::atomic<i64> running{0};
  Status status = Status::ok;
#pragma omp parallel num_threads(threads)
  if (const int worker = omp_get_thread_num()) {
    team.serve(worker, Lookahead(step, running, worker, threads));
  } else {
    team.size = omp_get_num_threads(), Team::current = &team;
    for (i64 i = 0; i < step.count && status == Status::ok; ++i) {
      running.store(i, std::memory_order_relaxed);
      status = reinterpret_cast<Entry>(step.stages[i].entry)(step.stages[i].args, step.stages[i].size, threads);
    }
    Team::current = nullptr, team.dismiss();
  }
  return status;
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_step, StepArgs) {
  hmc::Status of_stages = hmc::Status::ok;
  const hmc::Status own =
      hmc::enter(args, size, threads, [&](const hmc::StepArgs& step, int count) { of_stages = hmc::run(step, count); });
  return own == hmc::Status::ok ? of_stages : own;
}
