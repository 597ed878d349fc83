// y = x W^T + bias.
#include "core/entry.h"
#include "core/product.h"
#include "core/tasks.h"

namespace hmc {
namespace {

enum class Stage { matmul };

template <class Words>
void linear(const LinearArgs& args, int threads) {
  if (args.rows == 0) return;
  const int workers = workers_for(args.rows * args.outputs * args.inputs / kLanes, threads);
  const i64 tile_rows = even_piece(args.rows, kProductRows);
  Scratch scratch;
  auto products = scratch.each<Product<Words>>(workers, tile_rows, args.inputs);
  TaskGraph<Stage> graph(0, workers);
  for (i64 row = 0; row < args.rows; row += tile_rows)
    graph.add({Stage::matmul, row, kNoEvent, kNoEvent}, args.outputs, kColumnUnit, double(tile_rows) / args.rows);
  graph.run([&](const Task<Stage>& task, int worker) {
    const i64 rows = std::min(tile_rows, args.rows - task.owner);
    auto row_of = [&](i64 r) { return task.owner + r; };
    products[worker].gather(args.x, rows, args.inputs, row_of);
    project(products[worker], rows, args.weight, Row(args.bias, 0, args.outputs), task.begin, task.end, args.y, row_of);
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_linear_forward, LinearArgs) {
  return hmc::enter(args, size, threads, [](const hmc::LinearArgs& layer, int count) {
    hmc::with_words(layer.x.dtype, [&](auto words) { hmc::linear<decltype(words)>(layer, count); });
  });
}
