// The MoE backward megakernel. It rebuilds the activation from the projected rows, which are all that
// forward keeps, and runs only the stages whose gradients are asked for.
#include "core/entry.h"
#include "core/outer_product.h"
#include "core/tasks.h"
#include "ops/activation.h"
#include "ops/low_rank.h"

namespace hmc {
namespace {

enum class Stage {
  restore,
  shrink2,
  act_grad,
  shrink1,
  gate_grad,
  w1_grad,
  w2_grad,
  factor_grad,
  bias_grad,
  combine_grad
};

template <class Words>
class Backward {
 public:
  Backward(const MoeArgs& args, int threads)
      : args_(args),
        workers_(workers_for((args.tokens * args.top_k + args.experts) * args.hidden * args.width, threads)),
        activation_(args.activation, args.width),
        dispatch_(args, scratch_),
        update1_(args.gate_up_update, args.experts, args.hidden, activation_.projected_width, scratch_),
        update2_(args.down_update, args.experts, args.width, args.hidden, scratch_),
        grad_narrow1_(scratch_.matrix(Dtype::f32, dispatch_.rows, update1_.rank)),
        grad_narrow2_(scratch_.matrix(Dtype::f32, dispatch_.rows, update2_.rank)),
        weighted_narrow_(scratch_.matrix(Dtype::f32, dispatch_.rows, update2_.rank)),
        parts_(ceil_div(args.width, kColumnUnit)),
        grad_projected_(scratch_.matrix(args.x.dtype, dispatch_.rows, activation_.projected_width)),
        weighted_(optional(args.grad_down.data || update2_.grad_in, dispatch_.rows, args.width)),
        grad_inputs_(optional(args.grad_x.data, args.tokens * args.top_k, args.hidden)),
        dots_(scratch_.take<float>(dispatch_.rows * parts_)),
        products_(scratch_.each<Product<Words>>(workers_, dispatch_.most_rows,
                                                std::max(args.hidden, activation_.projected_width))),
        outers_(scratch_.each<OuterProduct<Words>>(args.grad_gate_up.data || args.grad_down.data ? workers_ : 0,
                                                   rounds(args.down_packing))),
        factor_outers_(scratch_.each<OuterProduct<Words>>(update1_ || update2_ ? workers_ : 0)) {}

