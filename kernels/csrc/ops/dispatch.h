// Sorts the (token, slot) pairs by expert, cuts them into tiles, and sums their results back by token.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "core/gemm.h"

namespace hmc {

struct RowTile {
  i64 expert, row, rows;
  double share;  // in proportion to the time that a product over it takes
};

class Dispatch {
 public:
  Dispatch(const MoeArgs& args, Scratch& scratch) : starts_(args.experts + 2), top_k_(args.top_k) {
    const i64 slots = args.tokens * args.top_k;
    profile::count(0, slots * (4 * sizeof(i64) + sizeof(float)));
    slot = scratch.take<i64>(slots), token = scratch.take<i64>(slots), row = scratch.take<i64>(slots);
    for (i64 s = 0; s < slots; ++s) {
      const i64 expert = row[s] = args.indices[s];
      if (expert < 0 || expert > args.experts)
        throw std::invalid_argument("expert id " + std::to_string(expert) + " of token " + std::to_string(s / top_k_) +
                                    " is out of range: ids run from 0 to " + std::to_string(args.experts - 1) +
                                    ", and " + std::to_string(args.experts) + " marks an unused slot");
      ++starts_[expert + 1];
    }
    for (i64 e = 0; e <= args.experts; ++e) starts_[e + 1] += starts_[e];
    rows = starts_[args.experts];
    std::vector<i64> cursor = starts_;
    for (i64 s = 0; s < slots; ++s) {
      const i64 r = row[s] = cursor[row[s]]++;
      slot[r] = s, token[r] = s / top_k_;
    }

    weight = scratch.take<float>(slots + kLanes);
    for (i64 t = 0; t < args.tokens; ++t) Row(args.weights, t, top_k_).read(weight + t * top_k_);

    for (i64 e = 0; e < args.experts; ++e)
      for (i64 r = start(e), count; r < start(e + 1); r += count) {
        count = even_piece(start(e + 1) - r, kGemmRows);
        tiles.push_back({e, r, count, double(count + kWeightReadInRows)});
        most_rows = std::max(most_rows, count);
      }
    // The longest first, so that the short ones fill the gaps at the end.
    std::stable_sort(tiles.begin(), tiles.end(), [](const RowTile& a, const RowTile& b) { return a.rows > b.rows; });
  }

  i64 start(i64 expert) const { return starts_[expert]; }
  i64 count(i64 expert) const { return starts_[expert + 1] - starts_[expert]; }
  bool used(i64 s) const { return row[s] < rows; }

  // out[t] = the sum of the token's rows of `by_slot`, in slot order, each times its weight if `weighted`.
  void combine(const View& by_slot, i64 t, i64 width, bool weighted, const View& out) const {
    profile::count((1 + weighted) * top_k_ * width, (top_k_ + 1) * width * size_of(out.dtype));
    with_type(out.dtype, [&](auto type) {
      using T = decltype(type);
      const T* from = static_cast<const T*>(by_slot.data);
      T* to = static_cast<T*>(out.data) + t * out.row_stride;
      for (i64 c = 0; c < width; c += kLanes) {
        Vec total{};
        for (i64 s = t * top_k_; s < (t + 1) * top_k_; ++s)
          if (used(s)) total += (weighted ? weight[s] : 1.0f) * load(from + s * by_slot.row_stride + c, width - c);
        store(to + c, total, width - c);
      }
    });
  }

  i64 rows = 0, most_rows = 0;  // in all and in the longest tile; unused slots sort after `rows`
  i64 *slot, *token;            // by row
  i64* row;                     // by slot
  float* weight;                // by slot
  std::vector<RowTile> tiles;

 private:
  static constexpr i64 kWeightReadInRows = 12;  // reading a weight takes as long as using it for this many rows
  std::vector<i64> starts_;
  i64 top_k_;
};

}  // namespace hmc
