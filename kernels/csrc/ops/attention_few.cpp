// Attention for decoding. A task streams a run of keys and values past all the heads that share them, and the
// runs' softmaxes are then joined.
#include "ops/attention.h"

namespace hmc {
namespace {

// A block of keys stays in cache for each of the queries and heads in turn.
constexpr i64 kBlock = 128, kTaskHeads = 32, kLeastRun = 512, kWantedTasks = 64;
constexpr i64 kPair = 2 * kLanes;

// kPair values. Of bfloat16 it takes the even ones and the odd ones, which costs one instruction each.
template <class T>
struct Pair {
  static constexpr bool kUnzips = std::is_same_v<T, BF16>;
  Vec first, second;

  static HMC_INLINE Pair at(const T* from, i64 count) {
    if constexpr (kUnzips) {
      const Bits words = read_raw<Bits>(from, count * i64(sizeof(T)));
      return {(Vec)(words << 16), (Vec)(words & 0xffff0000u)};
    }
    return {load(from, count), load(from + kLanes, count - kLanes)};
  }
  HMC_INLINE Pair in_order() const {
    return kUnzips ? Pair{shuffle<Zip<0>>(first, second), shuffle<Zip<1>>(first, second)} : *this;
  }
};

// Scores lie by key, with `Rows` heads side by side. This joins the lanes of each head.
template <int Rows, int Size = kLanes / 2, class Join>
HMC_INLINE Vec by_head(Vec x, Join join) {
  if constexpr (Size < Rows)
    return x;
  else
    return by_head<Rows, Size / 2>(join(x, shuffle<SwapBlocks<Size>>(x, x)), join);
}

template <class T>
class FewQueries {
 public:
  FewQueries(const AttentionArgs& args, int threads)
      : args_(args),
        workers_(workers_for(args.batch * args.heads * args.queries * args.keys * args.width / 2, threads)),
        group_(args.heads / args.key_heads),
        pieces_(ceil_div(group_, kTaskHeads)),
        owners_(args.batch * args.key_heads * pieces_),
        run_(std::max(kLeastRun, round_up(ceil_div(args.keys, ceil_div(kWantedTasks, owners_)), kBlock))),
        runs_(ceil_div(args.keys, run_)),
        query_size_(round_up(args.width, kPair)),
        total_size_(round_up(args.value_width, kPair)),
        task_heads_(std::min(kTaskHeads, round_up(group_, 4))),
        queries_(scratch_.take<float>(workers_ * args.queries * task_heads_ * query_size_)),
        states_(scratch_.take<float>(owners_ * runs_ * args.queries * task_heads_ * state_size())) {}

  void run() {
    TaskGraph<Stage> graph(owners_, workers_);
    for (i64 owner = 0; owner < owners_; ++owner)
      for (i64 run = 0; run < runs_; ++run) graph.add({Stage::attend, owner, kNoEvent, owner, run});
    for (i64 owner = 0; runs_ > 1 && owner < owners_; ++owner) graph.add({Stage::join, owner, owner, kNoEvent});
    graph.run({"attend", "join"}, [&](const Task<Stage>& task, int worker) {
      if (task.stage == Stage::attend) attend(task.owner, task.begin, worker);
      if (task.stage == Stage::join || runs_ == 1) join(task.owner);
    });
  }

 private:
  enum class Stage { attend, join };
  // The keys of a block that one query sees. Pointers beyond the count repeat the last.
  struct Seen {
    const T *keys[kBlock + 2 * kLanes], *values[kBlock + 2 * kLanes];
    i64 count = 0;
  };

  // One head's state is its weighed values, its largest score and its mass.
  i64 state_size() const { return total_size_ + kLanes; }
  float* state(i64 owner, i64 run, i64 query, i64 head) const {
    return states_ + (((owner * runs_ + run) * args_.queries + query) * task_heads_ + head) * state_size();
  }
  // It counts through the batch.
  i64 first_head(i64 owner) const { return owner / pieces_ * group_ + owner % pieces_ * kTaskHeads; }
  i64 heads_of(i64 owner) const { return std::min(kTaskHeads, group_ - owner % pieces_ * kTaskHeads); }

