// y = x W^T + bias, and its gradients for x and W.
#include "core/entry.h"
#include "core/outer_product.h"
#include "core/product.h"
#include "core/tasks.h"

namespace hmc {
namespace {

enum class Stage { matmul, weight_grad };

// out[rows, columns] = x[rows, depth] times weight[columns, depth], plus bias.
struct Matmul {
  View x, weight, bias, out;
  i64 rows, columns, depth;

  i64 tile_rows() const { return even_piece(std::max<i64>(rows, 1), kProductRows); }
  void add_tasks(TaskGraph<Stage>& graph, i64 unit = kColumnUnit) const {
    for (i64 row = 0; row < rows; row += tile_rows())
      graph.add({Stage::matmul, row, kNoEvent, kNoEvent}, columns, unit, double(tile_rows()) / rows);
  }
};

template <class Words>
class MatmulWorker {
 public:
  MatmulWorker(Scratch& scratch, const Matmul* matmul)
      : m_(*matmul),
        deep_(m_.depth * m_.tile_rows() > kMostDepth * kProductRows),
        product_(scratch, m_.tile_rows(), deep_ ? kDeepStep : m_.depth),
        sums_(scratch.take<float>(deep_ ? m_.tile_rows() * kDeepColumns : 0)) {}

  void run(i64 row, i64 begin, i64 end) {
    const i64 rows = std::min(m_.tile_rows(), m_.rows - row);
    if (deep_) {
      for (i64 c = begin; c < end; c += kDeepColumns) run_deep(row, rows, c, std::min(c + kDeepColumns, end));
      return;
    }
    auto row_of = [&](i64 r) { return row + r; };
    if (std::exchange(gathered_, row) != row) product_.gather(m_.x, rows, m_.depth, row_of);
    project(product_, rows, m_.weight, Row(m_.bias, 0, m_.columns), begin, end, m_.out, row_of);
  }

 private:
  // Rows as long as a vocabulary would not stay in cache, so they are gathered a step at a time.
  static constexpr i64 kMostDepth = 2048, kDeepStep = 512, kDeepColumns = 512;

  void run_deep(i64 row, i64 rows, i64 begin, i64 end) {
    std::fill_n(sums_, rows * kDeepColumns, 0.0f);
    for (i64 k = 0; k < m_.depth; k += kDeepStep) {
      product_.gather(offset(m_.x, 0, row, k), rows, std::min(kDeepStep, m_.depth - k), [](i64 r) { return r; });
      const View weight = offset(m_.weight, 0, 0, k);
      const i64 block = product_.block(weight);
      for (i64 column = begin; column < end; column += block) {
        const i64 columns = std::min(block, end - column);
        const auto totals = product_.multiply(weight, column, columns, column + block < end ? column + block : -1);
        for (i64 r = 0; r < rows; ++r) {
          float* sums = sums_ + r * kDeepColumns + column - begin;
          for (i64 c = 0; c < columns; c += kLanes) store(sums + c, load(sums + c) + load(totals[r] + c));
        }
      }
    }
    const Row bias(m_.bias, 0, m_.columns);
    for (i64 r = 0; r < rows; ++r)
      for (i64 c = begin; c < end; c += kLanes)
        Row(m_.out, row + r, end).set(c, load(sums_ + r * kDeepColumns + c - begin) + (bias ? bias.get(c) : Vec{}));
  }

  const Matmul& m_;
  const bool deep_;
  Product<Words> product_;
  float* sums_;
  i64 gathered_ = -1;
};

int linear_workers(const LinearArgs& args, int threads) {
  return workers_for(args.rows * args.outputs * args.inputs / kLanes, threads);
}

template <class Words>
void forward(const LinearArgs& args, int threads) {
  const int workers = linear_workers(args, threads);
  const Matmul matmul{args.x, args.weight, args.bias, args.y, args.rows, args.outputs, args.inputs};
  Scratch scratch;
  auto multipliers = scratch.each<MatmulWorker<Words>>(workers, &matmul);
  TaskGraph<Stage> graph(0, workers);
  // Streaming has nothing to balance, and is fastest in long runs.
  if (args.rows > kFewRows)
    matmul.add_tasks(graph);
  else
    matmul.add_tasks(graph, std::min(round_up(ceil_div(args.outputs, workers), kColumnUnit), 16 * kColumnUnit));
  graph.run([&](const Task<Stage>& task, int worker) { multipliers[worker].run(task.owner, task.begin, task.end); });
}

template <class Words>
void backward(const LinearArgs& args, int threads) {
  const int workers = linear_workers(args, threads);
  const i64 rows = args.grad_x.data ? args.rows : 0;
  const Matmul matmul{args.y, transposed(args.weight), View{}, args.grad_x, rows, args.inputs, args.outputs};
  Scratch scratch;
  auto multipliers = scratch.each<MatmulWorker<Words>>(workers, &matmul);
  auto outers = scratch.each<OuterProduct<Words>>(args.grad_weight.data ? workers : 0);
  TaskGraph<Stage> graph(0, workers);
  // Whole blocks of columns, because the transposed weight is packed that many at a time.
  matmul.add_tasks(graph, Product<Words>::kWideBlock);
  if (args.grad_weight.data) graph.add({Stage::weight_grad, 0, kNoEvent, kNoEvent}, args.outputs, 4 * kColumnUnit, 1);
  graph.run([&](const Task<Stage>& task, int worker) {
    if (task.stage == Stage::matmul) return multipliers[worker].run(task.owner, task.begin, task.end);
    outers[worker].multiply({args.y, nullptr}, {args.x, nullptr}, args.rows, args.grad_weight, task.begin, task.end,
                            args.inputs);
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_linear_forward, LinearArgs) {
  return hmc::enter(args, size, threads, [](const hmc::LinearArgs& layer, int count) {
    hmc::with_words(layer.x.dtype, [&](auto words) { hmc::forward<decltype(words)>(layer, count); });
  });
}

HMC_KERNEL(hmc_linear_backward, LinearArgs) {
  return hmc::enter(args, size, threads, [](const hmc::LinearArgs& layer, int count) {
    hmc::with_words(layer.x.dtype, [&](auto words) { hmc::backward<decltype(words)>(layer, count); });
  });
}
