// Products between one query's heads and the keys that it has selected. Every query has keys of its own, so the
// keys are read where they lie and the heads are packed. Scores have a row for each key and a head in each lane,
// which leaves a softmax over keys nothing to sum across lanes.
#pragma once

#include <cmath>

#include "core/math.h"
#include "core/scratch.h"
#include "core/tasks.h"
#include "core/tile.h"

namespace hmc {

constexpr int kScoreRows = kRegisters * 3 / 8;
// A whole number of score tiles and of words, and just over V4's window.
constexpr i64 kSelectedBlock = 132;

// The most keys that one query reads.
inline i64 most_selected(const Keys& keys, i64 queries) {
  i64 most = keys.indices ? keys.slots : 0;
  for (i64 t = 0; keys.spans && !keys.indices && t < queries; ++t)
    most = std::max(most, keys.spans[t].end - keys.spans[t].begin);
  return most;
}

// Calls visit(row, slot) for each key that the query reads. An index outside its span is never one of them.
template <class Visit>
void each_selected(const Keys& keys, i64 query, Visit&& visit) {
  if (!keys.spans) return;
  const KeySpan span = keys.spans[query];
  if (!keys.indices) {
    for (i64 j = span.begin; j < span.end; ++j) visit(span.base + j, j - span.begin);
    return;
  }
  const std::int32_t* indices = keys.indices + query * keys.slots;
  for (i64 slot = 0; slot < keys.slots; ++slot)
    if (indices[slot] >= span.begin && indices[slot] < span.end) visit(span.base + indices[slot], slot);
}

// Vectors as the columns of a product, packed as [group of kLanes][word][lane].
template <class PackedLane>
class HeadColumns {
 public:
  HeadColumns(Scratch& scratch, i64 columns, i64 width)
      : words(ceil_div(width, PackedLane::kDepth)),
        group_size(round_up(words, kLanes) * kLanes),
        data(scratch.take<float>(ceil_div(columns, kLanes) * group_size)),
        width_(width) {}

  // Packs `count` rows of `heads` from `column` on, which starts a group. The last group is filled with zeros.
  void pack(const View& heads, i64 count, i64 column = 0) const {
    with_type(heads.dtype, [&](auto type) {
      for (i64 h = 0; h < count; h += kLanes) {
        const auto* from = static_cast<const decltype(type)*>(heads.data) + h * heads.row_stride;
        float* to = data + (column + h) / kLanes * group_size;
        for (i64 k = 0; k < width_; k += kLanes * PackedLane::kDepth, to += kLanes * kLanes) {
          Vec block[kLanes];
          HMC_UNROLL
          for (int i = 0; i < kLanes; ++i)
            block[i] = h + i < count ? PackedLane::load_run(from + i * heads.row_stride + k, width_ - k) : Vec{};
          transpose(block);
          HMC_UNROLL
          for (int i = 0; i < kLanes; ++i) store(to + i * kLanes, block[i]);
        }
      }
    });
  }

  const i64 words, group_size;
  float* const data;

 private:
  i64 width_;
};

// Up to kSelectedBlock keys.
template <class PackedLane>
class KeyBlock {
  using Value = typename PackedLane::Value;

 public:
  KeyBlock(Scratch& scratch, i64 heads, i64 width, Dtype dtype)
      : width_(width),
        dtype_(dtype),
        in_place_(size_of(dtype) == sizeof(Value) && width % PackedLane::kDepth == 0),
        copies_(scratch.take<float>(in_place_ ? 0 : kSelectedBlock * row_words<PackedLane>(width))),
        left_(scratch.take<float>(packed_size(heads, kSelectedBlock / PackedLane::kDepth))),
        right_(scratch.take<float>(packed_size(width, kSelectedBlock / PackedLane::kDepth))) {}

  // `address(i)` is where key i starts.
  template <class Address>
  void select(i64 count, Address address) {
    count_ = count;
    for (i64 i = 0; i < count; ++i) {
      rows_[i] = static_cast<const float*>(address(i));
      __builtin_prefetch(rows_[i]);
      if (in_place_) continue;
      float* copy = copies_ + i * row_words<PackedLane>(width_);
      gather_words<PackedLane>({address(i), dtype_, 0, 0, 1}, 1, width_, [](i64) { return 0; }, copy);
      rows_[i] = copy;
    }
    std::fill(rows_ + count, rows_ + round_up(count, kScoreRows), rows_[0]);
  }

  // out[key, column] for `count` columns, a multiple of kLanes and the stride of `out`. It writes whole tiles of rows.
  void scores(const HeadColumns<PackedLane>& columns, i64 count, float* out) const {
    for (i64 c = 0; c < count; c += 2 * kLanes)
      for (i64 key = 0; key < count_; key += kScoreRows) {
        const float* right = columns.data + c / kLanes * columns.group_size;
        if (c + kLanes < count)
          score_tile<2>(rows_ + key, right, columns.group_size, columns.words, out + key * count + c, count);
        else
          score_tile<1>(rows_ + key, right, columns.group_size, columns.words, out + key * count + c, count);
      }
  }