  void run() {
    prefer_huge_pages(args_.grad_x, args_.tokens * args_.hidden);
    const auto& tiles = dispatch_.tiles;
    update1_.read(workers_), update2_.read(workers_);
    // Event e: expert e's act_grad has ended. Event narrowed + e: so has its shrink1, if there is one. Then: so has
    // everything that combine_grad sums, and so has everything that act_grad reads.
    const i64 count = tiles.size(), narrowed = update1_ ? args_.experts : 0;
    const i64 all_inputs = 2 * args_.experts, prepared = all_inputs + 1;
    TaskGraph<Stage> graph(prepared + 1, workers_);
    if (args_.projected_codes) graph.add({Stage::restore, 0, kNoEvent, prepared}, dispatch_.rows, 1, 1);
    for (i64 i = 0; update2_ && i < count; ++i) graph.add({Stage::shrink2, i, kNoEvent, prepared}, 1, 1, 0);
    for (i64 i = 0; i < count; ++i)
      graph.add({Stage::act_grad, i, prepared, tiles[i].expert}, args_.width, kColumnUnit, tiles[i].share);
    for (i64 i = 0; update1_ && i < count; ++i)
      graph.add({Stage::shrink1, i, tiles[i].expert, narrowed + tiles[i].expert}, 1, 1, 0);
    for (i64 i = 0; i < count; ++i)
      graph.add({Stage::gate_grad, i, narrowed + tiles[i].expert, all_inputs}, args_.grad_x.data ? args_.hidden : 1,
                kColumnUnit, tiles[i].share);
    for (i64 e = 0; (update1_ || update2_) && e < args_.experts; ++e)
      graph.add({Stage::factor_grad, e, narrowed + e, kNoEvent}, 1, 1, 0);
    add_weight_tasks(graph, Stage::w1_grad, args_.grad_gate_up, activation_.projected_width, args_.hidden);
    add_weight_tasks(graph, Stage::w2_grad, args_.grad_down, args_.hidden, args_.width);
    if (args_.grad_gate_up_bias.data || args_.grad_down_bias.data)
      for (i64 e = 0; e < args_.experts; ++e) graph.add({Stage::bias_grad, e, e, kNoEvent}, 1, 1, 0);
    graph.add({Stage::combine_grad, 0, all_inputs, kNoEvent}, args_.tokens, 1, 1);

    const auto names = {"restore", "shrink2", "act_grad+swiglu_grad", "shrink1",   "gate_grad",
                        "w1_grad", "w2_grad", "factor_grad",          "bias_grad", "combine_grad"};
    graph.run(names, [&](const Task<Stage>& task, int worker) {
      if (task.stage <= Stage::gate_grad)
        profile::own(task.stage == Stage::restore ? profile::kNoOwner : tiles[task.owner].expert);
      if (task.stage == Stage::combine_grad) profile::own(profile::kNoOwner);
      switch (task.stage) {
        case Stage::restore: return restore(task.begin, task.end);
        case Stage::shrink2: return shrink2(products_[worker], tiles[task.owner]);
        case Stage::shrink1:
          gather_projected(products_[worker], tiles[task.owner], false);
          return update1_.shrink(products_[worker], tiles[task.owner], update1_.out, grad_narrow1_);
        case Stage::factor_grad: return factor_grad(factor_outers_[worker], task.owner);
        case Stage::act_grad: return act_grad(products_[worker], tiles[task.owner], task.begin, task.end);
        case Stage::gate_grad: return gate_grad(products_[worker], tiles[task.owner], task.begin, task.end);
        case Stage::w1_grad:
          return weight_grad(outers_[worker], task, args_.grad_gate_up, by_row(grad_projected_, task.owner),
                             activation_.projected_width, by_token(args_.x, task.owner), args_.hidden);
        case Stage::w2_grad:
          return weight_grad(outers_[worker], task, args_.grad_down, by_token(args_.y, task.owner), args_.hidden,
                             by_row(weighted_, task.owner), args_.width);
        case Stage::bias_grad: return bias_grad(task.owner);
        case Stage::combine_grad: return combine_grad(task.begin, task.end);
      }
    });
    update1_.write(workers_), update2_.write(workers_);
  }

 private:
  View optional(bool wanted, i64 rows, i64 columns) {
    return wanted ? scratch_.matrix(args_.x.dtype, rows, columns) : View{};
  }
  GatheredRows by_row(const View& view, i64 expert) const {
    return {offset(view, 0, dispatch_.start(expert), 0), nullptr};
  }
  GatheredRows by_token(const View& view, i64 expert) const {
    return {view, dispatch_.token + dispatch_.start(expert)};
  }

  // Each task writes one contiguous run of the gradient, so that two workers seldom fault in the same page.
  void add_weight_tasks(TaskGraph<Stage>& graph, Stage stage, const View& grad, i64 outputs, i64 inputs) {
    if (!grad.data) return;
    std::vector<i64> experts(args_.experts);
    for (i64 e = 0; e < args_.experts; ++e) experts[e] = e;
    std::stable_sort(experts.begin(), experts.end(),
                     [&](i64 a, i64 b) { return dispatch_.count(a) > dispatch_.count(b); });
    for (i64 e : experts)
      graph.add({stage, e, e, kNoEvent}, grad.column_stride == 1 ? outputs : inputs, kColumnUnit,
                (dispatch_.count(e) + 1.0) / (dispatch_.rows + args_.experts));
  }

