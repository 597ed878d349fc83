// The MoE backward megakernel. It rebuilds the activation from the projected rows, which are all that
// forward keeps, and runs only the stages whose gradients are asked for.
#include "core/entry.h"
#include "core/outer_product.h"
#include "core/tasks.h"
#include "ops/activation.h"
#include "ops/lora.h"
#include "ops/rounds.h"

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

template <class PackedLane>
class Backward {
 public:
  Backward(const MoeArgs& args, int threads)
      : args_(args),
        workers_(workers_for((args.tokens * args.top_k + args.experts) * args.hidden * args.width, threads)),
        activation_(args.activation, args.width),
        dispatch_(args, scratch_),
        round_(args, dispatch_, true),
        lora1_(args.gate_up_adapter, args.experts, args.hidden, activation_.projected_width, scratch_),
        lora2_(args.down_adapter, args.experts, args.width, args.hidden, scratch_),
        grad_lora_hidden1_(scratch_.matrix(Dtype::f32, dispatch_.rows, lora1_.rank)),
        grad_lora_hidden2_(scratch_.matrix(Dtype::f32, dispatch_.rows, lora2_.rank)),
        weighted_lora_hidden_(scratch_.matrix(Dtype::f32, dispatch_.rows, lora2_.rank)),
        parts_(ceil_div(args.width, kColumnUnit)),
        grad_projected_(scratch_.matrix(args.x.dtype, dispatch_.rows, activation_.projected_width)),
        weighted_(optional(args.grad_down.data || lora2_.grad_a, dispatch_.rows, args.width)),
        grad_inputs_(optional(args.grad_x.data, args.tokens * args.top_k, args.hidden)),
        dots_(scratch_.take<float>(dispatch_.rows * parts_)),
        gemms_(scratch_.each<Gemm<PackedLane>>(workers_, dispatch_.most_rows,
                                               std::max(args.hidden, activation_.projected_width))),
        outers_(scratch_.each<OuterProduct<PackedLane>>(args.grad_gate_up.data || args.grad_down.data ? workers_ : 0,
                                                        rounds(args.down_quantization))),
        factor_outers_(scratch_.each<OuterProduct<PackedLane>>(lora1_ || lora2_ ? workers_ : 0)) {}

  void run() {
    prefer_huge_pages(args_.grad_x, args_.tokens * args_.hidden);
    lora1_.read(workers_), lora2_.read(workers_);
    while (round_.next()) run_round();
    lora1_.write(workers_), lora2_.write(workers_);
  }

