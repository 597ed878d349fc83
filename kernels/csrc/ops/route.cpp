// The gate megakernel. Tokens are independent, so each worker runs every stage on its own shard of rows.
#include <cmath>
#include <string>

#include "core/entry.h"
#include "core/math.h"
#include "core/scratch.h"
#include "core/tasks.h"

namespace hmc {
namespace {

constexpr i64 kTokensPerTask = 32;
constexpr i64 kWorkPerScore = 8;

// An integer that orders floats as torch.topk does: NaN first, and both zeros alike.
HMC_INLINE std::int32_t rank_of(float x) {
  if (x != x) return INT32_MAX;
  std::int32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits < 0 ? INT32_MIN - bits : bits;
}

// The positions of the k largest values, best first, ties going to the lower position.
void top_k(const float* values, i64 count, i64 k, i64* best) {
  std::int32_t weakest = 0;
  for (i64 i = 0; i < count; ++i) {
    const std::int32_t rank = rank_of(values[i]);
    if (i >= k && rank <= weakest) continue;
    i64 at = std::min(i, k - 1);
    for (; at > 0 && rank_of(values[best[at - 1]]) < rank; --at) best[at] = best[at - 1];
    best[at] = i;
    weakest = rank_of(values[best[std::min(i, k - 1)]]);
  }
}

class Router {
 public:
  Router(Scratch& scratch, const RouteArgs* args) : args_(*args), stride_(round_up(args->experts, kLanes)) {
    for (float** rows : {&all_logits_, &all_scores_, &all_choices_})
      *rows = scratch.take<float>(kTokensPerTask * stride_);
    for (float** row : {&slots_, &ratings_}) *row = scratch.take<float>(stride_);
    kept_ = scratch.take<i64>(args_.experts);
  }

  void forward(i64 shard) {
    const i64 k = args_.top_k, scores = args_.experts * sizeof(float);
    score_shard(shard);
    if (args_.token_ids) {
      run("hash", shard, 2 * k * sizeof(i64),
          [&](i64 t) { std::copy_n(args_.hash_table + args_.token_ids[t] * k, k, args_.indices + t * k); });
    } else {
      run("add_bias", shard, 2 * scores, [&](i64 t) { add_bias(t); });
      run("topk+cast_index", shard, scores + k * sizeof(i64), [&](i64 t) {
        if (args_.top_groups < args_.groups) limit_to_groups();
        top_k(choice_, args_.experts, k, args_.indices + t * k);
      });
    }
    float divisors[kTokensPerTask];
    if (args_.normalize)
      run("gather+reduce_sum+add_epsilon", shard, k * (sizeof(i64) + sizeof(float)), [&](i64 t) {
        divisors[t % kTokensPerTask] = std::max(picked_sum(args_.indices + t * k), float(args_.min_sum));
      });
    run(args_.normalize ? "div+mul_scale" : "gather+mul_scale", shard, k * (sizeof(i64) + 2 * sizeof(float)),
        [&](i64 t) {
          const float divisor = args_.normalize ? divisors[t % kTokensPerTask] : 1;
          for (i64 j = 0; j < k; ++j) slots_[j] = scores_[args_.indices[t * k + j]] / divisor * float(args_.scale);
          Row(args_.weights, t, k).write(slots_);
        });
  }

  void backward(i64 shard) {
    const i64 scores = args_.experts * sizeof(float);
    float means[kTokensPerTask];
    score_shard(shard);
    run("normalize_grad+scatter", shard, scores, [&](i64 t) { means[t % kTokensPerTask] = scatter(t); });
    run("score_grad", shard, 4 * scores, [&](i64 t) { score_grad(t, means[t % kTokensPerTask]); });
  }

 private:
  // Calls body(token) for each token of the shard, with that token's rows at hand.
  template <class Body>
  void run(const char* stage, i64 shard, i64 token_bytes, Body&& body) {
    const i64 first = shard * kTokensPerTask, count = std::min(kTokensPerTask, args_.tokens - first);
    profile::stage(stage, shard), profile::count(0, count * token_bytes);
    for (i64 i = 0; i < count; ++i) {
      logits_ = all_logits_ + i * stride_, scores_ = all_scores_ + i * stride_, choice_ = all_choices_ + i * stride_;
      body(first + i);
    }
  }

  void score_shard(i64 shard) {
    constexpr const char* kNames[] = {"softmax", "sigmoid", "softplus+sqrt"};
    const i64 bytes = args_.experts * (size_of(args_.logits.dtype) + sizeof(float));
    run(kNames[int(args_.score)], shard, bytes, [&](i64 t) { score(t); });
  }

  // Puts the scores' gradients in `choice_`, and returns their dot product with the scores.
  float scatter(i64 token) {
    const i64* picked = args_.indices + token * args_.top_k;
    Row(args_.weights, token, args_.top_k).read(slots_);
    float divisor = 1, shared = 0;
    if (args_.normalize) {
      const float total = picked_sum(picked);
      divisor = std::max(total, float(args_.min_sum));
      if (!(total < float(args_.min_sum)))
        for (i64 j = 0; j < args_.top_k; ++j) shared += slots_[j] * (scores_[picked[j]] / divisor);
    }
    float* grad_scores = choice_;
    std::fill_n(grad_scores, round_up(args_.experts, kLanes), 0.0f);
    float mean = 0;
    for (i64 j = 0; j < args_.top_k; ++j) {
      const float grad = float(args_.scale) * (slots_[j] - shared) / divisor;
      grad_scores[picked[j]] += grad;  // a hash table may repeat an expert
      mean += grad * scores_[picked[j]];
    }
    return mean;
  }

