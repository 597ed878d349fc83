// The backward of dense attention. Each query head sums its own gradients for the keys and values, and the
// heads of a group are added in order afterwards, so the result is the same on any number of threads.
#include "core/entry.h"
#include "ops/attention.h"

namespace hmc {
namespace {

enum class Stage { pack, head_grad, reduce };
constexpr i64 kQueryBlock = 64, kKeyTile = 64;

template <class PackedLane>
class Backward {
  using Value = typename PackedLane::Value;
  using Packed = PackedHeads<PackedLane>;
  static constexpr i64 kBlockWords = kQueryBlock / PackedLane::kDepth;

 public:
  Backward(const AttentionArgs& args, int threads)
      : args_(args),
        workers_(attention_workers(args, threads)),
        group_(args.heads / args.key_heads),
        keys_(scratch_, args, args.k, args.width, Packed::over_width),
        values_(scratch_, args, args.v, args.value_width, Packed::over_width),
        key_rows_(scratch_, args, args.k, args.width, Packed::over_keys),
        grad_keys_(head_totals(args.width)),
        grad_values_(head_totals(args.value_width)),
        buffers_(scratch_.each<Buffers>(workers_, &args)) {}

  void run() {
    const i64 key_heads = args_.batch * args_.key_heads;
    TaskGraph<Stage> graph(2 * key_heads, workers_);  // event h: key head h is packed; key_heads + h: its group is done
    for (i64 h = 0; h < key_heads; ++h)
      graph.add({Stage::pack, h, kNoEvent, h}, args_.keys, kKeyBlock, 1.0 / key_heads);
    for (i64 h = 0; h < key_heads * group_; ++h)
      graph.add({Stage::head_grad, h, h / group_, key_heads + h / group_}, 1, 1, 0);
    for (i64 h = 0; h < key_heads; ++h)
      graph.add({Stage::reduce, h, key_heads + h, kNoEvent}, args_.keys, 1, 1.0 / key_heads);
    graph.run({"pack", "head_grad", "reduce"}, [&](const Task<Stage>& task, int worker) {
      if (task.stage == Stage::pack) {
        for (i64 key = task.begin; key < task.end; key += kKeyBlock)
          for (const Packed* packed : {&keys_, &values_, &key_rows_}) packed->pack(task.owner, key);
      } else if (task.stage == Stage::head_grad) {
        for (const View& totals : {grad_keys_, grad_values_})
          Row(offset(totals, task.owner, 0, 0), 0, totals.batch_stride).clear();
        for (i64 row = 0; row < args_.queries; row += kQueryBlock)
          block_grad(buffers_[worker], task.owner, row, std::min(kQueryBlock, args_.queries - row));
      } else {
        reduce(task, grad_keys_, args_.grad_k, args_.width);
        reduce(task, grad_values_, args_.grad_v, args_.value_width);
      }
    });
  }

 private:
  // Rows of the queries or of the output's gradient, as the left and as the right operand of a product.
  struct Block {
    Block(Scratch& scratch, i64 width)
        : width(width),
          stride(row_words<PackedLane>(width)),
          left(scratch.take<float>(kQueryBlock * stride)),
          right(scratch.take<float>(packed_size(width, kBlockWords))) {}
    void fill(const View& from, i64 count) const {
      gather_words<PackedLane>(from, count, width, [](i64 r) { return r; }, left);
      auto row_at = [&](i64 r) { return reinterpret_cast<const Value*>(left + r * stride); };
      pack_column_major<PackedLane>(row_at, width, count, right);
    }
    i64 width, stride;
    float *left, *right;
  };

  struct Buffers {
    Buffers(Scratch& scratch, const AttentionArgs* args)
        : queries(scratch, args->width),
          grads(scratch, args->value_width),
          scores(scratch.take<float>(2 * kTileRows * kKeyBlock)),
          totals(scratch.take<float>(kQueryBlock * round_up(args->width, kStrip))),
          packed(scratch.take<float>(packed_size(kKeyTile, kBlockWords))),
          shares(scratch.take<Value>(kQueryBlock * kKeyBlock)),
          grad_scores(scratch.take<Value>(kQueryBlock * kKeyBlock)) {}
    Block queries, grads;
    float *scores, *totals, *packed;
    Value *shares, *grad_scores;
  };

  View head_totals(i64 width) {
    View totals = scratch_.matrix(Dtype::f32, args_.batch * args_.heads * args_.keys, round_up(width, kStrip));
    totals.batch_stride = args_.keys * totals.row_stride;
    return totals;
  }

