// A low-rank update of an expert stack, W + scale * out^T in, which is applied without being built.
// Rows are first narrowed to the rank by one factor. The stack's own product then widens them by the other.
#pragma once

#include "core/tasks.h"
#include "ops/dispatch.h"

namespace hmc {

// [experts, rank, length] with contiguous rows. PEFT stores one factor with the experts innermost, and that
// one is worked on in a copy.
class Factor {
 public:
  Factor(const View& given, i64 experts, i64 rank, i64 length, Scratch& scratch)
      : given_(given), experts_(experts), rank_(rank), length_(length), view_(given) {
    if (!given.data || given.column_stride == 1) return;
    const i64 row = length + kLanes;  // the padding spreads the experts over the cache's sets
    view_ = {scratch.take<float>(experts * (rank * row + kLanes)), Dtype::f32, rank * row + kLanes, row, 1};
  }

  explicit operator bool() const { return view_.data != nullptr; }
  View operator[](i64 expert) const { return offset(view_, expert, 0, 0); }
  void read(int workers) const { copy(given_, view_, workers); }
  void write(int workers) const { copy(view_, given_, workers); }

 private:
  static constexpr i64 kStep = 64;

  void copy(const View& from, const View& to, int workers) const {
    if (from.data == to.data) return;
    const bool reads = to.column_stride == 1;
    parallel_for(ceil_div(length_, kStep), workers, [&](i64 step, int) {
      profile::stage("turn_factors");
      for (i64 j = 0; j < rank_; ++j)
        for (i64 e = 0; e < experts_; e += kLanes)
          for (i64 c = step * kStep; c < std::min(length_, (step + 1) * kStep); c += kLanes) {
            const i64 experts = std::min<i64>(kLanes, experts_ - e), columns = std::min<i64>(kLanes, length_ - c);
            turn(offset(from, e, j, c), offset(to, e, j, c), reads ? columns : experts, reads ? experts : columns);
          }
    });
  }

  // Transposes `runs` runs of `size` values. Of a view's batch and column strides, one is 1 and the other leads
  // from run to run.
  static void turn(View from, View to, i64 runs, i64 size) {
    for (View* view : {&from, &to}) view->row_stride = view->batch_stride * view->column_stride;
    Vec block[kLanes] = {};
    for (i64 i = 0; i < runs; ++i) block[i] = Row(from, i, size).get(0);
    transpose(block);
    for (i64 i = 0; i < size; ++i) Row(to, i, runs).set(0, block[i]);
  }

  View given_;
  i64 experts_, rank_, length_;
  View view_;
};

struct LowRank {
  LowRank(const LowRankArgs& args, i64 experts, i64 inputs, i64 outputs, Scratch& scratch)
      : rank(args.rank),
        scale(args.scale),
        in(args.inward, experts, rank, inputs, scratch),
        out(args.outward, experts, rank, outputs, scratch),
        grad_in(args.grad_inward, experts, rank, inputs, scratch),
        grad_out(args.grad_outward, experts, rank, outputs, scratch) {}

  explicit operator bool() const { return rank > 0; }
  void read(int workers) const { in.read(workers), out.read(workers); }
  void write(int workers) const { grad_in.write(workers), grad_out.write(workers); }

  // The tile's rows of `narrow` = scale * the gathered rows times `factor`.
  template <class Words>
  void shrink(Product<Words>& product, const RowTile& tile, const Factor& factor, const View& narrow) const {
    project(product, tile.rows, factor[tile.expert], Row(View{}, 0, 0), 0, rank, narrow,
            [&](i64 r) { return tile.row + r; });
    float* values = static_cast<float*>(narrow.data) + tile.row * rank;
    for (i64 i = 0; i < tile.rows * rank; ++i) values[i] *= scale;
  }

  // Until its next gather, the product also adds the tile's rows of `narrow` times `factor`.
  template <class Words>
  void widen(Product<Words>& product, const RowTile& tile, const Factor& factor, const View& narrow) const {
    if (rank) product.add_term(static_cast<const float*>(narrow.data) + tile.row * rank, rank, factor[tile.expert]);
  }

  const i64 rank;
  const float scale;
  const Factor in, out, grad_in, grad_out;
};

}  // namespace hmc