  // Rows that were kept in 8 bits are decoded into the place where act_grad overwrites them with their gradient.
  void restore(i64 begin, i64 end) {
    const i64 width = activation_.projected_width;
    const Packing packing{Coding::e4m3, args_.projected_scales, false, 0, ceil_div(width, kScaleBlock), 1, 1,
                          kScaleBlock};
    const Weight kept({args_.projected_codes, Dtype{}, 0, width, 1}, packing, 0);
    decode(kept, begin, end - begin, 0, width, offset(grad_projected_, 0, begin, 0));
  }

  void gather_outputs(Product<Words>& product, const RowTile& tile, bool rounded) {
    product.gather(args_.y, tile.rows, args_.hidden, [&](i64 r) { return dispatch_.token[tile.row + r]; }, rounded);
  }
  void gather_projected(Product<Words>& product, const RowTile& tile, bool rounded) {
    product.gather(
        grad_projected_, tile.rows, activation_.projected_width, [&](i64 r) { return tile.row + r; }, rounded);
  }

  void shrink2(Product<Words>& product, const RowTile& tile) {
    gather_outputs(product, tile, false);
    update2_.shrink(product, tile, update2_.out, grad_narrow2_);
    for (i64 row = tile.row; row < tile.row + tile.rows; ++row) {
      const Row kept(args_.down_update.narrow, row, update2_.rank), weighted(weighted_narrow_, row, update2_.rank);
      for (i64 c = 0; c < kept.size; c += kLanes) weighted.set(c, dispatch_.weight[dispatch_.slot[row]] * kept.get(c));
    }
  }

  void factor_grad(OuterProduct<Words>& outer, i64 expert) {
    auto fill = [&](const Factor& grad, i64 rank, const View& narrow, GatheredRows wide, i64 length) {
      if (grad) outer.multiply(by_row(narrow, expert), wide, dispatch_.count(expert), grad[expert], 0, rank, length);
    };
    fill(update1_.grad_in, update1_.rank, grad_narrow1_, by_token(args_.x, expert), args_.hidden);
    fill(update1_.grad_out, update1_.rank, args_.gate_up_update.narrow, by_row(grad_projected_, expert),
         activation_.projected_width);
    fill(update2_.grad_in, update2_.rank, grad_narrow2_, by_row(weighted_, expert), args_.width);
    fill(update2_.grad_out, update2_.rank, weighted_narrow_, by_token(args_.y, expert), args_.hidden);
  }

  void act_grad(Product<Words>& product, const RowTile& tile, i64 begin, i64 end) {
    const Activation activation = activation_;
    const Weight weight = transposed(Weight(args_.down, args_.down_packing, tile.expert));
    gather_outputs(product, tile, rounds(args_.down_packing));
    update2_.widen(product, tile, update2_.in, grad_narrow2_);
    const i64 block = product.block(weight);
    for (i64 i = begin; i < end; i += block) {
      const i64 count = std::min(block, end - i);
      product.multiply(weight, i, count, i + block < end ? i + block : -1, [&, activation](i64 r, const float* totals) {
        const i64 row = tile.row + r;
        const float w = dispatch_.weight[dispatch_.slot[row]];
        const Row projected(args_.projected_codes ? grad_projected_ : args_.projected, row, activation.projected_width);
        const Row grad_projected(grad_projected_, row, activation.projected_width);
        const Row weighted(weighted_, row, activation.width);
        // The routing weight's gradient is kept in fixed parts, so its sum is the same however tasks are cut.
        for (i64 part = 0; part < count; part += kColumnUnit) {
          Vec dot{};
          for (i64 c = part; c < std::min(count, part + kColumnUnit); c += kLanes) {
            const auto [value, slope] = activation(activation.get(projected, i + c));
            const Vec grad = load(totals + c);
            dot += grad * value;
            activation.set(grad_projected, i + c, {w * grad * slope.gate, w * grad * slope.up});
            if (weighted) weighted.set(i + c, w * value);
          }
          dots_[row * parts_ + (i + part) / kColumnUnit] = sum(dot);
        }
      });
    }
  }

