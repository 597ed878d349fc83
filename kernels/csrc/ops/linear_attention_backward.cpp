// Linear attention's gradients, from the last chunk to the first. Each chunk is computed again from the state before
// it.
#include "core/entry.h"
#include "ops/causal_conv.h"
#include "ops/gated_norm.h"
#include "ops/scan_gradients.h"

namespace hmc {
namespace {

enum class Stage { conv, norm_grad, scan_grad, conv_grad };
constexpr i64 kBlocks = kChunkTokens / ScanBlock::kTokens, kNormTasks = kChunkTokens / GatedNorm::kTaskTokens;

Matrix zeros(Scratch& scratch, i64 rows, i64 columns) {
  const Matrix matrix = Matrix::take(scratch, rows, columns);
  std::fill_n(matrix.data, rows * matrix.stride, 0.0f);
  return matrix;
}

// What passes between the stages and the rounds.
struct Shared {
  Shared(Scratch& scratch, const LinearAttention& layer)
      : inputs(Matrix::take(scratch, layer.round_rows, layer.channels)),
        grad_scanned(Matrix::take(scratch, layer.round_rows, layer.values_width)),
        grad_values(Matrix::take(scratch, layer.round_rows, layer.values_width)),
        grad_queries_and_keys(Matrix::take(scratch, layer.group * layer.round_rows, 2 * layer.keys_width)),
        grad_norm_weight(zeros(scratch, kNormTasks, layer.values_width)),
        grad_skip(zeros(scratch, layer.round_sequences, layer.args.heads)),
        conv{zeros(scratch, layer.args.conv_width + 1, layer.channels),
             Matrix::take(scratch, layer.round_sequences * (layer.args.conv_width - 1), layer.channels)},
        grad_states(
            scratch.take<float>((layer.chunks > 1) * layer.round_sequences * layer.args.heads * layer.state_size)) {}

  const Matrix inputs, grad_scanned, grad_values;
  const Matrix grad_queries_and_keys;  // a round's rows for each of the heads that share them
  const Matrix grad_norm_weight, grad_skip;
  const ConvSums conv;
  float* const grad_states;
};

class ScanBackward {
 public:
  ScanBackward(Scratch& scratch, const LinearAttention* layer)
      : layer_(*layer),
        blocks_(scratch.each<ScanBlock>(kBlocks, layer)),
        grads_(scratch, layer),
        grad_state_(layer->take_state(scratch)) {
    for (Matrix& state : states_) state = layer->take_state(scratch);
  }

  void run(const Round& round, i64 s, i64 head, const Shared& shared) {
    const LinearAttentionArgs& args = layer_.args;
    const i64 sequence = round.sequence + s, count = ceil_div(round.tokens, ScanBlock::kTokens);
    const i64 keys = args.key_width, values = args.value_width;
    profile::count(0, 3 * layer_.state_size * sizeof(float));
    layer_.read_state(round.chunk
                          ? layer_.state_in(args.chunk_states, sequence, head, round.chunk - 1, layer_.chunks - 1)
                          : layer_.state_in(args.state, sequence, head),
                      states_[0]);
    for (i64 b = 0, i = 0; b < count; ++b, i += ScanBlock::kTokens) {
      const Matrix inputs = shared.inputs.from(s * round.tokens + i);
      blocks_[b].solve(head, sequence, round.token + i, round.tokens - i, inputs, states_[b]);
      if (b + 1 < count)
        copy(states_[b + 1], true, states_[b], keys, values, false), blocks_[b].advance(states_[b + 1]);
    }
    float* carried = layer_.chunks > 1 ? layer_.state_in(shared.grad_states, s, head) : nullptr;
    layer_.read_state(round.chunk == layer_.chunks - 1 ? layer_.state_in(args.final_state, sequence, head) : carried,
                      grad_state_);
    for (i64 b = count - 1; b >= 0; --b) {
      const i64 row = s * round.tokens + b * ScanBlock::kTokens, n = blocks_[b].tokens;
      copy(grads_.out, true, shared.grad_scanned.from(row, head * values), n, values, false);
      shared.grad_skip[s][head] += grads_.run(blocks_[b], states_[b], grad_state_);
      const Matrix own = shared.grad_queries_and_keys.from(head % layer_.group * layer_.round_rows + row);
      copy(own.from(0, layer_.query_at(head) - layer_.queries_and_keys_at()), false, grads_.q, n, keys, false);
      copy(own.from(0, layer_.key_at(head) - layer_.queries_and_keys_at()), false, grads_.k, n, keys, false);
      copy(shared.grad_values.from(row, head * values), false, grads_.v, n, values, false);
    }
    layer_.write_state(grad_state_, round.chunk ? carried : layer_.state_in(args.grad_state, sequence, head));
  }