  // totals[head] = the sum over keys of weights[key, head] times that key, plus what it held if `add`.
  // Rows of `totals` are whole strips.
  void weigh(const float* weights, i64 stride, i64 heads, float* totals, bool add) const {
    const i64 padded = round_up(width_, kStrip);
    if (PackedLane::kDepth == 1 && padded == width_) {  // the keys' rows are already what packing would make them
      for (i64 c = 0; c < width_; c += kStrip)
        for (i64 h = 0, rows; h < heads; h += rows) {
          rows = even_piece(heads - h, kTileRows);
          weigh_tile<kTileRows>(rows, weights + h, stride, c, totals + h * width_ + c, add);
        }
      return;
    }
    pack_column_major<PackedLane>([&](i64 i) { return weights + i * stride; }, round_up(heads, kLanes), count_, left_);
    pack_column_major<PackedLane>([&](i64 i) { return reinterpret_cast<const Value*>(rows_[i]); }, width_, count_,
                                  right_);
    multiply_packed<PackedLane>(left_, right_, count_, heads, padded, add ? totals : nullptr, padded, totals, padded);
  }

 private:
  template <int Rows>
  __attribute__((noinline)) void weigh_tile(i64 rows, const float* weights, i64 stride, i64 column, float* totals,
                                            bool add) const {
    if constexpr (Rows > 1)
      if (rows < Rows) return weigh_tile<Rows - 1>(rows, weights, stride, column, totals, add);
    Vec total[Rows][kTileVectors];
    HMC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HMC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) total[r][v] = add ? load(totals + r * width_ + v * kLanes) : Vec{};
    }
    for (i64 i = 0; i < count_; ++i, weights += stride) {
      Vec key[kTileVectors];
      HMC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) key[v] = load(rows_[i] + column + v * kLanes);
      HMC_UNROLL
      for (int r = 0; r < Rows; ++r) {
        HMC_UNROLL
        for (int v = 0; v < kTileVectors; ++v) total[r][v] += weights[r] * key[v];
      }
    }
    HMC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HMC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) store(totals + r * width_ + v * kLanes, total[r][v]);
    }
  }

  template <int Vectors>
  __attribute__((noinline)) static void score_tile(const float* const* keys, const float* right, i64 group_size,
                                                   i64 words, float* out, i64 stride) {
    Vec total[kScoreRows][Vectors] = {};
    const float* rows[kScoreRows];
    std::copy_n(keys, kScoreRows, rows);
    for (i64 w = 0; w < words; ++w, right += kLanes) {
      Vec heads[Vectors];
      HMC_UNROLL
      for (int v = 0; v < Vectors; ++v) heads[v] = load(right + v * group_size);
      HMC_UNROLL
      for (int r = 0; r < kScoreRows; ++r) {
        const Vec word = broadcast_word(rows[r] + w);
        HMC_UNROLL
        for (int v = 0; v < Vectors; ++v) total[r][v] = PackedLane::multiply_add(total[r][v], heads[v], word);
      }
    }
    HMC_UNROLL
    for (int r = 0; r < kScoreRows; ++r) {
      HMC_UNROLL
      for (int v = 0; v < Vectors; ++v) store(out + r * stride + v * kLanes, total[r][v]);
    }
  }

  i64 width_, count_ = 0;
  Dtype dtype_;
  bool in_place_;  // the keys already are words
  float *copies_, *left_, *right_;
  const float* rows_[kSelectedBlock];
};

// The same call with its keys widened once, where many queries would each widen them. Beyond the size of the
// queries, the copy would cost too much memory.
template <class PackedLane>
MlaArgs with_keys_as_words(MlaArgs args, i64 most, Scratch& scratch, int workers) {
  const i64 count = args.original.count + args.compressed.count, stride = row_words<PackedLane>(args.width);
  if (PackedLane::kDepth > 1 || args.q.dtype == Dtype::f32 || args.queries * std::min(args.heads, most) < 4 * count)
    return args;
  for (Keys* keys : {&args.original, &args.compressed}) {
    const View from = keys->rows;
    float* to = scratch.take<float>(keys->count * stride);
    parallel_for(ceil_div(keys->count, kSelectedBlock), workers, [&](i64 block, int) {
      const i64 first = block * kSelectedBlock, rows = std::min(kSelectedBlock, keys->count - first);
      profile::stage("widen_keys");
      gather_words<PackedLane>(from, rows, args.width, [&](i64 r) { return first + r; }, to + first * stride);
    });
    keys->rows = {to, Dtype::f32, 0, stride, 1};
  }
  return args;
}

inline Dtype key_dtype(const MlaArgs& args) {
  return (args.original.count ? args.original : args.compressed).rows.dtype;
}

// Attention numbers its original keys first, and then its compressed ones.
inline void* mla_key(const MlaArgs& args, i64 row) {
  const bool original = row < args.original.count;
  return offset(original ? args.original.rows : args.compressed.rows, 0, original ? row : row - args.original.count, 0)
      .data;
}

}  // namespace hmc