  void score_grad(i64 token, float mean) {
    const Row out(args_.grad_logits, token, args_.experts);
    for (i64 e = 0; e < args_.experts; e += kLanes) {
      const Vec z = load(logits_ + e), s = load(scores_ + e), grad = load(choice_ + e);
      if (args_.score == Score::softmax)
        out.set(e, s * (grad - mean));
      else if (args_.score == Score::sigmoid)
        out.set(e, grad * s * sigmoid(-z));
      else
        out.set(e, s == 0 ? Vec{} : grad * (sigmoid(z) / (2 * s)));
    }
  }

  void score(i64 token) {
    const i64 count = args_.experts;
    Row(args_.logits, token, count).read(logits_);
    if (args_.score != Score::softmax) {
      for (i64 e = 0; e < count; e += kLanes) {
        const Vec z = load(logits_ + e);
        store(scores_ + e, args_.score == Score::sigmoid ? sigmoid(z) : sqrt(softplus(z)));
      }
      return;
    }
    const float largest = *std::max_element(logits_, logits_ + count);
    Vec totals{};
    for (i64 e = 0; e < count; e += kLanes) {
      const Vec power = lane_numbers() < std::int32_t(count - e) ? exp_nonpositive(load(logits_ + e) - largest) : Vec{};
      store(scores_ + e, power);
      totals += power;
    }
    const float total = sum(totals);
    for (i64 e = 0; e < count; e += kLanes) store(scores_ + e, load(scores_ + e) / total);
  }

  void add_bias(i64 token) {
    const bool vision = args_.vision_bias.data && args_.vision_mask && args_.vision_mask[token];
    const Row bias(vision ? args_.vision_bias : args_.bias, 0, args_.experts);
    const Dtype precision = args_.score_precision;
    for (i64 e = 0; e < args_.experts; e += kLanes) {
      Vec value = load((args_.select_on_logits ? logits_ : scores_) + e);
      if (precision != Dtype::f32 && args_.score == Score::sqrtsoftplus && !args_.select_on_logits)
        value = sqrt(round_to(precision, softplus(load(logits_ + e))));
      value = round_to(precision, value);
      store(choice_ + e, bias ? round_to(args_.choice_precision, value + bias.get(e)) : value);
    }
  }

  void limit_to_groups() {
    const i64 size = args_.experts / args_.groups;
    for (i64 g = 0; g < args_.groups; ++g) {
      const float* group = choice_ + g * size;
      top_k(group, size, args_.group_top, kept_);
      float rating = 0;
      for (i64 j = 0; j < args_.group_top; ++j) rating += group[kept_[j]];
      ratings_[g] = round_to(args_.choice_precision, splat(rating))[0];
    }
    top_k(ratings_, args_.groups, args_.top_groups, kept_);
    for (i64 g = 0; g < args_.groups; ++g)
      if (!std::count(kept_, kept_ + args_.top_groups, g))
        std::fill_n(choice_ + g * size, size, float(args_.group_fill));
  }

  float picked_sum(const i64* picked) const {
    float total = 0;
    for (i64 j = 0; j < args_.top_k; ++j) total += scores_[picked[j]];
    return total + float(args_.epsilon);
  }

  const RouteArgs& args_;
  const i64 stride_;
  float *all_logits_, *all_scores_, *all_choices_, *slots_, *ratings_;
  float *logits_ = nullptr, *scores_ = nullptr, *choice_ = nullptr;
  i64* kept_;
};

void check_range(const char* what, i64 id, i64 token, i64 count) {
  if (id < 0 || id >= count)
    throw std::invalid_argument(std::string(what) + " " + std::to_string(id) + " of token " + std::to_string(token) +
                                " is out of range: ids run from 0 to " + std::to_string(count - 1));
}

void for_each_shard(const RouteArgs& args, int threads, void (Router::*stages)(i64)) {
  const int workers = workers_for(args.tokens * args.experts * kWorkPerScore, threads);
  Scratch scratch;
  auto routers = scratch.each<Router>(workers, &args);
  parallel_for(ceil_div(args.tokens, kTokensPerTask), workers,
               [&](i64 shard, int worker) { (routers[worker].*stages)(shard); });
}

void forward(const RouteArgs& args, int threads) {
  for (i64 t = 0; args.token_ids && t < args.tokens; ++t) {
    check_range("token id", args.token_ids[t], t, args.vocabulary);
    for (i64 j = 0; j < args.top_k; ++j)
      check_range("hash_table's expert id", args.hash_table[args.token_ids[t] * args.top_k + j], t, args.experts);
  }
  for_each_shard(args, threads, &Router::forward);
}

void backward(const RouteArgs& args, int threads) {
  for (i64 s = 0; s < args.tokens * args.top_k; ++s)
    check_range("expert id", args.indices[s], s / args.top_k, args.experts);
  for_each_shard(args, threads, &Router::backward);
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_route_forward, RouteArgs) { return hmc::enter(args, size, threads, hmc::forward); }
HMC_KERNEL(hmc_route_backward, RouteArgs) { return hmc::enter(args, size, threads, hmc::backward); }