  void attend(i64 owner, i64 run, int worker) const {
    const i64 first = first_head(owner), heads = heads_of(owner), end = std::min(args_.keys, (run + 1) * run_);
    const i64 padded = heads > 2 ? round_up(heads, 4) : heads;
    float* queries = queries_ + worker * args_.queries * task_heads_ * query_size_;
    for (i64 t = 0; t < args_.queries; ++t)
      for (i64 h = 0; h < padded; ++h) {
        const View own = offset(head_of(args_.q, first + std::min(h, heads - 1), args_.heads), 0, t, 0);
        float *to = queries + (t * task_heads_ + h) * query_size_, *totals = state(owner, run, t, h);
        for (i64 c = 0; c < query_size_; c += kPair) {
          const auto pair = Pair<T>::at(static_cast<const T*>(own.data) + c, args_.width - c);
          store(to + c, pair.first * float(args_.scale)), store(to + c + kLanes, pair.second * float(args_.scale));
        }
        std::fill_n(totals, state_size(), 0.0f), totals[total_size_] = -INFINITY;
      }
    const i64 begin = run * run_, each = ceil_div(end - begin, kStreams);
    for (i64 key = 0; key < each; key += kBlock / kStreams)
      for (i64 t = 0; t < args_.queries; ++t) {
        Seen seen;
        select(owner / pieces_, t, {begin + key, args_.causal ? std::min(end, t + 1) : end}, each,
               std::min(kBlock / kStreams, each - key), seen);
        profile::count(2 * seen.count * heads * (args_.width + args_.value_width),
                       t ? 0 : seen.count * (args_.width + args_.value_width) * sizeof(T));
        for (i64 h = 0; seen.count && h < heads; h += 4) {
          const float* own = queries + (t * task_heads_ + h) * query_size_;
          const auto step = heads == 1   ? &FewQueries::step<1>
                            : heads == 2 ? &FewQueries::step<2>
                                         : &FewQueries::step<4>;
          (this->*step)(seen, own, state(owner, run, t, h), t == 0 && h == 0);
        }
      }
  }

  // A block is `rows` keys from each of several places in the span, which lie `each` apart.
  void select(i64 key_head, i64 query, Span span, i64 each, i64 rows, Seen& seen) const {
    const View k = head_of(args_.k, key_head, args_.key_heads), v = head_of(args_.v, key_head, args_.key_heads);
    const std::uint8_t* mask =
        args_.mask ? args_.mask + key_head / args_.key_heads * args_.mask_batch_stride + query * args_.mask_row_stride
                   : nullptr;
    i64 count = 0;
    for (i64 i = span.begin; i < span.begin + rows; ++i)
      for (i64 j = i; j < span.end; j += each) {
        seen.keys[count] = static_cast<const T*>(k.data) + j * k.row_stride;
        seen.values[count] = static_cast<const T*>(v.data) + j * v.row_stride;
        count += !mask || mask[j];
      }
    if ((seen.count = count)) std::fill_n(seen.keys + count, kLanes, seen.keys[count - 1]);
    if (count) std::fill_n(seen.values + count, kLanes, seen.values[count - 1]);
  }

  // Adds a block to the states of `Rows` heads. The first heads to read it fetch its values, and the next keys.
  template <int Rows>
  void step(const Seen& seen, const float* queries, float* states, bool fetches) const {
    constexpr int kKeys = kLanes / Rows;
    Vec scores[kBlock / kKeys], before, best;
    const i64 vectors = ceil_div(seen.count, kKeys), stride = state_size();
    for (int i = 0; i < kLanes; ++i) before[i] = best[i] = states[i % Rows * stride + total_size_];
    auto larger = [](Vec a, Vec b) { return b > a ? b : a; };
    for (i64 i = 0; i < vectors; ++i) {
      for (int j = 0; fetches && j < kKeys; ++j) fetch(seen.values[i * kKeys + j], args_.value_width);
      const Vec found = score<Rows>(seen.keys + i * kKeys, queries);
      scores[i] = lane_numbers() < std::int32_t((seen.count - i * kKeys) * Rows) ? found : splat(-INFINITY);
      best = larger(best, scores[i]);
    }
    best = by_head<Rows>(best, larger);
    const Vec shift = best == -INFINITY ? Vec{} : best, shrink = exp_nonpositive(before - shift);
    Vec mass{};
    for (i64 i = 0; i < vectors; ++i) mass += scores[i] = exp_normal(scores[i] - shift);
    mass = by_head<Rows>(mass, [](Vec a, Vec b) { return a + b; });
    for (int r = 0; r < Rows; ++r) {
      float* own = states + r * stride + total_size_;
      own[0] = best[r], own[1] = own[1] * shrink[r] + mass[r];
    }
    constexpr int kPairs = std::min(4, kRegisters / 4 / Rows);
    const float* shares = reinterpret_cast<const float*>(scores);
    i64 c = 0;
    for (; c + kPairs * kPair <= args_.value_width; c += kPairs * kPair)
      weigh<Rows, kPairs>(seen, shares, c, kPair, shrink, states, fetches && c == 0);
    for (; c < args_.value_width; c += kPair)
      weigh<Rows, 1>(seen, shares, c, args_.value_width - c, shrink, states, fetches && c == 0);
  }

