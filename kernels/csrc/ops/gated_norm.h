// Linear attention's last stage: an RMSNorm of each group of values. The delta rule's gate follows it, and Mamba-2's
// comes first.
#pragma once

#include <cmath>

#include "ops/linear_attention.h"

namespace hmc {

class GatedNorm {
 public:
  // A task's tokens. They also share a row of the weight's gradient, which so does not depend on the threads.
  static constexpr i64 kTaskTokens = 8;

  GatedNorm(Scratch& scratch, const LinearAttention* layer)
      : layer_(*layer), args_(layer->args), width_(args_.norm_width), work_(Matrix::take(scratch, 3, width_)) {}

  void forward(i64 sequence, i64 token, const float* scanned) {
    const i64 all = layer_.values_width;
    profile::count(0, all * size_of(args_.y.dtype) * (1 + !!args_.gate.data + !!args_.scanned.data));
    if (const Row kept = layer_.row(args_.scanned, sequence, token, 0, all)) kept.write(scanned);
    if (!args_.gate.data) return layer_.row(args_.y, sequence, token, 0, all).write(scanned);
    for (i64 at = 0; at < all; at += width_) {
      const Row y = layer_.row(args_.y, sequence, token, at, width_), weight = weight_at(at);
      const float scale = open_gates(sequence, token, at, Row({const_cast<float*>(scanned) + at}, 0, width_));
      for (i64 c = 0; c < width_; c += kLanes) y.set(c, load(values() + c) * load(gates() + c) * scale * weight.get(c));
    }
  }

  // It adds to `grad_weight`, which has a value for each of the token's.
  void backward(i64 sequence, i64 token, float* grad_scanned, float* grad_weight) {
    const i64 all = layer_.values_width;
    profile::count(0, all * size_of(args_.y.dtype) * (args_.gate.data ? 4 : 1));
    if (!args_.gate.data) return layer_.row(args_.y, sequence, token, 0, all).read(grad_scanned);
    for (i64 at = 0; at < all; at += width_) {
      const Row grad_y = layer_.row(args_.y, sequence, token, at, width_), weight = weight_at(at);
      const Row grad_gate = layer_.row(args_.grad_gate, sequence, token, at, width_);
      const float scale = open_gates(sequence, token, at, layer_.row(args_.scanned, sequence, token, at, width_));
      Vec dots{};
      for (i64 c = 0; c < width_; c += kLanes) {
        const Vec term = grad_y.get(c) * load(values() + c) * load(gates() + c) * scale;
        store(grad_weight + at + c, load(grad_weight + at + c, width_ - c) + term, width_ - c);
        dots += term * weight.get(c);
      }
      const float shared = sum(dots) / width_ * scale * scale;
      for (i64 c = 0; c < width_; c += kLanes) {
        const Vec value = load(values() + c), gate = load(gates() + c), grad = grad_y.get(c) * weight.get(c) * scale;
        const Vec inner = layer_.is_delta ? grad : grad - shared * value * gate;
        store(grad_scanned + at + c, layer_.is_delta ? inner * gate - shared * value : inner * gate, width_ - c);
        grad_gate.set(c, inner * value * load(slopes() + c));
      }
    }
  }

 private:
  float* values() const { return work_[0]; }
  float* gates() const { return work_[1]; }
  float* slopes() const { return work_[2]; }
  Row weight_at(i64 at) const { return {offset(args_.norm_weight, 0, 0, at % args_.weight_width), 0, width_}; }

  // Fills those three for one group, and returns its inverse RMS.
  float open_gates(i64 sequence, i64 token, i64 at, Row scanned) {
    const Row gate = layer_.row(args_.gate, sequence, token, at, width_);
    Vec squares{};
    for (i64 c = 0; c < width_; c += kLanes) {
      const Vec value = scanned.get(c), z = gate.get(c), s = sigmoid(z), open = args_.sigmoid_gate ? s : z * s;
      store(values() + c, value), store(gates() + c, open);
      store(slopes() + c, args_.sigmoid_gate ? s * (1 - s) : s + open * (1 - s));
      const Vec normed = layer_.is_delta ? value : value * open;
      squares += normed * normed;
    }
    return 1 / std::sqrt(sum(squares) / width_ + float(args_.epsilon));
  }

  const LinearAttention& layer_;
  const LinearAttentionArgs& args_;
  const i64 width_;
  const Matrix work_;
};

}  // namespace hmc
