// The gradient of keys that many queries select. A chunk of queries leaves its terms in memory. Then each worker
// adds all of them to the part of the gradient that it owns, in query order. So there are no atomics and no copy
// for each thread, and the result is the same on any number of threads.
#pragma once

#include "ops/selection.h"

namespace hmc {

template <class PackedLane>
class KeyGradients {
  using Value = typename PackedLane::Value;

 public:
  // Key rows[i] gains the sum over k of coefficients[i, k] times vector k of the basis.
  struct Terms {
    Terms(Scratch& scratch, i64 most, i64 depth, i64 width)
        : rows(scratch.take<i64>(most)),
          coefficients(scratch.take<Value>(most * depth)),
          basis(scratch.take<float>(packed_size(width, depth / PackedLane::kDepth))) {}
    i64 count = 0, *rows;
    Value* coefficients;
    float* basis;
  };

  // For `keys` keys of `width` values, of which a query selects up to `most`. `depth` is a multiple of kLanes.
  KeyGradients(Scratch& scratch, i64 queries, i64 keys, i64 width, i64 most, i64 depth, int workers)
      : queries_(queries),
        keys_(keys),
        width_(width),
        depth_(depth),
        strips_(ceil_div(width, kStrip)),
        workers_(workers),
        totals_(scratch.take<float>(strips_ * keys * kStrip)),
        zeros_(scratch.take<float>(width)) {
    const i64 each = (most + width) * depth * i64(sizeof(Value));
    const i64 chunk = workers * std::clamp<i64>(kBytesPerWorker / each, 2, 64);
    terms_ = scratch.each<Terms>(std::clamp<i64>(queries, 1, chunk), most, depth, width);
    std::fill_n(zeros_, width, 0.0f);
  }

  // The basis is the heads of each of `views`, padded with zeros to whole vectors.
  void set_basis(Terms& terms, std::initializer_list<View> views, i64 heads) const {
    const i64 padded = round_up(heads, kLanes);
    with_type(views.begin()->dtype, [&](auto type) {
      using T = decltype(type);
      auto row_at = [&](i64 k) {
        const void* row = k % padded < heads ? offset(views.begin()[k / padded], 0, k % padded, 0).data : zeros_;
        return static_cast<const T*>(row);
      };
      pack_column_major<PackedLane>(row_at, width_, depth_, terms.basis);
    });
  }

  // Calls fill(query, terms, worker) for each query, and writes each key's gradient to the Row `output(key)`.
  template <class Fill, class Output>
  void run(Fill&& fill, Output&& output) {
    const i64 chunk = terms_.size(), chunks = ceil_div(queries_, chunk);
    // Enough owners that they come out even among the workers.
    const i64 classes = strips_ % workers_ == 0 ? 1 : ceil_div(4 * workers_, strips_);
    TaskGraph<Stage> graph(2 * chunks + 1, workers_);  // event 2c: the totals are ready for chunk c; 2c + 1: its terms
    graph.add({Stage::clear, 0, kNoEvent, 0}, strips_ * keys_, 1, 1);
    for (i64 c = 0; c < chunks; ++c) {
      graph.add({Stage::query_grad, c, 2 * c, 2 * c + 1}, std::min(chunk, queries_ - c * chunk), 1, 4);
      graph.add({Stage::key_grad, c, 2 * c + 1, 2 * c + 2}, strips_ * classes, 1, 4);
    }
    graph.add({Stage::write, 0, 2 * chunks, kNoEvent}, keys_, 1, 1);
    graph.run({"clear", "query_grad", "key_grad", "write"}, [&](const Task<Stage>& task, int worker) {
      for (i64 i = task.begin; i < task.end; ++i) {
        if (task.stage == Stage::clear) {
          std::fill_n(totals_ + i * kStrip, kStrip, 0.0f);
        } else if (task.stage == Stage::query_grad) {
          fill(task.owner * chunk + i, terms_[i], worker);
        } else if (task.stage == Stage::key_grad) {
          for (i64 t = 0; t < std::min(chunk, queries_ - task.owner * chunk); ++t)
            add(terms_[t], i / classes, i % classes, classes);
        } else {
          const Row out = output(i);
          for (i64 c = 0; c < width_; c += kLanes) out.set(c, load(total(c / kStrip, i) + c % kStrip));
        }
      }
    });
  }

 private:
  enum class Stage { clear, query_grad, key_grad, write };
  static constexpr i64 kBytesPerWorker = 1 << 20;

  float* total(i64 strip, i64 key) const { return totals_ + (strip * keys_ + key) * kStrip; }

  // Adds to one strip of the keys whose number is `owned` modulo `classes`.
  void add(const Terms& terms, i64 strip, i64 owned, i64 classes) const {
    const i64 words = depth_ / PackedLane::kDepth;
    const float* left[kTileRows];
    float* out[kTileRows];
    int rows = 0;
    profile::count(2 * terms.count * depth_ * std::min<i64>(kStrip, width_ - strip * kStrip) / classes, 0,
                   PackedLane::kDtype);
    for (i64 i = 0; i < terms.count; ++i) {
      if (classes == 1 || std::uint32_t(terms.rows[i]) % std::uint32_t(classes) == owned) {
        left[rows] = reinterpret_cast<const float*>(terms.coefficients) + i * words;
        out[rows++] = total(strip, terms.rows[i]);
      }
      if (rows == kTileRows || (rows && i + 1 == terms.count))
        add_tile(left, terms.basis + strip * strip_size(words), words, out, std::exchange(rows, 0));
    }
  }

  __attribute__((noinline)) static void add_tile(const float* const* left, const float* right, i64 words,
                                                 float* const* out, int rows) {
    Vec total[kTileRows][kTileVectors] = {};
    const float* from[kTileRows];
    HMC_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      from[r] = left[r < rows ? r : 0];
      for (i64 line = 0; line < kStrip; line += kCacheLine / 4) __builtin_prefetch(out[r < rows ? r : 0] + line, 1);
    }
    for (i64 w = 0; w < words; ++w, right += kStrip) {
      Vec basis[kTileVectors];
      HMC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) basis[v] = load(right + v * kLanes);
      HMC_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Vec word = broadcast_word(from[r] + w);
        HMC_UNROLL
        for (int v = 0; v < kTileVectors; ++v) total[r][v] = PackedLane::multiply_add(total[r][v], word, basis[v]);
      }
    }
    HMC_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      if (r >= rows) break;
      HMC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) store(out[r] + v * kLanes, load(out[r] + v * kLanes) + total[r][v]);
    }
  }

  const i64 queries_, keys_, width_, depth_, strips_;
  const int workers_;
  float *totals_, *zeros_;  // totals_ is [strip][key][kStrip]
  std::vector<Terms> terms_;
};

}  // namespace hmc
