// Dense attention with a running softmax, so that no matrix of scores is ever stored.
#include "core/entry.h"
#include "ops/attention.h"

namespace hmc {
namespace {

enum class Stage { pack, attend };
constexpr i64 kQueryBlock = 96;

template <class PackedLane>
class Forward {
  using Value = typename PackedLane::Value;

 public:
  Forward(const AttentionArgs& args, int threads)
      : args_(args),
        workers_(attention_workers(args, threads)),
        keys_(scratch_, args, args.k, args.width, PackedHeads<PackedLane>::over_width),
        values_(scratch_, args, args.v, args.value_width, PackedHeads<PackedLane>::over_keys),
        buffers_(scratch_.each<Buffers>(workers_, &args)) {}

  void run() {
    const i64 heads = args_.batch * args_.heads, key_heads = args_.batch * args_.key_heads;
    TaskGraph<Stage> graph(key_heads, workers_);  // event h: key head h is packed
    for (i64 h = 0; h < key_heads; ++h)
      graph.add({Stage::pack, h, kNoEvent, h}, args_.keys, kKeyBlock, 1.0 / key_heads);
    // Later queries see more keys, so the pieces are unequal: ask for more of them.
    for (i64 h = 0; h < heads; ++h)
      graph.add({Stage::attend, h, h / (heads / key_heads), kNoEvent}, args_.queries, kQueryBlock, 4.0 / heads);
    graph.run({"pack", "attend"}, [&](const Task<Stage>& task, int worker) {
      if (task.stage == Stage::pack)
        for (i64 key = task.begin; key < task.end; key += kKeyBlock)
          keys_.pack(task.owner, key), values_.pack(task.owner, key);
      else
        for (i64 row = task.begin; row < task.end; row += kQueryBlock)
          attend(buffers_[worker], task.owner, task.waits, row, std::min(kQueryBlock, task.end - row));
    });
  }

 private:
  struct Buffers {
    Buffers(Scratch& scratch, const AttentionArgs* args)
        : queries(scratch.take<float>(kQueryBlock * row_words<PackedLane>(args->width))),
          scores(scratch.take<float>(kTileRows * kKeyBlock)),
          totals(scratch.take<float>(kQueryBlock * round_up(args->value_width, kStrip))),
          shares(scratch.take<Value>(kTileRows * kKeyBlock)) {}
    float *queries, *scores, *totals;
    Value* shares;
  };

  void attend(const Buffers& buffers, i64 head, i64 key_head, i64 row, i64 count) {
    const Visibility visible(args_, head);
    const i64 query_stride = row_words<PackedLane>(args_.width), stride = round_up(args_.value_width, kStrip);
    const float scale = args_.scale;
    gather_words<PackedLane>(
        head_of(args_.q, head, args_.heads), count, args_.width, [&](i64 r) { return row + r; }, buffers.queries);
    std::fill_n(buffers.totals, count * stride, 0.0f);
    float largest[kQueryBlock], mass[kQueryBlock];
    const float sink = sink_of(args_, head % args_.heads);
    std::fill_n(largest, count, sink), std::fill_n(mass, count, sink != -INFINITY);
    i64 pairs = 0;

    for (i64 key = 0; key < args_.keys; key += kKeyBlock)
      for (i64 top = 0, rows; top < count; top += rows) {
        rows = even_piece(count - top, kTileRows);
        const Span span = visible.span(row + top, rows, key);
        if (span.begin >= span.end) continue;
        pairs += rows * (span.end - span.begin);
        keys_.scores(key_head, key, span, buffers.queries + top * query_stride, query_stride, rows, buffers.scores);
        // Each step runs over all the rows before the next, so that their latencies overlap.
        Vec shrink = splat(0);
        float shift[kTileRows], before[round_up(kTileRows, kLanes)] = {};
        for (i64 r = 0; r < rows; ++r) {
          float* scores = buffers.scores + r * kKeyBlock;
          Vec best = splat(largest[top + r]);
          for (i64 c = span.begin; c < span.end; c += kLanes) {
            const Vec score = visible.hide(load(scores + c) * scale, row + top + r, key + c);
            store(scores + c, score);
            best = score > best ? score : best;
          }
          const float now = maximum(best);
          shift[r] = now == -INFINITY ? 0 : now;
          before[r] = std::exchange(largest[top + r], now) - shift[r];
        }
        for (i64 r = 0; r < rows; ++r) {
          if (r % kLanes == 0) shrink = exp_nonpositive(load(before + r));
          Vec added{};
          for (i64 c = span.begin; c < span.end; c += kLanes) {
            const Vec share = exp_normal(load(buffers.scores + r * kKeyBlock + c) - shift[r]);
            store(buffers.shares + r * kKeyBlock + c, share);
            added += share;
          }
          const float factor = shrink[r % kLanes];
          mass[top + r] = mass[top + r] * factor + sum(added);
          float* totals = buffers.totals + (top + r) * stride;
          for (i64 c = 0; c < stride; c += kLanes) store(totals + c, load(totals + c) * factor);
        }
        values_.accumulate(key_head, key, span, buffers.shares, rows, buffers.totals + top * stride);
      }
    profile::count(2 * pairs * (args_.width + args_.value_width), 0, PackedLane::kDtype);

    for (i64 r = 0; r < count; ++r) {
      const Row out(head_of(args_.out, head, args_.heads), row + r, args_.value_width);
      const float inverse = mass[r] == 0 ? 0 : 1 / mass[r];  // a query that sees nothing gives zeros
      for (i64 c = 0; c < out.size; c += kLanes) out.set(c, load(buffers.totals + r * stride + c) * inverse);
      args_.log_sums[head * args_.queries + row + r] = mass[r] == 0 ? 0 : largest[r] + std::log(mass[r]);
    }
  }

  const AttentionArgs& args_;
  const int workers_;
  Scratch scratch_;
  const PackedHeads<PackedLane> keys_, values_;
  std::vector<Buffers> buffers_;
};

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_attention_forward, AttentionArgs) {
  return hmc::enter(args, size, threads, [](const hmc::AttentionArgs& attention, int count) {
    if (attention.queries <= hmc::kFewQueries) return hmc::attend_few(attention, count);
    hmc::with_packed_lane(attention.q.view.dtype,
                          [&](auto lane) { hmc::Forward<decltype(lane)>(attention, count).run(); });
  });
}
