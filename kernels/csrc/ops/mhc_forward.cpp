// The hyper-connection megakernel. A block of tokens goes through every stage while it is in cache: the last
// block's post, the projection, the mixes, the collapse and the norm.
#include "core/entry.h"
#include "ops/mhc.h"

namespace hmc {
namespace {

template <class T, int N>
class Forward {
 public:
  Forward(Scratch& scratch, const MhcArgs* args)
      : args_(*args),
        mixed_(args->y.data ? args->x_out : args->x),
        mixer_(scratch, *args, false),
        h_(scratch.take<float>(args->hidden + kLanes)) {}

  void run(i64 begin, i64 end) {
    const i64 n = args_.streams, shard = begin / kMhcTokens, values = (end - begin) * args_.hidden;
    if (args_.y.data) {
      profile::stage("post", shard);
      profile::count(2 * n * (args_.last_comb ? n + 1 : 1) * values, (2 * n + 1) * values * sizeof(T));
      for (i64 t = begin; t < end; ++t) post(t);
    }
    if (!args_.mixes) return;
    profile::stage("phi_rms", shard);
    profile::count(2 * (args_.mixes + 1) * n * values, n * values * sizeof(T));
    project(begin, end);
    profile::stage("mapping+sinkhorn", shard);
    profile::count(0, 2 * (end - begin) * args_.mixes * sizeof(float));
    for (i64 t = begin; t < end; t += kLanes) {
      mixer_.forward(t, std::min<i64>(kLanes, end - t));
      mixer_.write_pre(args_.pre + t * n);
      if (args_.mixes > n) mixer_.write_post(args_.post + t * n);
      if (args_.mixes > 2 * n) mixer_.write_comb(args_.comb + t * n * n);
    }
    profile::stage(args_.gain ? "pre+rms_norm" : "pre", shard);
    profile::count((2 * n + 4) * values, (n + 1) * values * sizeof(T));
    for (i64 t = begin; t < end; ++t) collapse_and_norm(t);
  }

 private:
  static constexpr int kDotTokens = kRegisters / 8, kDotRows = 6;
  static constexpr i64 kDotDepth = 2048;  // this much of phi stays in L2 while the block passes over it

  void post(i64 t) const {
    const i64 n = N ? N : args_.streams, hidden = args_.hidden;
    const T *x = row_of<T>(args_.x, t), *y = row_of<T>(args_.y, t);
    T* out = row_of<T>(args_.x_out, t);
    const bool combined = args_.last_comb;
    float post[kMostStreams], comb[kMostStreams * kMostStreams];
    std::copy_n(args_.last_post + t * n, n, post);
    if (combined) std::copy_n(args_.last_comb + t * n * n, n * n, comb);
    each_vector(0, hidden, [&](i64 c, i64 count) HMC_INLINED {
      Vec streams[N ? N : kMostStreams];
      for (i64 i = 0; i < n; ++i) streams[i] = load(x + i * hidden + c, count);
      const Vec added = load(y + c, count);
      HMC_UNROLL
      for (i64 j = 0; j < n; ++j) {
        Vec total = post[j] * added;
        if (combined)
          for (i64 i = 0; i < n; ++i) total += comb[i * n + j] * streams[i];
        else
          total += streams[j];
        store(out + j * hidden + c, total, count);
      }
    });
  }

  // Fills the block's rows of the cache.
  void project(i64 begin, i64 end) const {
    const i64 width = args_.streams * args_.hidden, stride = args_.mixes + 1;
    std::fill(args_.cache + begin * stride, args_.cache + end * stride, 0.0f);
    for (i64 k = 0; k < width; k += kDotDepth) {
      const i64 stop = std::min(k + kDotDepth, width);
      for (i64 t = begin; t < end; ++t) args_.cache[t * stride + args_.mixes] += squares(t, k, stop);
      i64 t = begin;
      for (; t + kDotTokens <= end; t += kDotTokens)
        for (i64 m = 0; m < args_.mixes; m += kDotRows) dots<kDotTokens>(t, m, k, stop);
      for (; t < end; ++t)
        for (i64 m = 0; m < args_.mixes; m += kDotRows) dots<1>(t, m, k, stop);
    }
    for (i64 t = begin; t < end; ++t) {
      float& last = args_.cache[t * stride + args_.mixes];
      last = 1 / std::sqrt(last / width + float(args_.norm_epsilon));
    }
  }

