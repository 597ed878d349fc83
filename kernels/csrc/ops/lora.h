// LoRA on an expert stack, W + scale * B^T A, which is applied without being built.
// Rows are first shrunk to the rank by one factor. The stack's own product then expands them by the other.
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
            transpose_runs(offset(from, e, j, c), offset(to, e, j, c), reads ? columns : experts,
                           reads ? experts : columns);
          }
    });
  }

  // Transposes `runs` runs of `size` values. Of a view's batch and column strides, one is 1 and the other leads
  // from run to run.
  static void transpose_runs(View from, View to, i64 runs, i64 size) {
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

struct Lora {
  Lora(const LoraArgs& args, i64 experts, i64 inputs, i64 outputs, Scratch& scratch)
      : rank(args.rank),
        scale(args.scale),
        a(args.lora_a, experts, rank, inputs, scratch),
        b(args.lora_b, experts, rank, outputs, scratch),
        grad_a(args.grad_lora_a, experts, rank, inputs, scratch),
        grad_b(args.grad_lora_b, experts, rank, outputs, scratch) {}

  explicit operator bool() const { return rank > 0; }
  void read(int workers) const { a.read(workers), b.read(workers); }
  void write(int workers) const { grad_a.write(workers), grad_b.write(workers); }

  // The tile's rows of `lora_hidden` = scale * the gathered rows times `factor`.
  template <class PackedLane>
  void shrink(Gemm<PackedLane>& gemm, const RowTile& tile, const Factor& factor, const View& lora_hidden) const {
    project(gemm, tile.rows, factor[tile.expert], Row(View{}, 0, 0), 0, rank, lora_hidden,
            [&](i64 r) { return tile.row + r; });
    float* values = static_cast<float*>(lora_hidden.data) + tile.row * rank;
    for (i64 i = 0; i < tile.rows * rank; ++i) values[i] *= scale;
  }

  // Until its next gather, the product also adds the tile's rows of `lora_hidden` times `factor`.
  template <class PackedLane>
  void expand(Gemm<PackedLane>& gemm, const RowTile& tile, const Factor& factor, const View& lora_hidden) const {
    if (rank) gemm.add_term(static_cast<const float*>(lora_hidden.data) + tile.row * rank, rank, factor[tile.expert]);
  }

  const i64 rank;
  const float scale;
  const Factor a, b, grad_a, grad_b;
};

}  // namespace hmc
