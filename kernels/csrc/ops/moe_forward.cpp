// The MoE feed-forward megakernel: dispatch, gmm1 with the activation, gmm2, combine.
#include "core/entry.h"
#include "core/tasks.h"
#include "ops/activation.h"
#include "ops/lora.h"
#include "ops/lora_few.h"

namespace hmc {
namespace {

enum class Stage { shrink1, gmm1, shrink2, gmm2, expand1, expand2, save, combine };

template <class PackedLane>
class Forward {
 public:
  Forward(const MoeArgs& args, int threads)
      : args_(args),
        workers_(workers_for(args.tokens * args.top_k * args.hidden * args.width, threads)),
        activation_(args.activation, args.width),
        dispatch_(args, scratch_),
        round_(args, dispatch_, false),
        terms1_(args.gate_up_adapter, args.experts, activation_.projected_width, dispatch_, workers_, scratch_),
        terms2_(args.down_adapter, args.experts, args.hidden, dispatch_, workers_, scratch_),
        lora1_(unless(terms1_, args.gate_up_adapter), args.experts, args.hidden, activation_.projected_width, scratch_),
        lora2_(unless(terms2_, args.down_adapter), args.experts, args.width, args.hidden, scratch_),
        lora_hidden1_(lora_hidden_rows(args.gate_up_adapter)),
        lora_hidden2_(lora_hidden_rows(args.down_adapter)),
        projected_(args.projected_codes
                       ? scratch_.matrix(args.x.dtype, args.tokens * args.top_k, activation_.projected_width)
                       : args.projected),
        activated_(scratch_.matrix(args.x.dtype, dispatch_.rows, args.width)),
        outputs_(scratch_.matrix(args.x.dtype, args.tokens * args.top_k, args.hidden)),
        gemms_(scratch_.each<Gemm<PackedLane>>(workers_, dispatch_.most_rows, std::max(args.hidden, args.width))) {}

  void run() {
    prefer_huge_pages(args_.y, args_.tokens * args_.hidden);
    const i64 slots = args_.tokens * args_.top_k;
    if (projected_.data) {
      prefer_huge_pages(args_.projected, slots * activation_.projected_width);
      prefer_huge_pages(args_.projected_codes, slots * activation_.projected_width);
      for (i64 r = dispatch_.rows; r < slots; ++r) Row(projected_, r, activation_.projected_width).clear();
    }
    lora1_.read(workers_), lora2_.read(workers_);
    while (round_.next()) run_round();
  }

 private:
  void run_round() {
    const auto& tiles = round_.tiles;
    terms1_.begin(round_), terms2_.begin(round_);
    // Each tile has three events: its inputs are shrunk, it is activated, and its activations are shrunk. Terms are
    // made for all tiles at once, so with them each stack has two: all are shrunk, and all are expanded.
    const i64 count = tiles.size(), activated = count, shrunk = 2 * count, all_outputs = 3 * count;
    const i64 first = all_outputs + 1, second = first + 2;
    TaskGraph<Stage> graph(second + 2, workers_);
    const double fineness = dispatch_.most_rows > kStreamedRows ? 1 : 0.5;  // streaming is fastest in long runs
    for (i64 i = 0; lora1_ && i < count; ++i) graph.add({Stage::shrink1, i, kNoEvent, terms1_ ? first : i});
    if (terms1_) graph.add({Stage::expand1, 0, first, first + 1}, activation_.projected_width, kLanes, fineness);
    for (i64 i = 0; i < count; ++i)
      graph.add({Stage::gmm1, i, terms1_ ? first + 1 : i, activated + i}, args_.width, kColumnUnit,
                fineness * tiles[i].share);
    for (i64 i = 0; lora2_ && i < count; ++i)
      graph.add({Stage::shrink2, i, activated + i, terms2_ ? second : shrunk + i});
    if (terms2_) graph.add({Stage::expand2, 0, second, second + 1}, args_.hidden, kLanes, fineness);
    for (i64 i = 0; i < count; ++i)
      graph.add({Stage::gmm2, i, terms2_ ? second + 1 : (lora2_ ? shrunk : activated) + i, all_outputs}, args_.hidden,
                kColumnUnit, fineness * tiles[i].share);
    if (round_.last && args_.projected_codes)
      graph.add({Stage::save, 0, all_outputs, kNoEvent}, args_.tokens * args_.top_k, 1, 1);
    if (round_.last) graph.add({Stage::combine, 0, all_outputs, kNoEvent}, args_.tokens, 1, 1);
    const auto names = {"shrink1", "gmm1+swiglu", "shrink2", "gmm2", "expand1", "expand2", "keep", "combine"};
    graph.run(names, [&](const Task<Stage>& task, int worker) {
      Gemm<PackedLane>& gemm = gemms_[worker];
      profile::own(task.stage < Stage::expand1 ? tiles[task.owner].expert : profile::kNoOwner);
      switch (task.stage) {
        case Stage::shrink1:
          gather_inputs(gemm, tiles[task.owner], {});
          return lora1_.shrink(gemm, tiles[task.owner], lora1_.a, lora_hidden1_);
        case Stage::gmm1: return gmm1(gemm, tiles[task.owner], task.begin, task.end);
        case Stage::shrink2:
          gather_activated(gemm, tiles[task.owner], {});
          return lora2_.shrink(gemm, tiles[task.owner], lora2_.a, lora_hidden2_);
        case Stage::gmm2: return gmm2(gemm, tiles[task.owner], task.begin, task.end);
        case Stage::expand1: return terms1_.compute(lora_hidden1_, task.begin, task.end, worker);
        case Stage::expand2: return terms2_.compute(lora_hidden2_, task.begin, task.end, worker);
        case Stage::save: return save(task.begin, task.end);
        case Stage::combine:
          for (i64 t = task.begin; t < task.end; ++t) dispatch_.combine(outputs_, t, args_.hidden, true, args_.y);
      }
    });
  }

