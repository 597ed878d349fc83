// What the two directions of hyper-connections share: the mixes of a block of tokens, and the collapse.
#pragma once

#include <cmath>

#include "core/math.h"
#include "core/scratch.h"
#include "core/tasks.h"

namespace hmc {

// A block's streams stay in L2 between the passes over them, and share each read of phi.
constexpr i64 kMhcTokens = 16;
constexpr int kMostStreams = 16;

// Calls `body` with the storage type, and with the stream count as a constant where it is the usual one, or else 0.
template <class Body>
void with_streams(const MhcArgs& args, Body&& body) {
  with_type(args.x.dtype, [&](auto type) {
    args.streams == 4 ? body(type, std::integral_constant<int, 4>{}) : body(type, std::integral_constant<int, 0>{});
  });
}

inline int mhc_workers(const MhcArgs& args, int threads) {
  return workers_for(args.tokens * args.streams * args.hidden, threads);
}

template <class T>
T* row_of(const View& view, i64 row) {
  return static_cast<T*>(offset(view, 0, row, 0).data);
}

// Calls body(column, count) for each vector of a row. All but the last see a constant count.
template <class Body>
HMC_INLINE void each_vector(i64 begin, i64 end, Body&& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, i64(kLanes));
  if (begin < end) body(begin, end - begin);
}
#define HMC_INLINED __attribute__((always_inline))

// h = the streams weighed by `weights`, rounded to T unless it is shifted. Returns the inverse of its RMS.
template <class T, int N>
float collapse(const MhcArgs& args, const T* x, const float* weights, float* h) {
  const i64 n = N ? N : args.streams, hidden = args.hidden;
  const bool rounded = !args.last_pre;
  float a[kMostStreams];
  std::copy_n(weights, n, a);
  Vec squares{};
  each_vector(0, hidden, [&](i64 c, i64 count) HMC_INLINED {
    Vec total{};
    for (i64 i = 0; i < n; ++i) total += a[i] * load(x + i * hidden + c, count);
    if (rounded) total = Codec<T>::decode(Codec<T>::encode(total));
    store(h + c, total);
    squares += total * total;
  });
  return 1 / std::sqrt(sum(squares) / hidden + float(args.norm_epsilon));
}

// Turns projections into mixes, and back-propagates through that, with one token in each lane.
class Mixer {
 public:
  Mixer(Scratch& scratch, const MhcArgs& args, bool for_backward)
      : args_(args),
        n_(args.streams),
        steps_(args.mixes > 2 * n_ ? 2 * args.iterations - 1 : 0),
        step_stride_(for_backward ? n_ * n_ : 0),
        logits_(scratch.take<Vec>(args.mixes)),
        shares_(scratch.take<Vec>(args.mixes)),
        grads_(scratch.take<Vec>(args.mixes)),
        matrices_(scratch.take<Vec>(n_ * n_ + steps_ * step_stride_)),
        inverses_(scratch.take<Vec>(steps_ * n_)) {}

  i64 part_of(i64 mix) const { return std::min<i64>(mix / n_, 2); }

  // Computes the mixes of up to kLanes tokens from their rows of the cache.
  void forward(i64 token, i64 count) {
    token_ = token, count_ = count;
    const float epsilon = args_.epsilon;
    const Vec inverse_rms = column(args_.cache, args_.mixes + 1, args_.mixes);
    for (i64 m = 0; m < args_.mixes; ++m) {
      logits_[m] = column(args_.cache, args_.mixes + 1, m) * inverse_rms * args_.alpha[part_of(m)] + args_.bias[m];
      if (m < 2 * n_) shares_[m] = sigmoid(logits_[m]);
    }
    if (!steps_) return;
    for (i64 i = 0; i < n_; ++i) {
      Vec *row = shares_ + 2 * n_ + i * n_, best = splat(-INFINITY), mass{};
      for (i64 j = 0; j < n_; ++j) {
        row[j] = at_most(at_least(logits_[2 * n_ + i * n_ + j], args_.clamp_min), args_.clamp_max);
        best = row[j] > best ? row[j] : best;
      }
      for (i64 j = 0; j < n_; ++j) mass += row[j] = exp_nonpositive(row[j] - best);
      for (i64 j = 0; j < n_; ++j) matrices_[i * n_ + j] = (row[j] /= mass) + epsilon;
    }
    for (i64 step = 0; step < steps_; ++step)
      for (i64 line = 0; line < n_; ++line) {
        const Vec* from = matrix(step);
        Vec total{};
        for (i64 k = 0; k < n_; ++k) total += from[at(step, line, k)];
        const Vec inverse = inverses_[step * n_ + line] = 1 / (total + epsilon);
        for (i64 k = 0; k < n_; ++k) matrix(step + 1)[at(step, line, k)] = from[at(step, line, k)] * inverse;
      }
  }