  static HMC_INLINE void fetch(const T* row, i64 width) {
    for (i64 c = 0; c < width; c += kCacheLine / sizeof(T)) __builtin_prefetch(row + c, 0, 2);
  }

  template <int Rows>
  HMC_INLINE Vec score(const T* const* keys, const float* queries) const {
    const i64 width = args_.width, stride = query_size_;
    Vec totals[kLanes] = {};
    auto add = [&](i64 c, i64 count) __attribute__((always_inline)) {
      HMC_UNROLL
      for (int j = 0; j < kLanes / Rows; ++j) {
        const auto key = Pair<T>::at(keys[j] + c, count);
        HMC_UNROLL
        for (int r = 0; r < Rows; ++r) {
          totals[j * Rows + r] += key.first * load(queries + r * stride + c);
          totals[j * Rows + r] += key.second * load(queries + r * stride + c + kLanes);
        }
      }
    };
    i64 c = 0;
    for (; c + kPair <= width; c += kPair) add(c, kPair);
    if (c < width) add(c, width - c);
    return sums(totals);
  }

  template <int Rows, int Pairs>
  HMC_INLINE void weigh(const Seen& seen, const float* shares, i64 column, i64 count, Vec shrink, float* states,
                        bool fetches) const {
    Vec totals[Rows][2 * Pairs];
    HMC_UNROLL
    for (int i = 0; i < Rows * 2 * Pairs; ++i)
      totals[i % Rows][i / Rows] =
          load(states + i % Rows * state_size() + column + i / Rows * kLanes) * shrink[i % Rows];
    for (i64 j = 0; j < seen.count; ++j, shares += Rows) {
      if (fetches) fetch(seen.keys[j] + kBlock / kStreams * args_.k.view.row_stride, args_.width);
      HMC_UNROLL
      for (int p = 0; p < Pairs; ++p) {
        const auto value = Pair<T>::at(seen.values[j] + column + p * kPair, count);
        HMC_UNROLL
        for (int r = 0; r < Rows; ++r)
          totals[r][2 * p] += shares[r] * value.first, totals[r][2 * p + 1] += shares[r] * value.second;
      }
    }
    HMC_UNROLL
    for (int i = 0; i < Rows * 2 * Pairs; ++i)
      store(states + i % Rows * state_size() + column + i / Rows * kLanes, totals[i % Rows][i / Rows]);
  }

  void join(i64 owner) const {
    for (i64 t = 0; t < args_.queries; ++t)
      for (i64 h = 0, head = first_head(owner); h < heads_of(owner); ++h, ++head) {
        const float sink = sink_of(args_, head % args_.heads);
        float largest = sink, factors[kWantedTasks];
        for (i64 run = 0; run < runs_; ++run) largest = std::max(largest, state(owner, run, t, h)[total_size_]);
        if (largest == -INFINITY) largest = 0;
        float mass = std::exp(sink - largest);
        for (i64 run = 0; run < runs_; ++run) {
          const float* own = state(owner, run, t, h) + total_size_;
          mass += own[1] * (factors[run] = std::exp(own[0] - largest));
        }
        const float inverse = mass == 0 ? 0 : 1 / mass;  // a query that sees nothing gives zeros
        const Row out(head_of(args_.out, head, args_.heads), t, args_.value_width);
        for (i64 c = 0; c < out.size; c += kPair) {
          Pair<T> total{};
          for (i64 run = 0; run < runs_; ++run) {
            const float* own = state(owner, run, t, h) + c;
            total.first += load(own) * factors[run], total.second += load(own + kLanes) * factors[run];
          }
          out.set(c, total.in_order().first * inverse), out.set(c + kLanes, total.in_order().second * inverse);
        }
        args_.log_sums[head * args_.queries + t] = mass == 0 ? 0 : largest + std::log(mass);
      }
  }

  const AttentionArgs& args_;
  const int workers_;
  // A task's owner is a key head with up to kTaskHeads of its query heads. The runs follow from the shapes alone.
  const i64 group_, pieces_, owners_, run_, runs_, query_size_, total_size_, task_heads_;
  Scratch scratch_;
  float *const queries_, *const states_;
};

}  // namespace

void attend_few(const AttentionArgs& args, int threads) {
  with_type(args.q.view.dtype, [&](auto type) { FewQueries<decltype(type)>(args, threads).run(); });
}

}  // namespace hmc
