// The lightning indexer: scores every visible key, and keeps the best or the softmax's statistics. The heads'
// scores are summed a strip of keys at a time, so they never leave L1.
#include <functional>

#include "core/entry.h"
#include "ops/selection.h"

namespace hmc {
namespace {

enum class Stage { pack, score };
// This many queries share each read of a strip of keys.
constexpr i64 kQueries = 8;

// Integers in the order of the floats, with NaN last and both zeros equal. All are above kBelowAll.
constexpr std::int32_t kBelowAll = INT32_MIN;
HMC_INLINE Ints ranks_of(Vec x) {
  const Ints bits = (Ints)x, size = bits & INT32_MAX;
  return x != x ? Ints{} + INT32_MAX : bits < 0 ? -size : size;
}

template <class PackedLane>
class Indexer {
 public:
  Indexer(Scratch& scratch, const IndexerArgs* args, const float* packed, i64 most)
      : args_(*args),
        packed_(packed),
        words_(ceil_div(args->width, PackedLane::kDepth)),
        stride_(most + 2 * kStrip + kLanes),
        queries_(scratch.take<float>(kQueries * args->heads * row_words<PackedLane>(args->width))),
        by_head_(scratch.take<float>(args->heads * kStrip)),
        scores_(scratch.take<float>(kQueries * stride_)),
        ranks_(scratch.take<Ints>(ceil_div(most, kLanes))),
        candidates_(scratch.take<std::uint64_t>(most)) {}

  void run(i64 first, i64 count) {
    const i64 query_size = args_.heads * row_words<PackedLane>(args_.width);
    const KeySpan* spans = args_.keys.spans + first;
    i64 low = args_.keys.count, high = 0;
    for (i64 t = 0; t < count; ++t) {
      if (spans[t].begin >= spans[t].end) continue;
      low = std::min(low, spans[t].base + spans[t].begin), high = std::max(high, spans[t].base + spans[t].end);
      gather_words<PackedLane>(
          offset(args_.q, first + t, 0, 0), args_.heads, args_.width, [](i64 h) { return h; },
          queries_ + t * query_size);
    }
    for (i64 key = low / kStrip * kStrip; key < high; key += kStrip)
      for (i64 t = 0; t < count; ++t) {
        const i64 begin = spans[t].base + spans[t].begin, end = spans[t].base + spans[t].end;
        if (begin < end && key < end && key + kStrip > begin)
          score_strip(first + t, queries_ + t * query_size, key, scores_ + t * stride_ + kStrip + key - begin);
      }
    for (i64 t = 0; t < count; ++t) {
      const float* scores = scores_ + t * stride_ + kStrip;
      const i64 visible = std::max<i64>(spans[t].end - spans[t].begin, 0);
      profile::count(2 * visible * args_.heads * args_.width, 0, PackedLane::kDtype);
      if (args_.largest) softmax(first + t, scores, visible);
      if (args_.picks) top_k(first + t, scores, visible, spans[t].begin);
    }
  }

 private:
  void score_strip(i64 query, const float* heads, i64 key, float* out) const {
    const i64 stride = row_words<PackedLane>(args_.width);
    const float *strip = packed_ + key / kStrip * strip_size(words_), *weights = args_.weights + query * args_.heads;
    Prefetch none;
    for (i64 h = 0, rows; h < args_.heads; h += rows) {
      rows = even_piece(args_.heads - h, kTileRows);
      multiply_rows<PackedLane, false>(
          rows,
          TileArgs<float>{heads + h * stride, stride, strip, words_, nullptr, 0, by_head_ + h * kStrip, kStrip, kStrip},
          none);
    }
    Vec totals[kTileVectors] = {};
    for (i64 h = 0; h < args_.heads; ++h) {
      HMC_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        totals[v] += weights[h] * at_least(load(by_head_ + h * kStrip + v * kLanes), 0);
    }
    for (int v = 0; v < kTileVectors; ++v) store(out + v * kLanes, totals[v]);
  }

  void softmax(i64 query, const float* scores, i64 count) const {
    auto at = [&](i64 j) {
      return lane_numbers() < std::int32_t(count - j) ? load(scores + j, count - j) : splat(-INFINITY);
    };
    Vec best = splat(-INFINITY), mass{};
    for (i64 j = 0; j < count; j += kLanes) best = at(j) > best ? at(j) : best;
    const float largest = args_.largest[query] = maximum(best);
    for (i64 j = 0; j < count; j += kLanes) mass += exp_normal(at(j) - largest);
    args_.mass[query] = sum(mass);
  }

