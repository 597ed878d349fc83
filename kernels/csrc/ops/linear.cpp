// y = x W^T + bias, and its gradients for x and W. W may be packed, and groups of rows may each have their own.
#include "ops/linear.h"

#include "core/entry.h"
#include "core/outer_product.h"

namespace hmc {
namespace {

enum class Stage { matmul, weight_grad };

// out[rows, columns] = x[rows, depth] times each group's weight[columns, depth], plus its bias.
struct Matmul {
  View x, bias, out;
  i64 columns, depth;
  struct Tile {
    Weight weight;
    i64 group, row, rows;
  };
  std::vector<Tile> tiles = {};
  i64 most_rows = 1;

  void cut(const LinearArgs& args, bool transposes) {
    for (i64 g = 0; g < count_of(args.groups); ++g) {
      const Weight weight(args.weight, args.quantization, g);
      const i64 end = start_of(args.groups, g + 1, args.rows);
      for (i64 row = start_of(args.groups, g, args.rows); row < end; row += tiles.back().rows) {
        tiles.push_back({transposes ? transposed(weight) : weight, g, row, even_piece(end - row, kGemmRows)});
        most_rows = std::max(most_rows, tiles.back().rows);
      }
    }
  }
  void add_tasks(TaskGraph<Stage>& graph, i64 rows, i64 unit) const {
    for (i64 i = 0; i < i64(tiles.size()); ++i)
      graph.add({Stage::matmul, i, kNoEvent, kNoEvent}, columns, unit, double(tiles[i].rows) / rows);
  }
};

template <class PackedLane>
class MatmulWorker {
 public:
  MatmulWorker(Scratch& scratch, const Matmul* matmul)
      : m_(*matmul),
        deep_(m_.depth * m_.most_rows > kMostDepth * kGemmRows),
        gemm_(scratch, m_.most_rows, deep_ ? kDeepStep : m_.depth),
        sums_(scratch.take<float>(deep_ ? m_.most_rows * kDeepColumns : 0)) {}

  void run(const Matmul::Tile& tile, i64 begin, i64 end) {
    const i64 row = tile.row, rows = tile.rows;
    if (deep_) {
      for (i64 c = begin; c < end; c += kDeepColumns) run_deep(tile, c, std::min(c + kDeepColumns, end));
      return;
    }
    auto row_of = [&](i64 r) { return row + r; };
    if (std::exchange(gathered_, row) != row) gemm_.gather(m_.x, rows, m_.depth, row_of, tile.weight.quantization);
    project(gemm_, rows, tile.weight, Row(m_.bias, tile.group, m_.columns), begin, end, m_.out, row_of);
  }

 private:
  // Rows as long as a vocabulary would not stay in cache, so they are gathered a step at a time.
  static constexpr i64 kMostDepth = 2048, kDeepStep = 512, kDeepColumns = 512;

  void run_deep(const Matmul::Tile& tile, i64 begin, i64 end) {
    const i64 row = tile.row, rows = tile.rows;
    std::fill_n(sums_, rows * kDeepColumns, 0.0f);
    for (i64 k = 0; k < m_.depth; k += kDeepStep) {
      gemm_.gather(
          offset(m_.x, 0, row, k), rows, std::min(kDeepStep, m_.depth - k), [](i64 r) { return r; },
          tile.weight.quantization);
      const Weight weight = tile.weight.from_column(k);
      const i64 block = gemm_.block(weight);
      for (i64 column = begin; column < end; column += block) {
        const i64 columns = std::min(block, end - column);
        const auto totals = gemm_.multiply(weight, column, columns, column + block < end ? column + block : -1);
        for (i64 r = 0; r < rows; ++r) {
          float* sums = sums_ + r * kDeepColumns + column - begin;
          for (i64 c = 0; c < columns; c += kLanes) store(sums + c, load(sums + c) + load(totals[r] + c));
        }
      }
    }
    const Row bias(m_.bias, tile.group, m_.columns);
    for (i64 r = 0; r < rows; ++r)
      for (i64 c = begin; c < end; c += kLanes)
        Row(m_.out, row + r, end).set(c, load(sums_ + r * kDeepColumns + c - begin) + (bias ? bias.get(c) : Vec{}));
  }

