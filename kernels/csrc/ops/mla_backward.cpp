// The backward of sparse flash MLA. The queries and the output's gradient are multiplied side by side.
#include "core/entry.h"
#include "ops/key_gradients.h"

namespace hmc {
namespace {

template <class PackedLane>
class Backward {
  using Terms = typename KeyGradients<PackedLane>::Terms;

 public:
  Backward(Scratch& scratch, const MlaArgs* args, i64 most)
      : args_(*args),
        padded_(round_up(args->heads, kLanes)),
        stride_(round_up(args->width, kStrip)),
        columns_(scratch, 2 * padded_, args->width),
        block_(scratch, args->heads, args->width, key_dtype(*args)),
        shares_(scratch.take<float*>(most)),
        scores_(scratch.take<float>(kSelectedBlock * 2 * padded_)),
        totals_(scratch.take<float>(args->heads * stride_)),
        log_sums_(scratch.take<float>(padded_)) {}

  // `means` gets <grad_out, out> for each head.
  void run(i64 query, const KeyGradients<PackedLane>& gradients, Terms& terms, float* means) {
    const i64 heads = args_.heads, depth = 2 * padded_;
    const View q = offset(args_.q, query, 0, 0), grad = offset(args_.grad_out, query, 0, 0);
    terms.count = 0;
    select(args_.original, 0, query, terms), select(args_.compressed, args_.original.count, query, terms);
    for (i64 h = 0; h < padded_; ++h) {
      log_sums_[h] = h < heads ? args_.log_sums[query * heads + h] : INFINITY;  // spare lanes get no share
      means[h] = h < heads ? dot(Row(offset(args_.out, query, 0, 0), h, args_.width), Row(grad, h, args_.width)) : 0;
    }
    profile::count(6 * terms.count * heads * args_.width, 0, PackedLane::kDtype);
    if (terms.count) {
      columns_.pack(q, heads), columns_.pack(grad, heads, padded_);
      gradients.set_basis(terms, {q, grad}, heads);
    }
    const float scale = args_.scale;
    for (i64 first = 0; first < terms.count; first += kSelectedBlock) {
      const i64 keys = std::min(kSelectedBlock, terms.count - first);
      block_.select(keys, [&](i64 i) { return mla_key(args_, terms.rows[first + i]); });
      block_.scores(columns_, depth, scores_);
      for (i64 j = 0; j < keys; ++j) {
        float* scores = scores_ + j * depth;
        auto* coefficients = terms.coefficients + (first + j) * depth;
        Vec shares{};
        for (i64 h = 0; h < padded_; h += kLanes) {
          const Vec share = exp_normal(load(scores + h) * scale - load(log_sums_ + h));
          const Vec grad_score = share * scale * (load(scores + padded_ + h) - load(means + h));
          store(scores + h, grad_score), store(coefficients + h, grad_score), store(coefficients + padded_ + h, share);
          shares += share;
        }
        if (shares_[first + j]) *shares_[first + j] = sum(shares) / heads;
      }
      block_.weigh(scores_, depth, heads, totals_, first > 0);
    }
    for (i64 h = 0; h < heads; ++h) {
      const Row out(offset(args_.grad_q, query, 0, 0), h, args_.width);
      terms.count ? out.write(totals_ + h * stride_) : out.clear();
    }
  }

 private:
  void select(const Keys& keys, i64 first_row, i64 query, Terms& terms) {
    float* shares = keys.shares ? keys.shares + query * keys.slots : nullptr;
    if (shares) std::fill_n(shares, keys.slots, 0.0f);
    each_selected(keys, query, [&](i64 row, i64 slot) {
      shares_[terms.count] = shares ? shares + slot : nullptr;
      terms.rows[terms.count++] = first_row + row;
    });
  }

  static float dot(Row a, Row b) {
    Vec total{};
    for (i64 c = 0; c < a.size; c += kLanes) total += a.get(c) * b.get(c);
    return sum(total);
  }

  const MlaArgs& args_;
  i64 padded_, stride_;
  HeadColumns<PackedLane> columns_;
  KeyBlock<PackedLane> block_;
  float** shares_;  // where each selected key's mean share goes, if anywhere
  float *scores_, *totals_, *log_sums_;
};

template <class PackedLane>
void backward(const MlaArgs& args, int threads) {
  const i64 most = most_selected(args.original, args.queries) + most_selected(args.compressed, args.queries);
  const i64 padded = round_up(args.heads, kLanes), originals = args.original.count;
  const int workers = workers_for(args.queries * args.heads * most * args.width / kLanes, threads);
  prefer_huge_pages(args.grad_q, args.queries * args.heads * args.width);
  Scratch scratch;
  const MlaArgs widened = with_keys_as_words<PackedLane>(args, most, scratch, workers);
  KeyGradients<PackedLane> gradients(scratch, args.queries, originals + args.compressed.count, args.width, most,
                                     2 * padded, workers);
  auto backwards = scratch.each<Backward<PackedLane>>(workers, &widened, most);
  float* means = scratch.take<float>(args.queries * padded);
  gradients.run([&](i64 t, auto& terms, int worker) { backwards[worker].run(t, gradients, terms, means + t * padded); },
                [&](i64 key) {
                  return key < originals ? Row(args.original.grad, key, args.width)
                                         : Row(args.compressed.grad, key - originals, args.width);
                });
  for (i64 h = 0; args.sinks && h < args.heads; h += kLanes) {
    const Vec sinks = load(args.sinks + h, args.heads - h);
    double totals[kLanes] = {};
    for (i64 t = 0; t < args.queries; ++t) {
      const Vec share = exp_nonpositive(sinks - load(args.log_sums + t * args.heads + h, args.heads - h));
      const Vec term = sinks == -INFINITY ? Vec{} : share * load(means + t * padded + h);
      for (int i = 0; i < kLanes; ++i) totals[i] -= term[i];
    }
    std::copy_n(totals, std::min<i64>(kLanes, args.heads - h), args.grad_sinks + h);
  }
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_mla_backward, MlaArgs) {
  return hmc::enter(args, size, threads, [](const hmc::MlaArgs& mla, int count) {
    hmc::with_packed_lane(mla.q.dtype, [&](auto lane) { hmc::backward<decltype(lane)>(mla, count); });
  });
}
