// The backward of the hyper-connection megakernel. Tokens come first, a block at a time. Then each parameter's
// gradient is summed over the tokens in a fixed order, so the result is the same on any number of threads.
#include "core/entry.h"
#include "core/outer_product.h"
#include "ops/mhc.h"

namespace hmc {
namespace {

enum class Stage { pack, tokens, phi_rms, reduce };
// This many tokens add into one partial gradient of the gain.
constexpr i64 kGainTokens = 2 * kMhcTokens;
// Columns of each stream whose gradient through phi is computed at once.
constexpr i64 kColumns = 1024;

struct Shared {
  Shared(Scratch& scratch, const MhcArgs& args)
      : args(args),
        mixed(args.y.data ? args.x_out : args.x),
        groups(ceil_div(args.tokens, kGainTokens)),
        gain_stride(round_up(args.hidden, kLanes)),
        stream_size(packed_size(args.hidden, args.mixes)),
        phi(scratch.take<float>(args.mixes ? args.streams * stream_size : 0)),
        grad_logits(scratch.take<float>(args.tokens * args.mixes)),
        grad_projected(scratch.take<float>(args.tokens * args.mixes)),
        grad_gains(scratch.take<float>(args.gain ? groups * gain_stride : 0)) {}

  const MhcArgs& args;
  const View mixed;  // the streams that were projected and collapsed
  const i64 groups, gain_stride, stream_size;
  float* phi;  // packed, a stream at a time
  float *grad_logits, *grad_projected, *grad_gains;
};

template <class T, int N>
class Tokens {
 public:
  Tokens(Scratch& scratch, const Shared* shared)
      : shared_(*shared),
        args_(shared->args),
        mixer_(scratch, args_, true),
        stride_(shared->gain_stride + kLanes),
        grad_h_(scratch.take<float>(args_.mixes ? kMhcTokens * stride_ : 0)),
        grad_v_(scratch.take<float>(args_.mixes ? kMhcTokens * args_.streams * kStride : 0)) {}

  void run(i64 group) {
    group_ = group;
    profile::stage("output_init", group);
    float* grad_gain = args_.gain ? shared_.grad_gains + group * shared_.gain_stride : nullptr;
    if (grad_gain) std::fill_n(grad_gain, shared_.gain_stride, 0.0f);
    const i64 last = std::min(args_.tokens, (group + 1) * kGainTokens), n = args_.streams;
    const i64 first = group * kGainTokens;
    if (args_.y.data) std::fill_n(args_.grad_last_post + first * n, (last - first) * n, 0.0f);
    if (args_.last_comb) std::fill_n(args_.grad_last_comb + first * n * n, (last - first) * n * n, 0.0f);
    for (i64 begin = first; begin < last; begin += kMhcTokens) {
      const i64 count = std::min(kMhcTokens, last - begin);
      if (!args_.mixes) {
        begin_streams_and_post(count * args_.hidden);
        for (i64 i = 0; i < count; ++i) streams_and_post<false>(begin + i, i, 0, args_.hidden);
        continue;
      }
      for (i64 i = 0; i < count; i += kLanes) pre_and_mapping(begin, i, std::min<i64>(kLanes, count - i), grad_gain);
      for (i64 column = 0; column < args_.hidden; column += kColumns) {
        const i64 end = std::min(column + kColumns, args_.hidden);
        through_phi(begin, count, column, end);
        begin_streams_and_post(count * (end - column));
        for (i64 i = 0; i < count; ++i) streams_and_post<true>(begin + i, i, column, end);
      }
    }
  }

 private:
  static constexpr i64 kStride = kColumns + kLanes;
  static constexpr int kStreams = N ? N : kMostStreams;

  void begin_streams_and_post(i64 values) const {
    const i64 n = args_.streams, posted = args_.y.data != nullptr, combined = args_.last_comb != nullptr;
    const i64 streams = 1 + (args_.grad_x_out.data != nullptr) + (args_.mixes > 0) + combined;
    profile::stage("streams_and_post", group_);
    profile::count(4 * n * ((args_.mixes > 0) + posted + combined * n) * values,
                   (streams * n + 2 * posted) * values * sizeof(T));
  }