  // These write a row for each token, from the first of `to` on.
  void write_pre(float* to) const {
    for (i64 i = 0; i < n_; ++i) set_column(to, n_, i, shares_[i] + float(args_.epsilon));
  }
  void write_post(float* to) const {
    for (i64 i = 0; i < n_; ++i)
      set_column(to, n_, i, shares_[n_ + i] * float(args_.post_scale) + float(args_.post_epsilon));
  }
  void write_comb(float* to) const {
    for (i64 i = 0; i < n_ * n_; ++i) set_column(to, n_ * n_, i, matrix(steps_)[i]);
  }

  // After `forward`: the logits' gradients. `extra_pre` adds to pre's, and like `to` starts at the first token.
  void backward(const float* extra_pre, float* to) {
    for (i64 m = 0; m < std::min(args_.mixes, 2 * n_); ++m) {
      Vec grad = m < n_ ? column(args_.pre, n_, m) : column(args_.post, n_, m - n_) * float(args_.post_scale);
      if (extra_pre && m < n_)
        for (i64 t = 0; t < count_; ++t) grad[t] += extra_pre[t * n_ + m];
      grads_[m] = grad * shares_[m] * sigmoid(-logits_[m]);
    }
    if (steps_) sinkhorn_backward(grads_ + 2 * n_, shares_ + 2 * n_, logits_ + 2 * n_);
    for (i64 m = 0; m < args_.mixes; ++m) set_column(to, args_.mixes, m, grads_[m]);
  }

 private:
  void sinkhorn_backward(Vec* grad, const Vec* shares, const Vec* logits) const {
    for (i64 i = 0; i < n_ * n_; ++i) grad[i] = column(args_.comb, n_ * n_, i);
    for (i64 step = steps_ - 1; step >= 0; --step)
      for (i64 line = 0; line < n_; ++line) {
        Vec dot{};
        for (i64 k = 0; k < n_; ++k) dot += grad[at(step, line, k)] * matrix(step + 1)[at(step, line, k)];
        for (i64 k = 0; k < n_; ++k)
          grad[at(step, line, k)] = (grad[at(step, line, k)] - dot) * inverses_[step * n_ + line];
      }
    const float low = args_.clamp_min, high = args_.clamp_max;
    for (i64 row = 0; row < n_ * n_; row += n_) {
      Vec dot{};
      for (i64 i = row; i < row + n_; ++i) dot += grad[i] * shares[i];
      for (i64 i = row; i < row + n_; ++i)
        grad[i] = (logits[i] < low) | (logits[i] > high) ? Vec{} : shares[i] * (grad[i] - dot);
    }
  }

  // Even steps normalise columns, and odd steps rows.
  i64 at(i64 step, i64 line, i64 k) const { return step % 2 ? line * n_ + k : k * n_ + line; }
  // Before this step. Forward alone updates one matrix in place.
  Vec* matrix(i64 step) const { return matrices_ + step * step_stride_; }

  // One column of an array that has a row for every token of the call. An absent array is zeros.
  Vec column(const float* from, i64 width, i64 index) const {
    Vec values{};
    for (i64 t = 0; from && t < count_; ++t) values[t] = from[(token_ + t) * width + index];
    return values;
  }
  void set_column(float* to, i64 width, i64 index, Vec values) const {
    for (i64 t = 0; t < count_; ++t) to[t * width + index] = values[t];
  }

  const MhcArgs& args_;
  i64 n_, steps_, step_stride_, token_ = 0, count_ = 0;
  Vec *logits_, *shares_, *grads_, *matrices_, *inverses_;
};

}  // namespace hmc
