// Linear attention's first stage: a causal convolution of each channel, and SiLU.
#pragma once

#include <array>

#include "ops/linear_attention.h"

namespace hmc {

// What backward sums over the rounds. Each has a column for each channel.
struct ConvSums {
  Matrix weights;  // a row for each tap, and one for the bias
  Matrix carried;  // for each sequence of a round, the gradients of the last inputs before its chunk
};

class CausalConv {
 public:
  static constexpr i64 kMostChannels = 512;

  CausalConv(Scratch& scratch, const LinearAttention* layer, bool backward)
      : layer_(*layer),
        args_(layer->args),
        before_(args_.conv_width - 1),
        weights_(Matrix::take(scratch, before_ + 2, kMostChannels)),
        inputs_(Matrix::take(scratch, before_ + 1, kMostChannels)),
        grad_inputs_(Matrix::take(scratch, backward ? before_ + 1 : 0, kMostChannels)),
        grad_weights_(Matrix::take(scratch, backward ? before_ + 2 : 0, kMostChannels)),
        flat_(scratch.take<float>(kMostChannels * args_.conv_width)),
        taps_(scratch.take<i64>(args_.conv_width)) {}

  // Channels begin..end of the round's rows of `out`.
  void forward(const Round& round, i64 begin, i64 end, Matrix out) {
    profile::count(0, round.sequences * round.tokens * (end - begin) * size_of(args_.x.dtype));
    for (first_ = begin; first_ < end; first_ += kMostChannels) {
      read_weights(end);
      for (i64 s = 0; s < round.sequences; ++s) {
        const i64 sequence = round.sequence + s;
        for (i64 t = round.token - before_; t < round.token; ++t) read_input(sequence, t, 1);
        for (i64 i = 0; i < round.tokens; ++i) {
          read_input(sequence, round.token + i, 1);
          float* to = out[s * round.tokens + i] + first_;
          if (!layer_.is_real(sequence, round.token + i))
            std::fill_n(to, count_, 0.0f);
          else
            with_taps(sequence, round.token + i, [to, count = count_](const auto taps) {
              for (i64 c = 0; c < count; c += kLanes) {
                const Vec sum = taps.convolve(c);
                store(to + c, sum * sigmoid(sum), count - c);
              }
            });
        }
      }
    }
  }

  // The gradient of a channel is the sum of `copies` matrices, `round_rows` rows apart. Channel `begin` is their first.
  void backward(const Round& round, i64 begin, i64 end, Matrix grads, i64 copies, const ConvSums& sums) {
    profile::count(0, 2 * round.sequences * round.tokens * (end - begin) * size_of(args_.x.dtype));
    for (first_ = begin; first_ < end; first_ += kMostChannels) {
      read_weights(end);
      copy(grad_weights_, true, sums.weights.from(0, first_), before_ + 2, count_, false);
      for (i64 s = 0; s < round.sequences; ++s)
        backward_sequence(round, round.sequence + s, grads.from(s * round.tokens, first_ - begin), copies,
                          sums.carried.from(s * before_, first_));
      copy(sums.weights.from(0, first_), false, grad_weights_, before_ + 2, count_, false);
    }
  }

  static void write_sums(const LinearAttention& layer, const ConvSums& sums, Scratch& scratch) {
    const i64 taps = layer.args.conv_width;
    float* flat = scratch.take<float>(round_up(layer.channels * taps, kLanes));
    for (i64 c = 0; c < layer.channels; ++c)
      for (i64 back = 0; back < taps; ++back) flat[(c + 1) * taps - 1 - back] = sums.weights[back][c];
    Row(layer.args.grad_conv_weight, 0, layer.channels * taps).write(flat);
    if (const Row bias{layer.args.grad_conv_bias, 0, layer.channels}) bias.write(sums.weights[taps]);
  }

 private:
  static constexpr i64 kRowsAhead = 6;

  // Row `back` multiplies the input that many tokens back. The last row is the bias.
  void read_weights(i64 end) {
    const i64 taps = args_.conv_width;
    count_ = std::min(kMostChannels, end - first_);
    const Row weight(offset(args_.conv_weight, 0, 0, first_ * taps), 0, count_ * taps);
    const Row bias(offset(args_.conv_bias, 0, 0, first_), 0, count_);
    for (i64 c = 0; c < count_; c += kLanes) store(weights_[taps] + c, bias ? bias.get(c) : Vec{});
    if (taps != 4) {
      weight.read(flat_);
      return copy({weights_[before_], -weights_.stride}, true, {flat_, taps}, count_, taps, true);
    }
    for (i64 c = 0; c < count_; c += kLanes) {
      Vec in[4];
      for (int i = 0; i < 4; ++i) in[i] = weight.get(4 * c + i * kLanes);
      const Vec even[] = {shuffle<Unzip<0>>(in[0], in[1]), shuffle<Unzip<0>>(in[2], in[3])};
      const Vec odd[] = {shuffle<Unzip<1>>(in[0], in[1]), shuffle<Unzip<1>>(in[2], in[3])};
      store(weights_[3] + c, shuffle<Unzip<0>>(even[0], even[1]));
      store(weights_[2] + c, shuffle<Unzip<0>>(odd[0], odd[1]));
      store(weights_[1] + c, shuffle<Unzip<1>>(even[0], even[1]));
      store(weights_[0] + c, shuffle<Unzip<1>>(odd[0], odd[1]));
    }
  }