  void block_grad(const Buffers& buffers, i64 head, i64 row, i64 count) {
    const Visibility visible(args_, head);
    const i64 key_head = head / group_, stride = round_up(args_.width, kStrip);
    const float scale = args_.scale, *log_sums = args_.log_sums + head * args_.queries + row;
    auto rows_of = [&](const Heads& heads) { return offset(head_of(heads, head, args_.heads), 0, row, 0); };
    buffers.queries.fill(rows_of(args_.q), count);
    buffers.grads.fill(rows_of(args_.grad_out), count);
    std::fill_n(buffers.totals, count * stride, 0.0f);
    float means[kQueryBlock];  // <grad_out, out>
    for (i64 r = 0; r < count; ++r) {
      const Row out(rows_of(args_.out), r, args_.value_width), grad(rows_of(args_.grad_out), r, args_.value_width);
      Vec dot{};
      for (i64 c = 0; c < out.size; c += kLanes) dot += out.get(c) * grad.get(c);
      means[r] = sum(dot);
    }

    float *scores = buffers.scores, *grad_shares = scores + kTileRows * kKeyBlock;
    for (i64 key = 0; key < args_.keys; key += kKeyBlock) {
      const Span span = visible.span(row, count, key);
      if (span.begin >= span.end) continue;
      profile::count(2 * count * (span.end - span.begin) * (3 * args_.width + 2 * args_.value_width), 0,
                     PackedLane::kDtype);
      for (i64 top = 0, rows; top < count; top += rows) {
        rows = even_piece(count - top, kTileRows);
        keys_.scores(key_head, key, span, buffers.queries.left + top * buffers.queries.stride, buffers.queries.stride,
                     rows, scores);
        values_.scores(key_head, key, span, buffers.grads.left + top * buffers.grads.stride, buffers.grads.stride, rows,
                       grad_shares);
        for (i64 r = 0; r < rows; ++r)
          for (i64 c = span.begin; c < span.end; c += kLanes) {
            const i64 at = r * kKeyBlock + c, to = top * kKeyBlock + at;
            const Vec share =
                exp_normal(visible.hide(load(scores + at) * scale - log_sums[top + r], row + top + r, key + c));
            store(buffers.shares + to, share);
            store(buffers.grad_scores + to, share * scale * (load(grad_shares + at) - means[top + r]));
          }
        key_rows_.accumulate(key_head, key, span, buffers.grad_scores + top * kKeyBlock, rows,
                             buffers.totals + top * stride);
      }
      add_to_keys(buffers, buffers.shares, buffers.grads, count, span, offset(grad_values_, head, key, 0));
      add_to_keys(buffers, buffers.grad_scores, buffers.queries, count, span, offset(grad_keys_, head, key, 0));
    }
    for (i64 r = 0; r < count; ++r) Row(rows_of(args_.grad_q), r, args_.width).write(buffers.totals + r * stride);
  }

  // totals[k] += the sum over the block's rows r of by_key[r, k] times row r of `block`.
  void add_to_keys(const Buffers& buffers, const Value* by_key, const Block& block, i64 count, Span span,
                   const View& totals) {
    for (i64 key = span.begin; key < span.end; key += kKeyTile) {
      const i64 keys = std::min(kKeyTile, span.end - key);
      pack_column_major<PackedLane>([&](i64 r) { return by_key + r * kKeyBlock + key; }, keys, count, buffers.packed);
      float* out = static_cast<float*>(totals.data) + key * totals.row_stride;
      multiply_packed<PackedLane>(buffers.packed, block.right, count, keys, totals.row_stride, out, totals.row_stride,
                                  out, totals.row_stride);
    }
  }

  void reduce(const Task<Stage>& task, const View& totals, const Heads& grad, i64 width) {
    for (i64 key = task.begin; key < task.end; ++key) {
      const Row out(head_of(grad, task.owner, args_.key_heads), key, width);
      const float* from = static_cast<float*>(offset(totals, task.owner * group_, key, 0).data);
      for (i64 c = 0; c < width; c += kLanes) {
        Vec total{};
        for (i64 h = 0; h < group_; ++h) total += load(from + h * totals.batch_stride + c);
        out.set(c, total);
      }
    }
  }

  const AttentionArgs& args_;
  const int workers_;
  const i64 group_;
  Scratch scratch_;
  const Packed keys_, values_, key_rows_;
  const View grad_keys_, grad_values_;  // [query head, key, width]
  std::vector<Buffers> buffers_;
};

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_attention_backward, AttentionArgs) {
  return hmc::enter(args, size, threads, [](const hmc::AttentionArgs& attention, int count) {
    hmc::with_packed_lane(attention.q.view.dtype,
                          [&](auto lane) { hmc::Backward<decltype(lane)>(attention, count).run(); });
  });
}