 private:
  const LinearAttention& layer_;
  std::vector<ScanBlock> blocks_;
  ScanGradients grads_;
  Matrix states_[kBlocks], grad_state_;
};

// `out` has `width` values, and the rows of `parts` have a whole number of times as many.
void write_sum(const View& out, i64 width, Matrix parts, i64 rows, i64 columns) {
  for (i64 c = 0; out.data && c < width; c += kLanes) {
    Vec total{};
    for (i64 r = 0; r < rows; ++r)
      for (i64 at = 0; at < columns; at += width) total += load(parts[r] + at + c, width - c);
    Row(out, 0, width).set(c, total);
  }
}

void backward(const LinearAttentionArgs& args, int threads) {
  const LinearAttention layer(args, threads);
  const std::vector<Round> rounds = layer.rounds(true);
  Scratch scratch;
  const Shared shared(scratch, layer);
  auto convs = scratch.each<CausalConv>(layer.workers, &layer, true);
  auto scans = scratch.each<ScanBackward>(layer.workers, &layer);
  auto norms = scratch.each<GatedNorm>(layer.workers, &layer);

  TaskGraph<Stage> graph(before_scan(rounds.size()) + 1, layer.workers);
  const i64 shared_at = layer.queries_and_keys_at(), values_at = layer.value_at(0);
  for (i64 r = 0; r < i64(rounds.size()); ++r) {
    graph.add({Stage::conv, r, after_scan(r - 1), before_scan(r)}, layer.channels, CausalConv::kMostChannels / 4, 1);
    for (i64 i = 0; i < rounds[r].tokens; i += GatedNorm::kTaskTokens)
      graph.add({Stage::norm_grad, r, after_scan(r - 1), before_scan(r), i,
                 std::min(rounds[r].tokens, i + GatedNorm::kTaskTokens)});
    for (i64 i = 0; i < rounds[r].sequences * args.heads; ++i)
      graph.add({Stage::scan_grad, r, before_scan(r), after_scan(r), i, i + 1});
    auto add_channels = [&](i64 first, i64 count, i64 step) {
      for (i64 c = first; c < first + count; c += step)
        graph.add({Stage::conv_grad, r, after_scan(r), before_scan(r + 1), c, std::min(first + count, c + step)});
    };
    add_channels(shared_at, 2 * layer.keys_width, CausalConv::kMostChannels / (layer.group < 8 ? 1 : 4));
    add_channels(values_at, layer.values_width, CausalConv::kMostChannels);
  }
  graph.run({"conv", "norm_grad", "scan_grad", "conv_grad"}, [&](const Task<Stage>& task, int worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Round& round = rounds[task.owner];
    switch (task.stage) {
      case Stage::conv: return convs[worker].forward(round, task.begin, task.end, shared.inputs);
      case Stage::scan_grad: return scans[worker].run(round, task.begin / args.heads, task.begin % args.heads, shared);
      case Stage::norm_grad:
        for (i64 s = 0; s < round.sequences; ++s)
          for (i64 i = task.begin; i < task.end; ++i)
            norms[worker].backward(round.sequence + s, round.token + i, shared.grad_scanned[s * round.tokens + i],
                                   shared.grad_norm_weight[task.begin / GatedNorm::kTaskTokens]);
        return;
      case Stage::conv_grad:
        const bool are_values = values_at <= task.begin && task.begin < values_at + layer.values_width;
        const Matrix grads = are_values ? shared.grad_values.from(0, task.begin - values_at)
                                        : shared.grad_queries_and_keys.from(0, task.begin - shared_at);
        return convs[worker].backward(round, task.begin, task.end, grads, are_values ? 1 : layer.group, shared.conv);
    }
  });
  CausalConv::write_sums(layer, shared.conv, scratch);
  write_sum(args.grad_norm_weight, args.weight_width, shared.grad_norm_weight, kNormTasks, layer.values_width);
  write_sum(args.grad_skip, args.heads, shared.grad_skip, layer.round_sequences, args.heads);
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_linear_attention_backward, LinearAttentionArgs) {
  return hmc::enter(args, size, threads, hmc::backward);
}