  // For tokens `first` to `first + count` of the block at `begin`.
  void pre_and_mapping(i64 begin, i64 first, i64 count, float* grad_gain) {
    const i64 n = args_.streams, mixes = args_.mixes, token = begin + first;
    float *weights = weights_ + first * n, grad_weights[kLanes * kMostStreams];
    profile::stage("pre_and_mapping", group_);
    mixer_.forward(token, count);
    if (args_.last_pre)
      std::copy_n(args_.last_pre + token * n, count * n, weights);
    else
      mixer_.write_pre(weights);
    profile::stage("rms_norm_grad", group_);
    profile::count((args_.gain ? 4 * n + 11 : 2 * n) * count * args_.hidden,
                   (n + 1) * count * args_.hidden * sizeof(T));
    for (i64 i = 0; i < count; ++i)
      rms_norm_grad(token + i, weights + i * n, grad_h_ + (first + i) * stride_, grad_weights + i * n, grad_gain);
    profile::stage("pre_and_mapping", group_);
    profile::count(0, 4 * count * mixes * sizeof(float));
    if (args_.last_pre) std::copy_n(grad_weights, count * n, args_.grad_last_pre + token * n);
    mixer_.backward(args_.last_pre ? nullptr : grad_weights, shared_.grad_logits + token * mixes);
    for (i64 t = token; t < token + count; ++t) {
      const float *projected = args_.cache + t * (mixes + 1), inverse_rms = projected[mixes];
      float dot = 0;
      for (i64 m = 0; m < mixes; ++m) {
        const float grad = args_.alpha[mixer_.part_of(m)] * inverse_rms * shared_.grad_logits[t * mixes + m];
        dot += (shared_.grad_projected[t * mixes + m] = grad) * projected[m];
      }
      shrink_[t - begin] = inverse_rms * inverse_rms * dot / (n * args_.hidden);
    }
  }

  // The gradients of h and of the collapse's weights.
  void rms_norm_grad(i64 t, const float* weights, float* grad_h, float* grad_weights, float* grad_gain) const {
    const i64 n = N ? N : args_.streams, hidden = args_.hidden;
    const T *x = row_of<T>(shared_.mixed, t), *grad = row_of<T>(args_.out, t);
    const float* gain = args_.gain;
    if (!grad) {
      std::fill_n(grad_h, stride_, 0.0f), std::fill_n(grad_weights, n, 0.0f);
      return;
    }
    float scale = 1, projection = 0;
    if (gain) {
      scale = collapse<T, N>(args_, x, weights, grad_h);
      Vec dot{};
      each_vector(0, hidden, [&](i64 c, i64 count) HMC_INLINED {
        const Vec product = load(grad + c, count) * load(grad_h + c);
        dot += product * load(gain + c, count);
        store(grad_gain + c, load(grad_gain + c) + product * scale);
      });
      projection = sum(dot) * scale * scale / hidden;
    }
    Vec dots[kStreams] = {};
    each_vector(0, hidden, [&](i64 c, i64 count) HMC_INLINED {
      Vec value = load(grad + c, count);
      if (gain) value = scale * (value * load(gain + c, count) - load(grad_h + c) * projection);
      store(grad_h + c, value);
      for (i64 i = 0; i < n; ++i) dots[i] += value * load(x + i * hidden + c, count);
    });
    for (i64 i = 0; i < n; ++i) grad_weights[i] = sum(dots[i]);
  }

  // grad_v_[token, stream, column] = the projections' gradients times phi.
  void through_phi(i64 begin, i64 count, i64 column, i64 end) const {
    const i64 n = args_.streams, mixes = args_.mixes;
    profile::stage("phi_rms", group_);
    profile::count(2 * count * mixes * n * (end - column), 0);
    Prefetch none;
    for (i64 stream = 0; stream < n; ++stream)
      for (i64 c = column; c < end; c += kStrip)
        for (i64 i = 0, rows; i < count; i += rows) {
          rows = even_piece(count - i, kTileRows);
          const float* strip = shared_.phi + stream * shared_.stream_size + c / kStrip * strip_size(mixes);
          float* out = grad_v_ + (i * n + stream) * kStride + c - column;
          const float* left = shared_.grad_projected + (begin + i) * mixes;
          multiply_rows<Widened, false>(
              rows, TileArgs<float>{left, mixes, strip, mixes, nullptr, 0, out, n * kStride, kStrip}, none);
        }
  }

  // Sums the gradient of the mixed streams, and takes it back through the post. `index` counts within the block.
  template <bool Projected>
  void streams_and_post(i64 t, i64 index, i64 begin, i64 end) const {
    const i64 n = N ? N : args_.streams, hidden = args_.hidden;
    const T *mixed = row_of<T>(shared_.mixed, t), *x = row_of<T>(args_.x, t), *y = row_of<T>(args_.y, t);
    const T* grad_mixed = row_of<T>(args_.grad_x_out, t);
    T *grad_x = row_of<T>(args_.grad_x, t), *grad_y = row_of<T>(args_.grad_y, t);
    const float *grad_h = grad_h_ + index * stride_, *grad_v = grad_v_ + index * n * kStride;
    const bool combined = args_.last_comb;
    float weights[kStreams], post[kStreams], comb[kStreams * kStreams];
    const float shrink = Projected ? shrink_[index] : 0;
    if (Projected) std::copy_n(weights_ + index * n, n, weights);
    if (y) std::copy_n(args_.last_post + t * n, n, post);
    if (combined) std::copy_n(args_.last_comb + t * n * n, n * n, comb);
    Vec grad_post[kStreams], grad_comb[kStreams * kStreams];
    std::fill_n(grad_post, n, Vec{}), std::fill_n(grad_comb, n * n, Vec{});

    each_vector(begin, end, [&](i64 c, i64 count) HMC_INLINED {
      Vec grads[kStreams];
      HMC_UNROLL
      for (i64 j = 0; j < n; ++j) {
        grads[j] = grad_mixed ? load(grad_mixed + j * hidden + c, count) : Vec{};
        if (Projected)
          grads[j] += load(grad_v + j * kStride + c - begin) + weights[j] * load(grad_h + c) -
                      shrink * load(mixed + j * hidden + c, count);
      }
      if (y) {
        const Vec added = load(y + c, count);
        Vec total{};
        for (i64 j = 0; j < n; ++j) total += post[j] * grads[j], grad_post[j] += grads[j] * added;
        store(grad_y + c, total, count);
      }
      HMC_UNROLL
      for (i64 i = 0; i < n; ++i) {
        Vec total = combined ? Vec{} : grads[i];
        if (combined) {
          const Vec stream = load(x + i * hidden + c, count);
          for (i64 j = 0; j < n; ++j) total += comb[i * n + j] * grads[j], grad_comb[i * n + j] += grads[j] * stream;
        }
        store(grad_x + i * hidden + c, total, count);
      }
    });
    for (i64 j = 0; y && j < n; ++j) args_.grad_last_post[t * n + j] += sum(grad_post[j]);
    for (i64 i = 0; combined && i < n * n; ++i) args_.grad_last_comb[t * n * n + i] += sum(grad_comb[i]);
  }

