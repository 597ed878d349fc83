// One head's recurrence over a block of tokens, as matrix products. From the state S at the block's start:
//
//   errors = v - (k * since_start) S - key_scores writes      Mamba-2 has just v
//   writes = beta * errors
//   output = (q * since_start) S + scores writes
//   S     <- S * the whole block's decay + (k * until_end)^T writes
//
// Every decay between two tokens is a product of factors that are at most 1. None is a quotient, or the exponential of
// a difference, so none overflows or cancels. The factor of a token that starts an example is 0.
#pragma once

#include <cmath>

#include "ops/linear_attention.h"

namespace hmc {

class ScanBlock {
 public:
  static constexpr i64 kTokens = 32;

  ScanBlock(Scratch& scratch, const LinearAttention* layer)
      : layer(*layer),
        args(layer->args),
        key_width(args.key_width),
        value_width(args.value_width),
        step(args.by_channel),
        decays(step ? key_width : 1),
        query_scale(layer->is_delta ? 1 / std::sqrt(float(key_width)) : 1) {
    for (Matrix* m : {&q, &k, &decayed_q, &decayed_k, &kept_k}) *m = Matrix::take(scratch, kTokens, key_width);
    for (Matrix* m : {&factors, &since_start, &until_end}) *m = Matrix::take(scratch, kTokens, decays);
    for (Matrix* m : {&v, &errors, &writes}) *m = Matrix::take(scratch, kTokens, value_width);
    for (Matrix* m : {&scores, &key_scores, &pair_decays}) *m = Matrix::take(scratch, kTokens, kTokens);
    k_transposed_ = Matrix::take(scratch, key_width, kTokens);
  }

  const LinearAttention& layer;
  const LinearAttentionArgs& args;
  const i64 key_width, value_width;
  const i64 step, decays;  // channel c's decay is at c * step in a row; a head's own fills a vector
  const float query_scale;
  i64 head, sequence, token, tokens;
  Matrix q, k, v, factors, since_start, until_end;
  Matrix decayed_q, decayed_k, kept_k;  // q * since_start, -k * since_start and k * until_end
  Matrix scores, key_scores;            // q_i k_j and -k_i k_j, decayed from j to i; the latter without the diagonal
  Matrix pair_decays;                   // from j to i, if a head has one decay
  Matrix errors, writes;
  float beta[kTokens], query_norms[kTokens], key_norms[kTokens];  // what q and k were multiplied by

  // `inputs` starts at the block's first token. `remaining` rows follow from there, and `state` is [K, V].
  void solve(i64 head_, i64 sequence_, i64 token_, i64 remaining, Matrix inputs, Matrix state) {
    head = head_, sequence = sequence_, token = token_, tokens = std::min(kTokens, remaining);
    for (i64 i = 0; i < tokens; ++i) read(i, inputs[i], i + kRowsAhead < remaining ? inputs[i + kRowsAhead] : nullptr);
    step ? score_by_channel() : score_by_head();
    decay();
    copy(errors, true, v, tokens, value_width, false);
    if (layer.is_delta) multiply(errors, kAdd, decayed_k, state, tokens, value_width, key_width);
    for (i64 i = 0; i < tokens; ++i) {
      if (layer.is_delta && i) multiply(errors.from(i), kAdd, key_scores.from(i), writes, 1, value_width, i);
      for (i64 c = 0; c < value_width; c += kLanes) store(writes[i] + c, beta[i] * load(errors[i] + c));
    }
  }

  void output(Matrix state, Matrix out) const {
    const float skip = this->skip();
    for (i64 i = 0; args.skip.data && i < tokens; ++i)
      for (i64 c = 0; c < value_width; c += kLanes) store(out[i] + c, skip * load(v[i] + c));
    multiply(out, args.skip.data ? kAdd : kOverwrite, decayed_q, state, tokens, value_width, key_width);
    multiply(out, kAdd, scores, writes, tokens, value_width, tokens);
  }

  void advance(Matrix state) const {
    multiply(state, whole_decay(), transposed(kept_k), writes, key_width, value_width, tokens);
  }

  Keep whole_decay() const { return {since_start[tokens - 1], step}; }
  float skip() const { return args.skip.data ? Row(offset(args.skip, 0, 0, head), 0, 1).get(0)[0] : 0; }

 private:
  static constexpr i64 kRowsAhead = 8;
  static constexpr float kNormEpsilon = 1e-6f;