  // Without a gradient for x this task only passes its expert's event on to combine_grad.
  void gate_grad(Product<Words>& product, const RowTile& tile, i64 begin, i64 end) {
    if (!args_.grad_x.data) return;
    gather_projected(product, tile, rounds(args_.down_packing));
    update1_.widen(product, tile, update1_.in, grad_narrow1_);
    project(product, tile.rows, transposed(Weight(args_.gate_up, args_.gate_up_packing, tile.expert)),
            Row(View{}, 0, 0), begin, end, grad_inputs_, [&](i64 r) { return dispatch_.slot[tile.row + r]; });
  }

  void weight_grad(OuterProduct<Words>& outer, const Task<Stage>& task, const View& grad, GatheredRows outputs,
                   i64 output_count, GatheredRows inputs, i64 input_count) {
    const View out = offset(grad, task.owner, 0, 0);
    const i64 rows = dispatch_.count(task.owner);
    if (grad.column_stride == 1)
      outer.multiply(outputs, inputs, rows, out, task.begin, task.end, input_count);
    else
      outer.multiply(inputs, outputs, rows, transposed(out), task.begin, task.end, output_count);
  }

  void bias_grad(i64 expert) {
    auto sum_rows = [&](const View& grad, i64 width, auto term) {
      if (!grad.data) return;
      for (i64 c = 0; c < width; c += kLanes) {
        Vec total{};
        for (i64 row = dispatch_.start(expert); row < dispatch_.start(expert + 1); ++row) total += term(row, c);
        Row(grad, expert, width).set(c, total);
      }
    };
    const i64 width = activation_.projected_width;
    sum_rows(args_.grad_gate_up_bias, width, [&](i64 row, i64 c) { return Row(grad_projected_, row, width).get(c); });
    sum_rows(args_.grad_down_bias, args_.hidden, [&](i64 row, i64 c) {
      return dispatch_.weight[dispatch_.slot[row]] * Row(args_.y, dispatch_.token[row], args_.hidden).get(c);
    });
  }

  float routing_grad(i64 token, i64 slot) const {
    if (!dispatch_.used(slot)) return 0;
    Vec total{};
    if (const Row bias(args_.down_bias, args_.indices[slot], args_.hidden); bias)
      for (i64 c = 0; c < args_.hidden; c += kLanes) total += bias.get(c) * Row(args_.y, token, args_.hidden).get(c);
    for (i64 part = 0; part < parts_; part += kLanes)
      total += load(dots_ + dispatch_.row[slot] * parts_ + part, parts_ - part);
    return sum(total);
  }

  void combine_grad(i64 begin, i64 end) {
    for (i64 t = begin; t < end; ++t) {
      if (args_.grad_x.data) dispatch_.combine(grad_inputs_, t, args_.hidden, false, args_.grad_x);
      if (!args_.grad_weights.data) continue;
      for (i64 j = 0; j < args_.top_k; j += kLanes) {
        Vec grads{};
        for (i64 i = 0; i < std::min<i64>(kLanes, args_.top_k - j); ++i)
          grads[i] = routing_grad(t, t * args_.top_k + j + i);
        Row(args_.grad_weights, t, args_.top_k).set(j, grads);
      }
    }
  }

  const MoeArgs& args_;
  const int workers_;
  const Activation activation_;
  Scratch scratch_;
  const Dispatch dispatch_;
  const LowRank update1_, update2_;
  const View grad_narrow1_, grad_narrow2_, weighted_narrow_;  // by row
  const i64 parts_;
  const View grad_projected_, weighted_;  // by row: dU, and the activation times its routing weight
  const View grad_inputs_;                // by slot
  float* const dots_;                     // [row, part]
  std::vector<Product<Words>> products_;
  std::vector<OuterProduct<Words>> outers_, factor_outers_;
};

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_moe_backward, MoeArgs) {
  return hmc::enter(args, size, threads, [](const hmc::MoeArgs& moe, int count) {
    hmc::profile::stage("dispatch_grad");
    hmc::with_words(hmc::product_dtype(moe.x, moe.down_packing),
                    [&](auto words) { hmc::Backward<decltype(words)>(moe, count).run(); });
  });
}
