// An adapter's second factor in decoding. PEFT stores it with the experts innermost, so even a few of them touch
// all of it. It is then read once, in order, with an expert in each lane, and is not copied.
#pragma once

#include "ops/rounds.h"

namespace hmc {

class LoraTerms {
 public:
  static bool suits(const LoraArgs& args, const Dispatch& dispatch) {
    return args.rank && args.lora_b.column_stride != 1 && dispatch.most_rows <= kFewRows;
  }

  LoraTerms(const LoraArgs& args, i64 experts, i64 outputs, const Dispatch& dispatch, int workers, Scratch& scratch)
      : args_(args), dispatch_(dispatch), experts_(experts), outputs_(outputs) {
    if (!suits(args, dispatch)) return;
    terms_ = scratch.take<float>(dispatch.rows * outputs), by_lane_ = scratch.take<Vec>(workers * most_vectors());
  }

  explicit operator bool() const { return terms_; }

  void begin(const Rounds& round) {
    passes_.clear();
    for (i64 e = 0; terms_ && e < experts_; e += kLanes)
      for (i64 turn = 0;; ++turn) {
        Pass pass{e};
        for (i64 lane = 0; lane < std::min<i64>(kLanes, experts_ - e); ++lane)
          if (turn < dispatch_.count(e + lane) && round.has(e + lane))
            pass.lanes[pass.count] = lane, pass.rows[pass.count++] = dispatch_.start(e + lane) + turn;
        if (!pass.count) break;
        passes_.push_back(pass);
      }
  }

  // Outputs `begin` up to `end` of what is added to each of the round's rows.
  void compute(const View& lora_hidden, i64 begin, i64 end, int worker) const {
    const i64 rank = args_.rank;
    const View& b = args_.lora_b;
    Vec* const all = by_lane_ + worker * most_vectors();
    std::fill_n(all, passes_.size() * rank, Vec{});
    for (std::size_t p = 0; p < passes_.size(); ++p)
      for (i64 i = 0; i < passes_[p].count; ++i)
        for (i64 j = 0; j < rank; ++j)
          all[p * rank + j][passes_[p].lanes[i]] = static_cast<float*>(lora_hidden.data)[passes_[p].rows[i] * rank + j];
    profile::count(2 * dispatch_.rows * rank * (end - begin), experts_ * rank * (end - begin) * size_of(b.dtype));
    const Runs<kStreams> runs(end - begin);
    with_type(b.dtype, [&](auto type) {
      for (i64 c = begin; c < begin + runs.each; ++c) {
        const Vec* hidden = all;
        for (const Pass& pass : passes_) {
          const auto* from = static_cast<const decltype(type)*>(b.data) + c * b.column_stride + pass.first;
          Vec totals[kStreams] = {};
          for (i64 j = 0; j < rank; ++j, ++hidden, from += b.row_stride) {
            HMC_UNROLL
            for (int s = 0; s < kStreams; ++s) {
              __builtin_prefetch(from + (runs.first[s] + 1) * b.column_stride);
              totals[s] += *hidden * load(from + runs.first[s] * b.column_stride, experts_ - pass.first);
            }
          }
          Vec found[kStreams];
          std::copy_n(totals, kStreams, found);
          for (i64 i = 0; i < pass.count; ++i)
            for (int s = 0; s < kStreams; ++s)
              terms_[pass.rows[i] * outputs_ + c + runs.first[s]] = found[s][pass.lanes[i]];
        }
      }
    });
  }

  // Until its next gather, the product also adds the tile's terms.
  template <class PackedLane>
  void add_to(Gemm<PackedLane>& gemm, const RowTile& tile) const {
    gemm.add_rows({terms_ + tile.row * outputs_, outputs_});
  }

 private:
  // A vector of experts, with one row for each of some of them.
  struct Pass {
    i64 first, count = 0, lanes[kLanes] = {}, rows[kLanes] = {};
  };
  i64 most_vectors() const { return dispatch_.rows * args_.rank; }

  const LoraArgs& args_;
  const Dispatch& dispatch_;
  const i64 experts_, outputs_;
  std::vector<Pass> passes_;
  float* terms_ = nullptr;
  Vec* by_lane_ = nullptr;
};

}  // namespace hmc