  void read(i64 i, const float* row, const float* ahead) {
    auto take = [&](i64 at, i64 width, float* to) {
      Vec squares{};
      for (i64 c = 0; c < width; c += kLanes) {
        if (ahead) __builtin_prefetch(ahead + at + c);
        const Vec x = load(row + at + c, width - c);
        store(to + c, x), squares += x * x;
      }
      return squares;
    };
    const Vec q_squares = take(layer.query_at(head), key_width, q[i]);
    const Vec k_squares = take(layer.key_at(head), key_width, k[i]);
    take(layer.value_at(head), value_width, v[i]);
    if (layer.is_delta) {
      query_norms[i] = query_scale / std::sqrt(sum(q_squares) + kNormEpsilon);
      key_norms[i] = 1 / std::sqrt(sum(k_squares) + kNormEpsilon);
      for (i64 c = 0; c < key_width; c += kLanes)
        store(q[i] + c, load(q[i] + c) * query_norms[i]), store(k[i] + c, load(k[i] + c) * key_norms[i]);
    }
    beta[i] = layer.row(args.beta, sequence, token + i, head, args.heads - head).get(0)[0];
    const Row logs = layer.row(args.log_decay, sequence, token + i, head * decays, step ? decays : args.heads - head);
    const bool starts = layer.starts(sequence, token + i);
    for (i64 c = 0; c < decays; c += kLanes)
      store(factors[i] + c, starts ? Vec{} : exp_normal(step ? logs.get(c) : splat(logs.get(0)[0])));
  }

  void decay() {
    for (i64 c = 0; c < decays; c += kLanes) {
      Vec forwards = splat(1), backwards = splat(1);
      for (i64 i = 0, j = tokens - 1; i < tokens; ++i, --j) {
        store(since_start[i] + c, forwards *= load(factors[i] + c));
        store(until_end[j] + c, backwards), backwards *= load(factors[j] + c);
      }
    }
    for (i64 i = 0; i < tokens; ++i)
      for (i64 c = 0; c < key_width; c += kLanes) {
        const Vec since = load(since_start[i] + c * step), key = load(k[i] + c);
        store(decayed_q[i] + c, load(q[i] + c) * since), store(decayed_k[i] + c, -key * since);
        store(kept_k[i] + c, key * load(until_end[i] + c * step));
      }
  }

  void score_by_head() {
    copy(k_transposed_, true, k, tokens, key_width, true);
    // The first half of the tokens sees no key of the second.
    for (i64 i = 0; i < tokens; i += kTokens / 2) {
      const i64 end = std::min(tokens, i + kTokens / 2);
      multiply(scores.from(i), kOverwrite, q.from(i), k_transposed_, end - i, end, key_width);
      if (layer.is_delta) multiply(key_scores.from(i), kOverwrite, k.from(i), k_transposed_, end - i, end, key_width);
    }
    for (i64 j = 0; j < tokens; j += kLanes) {
      const Ints keys = lane_numbers() + int(j);
      Vec decay{};
      for (int i = 0; i < tokens; ++i) {
        decay = keys == i ? splat(1) : decay * load(factors[i]);
        store(pair_decays[i] + j, decay);
        store(scores[i] + j, keys <= i ? load(scores[i] + j) * decay : Vec{});
        if (layer.is_delta) store(key_scores[i] + j, keys < i ? -load(key_scores[i] + j) * decay : Vec{});
      }
    }
  }

  // The earlier keys decay a token at a time, in `kept_k`.
  void score_by_channel() {
    profile::count(5 * tokens * tokens / 2 * key_width, 0);
    for (i64 i = 0; i < tokens; ++i) {
      const float *factor = factors[i], *query = q[i], *key = k[i];
      for (i64 first = 0; first < tokens; first += kLanes) {
        if (first > i) {
          store(scores[i] + first, Vec{}), store(key_scores[i] + first, Vec{});
          continue;
        }
        Vec by_query[kLanes], by_key[kLanes];
        for (i64 lane = 0, j = first; lane < kLanes; ++lane, ++j) {
          Vec with_query{}, with_key{};
          float* earlier = kept_k[std::min(j, i)];
          for (i64 c = 0; j < i && c < key_width; c += kLanes) {
            const Vec decayed = load(earlier + c) * load(factor + c);
            store(earlier + c, decayed), with_query += decayed * load(query + c), with_key -= decayed * load(key + c);
          }
          for (i64 c = 0; j == i && c < key_width; c += kLanes)
            store(earlier + c, load(key + c)), with_query += load(key + c) * load(query + c);
          by_query[lane] = with_query, by_key[lane] = with_key;
        }
        store(scores[i] + first, sums(by_query)), store(key_scores[i] + first, sums(by_key));
      }
    }
  }

  Matrix k_transposed_;
};

}  // namespace hmc