  const Matmul& m_;
  const bool deep_;
  Gemm<PackedLane> gemm_;
  float* sums_;
  i64 gathered_ = -1;
};

template <class PackedLane>
void forward(const LinearArgs& args, int threads) {
  const int workers = linear_workers(args, threads);
  Matmul matmul{args.x, args.bias, args.y, args.outputs, args.inputs};
  matmul.cut(args, false);
  prefer_huge_pages(args.y, args.rows * args.outputs);
  Scratch scratch;
  auto multipliers = scratch.each<MatmulWorker<PackedLane>>(workers, &matmul);
  TaskGraph<Stage> graph(0, workers);
  if (matmul.most_rows > kStreamedRows)
    matmul.add_tasks(graph, args.rows, kColumnUnit);
  else
    for (i64 i = 0; i < i64(matmul.tiles.size()); ++i)
      for (i64 c = 0, task = 0, step = 0; c < args.outputs; c += step) {
        if (task++ % workers == 0) step = streamed_columns(args, workers, args.outputs - c);
        graph.add({Stage::matmul, i, kNoEvent, kNoEvent, c, std::min(c + step, args.outputs)});
      }
  graph.run({"matmul"}, [&](const Task<Stage>& task, int worker) {
    multipliers[worker].run(matmul.tiles[task.owner], task.begin, task.end);
  });
}

template <class PackedLane>
void backward(const LinearArgs& args, int threads) {
  const int workers = linear_workers(args, threads);
  Matmul matmul{args.y, View{}, args.grad_x, args.inputs, args.outputs};
  if (args.grad_x.data) matmul.cut(args, true);
  Scratch scratch;
  auto multipliers = scratch.each<MatmulWorker<PackedLane>>(workers, &matmul);
  auto outers = scratch.each<OuterProduct<PackedLane>>(args.grad_weight.data ? workers : 0, rounds(args.quantization));
  TaskGraph<Stage> graph(0, workers);
  // These come first, because a narrow layer has only one, which would leave the other workers idle at the end.
  const i64 groups = args.grad_weight.data ? count_of(args.groups) : 0;
  for (i64 g = 0; g < groups; ++g)
    graph.add({Stage::weight_grad, g, kNoEvent, kNoEvent}, args.outputs, 4 * kColumnUnit, 1.0 / groups);
  // Whole blocks of columns, because the transposed weight is packed that many at a time.
  matmul.add_tasks(graph, args.rows, Gemm<PackedLane>::kWideBlock);
  graph.run({"input_grad", "weight_grad"}, [&](const Task<Stage>& task, int worker) {
    if (task.stage == Stage::matmul) return multipliers[worker].run(matmul.tiles[task.owner], task.begin, task.end);
    const i64 row = start_of(args.groups, task.owner, args.rows),
              end = start_of(args.groups, task.owner + 1, args.rows);
    outers[worker].multiply({offset(args.y, 0, row, 0), nullptr}, {offset(args.x, 0, row, 0), nullptr}, end - row,
                            offset(args.grad_weight, task.owner, 0, 0), task.begin, task.end, args.inputs);
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_linear_forward, LinearArgs) {
  return hmc::enter(args, size, threads, [](const hmc::LinearArgs& layer, int count) {
    hmc::with_packed_lane(hmc::gemm_dtype(layer.x, layer.quantization),
                          [&](auto lane) { hmc::forward<decltype(lane)>(layer, count); });
  });
}

HMC_KERNEL(hmc_linear_backward, LinearArgs) {
  return hmc::enter(args, size, threads, [](const hmc::LinearArgs& layer, int count) {
    hmc::with_packed_lane(hmc::gemm_dtype(layer.x, layer.quantization),
                          [&](auto lane) { hmc::backward<decltype(lane)>(layer, count); });
  });
}