 private:
  void run_round() {
    const auto& tiles = round_.tiles;
    // Event e: expert e's act_grad has ended. Event shrunk + e: so has its shrink1, if there is one. Then: so has
    // everything that combine_grad sums, and so has everything that act_grad reads.
    const i64 count = tiles.size(), shrunk = lora1_ ? args_.experts : 0;
    const i64 all_inputs = 2 * args_.experts, prepared = all_inputs + 1;
    TaskGraph<Stage> graph(prepared + 1, workers_);
    if (round_.first && args_.projected_codes) graph.add({Stage::restore, 0, kNoEvent, prepared}, dispatch_.rows, 1, 1);
    for (i64 i = 0; lora2_ && i < count; ++i) graph.add({Stage::shrink2, i, kNoEvent, prepared}, 1, 1, 0);
    for (i64 i = 0; i < count; ++i)
      graph.add({Stage::act_grad, i, prepared, tiles[i].expert}, args_.width, kColumnUnit, tiles[i].share);
    for (i64 i = 0; lora1_ && i < count; ++i)
      graph.add({Stage::shrink1, i, tiles[i].expert, shrunk + tiles[i].expert}, 1, 1, 0);
    for (i64 i = 0; i < count; ++i)
      graph.add({Stage::gate_grad, i, shrunk + tiles[i].expert, all_inputs}, args_.grad_x.data ? args_.hidden : 1,
                kColumnUnit, tiles[i].share);
    for (i64 e = 0; (lora1_ || lora2_) && e < args_.experts; ++e)
      if (round_.has(e)) graph.add({Stage::factor_grad, e, shrunk + e, kNoEvent}, 1, 1, 0);
    add_weight_tasks(graph, Stage::w1_grad, args_.grad_gate_up, activation_.projected_width, args_.hidden);
    add_weight_tasks(graph, Stage::w2_grad, args_.grad_down, args_.hidden, args_.width);
    if (args_.grad_gate_up_bias.data || args_.grad_down_bias.data)
      for (i64 e = 0; e < args_.experts; ++e)
        if (round_.has(e)) graph.add({Stage::bias_grad, e, e, kNoEvent}, 1, 1, 0);
    if (round_.last) graph.add({Stage::combine_grad, 0, all_inputs, kNoEvent}, args_.tokens, 1, 1);

    const auto names = {"restore", "shrink2", "act_grad+swiglu_grad", "shrink1",   "gate_grad",
                        "w1_grad", "w2_grad", "factor_grad",          "bias_grad", "combine_grad"};
    graph.run(names, [&](const Task<Stage>& task, int worker) {
      if (task.stage <= Stage::gate_grad)
        profile::own(task.stage == Stage::restore ? profile::kNoOwner : tiles[task.owner].expert);
      if (task.stage == Stage::combine_grad) profile::own(profile::kNoOwner);
      switch (task.stage) {
        case Stage::restore: return restore(task.begin, task.end);
        case Stage::shrink2: return shrink2(gemms_[worker], tiles[task.owner]);
        case Stage::shrink1:
          gather_projected(gemms_[worker], tiles[task.owner], {});
          return lora1_.shrink(gemms_[worker], tiles[task.owner], lora1_.b, grad_lora_hidden1_);
        case Stage::factor_grad: return factor_grad(factor_outers_[worker], task.owner);
        case Stage::act_grad: return act_grad(gemms_[worker], tiles[task.owner], task.begin, task.end);
        case Stage::gate_grad: return gate_grad(gemms_[worker], tiles[task.owner], task.begin, task.end);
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
  }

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
    std::vector<i64> experts;
    for (i64 e = 0; e < args_.experts; ++e)
      if (round_.has(e)) experts.push_back(e);
    std::stable_sort(experts.begin(), experts.end(),
                     [&](i64 a, i64 b) { return dispatch_.count(a) > dispatch_.count(b); });
    for (i64 e : experts)
      graph.add({stage, e, e, kNoEvent}, grad.column_stride == 1 ? outputs : inputs, kColumnUnit,
                (dispatch_.count(e) + 1.0) / (dispatch_.rows + args_.experts));
  }

  // Rows that were saved in 8 bits are decoded into the place where act_grad overwrites them with their gradient.
  void restore(i64 begin, i64 end) {
    const i64 width = activation_.projected_width;
    const Quantization quantization{
        Coding::e4m3, ScaleType::e8m0, args_.projected_scales, 0, ceil_div(width, kScaleBlock), 1, 1, kScaleBlock};
    const Weight saved({args_.projected_codes, Dtype{}, 0, width, 1}, quantization, 0);
    decode(saved, begin, end - begin, 0, width, offset(grad_projected_, 0, begin, 0));
  }

  void gather_outputs(Gemm<PackedLane>& gemm, const RowTile& tile, const Quantization& how) {
    gemm.gather(args_.y, tile.rows, args_.hidden, [&](i64 r) { return dispatch_.token[tile.row + r]; }, how);
  }
  void gather_projected(Gemm<PackedLane>& gemm, const RowTile& tile, const Quantization& how) {
    gemm.gather(grad_projected_, tile.rows, activation_.projected_width, [&](i64 r) { return tile.row + r; }, how);
  }

  void shrink2(Gemm<PackedLane>& gemm, const RowTile& tile) {
    gather_outputs(gemm, tile, {});
    lora2_.shrink(gemm, tile, lora2_.b, grad_lora_hidden2_);
    for (i64 row = tile.row; row < tile.row + tile.rows; ++row) {
      const Row saved(args_.down_adapter.lora_hidden, row, lora2_.rank),
          weighted(weighted_lora_hidden_, row, lora2_.rank);
      for (i64 c = 0; c < saved.size; c += kLanes)
        weighted.set(c, dispatch_.weight[dispatch_.slot[row]] * saved.get(c));
    }
  }

  void factor_grad(OuterProduct<PackedLane>& outer, i64 expert) {
    auto fill = [&](const Factor& grad, i64 rank, const View& lora_hidden, GatheredRows wide, i64 length) {
      if (grad)
        outer.multiply(by_row(lora_hidden, expert), wide, dispatch_.count(expert), grad[expert], 0, rank, length);
    };
    fill(lora1_.grad_a, lora1_.rank, grad_lora_hidden1_, by_token(args_.x, expert), args_.hidden);
    fill(lora1_.grad_b, lora1_.rank, args_.gate_up_adapter.lora_hidden, by_row(grad_projected_, expert),
         activation_.projected_width);
    fill(lora2_.grad_a, lora2_.rank, grad_lora_hidden2_, by_row(weighted_, expert), args_.width);
    fill(lora2_.grad_b, lora2_.rank, weighted_lora_hidden_, by_token(args_.y, expert), args_.hidden);
  }

  void act_grad(Gemm<PackedLane>& gemm, const RowTile& tile, i64 begin, i64 end) {
    const Activation activation = activation_;
    const Weight weight = transposed(round_.down(tile.expert));
    gather_outputs(gemm, tile, args_.down_quantization);
    lora2_.expand(gemm, tile, lora2_.a, grad_lora_hidden2_);
    const i64 block = gemm.block(weight);
    for (i64 i = begin; i < end; i += block) {
      const i64 count = std::min(block, end - i);
      gemm.multiply(weight, i, count, i + block < end ? i + block : -1, [&, activation](i64 r, const float* totals) {
        const i64 row = tile.row + r;
        const float w = dispatch_.weight[dispatch_.slot[row]];
        const Row projected(args_.projected_codes ? grad_projected_ : args_.projected, row, activation.projected_width);
        const Row grad_projected(grad_projected_, row, activation.projected_width);
        const Row weighted(weighted_, row, activation.width);
        // The routing weight's gradient is saved in fixed parts, so its sum is the same however tasks are cut.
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
  void gate_grad(Gemm<PackedLane>& gemm, const RowTile& tile, i64 begin, i64 end) {
    if (!args_.grad_x.data) return;
    gather_projected(gemm, tile, args_.gate_up_quantization);
    lora1_.expand(gemm, tile, lora1_.a, grad_lora_hidden1_);
    project(gemm, tile.rows, transposed(round_.gate_up(tile.expert)), Row(View{}, 0, 0), begin, end, grad_inputs_,
            [&](i64 r) { return dispatch_.slot[tile.row + r]; });
  }

  void weight_grad(OuterProduct<PackedLane>& outer, const Task<Stage>& task, const View& grad, GatheredRows outputs,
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
  Rounds round_;
  const Lora lora1_, lora2_;
  const View grad_lora_hidden1_, grad_lora_hidden2_, weighted_lora_hidden_;  // by row
  const i64 parts_;
  const View grad_projected_, weighted_;  // by row: dU, and the activation times its routing weight
  const View grad_inputs_;                // by slot
  float* const dots_;                     // [row, part]
  std::vector<Gemm<PackedLane>> gemms_;
  std::vector<OuterProduct<PackedLane>> outers_, factor_outers_;
};

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_moe_backward, MoeArgs) {
  return hmc::enter(args, size, threads, [](const hmc::MoeArgs& moe, int count) {
    hmc::profile::stage("dispatch_grad");
    hmc::with_packed_lane(hmc::gemm_dtype(moe.x, moe.down_quantization),
                          [&](auto lane) { hmc::Backward<decltype(lane)>(moe, count).run(); });
  });
}
