// What the two directions of dense attention share: packed keys and values, and which keys a query sees.
#pragma once

#include <cmath>

#include "core/gemm.h"
#include "core/math.h"
#include "core/tasks.h"

namespace hmc {

// A block of keys and its values stay in L2 while a block of queries passes over them.
constexpr i64 kKeyBlock = 256;

struct Span {
  i64 begin, end;
};

// The keys or values of every head, packed a block at a time as the right operand of a product.
template <class PackedLane>
class PackedHeads {
 public:
  enum Contract { over_width, over_keys };

  PackedHeads(Scratch& scratch, const AttentionArgs& args, const Heads& heads, i64 width, Contract contract)
      : args_(args),
        heads_(heads),
        width_(width),
        contract_(contract),
        blocks_(ceil_div(args.keys, kKeyBlock)),
        size_(contract == over_width ? packed_size(kKeyBlock, ceil_div(width, PackedLane::kDepth))
                                     : packed_size(width, kKeyBlock / PackedLane::kDepth)),
        data_(scratch.take<float>(args.batch * args.key_heads * blocks_ * size_)) {}

  // `head` counts through the batch, and `key` is the first of a block.
  float* block(i64 head, i64 key) const { return data_ + (head * blocks_ + key / kKeyBlock) * size_; }

  void pack(i64 head, i64 key) const {
    const View from = offset(head_of(heads_, head, args_.key_heads), 0, key, 0);
    const i64 count = std::min(kKeyBlock, args_.keys - key);
    with_type(from.dtype, [&](auto type) {
      const auto* data = static_cast<const decltype(type)*>(from.data);
      if (contract_ == over_width)
        pack_row_major<PackedLane>(data, from.row_stride, count, width_, block(head, key));
      else
        pack_column_major<PackedLane>([&](i64 k) { return data + k * from.row_stride; }, width_, count,
                                      block(head, key));
    });
  }

  // out[r, span] = rows of words `a` times the keys of the block at `key`. The span counts from that key.
  void scores(i64 head, i64 key, Span span, const float* a, i64 a_stride, i64 rows, float* out) const {
    const i64 words = ceil_div(width_, PackedLane::kDepth);
    Prefetch none;
    for (i64 c = span.begin; c < span.end; c += kStrip)
      multiply_rows<PackedLane, false>(rows,
                                       TileArgs<float>{a, a_stride, block(head, key) + c / kStrip * strip_size(words),
                                                       words, nullptr, 0, out + c, kKeyBlock, kStrip},
                                       none);
  }

  // totals[r] += the sum over the span of a[r, k] times row k of the block. Rows of `a` are kKeyBlock long.
  void accumulate(i64 head, i64 key, Span span, const typename PackedLane::Value* a, i64 rows, float* totals) const {
    const i64 count = std::min(kKeyBlock, args_.keys - key), first = span.begin / PackedLane::kDepth;
    const i64 words = ceil_div(span.end, PackedLane::kDepth) - first, stride = round_up(width_, kStrip);
    Prefetch none;
    for (i64 c = 0; c < width_; c += kStrip) {
      const float* b = block(head, key) + c / kStrip * strip_size(ceil_div(count, PackedLane::kDepth)) + first * kStrip;
      multiply_rows<PackedLane, false>(
          rows,
          TileArgs<float>{reinterpret_cast<const float*>(a) + first, kKeyBlock / PackedLane::kDepth, b, words,
                          totals + c, stride, totals + c, stride, kStrip},
          none);
    }
  }

 private:
  const AttentionArgs& args_;
  const Heads& heads_;
  i64 width_;
  Contract contract_;
  i64 blocks_, size_;
  float* data_;
};

// Which keys the queries of one head see.
class Visibility {
 public:
  Visibility(const AttentionArgs& args, i64 head)
      : args_(args), mask_(args.mask ? args.mask + head / args.heads * args.mask_batch_stride : nullptr) {}

  // Covers what queries row..row + rows see of the block at `key`, counting from that key and starting on a
  // strip. It is empty where they see nothing.
  Span span(i64 row, i64 rows, i64 key) const {
    i64 begin = 0, end = std::min(kKeyBlock, (args_.causal ? std::min(args_.keys, row + rows) : args_.keys) - key);
    if (mask_) {
      auto any_seen = [&](i64 from, i64 to) {
        for (i64 r = row; r < row + rows; ++r)
          if (std::memchr(mask_ + r * args_.mask_row_stride + key + from, 1, to - from)) return true;
        return false;
      };
      while (begin < end && !any_seen(begin, std::min(begin + kStrip, end))) begin += kStrip;
      while (begin < end && !any_seen((end - 1) / kStrip * kStrip, end)) end = (end - 1) / kStrip * kStrip;
    }
    return {begin, end};
  }

  // `scores` of keys key..key + kLanes, with -inf for those that the query does not see.
  HMC_INLINE Vec hide(Vec scores, i64 row, i64 key) const {
    const i64 left = (args_.causal ? std::min(args_.keys, row + 1) : args_.keys) - key;
    if (left < kLanes) scores = lane_numbers() < std::int32_t(std::max<i64>(left, 0)) ? scores : splat(-INFINITY);
    if (mask_)
      scores = load_flags(mask_ + row * args_.mask_row_stride + key, args_.keys - key) != 0 ? scores : splat(-INFINITY);
    return scores;
  }

 private:
  const AttentionArgs& args_;
  const std::uint8_t* mask_;
};

inline float sink_of(const AttentionArgs& args, i64 head) {
  return args.sinks.data ? Row(offset(args.sinks, 0, 0, head), 0, 1).get(0)[0] : -INFINITY;
}

// Up to this many queries, the keys are read where they lie.
constexpr i64 kFewQueries = 16;
void attend_few(const AttentionArgs& args, int threads);

inline int attention_workers(const AttentionArgs& args, int threads) {
  return workers_for(args.batch * args.heads * args.queries * args.keys, threads);
}

}  // namespace hmc
