// Sparse flash MLA: each query attends to its window, its compressed keys and a sink under one running softmax.
#include "core/entry.h"
#include "ops/selection.h"

namespace hmc {
namespace {

template <class PackedLane>
class Forward {
 public:
  Forward(Scratch& scratch, const MlaArgs* args, i64 most)
      : args_(*args),
        stride_(round_up(args->width, kStrip)),
        columns_(scratch, args->heads, args->width),
        block_(scratch, args->heads, args->width, key_dtype(*args)),
        rows_(scratch.take<i64>(most)),
        scores_(scratch.take<float>(kSelectedBlock * round_up(args->heads, kLanes))),
        totals_(scratch.take<float>(args->heads * stride_)),
        largest_(scratch.take<float>(args->heads + kLanes)),
        mass_(scratch.take<float>(args->heads + kLanes)) {}

  void run(i64 query, i64 head, i64 heads) {
    i64 count = 0;
    each_selected(args_.original, query, [&](i64 row, i64) { rows_[count++] = row; });
    each_selected(args_.compressed, query, [&](i64 row, i64) { rows_[count++] = args_.original.count + row; });
    profile::count(4 * count * heads * args_.width, 0, PackedLane::kDtype);
    const i64 padded = round_up(heads, kLanes);
    for (i64 h = 0; h < padded; ++h) {
      largest_[h] = args_.sinks && h < heads ? args_.sinks[head + h] : -INFINITY;
      mass_[h] = largest_[h] != -INFINITY;
    }
    if (count) columns_.pack(offset(args_.q, query, head, 0), heads);
    for (i64 first = 0; first < count; first += kSelectedBlock) {
      const i64 keys = std::min(kSelectedBlock, count - first);
      block_.select(keys, [&](i64 i) { return mla_key(args_, rows_[first + i]); });
      block_.scores(columns_, padded, scores_);
      for (i64 h = 0; h < heads; h += kLanes) {
        const Vec shrink = softmax_step(h, keys, padded);
        for (i64 i = 0; first && i < std::min<i64>(kLanes, heads - h); ++i) {
          float* totals = totals_ + (h + i) * stride_;
          for (i64 c = 0; c < stride_; c += kLanes) store(totals + c, load(totals + c) * shrink[i]);
        }
      }
      block_.weigh(scores_, padded, heads, totals_, first > 0);
    }
    for (i64 h = 0; h < heads; ++h) {
      const Row out(offset(args_.out, query, 0, 0), head + h, args_.width);
      const float inverse = mass_[h] == 0 ? 0 : 1 / mass_[h];
      for (i64 c = 0; c < out.size; c += kLanes) out.set(c, count ? load(totals_ + h * stride_ + c) * inverse : Vec{});
      args_.log_sums[query * args_.heads + head + h] = largest_[h] + std::log(mass_[h]);
    }
  }

 private:
  // Turns the scores of one vector of heads into shares. Returns the factor for what was summed before.
  Vec softmax_step(i64 head, i64 keys, i64 stride) const {
    const float scale = args_.scale;
    float* scores = scores_ + head;
    const Vec before = load(largest_ + head);
    Vec best = before, added{};
    for (i64 j = 0; j < keys; ++j) {
      const Vec score = load(scores + j * stride) * scale;
      best = score > best ? score : best;
    }
    const Vec shift = best == -INFINITY ? Vec{} : best, shrink = exp_nonpositive(before - shift);
    for (i64 j = 0; j < keys; ++j) {
      const Vec share = exp_normal(load(scores + j * stride) * scale - shift);
      store(scores + j * stride, share);
      added += share;
    }
    store(largest_ + head, best), store(mass_ + head, load(mass_ + head) * shrink + added);
    return shrink;
  }

  const MlaArgs& args_;
  i64 stride_;
  HeadColumns<PackedLane> columns_;
  KeyBlock<PackedLane> block_;
  i64* rows_;
  float *scores_, *totals_, *largest_, *mass_;
};

template <class PackedLane>
void forward(const MlaArgs& args, int threads) {
  const i64 most = most_selected(args.original, args.queries) + most_selected(args.compressed, args.queries);
  const int workers = workers_for(args.queries * args.heads * most * args.width / kLanes, threads);
  // Decoding has fewer queries than workers, so it splits the heads. Otherwise neighbours share their window.
  const i64 pieces = ceil_div(workers, std::max<i64>(args.queries, 1));
  const i64 heads = round_up(ceil_div(args.heads, pieces), kLanes), splits = ceil_div(args.heads, heads);
  const i64 run = std::clamp<i64>(args.queries / (8 * workers), 1, 16);
  prefer_huge_pages(args.out, args.queries * args.heads * args.width);
  Scratch scratch;
  const MlaArgs widened = with_keys_as_words<PackedLane>(args, most, scratch, workers);
  auto forwards = scratch.each<Forward<PackedLane>>(workers, &widened, most);
  parallel_for(ceil_div(args.queries, run) * splits, workers, [&](i64 task, int worker) {
    const i64 first = task / splits * run, head = task % splits * heads;
    for (i64 t = first; t < std::min(first + run, args.queries); ++t)
      forwards[worker].run(t, head, std::min(heads, args.heads - head));
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_mla_forward, MlaArgs) {
  return hmc::enter(args, size, threads, [](const hmc::MlaArgs& mla, int count) {
    hmc::with_packed_lane(mla.q.dtype, [&](auto lane) { hmc::forward<decltype(lane)>(mla, count); });
  });
}
