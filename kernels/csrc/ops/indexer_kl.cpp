// The indexer's KL loss and its three gradients in one pass, over all visible keys or over chosen ones.
#include <numeric>

#include "core/entry.h"
#include "ops/key_gradients.h"

namespace hmc {
namespace {

template <class PackedLane>
class Loss {
  using Terms = typename KeyGradients<PackedLane>::Terms;

 public:
  Loss(Scratch& scratch, const IndexerArgs* args, i64 most)
      : args_(*args),
        padded_(round_up(args->heads, kLanes)),
        main_padded_(round_up(args->main_heads, kLanes)),
        stride_(round_up(args->width, kStrip)),
        columns_(scratch, args->heads, args->width),
        main_columns_(scratch, args->main_heads, args->main_width),
        block_(scratch, args->heads, args->width, args->q.dtype),
        main_block_(scratch, 0, args->main_width, args->q.dtype),
        slots_(scratch.take<i64>(most)),
        by_head_(scratch.take<float>((most + kScoreRows) * padded_)),
        main_scores_(scratch.take<float>(kSelectedBlock * main_padded_)),
        log_sums_(scratch.take<float>(main_padded_)),
        scores_(scratch.take<float>(most)),
        shares_(scratch.take<float>(most)),
        target_(scratch.take<float>(most)),
        totals_(scratch.take<float>(args->heads * stride_)) {}

  // Returns the query's loss.
  double run(i64 query, const KeyGradients<PackedLane>& gradients, Terms& terms) {
    const Keys& keys = args_.keys;
    const View q = offset(args_.q, query, 0, 0);
    const float* weights = args_.weights + query * args_.heads;
    terms.count = 0;
    each_selected(keys, query, [&](i64 row, i64 slot) { slots_[terms.count] = slot, terms.rows[terms.count++] = row; });
    if (terms.count) columns_.pack(q, args_.heads), gradients.set_basis(terms, {q}, args_.heads);
    each_block(terms, [&](i64 first, i64) { block_.scores(columns_, padded_, by_head_ + first * padded_); });
    for (i64 j = 0; j < terms.count; ++j) {
      Vec total{};
      for (i64 h = 0; h < padded_; h += kLanes)
        total += load(weights + h, args_.heads - h) * at_least(load(by_head_ + j * padded_ + h), 0);
      scores_[j] = sum(total);
    }
    if (args_.target)
      for (i64 j = 0; j < terms.count; ++j) target_[j] = args_.target[query * keys.slots + slots_[j]];
    else
      rebuild_target(query, terms);
    const double loss = score_gradients(query, terms.count);

    for (i64 h = 0; h < padded_; h += kLanes) {
      const Vec weight = load(weights + h, args_.heads - h);
      Vec grad_weight{};
      for (i64 j = 0; j < terms.count; ++j) {
        const Vec score = load(by_head_ + j * padded_ + h), grad = score > 0 ? scores_[j] * weight : Vec{};
        grad_weight += scores_[j] * at_least(score, 0);
        store(by_head_ + j * padded_ + h, grad), store(terms.coefficients + j * padded_ + h, grad);
      }
      store(args_.grad_weights + query * args_.heads + h, grad_weight, args_.heads - h);
    }
    each_block(terms,
               [&](i64 first, i64) { block_.weigh(by_head_ + first * padded_, padded_, args_.heads, totals_, first); });
    for (i64 h = 0; h < args_.heads; ++h) {
      const Row out(offset(args_.grad_q, query, 0, 0), h, args_.width);
      terms.count ? out.write(totals_ + h * stride_) : out.clear();
    }
    return loss;
  }

 private:
  template <class Body>
  void each_block(const Terms& terms, Body&& body) {
    for (i64 first = 0; first < terms.count; first += kSelectedBlock) {
      const i64 count = std::min(kSelectedBlock, terms.count - first);
      block_.select(count, [&](i64 i) { return offset(args_.keys.rows, 0, terms.rows[first + i], 0).data; });
      body(first, count);
    }
  }

