// The MoE feed-forward megakernel: dispatch, gmm1 with the activation, gmm2, combine.
#include "core/entry.h"
#include "core/tasks.h"
#include "ops/activation.h"
#include "ops/dispatch.h"

namespace hmc {
namespace {

enum class Stage { gmm1, gmm2, keep, combine };

template <class Words>
class Forward {
 public:
  Forward(const MoeArgs& args, int threads)
      : args_(args),
        workers_(workers_for(args.tokens * args.top_k * args.hidden * args.width, threads)),
        activation_(args.activation, args.width),
        dispatch_(args, scratch_),
        projected_(args.projected_codes
                       ? scratch_.matrix(args.x.dtype, args.tokens * args.top_k, activation_.projected_width)
                       : args.projected),
        activated_(scratch_.matrix(args.x.dtype, dispatch_.rows, args.width)),
        outputs_(scratch_.matrix(args.x.dtype, args.tokens * args.top_k, args.hidden)),
        products_(scratch_.each<Product<Words>>(workers_, dispatch_.most_rows, std::max(args.hidden, args.width))) {}

  void run() {
    prefer_huge_pages(args_.y, args_.tokens * args_.hidden);
    const i64 slots = args_.tokens * args_.top_k;
    if (projected_.data) {
      prefer_huge_pages(args_.projected, slots * activation_.projected_width);
      prefer_huge_pages(args_.projected_codes, slots * activation_.projected_width);
      for (i64 r = dispatch_.rows; r < slots; ++r) Row(projected_, r, activation_.projected_width).clear();
    }
    const auto& tiles = dispatch_.tiles;
    const i64 count = tiles.size(), all_outputs = count;  // event i: tile i is activated
    TaskGraph<Stage> graph(count + 1, workers_);
    for (i64 i = 0; i < count; ++i) graph.add({Stage::gmm1, i, kNoEvent, i}, args_.width, kColumnUnit, tiles[i].share);
    for (i64 i = 0; i < count; ++i)
      graph.add({Stage::gmm2, i, i, all_outputs}, args_.hidden, kColumnUnit, tiles[i].share);
    if (args_.projected_codes) graph.add({Stage::keep, 0, all_outputs, kNoEvent}, slots, 1, 1);
    graph.add({Stage::combine, 0, all_outputs, kNoEvent}, args_.tokens, 1, 1);
    graph.run([&](const Task<Stage>& task, int worker) {
      if (task.stage == Stage::gmm1)
        gmm1(products_[worker], tiles[task.owner], task.begin, task.end);
      else if (task.stage == Stage::gmm2)
        gmm2(products_[worker], tiles[task.owner], task.begin, task.end);
      else if (task.stage == Stage::keep)
        keep(task.begin, task.end);
      else
        for (i64 t = task.begin; t < task.end; ++t) dispatch_.combine(outputs_, t, args_.hidden, true, args_.y);
    });
  }

 private:
  void gmm1(Product<Words>& product, const RowTile& tile, i64 begin, i64 end) {
    const Activation activation = activation_;
    const Dtype dtype = args_.x.dtype;
    const Weight weight(args_.gate_up, args_.gate_up_packing, tile.expert);
    const Row bias(args_.gate_up_bias, tile.expert, activation.projected_width);
    product.gather(
        args_.x, tile.rows, args_.hidden, [&](i64 r) { return dispatch_.token[tile.row + r]; },
        rounds(args_.down_packing));
    // Interleaved inputs are one run of twice the length, which takes both buffers when it is long.
    const i64 block = product.block(weight), spread = activation.interleaved ? 2 : 1;
    for (i64 i = begin; i < end; i += block) {
      const i64 count = std::min(block, end - i), next = i + block < end ? spread * (i + block) : -1;
      const i64 first_count = std::min(block, spread * count);
      const i64 second_count = activation.gated ? 2 * count - first_count : 0;
      const i64 second_column = activation.interleaved ? 2 * i + block : activation.width + i;
      const auto first = product.multiply(weight, spread * i, first_count, second_count ? second_column : next);
      const auto second = second_count ? product.multiply(weight, second_column, second_count, next, 1) : first;
      for (i64 r = 0; r < tile.rows; ++r) {
        const Row projected(projected_, tile.row + r, activation.projected_width);
        const Row activated(activated_, tile.row + r, activation.width);
        for (i64 c = 0; c < count; c += kLanes) {
          GateUp in;
          if (activation.interleaved) {
            const float* pairs = 2 * c < block ? first[r] + 2 * c : second[r] + 2 * c - block;
            in = Activation::unzip(load(pairs), load(pairs + kLanes, 2 * (count - c) - kLanes));
          } else {
            in = {load(first[r] + c), load(second[r] + c)};
          }
          if (bias) {
            const GateUp shift = activation.get(bias, i + c);
            in = {in.gate + shift.gate, in.up + shift.up};
          }
          // Rounded whether or not it is kept, so that backward sees the values and limits that forward saw.
          in = {round_to(dtype, in.gate), round_to(dtype, in.up)};
          if (projected) activation.set(projected, i + c, in);
          activated.set(i + c, activation(in).value);
        }
      }
    }
  }

  void gmm2(Product<Words>& product, const RowTile& tile, i64 begin, i64 end) {
    product.gather(activated_, tile.rows, args_.width, [&](i64 r) { return tile.row + r; }, rounds(args_.down_packing));
    project(product, tile.rows, Weight(args_.down, args_.down_packing, tile.expert),
            Row(args_.down_bias, tile.expert, args_.hidden), begin, end, outputs_,
            [&](i64 r) { return dispatch_.slot[tile.row + r]; });
  }

  void keep(i64 begin, i64 end) {
    const i64 width = activation_.projected_width;
    for (i64 r = begin; r < end; ++r)
      quantize_row(Row(projected_, r, width), kE4M3, true, args_.projected_codes + r * width,
                   args_.projected_scales + r * ceil_div(width, kScaleBlock));
  }

  const MoeArgs& args_;
  const int workers_;
  const Activation activation_;
  Scratch scratch_;
  const Dispatch dispatch_;
  const View projected_;
  const View activated_, outputs_;  // by row and by slot
  std::vector<Product<Words>> products_;
};

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_moe_forward, MoeArgs) {
  return hmc::enter(args, size, threads, [](const hmc::MoeArgs& moe, int count) {
    hmc::with_words(hmc::product_dtype(moe.x, moe.down_packing),
                    [&](auto words) { hmc::Forward<decltype(words)>(moe, count).run(); });
  });
}
