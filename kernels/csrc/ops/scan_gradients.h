// The gradients of a ScanBlock.
//
// A log decay's gradient is the sum over the paths that pass through that decay, and is summed as just that. Taking it
// as the difference of two running sums would be less work, but under a strong decay only their rounding would be left.
#pragma once

#include "ops/scan_block.h"

namespace hmc {

class ScanGradients {
 public:
  static constexpr i64 kTokens = ScanBlock::kTokens;

  ScanGradients(Scratch& scratch, const LinearAttention* layer) {
    const i64 keys = layer->args.key_width, values = layer->args.value_width;
    for (Matrix* m : {&q, &k, &kept_k_, &log_decay_}) *m = Matrix::take(scratch, kTokens, keys);
    for (Matrix* m : {&out, &v}) *m = Matrix::take(scratch, kTokens, values);
    for (Matrix* m : {&scores_, &key_scores_}) *m = Matrix::take(scratch, kTokens, kTokens);
    transposed_ = Matrix::take(scratch, values, std::max(keys, kTokens));
  }

  // Each is the gradient of the block's member of that name. The caller fills `out`.
  Matrix out, q, k, v;

  // Takes `grad_state` from the block's end to its start, and writes the gradients of its beta and its log decays.
  // Returns that of `skip`.
  float run(const ScanBlock& b, Matrix state, Matrix grad_state) {
    const i64 n = b.tokens, keys = b.key_width, values = b.value_width;
    const bool is_delta = b.layer.is_delta;
    find_errors(b, grad_state);  // which v holds from here on
    copy(transposed_, true, b.writes, n, values, true);
    multiply(scores_, kOverwrite, out, transposed_, n, n, values);
    if (is_delta) multiply(key_scores_, kOverwrite, v, transposed_, n, n, values);
    copy(transposed_, true, grad_state, keys, values, true);
    multiply(kept_k_, kOverwrite, b.writes, transposed_, n, keys, values);
    copy(transposed_, true, state, keys, values, true);
    multiply(q, kOverwrite, out, transposed_, n, keys, values);
    if (is_delta) multiply(k, kOverwrite, v, transposed_, n, keys, values);
    through_states(b, state, grad_state);
    b.step ? pairs_by_channel(b) : pairs_by_head(b);
    multiply(grad_state, b.whole_decay(), transposed(b.decayed_q), out, keys, values, n);
    if (is_delta) multiply(grad_state, kAdd, transposed(b.decayed_k), v, keys, values, n);

    const float skip = b.skip();
    Vec grad_skip{};
    for (i64 i = 0; i < n; ++i) {
      const Row logs = b.layer.row(b.args.grad_log_decay, b.sequence, b.token + i, b.head * b.decays, b.decays);
      b.step ? logs.write(log_decay_[i]) : logs.set(0, splat(sum(load(log_decay_[i]))));
      if (is_delta) unnormalize(q[i], b.q[i], keys, b.query_norms[i], b.query_scale);
      if (is_delta) unnormalize(k[i], b.k[i], keys, b.key_norms[i], 1);
      for (i64 c = 0; b.args.skip.data && c < values; c += kLanes)
        add(v[i] + c, skip * load(out[i] + c)), grad_skip += load(out[i] + c) * load(b.v[i] + c);
    }
    return sum(grad_skip);
  }

 private:
  static Vec products(const float* x, const float* y, i64 width) {
    Vec total{};
    for (i64 c = 0; c < width; c += kLanes) total += load(x + c) * load(y + c);
    return total;
  }

  // `normed` is the input times `factor`, and has the length `scale`.
  static void unnormalize(float* grad, const float* normed, i64 width, float factor, float scale) {
    const float along = sum(products(grad, normed, width)) / (scale * scale);
    for (i64 c = 0; c < width; c += kLanes) store(grad + c, factor * (load(grad + c) - along * load(normed + c)));
  }

  void find_errors(const ScanBlock& b, Matrix grad_state) {
    const i64 n = b.tokens, values = b.value_width;
    multiply(v, kOverwrite, b.kept_k, grad_state, n, values, b.key_width);
    multiply(v, kAdd, transposed(b.scores), out, n, values, n);
    for (i64 i = n - 1; i >= 0; --i) {
      if (b.layer.is_delta && i + 1 < n)
        multiply(v.from(i), kAdd, transposed(b.key_scores.from(i + 1, i)), v.from(i + 1), 1, values, n - 1 - i);
      const float grad_beta = sum(products(v[i], b.errors[i], values));
      b.layer.row(b.args.grad_beta, b.sequence, b.token + i, b.head, 1).set(0, splat(grad_beta));
      for (i64 c = 0; c < values; c += kLanes) store(v[i] + c, load(v[i] + c) * b.beta[i]);
    }
  }