  float squares(i64 t, i64 begin, i64 end) const {
    const T* x = row_of<T>(mixed_, t);
    Vec totals[4] = {};
    for (; begin + 4 * kLanes <= end; begin += 4 * kLanes) {
      HMC_UNROLL
      for (int i = 0; i < 4; ++i) totals[i] += load(x + begin + i * kLanes) * load(x + begin + i * kLanes);
    }
    for (; begin < end; begin += kLanes) totals[0] += load(x + begin, end - begin) * load(x + begin, end - begin);
    return sum(totals[0] + totals[1] + totals[2] + totals[3]);
  }

  template <int Tokens>
  __attribute__((noinline)) void dots(i64 token, i64 mix, i64 begin, i64 end) const {
    const T* x[Tokens];
    const float* phi[kDotRows];
    for (int t = 0; t < Tokens; ++t) x[t] = row_of<T>(mixed_, token + t);
    for (int r = 0; r < kDotRows; ++r)  // rows past the last repeat it, and are dropped
      phi[r] = args_.phi + std::min(mix + r, args_.mixes - 1) * args_.streams * args_.hidden;
    float results[Tokens][kDotRows] = {};
    auto add = [&](i64 from, i64 to, i64 count) HMC_INLINED {
      Vec totals[Tokens][kDotRows] = {};
      for (i64 c = from; c < to; c += kLanes) {
        Vec values[Tokens];
        HMC_UNROLL
        for (int t = 0; t < Tokens; ++t) values[t] = load(x[t] + c, count);
        HMC_UNROLL
        for (int r = 0; r < kDotRows; ++r) {
          const Vec weights = load(phi[r] + c, count);
          HMC_UNROLL
          for (int t = 0; t < Tokens; ++t) totals[t][r] += values[t] * weights;
        }
      }
      HMC_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        HMC_UNROLL
        for (int r = 0; r < kDotRows; ++r) results[t][r] += sum(totals[t][r]);
      }
    };
    const i64 whole = end - (end - begin) % kLanes;
    add(begin, whole, kLanes);
    if (whole < end) add(whole, end, end - whole);
    for (int t = 0; t < Tokens; ++t)
      for (i64 r = 0; r < std::min<i64>(kDotRows, args_.mixes - mix); ++r)
        args_.cache[(token + t) * (args_.mixes + 1) + mix + r] += results[t][r];
  }

  void collapse_and_norm(i64 t) const {
    const float *weights = (args_.last_pre ? args_.last_pre : args_.pre) + t * args_.streams, *gain = args_.gain;
    const float scale = collapse<T, N>(args_, row_of<T>(mixed_, t), weights, h_), *h = h_;
    const bool rounded = args_.round_before_gain;
    T* out = row_of<T>(args_.out, t);
    each_vector(0, args_.hidden, [&](i64 c, i64 count) HMC_INLINED {
      if (!gain) return store(out + c, load(h + c), count);
      const Vec normed = load(h + c) * scale;
      store(out + c, load(gain + c, count) * (rounded ? Codec<T>::decode(Codec<T>::encode(normed)) : normed), count);
    });
  }

  const MhcArgs& args_;
  const View mixed_;  // the streams that are projected and collapsed
  Mixer mixer_;
  float* h_;
};

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_mhc_forward, MhcArgs) {
  using namespace hmc;
  return enter(args, size, threads, [](const MhcArgs& mhc, int count) {
    with_streams(mhc, [&](auto type, auto streams) {
      const int workers = mhc_workers(mhc, count);
      prefer_huge_pages(mhc.x_out, mhc.tokens * mhc.streams * mhc.hidden);
      prefer_huge_pages(mhc.out, mhc.tokens * mhc.hidden);
      Scratch scratch;
      auto forwards = scratch.each<Forward<decltype(type), streams.value>>(workers, &mhc);
      parallel_for(ceil_div(mhc.tokens, kMhcTokens), workers, [&](i64 block, int worker) {
        forwards[worker].run(block * kMhcTokens, std::min(mhc.tokens, (block + 1) * kMhcTokens));
      });
    });
  });
}