  // Bisects for a rank that few more than K keys reach, and sorts only those.
  void top_k(i64 query, const float* scores, i64 count, i64 first_key) const {
    const i64 vectors = ceil_div(count, kLanes), k = std::min(args_.top_k, count);
    for (i64 v = 0; v < vectors; ++v) {
      const i64 left = count - v * kLanes;
      ranks_[v] = lane_numbers() < std::int32_t(left) ? ranks_of(load(scores + v * kLanes, left)) : Ints{} + kBelowAll;
    }
    i64 low = kBelowAll, high = INT32_MAX, above = count;  // `above` keys, at least k, rank above `low`
    while (above > k + 4 && high - low > 1) {
      const std::int32_t middle = low + (high - low) / 2;
      Ints counts{};
      for (i64 v = 0; v < vectors; ++v) counts -= ranks_[v] > middle;
      i64 found = 0;
      for (int i = 0; i < kLanes; ++i) found += counts[i];
      if (found >= k)
        low = middle, above = found;
      else
        high = middle;
    }
    const auto* ranks = reinterpret_cast<const std::int32_t*>(ranks_);
    i64 kept = 0;
    for (i64 j = 0; j < count; ++j) {  // of equal ranks, the lower key sorts first
      candidates_[kept] = std::uint64_t(i64(ranks[j]) - kBelowAll) << 32 | ~std::uint32_t(j);
      kept += ranks[j] > low;
    }
    if (kept > 2 * k) std::nth_element(candidates_, candidates_ + k, candidates_ + kept, std::greater<>());
    std::sort(candidates_, candidates_ + (kept > 2 * k ? k : kept), std::greater<>());
    for (i64 slot = 0; slot < args_.top_k; ++slot) {
      const i64 j = slot < k ? i64(~std::uint32_t(candidates_[slot])) : -1;
      args_.picks[query * args_.top_k + slot] = j < 0 ? -1 : first_key + j;
      if (args_.scores) args_.scores[query * args_.top_k + slot] = j < 0 ? -INFINITY : scores[j];
    }
  }

  const IndexerArgs& args_;
  const float* packed_;
  i64 words_, stride_;
  float *queries_, *by_head_, *scores_;  // a row of scores_ has a strip to spare on each side
  Ints* ranks_;
  std::uint64_t* candidates_;
};

template <class PackedLane>
void index(const IndexerArgs& args, int threads) {
  const Keys& keys = args.keys;
  const i64 most = most_selected(keys, args.queries), words = ceil_div(args.width, PackedLane::kDepth);
  const int workers = workers_for(args.queries * args.heads * most * args.width / kLanes, threads);
  const i64 run = std::clamp<i64>(args.queries / workers, 1, kQueries);
  Scratch scratch;
  float* packed = scratch.take<float>(packed_size(keys.count, words));
  auto indexers = scratch.each<Indexer<PackedLane>>(workers, &args, packed, most);
  TaskGraph<Stage> graph(1, workers);
  graph.add({Stage::pack, 0, kNoEvent, 0}, keys.count, kStrip, 1);
  graph.add({Stage::score, 0, 0, kNoEvent}, args.queries, run, 16);  // later queries see more, so cut finely
  graph.run({"pack", "score+topk"}, [&](const Task<Stage>& task, int worker) {
    if (task.stage == Stage::score) {
      for (i64 t = task.begin; t < task.end; t += run) indexers[worker].run(t, std::min(run, task.end - t));
      return;
    }
    with_type(keys.rows.dtype, [&](auto type) {
      pack_row_major<PackedLane>(static_cast<const decltype(type)*>(offset(keys.rows, 0, task.begin, 0).data),
                                 keys.rows.row_stride, task.end - task.begin, args.width,
                                 packed + task.begin / kStrip * strip_size(words));
    });
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_indexer, IndexerArgs) {
  return hmc::enter(args, size, threads, [](const hmc::IndexerArgs& indexer, int count) {
    hmc::with_packed_lane(indexer.q.dtype, [&](auto lane) { hmc::index<decltype(lane)>(indexer, count); });
  });
}