  // The last few tokens lie in a ring.
  i64 slot(i64 token) const { return (token + before_ + 1) % (before_ + 1); }

  // Tokens before the first are in `state`, if it reaches that far.
  Row token_of(const View& tokens, const View& state, i64 sequence, i64 token) const {
    if (token >= 0) return layer_.row(tokens, sequence, token, first_, count_);
    return layer_.row(token < -args_.history ? View{} : state, sequence, args_.history + token, first_, count_);
  }

  void read_input(i64 sequence, i64 token, i64 direction) {
    if (const Row from = token_of(args_.x, args_.conv_state, sequence, token))
      from.read(inputs_[slot(token)]);
    else
      std::fill_n(inputs_[slot(token)], kMostChannels, 0.0f);
    // A task's part of a row is too short for the processor to fetch the next by itself.
    if (const i64 ahead = token + direction * kRowsAhead; 0 <= ahead && ahead < args_.tokens) {
      for (const View& view : {args_.x, direction < 0 ? args_.grad_x : View{}})
        if (const auto* next = static_cast<const char*>(layer_.row(view, sequence, ahead, first_, count_).data))
          for (i64 at = 0; at < count_ * size_of(view.dtype); at += kCacheLine) __builtin_prefetch(next + at);
    }
  }

  // The inputs that a token sees, the latest first. The usual count is a constant, so all this stays in registers.
  template <int Count>
  struct Taps {
    std::conditional_t<Count != 0, std::array<i64, Count>, const i64*> at;  // in the ring
    i64 count;
    const float *inputs, *bias;
    Matrix weights;

    template <class Body>
    HMC_INLINE void each(Body&& body) const {
      HMC_UNROLL
      for (int back = 0; back < Count; ++back) body(back, at[back]);
      for (i64 back = 0; !Count && back < count; ++back) body(back, at[back]);
    }
    HMC_INLINE Vec convolve(i64 c) const {
      Vec sum = load(bias + c);
      each([&](i64 back, i64 input) { sum += load(weights[back] + c) * load(inputs + input + c); });
      return sum;
    }
  };

  // There are fewer just after an example has started.
  template <class Body>
  void with_taps(i64 sequence, i64 token, Body body) {
    i64 count = 0;
    do taps_[count] = slot(token - count) * inputs_.stride;
    while (count++ < before_ && !(count <= token + 1 && layer_.starts(sequence, token + 1 - count)));
    const float* bias = weights_[before_ + 1];
    if (count == 4) return body(Taps<4>{{taps_[0], taps_[1], taps_[2], taps_[3]}, count, inputs_.data, bias, weights_});
    body(Taps<0>{taps_, count, inputs_.data, bias, weights_});
  }

  // From the last token to the first, so that an input's gradient is whole once its own token is done.
  void backward_sequence(const Round& round, i64 sequence, Matrix grads, i64 copies, Matrix carried) {
    const i64 last = round.token + round.tokens - 1, count = count_;
    std::fill_n(grad_inputs_.data, (before_ + 1) * grad_inputs_.stride, 0.0f);
    for (i64 back = 0; back < before_; ++back) {
      read_input(sequence, last - back, -1);
      if (last + 1 < args_.tokens) std::copy_n(carried[back], count, grad_inputs_[slot(last - back)]);
    }
    for (i64 token = last; token >= round.token; --token) {
      read_input(sequence, token - before_, -1);
      const Matrix own{grads[token - round.token], layer_.round_rows * grads.stride};
      for (i64 i = 0; token - 2 >= round.token && i < copies; ++i)
        for (i64 c = 0; c < count; c += kCacheLine / sizeof(float)) __builtin_prefetch(own[i] - 2 * grads.stride + c);
      auto add_token = [=, grad_weights = grad_weights_, grad_bias = grad_weights_[before_ + 1],
                        grad_inputs = grad_inputs_.data](const auto taps) {
        for (i64 c = 0; c < count; c += kLanes) {
          Vec grad{};
          for (i64 i = 0; i < copies; ++i) grad += load(own[i] + c, count - c);
          const Vec sum = taps.convolve(c), open = sigmoid(sum);
          grad *= open * (1 + sum * (1 - open));
          add(grad_bias + c, grad);
          taps.each([&](i64 back, i64 input) {
            add(grad_weights[back] + c, grad * load(taps.inputs + input + c));
            add(grad_inputs + input + c, grad * load(taps.weights[back] + c));
          });
        }
      };
      if (layer_.is_real(sequence, token)) with_taps(sequence, token, add_token);
      layer_.row(args_.grad_x, sequence, token, first_, count).write(grad_inputs_[slot(token)]);
      std::fill_n(grad_inputs_[slot(token)], round_up(count, kLanes), 0.0f);
    }
    for (i64 back = 0; back < before_; ++back) {
      const i64 token = round.token - 1 - back;
      std::copy_n(grad_inputs_[slot(token)], count, carried[back]);
      if (round.token == 0)
        if (const Row to = token_of({}, args_.grad_conv_state, sequence, token)) to.write(grad_inputs_[slot(token)]);
    }
  }

  const LinearAttention& layer_;
  const LinearAttentionArgs& args_;
  const i64 before_;
  const Matrix weights_, inputs_, grad_inputs_, grad_weights_;
  float* const flat_;
  i64* const taps_;
  i64 first_ = 0, count_ = 0;  // the channels at hand
};

}  // namespace hmc