  // Without the factor that the terms stand for.
  static LoraArgs unless(const LoraTerms& terms, LoraArgs adapter) {
    if (terms) adapter.lora_b = {};
    return adapter;
  }

  View lora_hidden_rows(const LoraArgs& adapter) {
    const i64 slots = args_.tokens * args_.top_k;
    if (!adapter.lora_hidden.data) return scratch_.matrix(Dtype::f32, slots, adapter.rank);
    for (i64 r = dispatch_.rows; r < slots; ++r) Row(adapter.lora_hidden, r, adapter.rank).clear();
    return adapter.lora_hidden;
  }

  void gather_inputs(Gemm<PackedLane>& gemm, const RowTile& tile, const Quantization& how) {
    gemm.gather(args_.x, tile.rows, args_.hidden, [&](i64 r) { return dispatch_.token[tile.row + r]; }, how);
  }
  void gather_activated(Gemm<PackedLane>& gemm, const RowTile& tile, const Quantization& how) {
    gemm.gather(activated_, tile.rows, args_.width, [&](i64 r) { return tile.row + r; }, how);
  }

  void gmm1(Gemm<PackedLane>& gemm, const RowTile& tile, i64 begin, i64 end) {
    const Activation activation = activation_;
    const Dtype dtype = args_.x.dtype;
    const Weight weight = round_.gate_up(tile.expert);
    const Row bias(args_.gate_up_bias, tile.expert, activation.projected_width);
    gather_inputs(gemm, tile, args_.gate_up_quantization);
    terms1_ ? terms1_.add_to(gemm, tile) : lora1_.expand(gemm, tile, lora1_.b, lora_hidden1_);
    // Interleaved inputs are one run of twice the length, which takes both buffers when it is long.
    const i64 block = gemm.block(weight), spread = activation.interleaved ? 2 : 1;
    for (i64 i = begin; i < end; i += block) {
      const i64 count = std::min(block, end - i), next = i + block < end ? spread * (i + block) : -1;
      const i64 first_count = std::min(block, spread * count);
      const i64 second_count = activation.gated ? 2 * count - first_count : 0;
      const i64 second_column = activation.interleaved ? 2 * i + block : activation.width + i;
      Totals earlier{};
      auto activate = [&, activation](i64 r, const float* second) {
        const float* first = second_count ? earlier[r] : second;
        const Row projected(projected_, tile.row + r, activation.projected_width);
        const Row activated(activated_, tile.row + r, activation.width);
        for (i64 c = 0; c < count; c += kLanes) {
          GateUp in;
          if (activation.interleaved) {
            const float* pairs = 2 * c < block ? first + 2 * c : second + 2 * c - block;
            in = Activation::unzip(load(pairs), load(pairs + kLanes, 2 * (count - c) - kLanes));
          } else {
            in = {load(first + c), load(second + c)};
          }
          if (bias) {
            const GateUp shift = activation.get(bias, i + c);
            in = {in.gate + shift.gate, in.up + shift.up};
          }
          // Rounded whether or not it is saved, so that backward sees the values and limits that forward saw.
          in = {round_to(dtype, in.gate), round_to(dtype, in.up)};
          if (projected) activation.set(projected, i + c, in);
          activated.set(i + c, activation(in).value);
        }
      };
      if (second_count) earlier = gemm.multiply(weight, spread * i, first_count, second_column);
      gemm.multiply(weight, second_count ? second_column : spread * i, second_count ? second_count : first_count, next,
                    activate);
    }
  }

  void gmm2(Gemm<PackedLane>& gemm, const RowTile& tile, i64 begin, i64 end) {
    gather_activated(gemm, tile, args_.down_quantization);
    terms2_ ? terms2_.add_to(gemm, tile) : lora2_.expand(gemm, tile, lora2_.b, lora_hidden2_);
    project(gemm, tile.rows, round_.down(tile.expert), Row(args_.down_bias, tile.expert, args_.hidden), begin, end,
            outputs_, [&](i64 r) { return dispatch_.slot[tile.row + r]; });
  }

  void save(i64 begin, i64 end) {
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
  Rounds round_;
  LoraTerms terms1_, terms2_;
  const Lora lora1_, lora2_;
  const View lora_hidden1_, lora_hidden2_, projected_;
  const View activated_, outputs_;  // by row and by slot
  std::vector<Gemm<PackedLane>> gemms_;
};

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_moe_forward, MoeArgs) {
  return hmc::enter(args, size, threads, [](const hmc::MoeArgs& moe, int count) {
    hmc::profile::stage("dispatch");
    hmc::with_packed_lane(hmc::gemm_dtype(moe.x, moe.down_quantization),
                          [&](auto lane) { hmc::Forward<decltype(lane)>(moe, count).run(); });
  });
}