  const Shared& shared_;
  const MhcArgs& args_;
  Mixer mixer_;
  i64 stride_, group_ = 0;
  float *grad_h_, *grad_v_;
  float weights_[kMhcTokens * kMostStreams];  // of the collapse
  float shrink_[kMhcTokens];                  // how much of each stream the RMS takes back from its gradient
};

void reduce(const Shared& shared) {
  const MhcArgs& args = shared.args;
  double grad_alpha[3] = {};
  for (i64 m = 0; m < args.mixes; ++m) {
    double total = 0;
    for (i64 t = 0; t < args.tokens; ++t) {
      const float grad = shared.grad_logits[t * args.mixes + m], *cache = args.cache + t * (args.mixes + 1);
      total += grad, grad_alpha[std::min<i64>(m / args.streams, 2)] += grad * cache[m] * cache[args.mixes];
    }
    args.grad_bias[m] = total;
  }
  std::copy_n(grad_alpha, std::min<i64>(args.mixes / args.streams, 3), args.grad_alpha);
  for (i64 c = 0; args.gain && c < args.hidden; c += kLanes) {
    Vec total{};
    for (i64 group = 0; group < shared.groups; ++group)
      total += load(shared.grad_gains + group * shared.gain_stride + c);
    store(args.grad_gain + c, total, args.hidden - c);
  }
}

template <class T, int N>
void backward(const MhcArgs& args, int threads) {
  enum : i64 { packed, tokens_done, events };
  const int workers = mhc_workers(args, threads);
  const i64 width = args.streams * args.hidden;
  prefer_huge_pages(args.grad_x, args.tokens * width);
  prefer_huge_pages(args.grad_y, args.tokens * args.hidden);
  Scratch scratch;
  const Shared shared(scratch, args);
  auto tokens = scratch.each<Tokens<T, N>>(workers, &shared);
  auto outers = scratch.each<OuterProduct<Widened>>(args.grad_phi ? workers : 0);
  TaskGraph<Stage> graph(events, workers);
  if (args.mixes) graph.add({Stage::pack, 0, kNoEvent, packed}, args.streams, 1, 1);
  graph.add({Stage::tokens, 0, packed, tokens_done}, shared.groups, 1, 4);
  if (args.mixes) graph.add({Stage::reduce, 0, tokens_done, kNoEvent}, 1, 1, 0);
  if (args.grad_phi) graph.add({Stage::phi_rms, 0, tokens_done, kNoEvent}, width, 512, 1);
  graph.run({"pack", nullptr, "phi_rms", "reduce"}, [&](const Task<Stage>& task, int worker) {
    profile::own(profile::kNoOwner);
    if (task.stage == Stage::pack) {
      for (i64 i = task.begin; i < task.end; ++i)
        pack_column_major<Widened>([&](i64 m) { return args.phi + m * width + i * args.hidden; }, args.hidden,
                                   args.mixes, shared.phi + i * shared.stream_size);
    } else if (task.stage == Stage::tokens) {
      for (i64 group = task.begin; group < task.end; ++group) tokens[worker].run(group);
    } else if (task.stage == Stage::phi_rms) {
      const View left{shared.grad_projected, Dtype::f32, 0, args.mixes, 1};
      const View out{args.grad_phi + task.begin, Dtype::f32, 0, width, 1};
      outers[worker].multiply({left, nullptr}, {offset(shared.mixed, 0, 0, task.begin), nullptr}, args.tokens, out, 0,
                              args.mixes, task.end - task.begin);
    } else {
      reduce(shared);
    }
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_mhc_backward, MhcArgs) {
  return hmc::enter(args, size, threads, [](const hmc::MhcArgs& mhc, int count) {
    hmc::with_streams(mhc, [&](auto type, auto streams) { hmc::backward<decltype(type), streams.value>(mhc, count); });
  });
}