  // The main attention's shares, summed over its heads and over an entry's keys, and scaled to sum to 1.
  void rebuild_target(i64 query, const Terms& terms) {
    if (!terms.count) return;
    const float scale = args_.scale;
    main_columns_.pack(offset(args_.main_q, query, 0, 0), args_.main_heads);
    std::fill_n(log_sums_, main_padded_, INFINITY);  // spare lanes get no share
    std::copy_n(args_.log_sums + query * args_.main_heads, args_.main_heads, log_sums_);
    std::fill_n(target_, terms.count, 0.0f);
    for (i64 first = 0; first < terms.count; first += kSelectedBlock)
      for (i64 member = 0; member < args_.keys_per_entry; ++member) {
        const i64 count = std::min(kSelectedBlock, terms.count - first);
        main_block_.select(count, [&](i64 i) {
          return offset(args_.main_keys, 0, terms.rows[first + i] * args_.keys_per_entry + member, 0).data;
        });
        main_block_.scores(main_columns_, main_padded_, main_scores_);
        for (i64 j = 0; j < count; ++j) {
          Vec shares{};
          for (i64 h = 0; h < main_padded_; h += kLanes)
            shares += exp_normal(load(main_scores_ + j * main_padded_ + h) * scale - load(log_sums_ + h));
          target_[first + j] += sum(shares);
        }
      }
    const float total = std::accumulate(target_, target_ + terms.count, 0.0);
    for (i64 j = 0; total != 0 && j < terms.count; ++j) target_[j] /= total;
  }

  // Replaces each score by its gradient, and returns the loss.
  double score_gradients(i64 query, i64 count) {
    float* out = args_.keys.shares ? args_.keys.shares + query * args_.keys.slots : nullptr;
    if (out) std::fill_n(out, args_.keys.slots, 0.0f);
    if (!count) return 0;
    const float largest = args_.largest ? args_.largest[query] : *std::max_element(scores_, scores_ + count);
    for (i64 j = 0; j < count; j += kLanes)
      store(shares_ + j, exp_normal(load(scores_ + j, count - j) - largest), count - j);
    const float mass = args_.mass ? args_.mass[query] : std::accumulate(shares_, shares_ + count, 0.0);
    const float total = std::accumulate(target_, target_ + count, 0.0), log_ratio = std::log(mass) - std::log(total);
    double loss = 0;
    for (i64 j = 0; j < count; ++j) {
      const float share = shares_[j] / mass;
      if (target_[j] != 0) loss += target_[j] * (std::log(target_[j]) + log_ratio - (scores_[j] - largest));
      if (out) out[slots_[j]] = share;
      scores_[j] = total * share - target_[j];
    }
    return loss;
  }

  const IndexerArgs& args_;
  i64 padded_, main_padded_, stride_;
  HeadColumns<PackedLane> columns_, main_columns_;
  KeyBlock<PackedLane> block_, main_block_;
  i64* slots_;
  float *by_head_, *main_scores_, *log_sums_, *scores_, *shares_, *target_, *totals_;
};

template <class PackedLane>
void indexer_kl(const IndexerArgs& args, int threads) {
  const i64 most = most_selected(args.keys, args.queries);
  const int workers = workers_for(args.queries * args.heads * most * args.width / kLanes, threads);
  Scratch scratch;
  KeyGradients<PackedLane> gradients(scratch, args.queries, args.keys.count, args.width, most,
                                     round_up(args.heads, kLanes), workers);
  auto workspaces = scratch.each<Loss<PackedLane>>(workers, &args, most);
  double* losses = scratch.take<double>(args.queries);
  gradients.run([&](i64 t, auto& terms, int worker) { losses[t] = workspaces[worker].run(t, gradients, terms); },
                [&](i64 key) { return Row(args.keys.grad, key, args.width); });
  *args.loss = std::accumulate(losses, losses + args.queries, 0.0);
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_indexer_kl, IndexerArgs) {
  return hmc::enter(args, size, threads, [](const hmc::IndexerArgs& indexer, int count) {
    hmc::with_packed_lane(indexer.q.dtype, [&](auto lane) { hmc::indexer_kl<decltype(lane)>(indexer, count); });
  });
}