  // The paths that start or end at a state. Until now q and k are the gradients of decayed_q and decayed_k.
  void through_states(const ScanBlock& b, Matrix state, Matrix grad_state) {
    const i64 n = b.tokens;
    for (i64 i = 0; i < n; ++i) std::fill_n(log_decay_[i], round_up(b.decays, kLanes), 0.0f);
    for (i64 c = 0; c < b.key_width; c += kLanes) {
      const i64 at = c * b.step;
      Vec rows[kLanes] = {};
      for (i64 i = 0; i < std::min<i64>(kLanes, b.key_width - c); ++i)
        rows[i] = products(state[c + i], grad_state[c + i], b.value_width);
      Vec later = sums(rows) * load(b.since_start[n - 1] + at), earlier{};
      for (i64 i = n - 1; i >= 0; --i) {
        const Vec by_query = load(q[i] + c), by_key = b.layer.is_delta ? load(k[i] + c) : Vec{};
        const Vec since = load(b.since_start[i] + at);
        later += by_query * load(b.decayed_q[i] + c) + by_key * load(b.decayed_k[i] + c);
        add(log_decay_[i] + at, later);
        store(q[i] + c, by_query * since);
        store(k[i] + c, load(kept_k_[i] + c) * load(b.until_end[i] + at) - by_key * since);
      }
      for (i64 i = 0; i < n; ++i)
        add(log_decay_[i] + at, earlier), earlier += load(kept_k_[i] + c) * load(b.kept_k[i] + c);
    }
  }

  // The paths from one token of the block to another.
  void pairs_by_head(const ScanBlock& b) {
    const i64 n = b.tokens;
    for (i64 j = 0; j < n; j += kLanes) {
      const Ints keys = lane_numbers() + int(j);
      Vec later{};
      for (int i = n - 1; i >= 0; --i) {
        const Vec decay = load(b.pair_decays[i] + j), by_query = load(scores_[i] + j);
        later += by_query * load(b.scores[i] + j);
        store(scores_[i] + j, by_query * decay);
        if (b.layer.is_delta) {
          const Vec by_key = load(key_scores_[i] + j);
          later += by_key * load(b.key_scores[i] + j);
          store(key_scores_[i] + j, keys < i ? -by_key * decay : Vec{});
        }
        add(log_decay_[i], keys < i ? later : Vec{});
      }
    }
    multiply(q, kAdd, scores_, b.k, n, b.key_width, n);
    multiply(k, kAdd, transposed(scores_), b.q, n, b.key_width, n);
    if (!b.layer.is_delta) return;
    for (i64 i = 0; i < n; ++i)
      for (i64 j = 0; j < i; ++j) key_scores_[j][i] = key_scores_[i][j];
    multiply(k, kAdd, key_scores_, b.k, n, b.key_width, n);
  }

  void pairs_by_channel(const ScanBlock& b) {
    const i64 n = b.tokens;
    profile::count(6 * n * n * b.key_width, 0);
    for (i64 c = 0; c < b.key_width; c += kLanes) {
      Vec keys[kTokens], later[kTokens];  // each key as it has decayed by now, and its gradient from here on
      Vec history[kTokens * (kTokens - 1) / 2], *then = history;
      for (i64 i = 0; i < n; ++i) {
        const Vec factor = load(b.factors[i] + c);
        const float *with_query = scores_[i], *with_key = key_scores_[i];
        keys[i] = load(b.k[i] + c), later[i] = Vec{};
        Vec by_query = with_query[i] * keys[i], by_key{};
        for (i64 j = 0; j < i; ++j) {
          const Vec key = *then++ = keys[j] *= factor;
          by_query += with_query[j] * key, by_key += with_key[j] * key;
        }
        add(q[i] + c, by_query), add(k[i] + c, -by_key);
      }
      for (i64 i = n - 1; i >= 0; then -= i--) {
        const Vec factor = load(b.factors[i] + c), query = load(b.q[i] + c), key = load(b.k[i] + c);
        const float *with_query = scores_[i], *with_key = key_scores_[i];
        Vec paths{};
        for (i64 j = 0; j < i; ++j) {
          const Vec grad = later[j] + with_query[j] * query - with_key[j] * key;
          paths += grad * then[j - i], later[j] = grad * factor;
        }
        add(log_decay_[i] + c, paths), add(k[i] + c, later[i] + with_query[i] * query);
      }
    }
  }

  Matrix kept_k_, log_decay_, scores_, key_scores_, transposed_;
};

}  // namespace hmc
