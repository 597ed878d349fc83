// The gated delta rule and Mamba-2's scan: the convolution, the recurrence and the gated norm in one parallel region.
#include "core/entry.h"
#include "ops/causal_conv.h"
#include "ops/gated_norm.h"
#include "ops/scan_block.h"

namespace hmc {
namespace {

enum class Stage { conv, scan, norm };

class Scan {
 public:
  Scan(Scratch& scratch, const LinearAttention* layer)
      : layer_(*layer),
        block_(scratch, layer),
        state_(layer->take_state(scratch)),
        out_(Matrix::take(scratch, ScanBlock::kTokens, layer->args.value_width)) {}

  // `carried` holds the round's states from one chunk to the next, unless backward needs them all.
  void run(const Round& round, i64 s, i64 head, Matrix inputs, Matrix scanned, float* carried) {
    const LinearAttentionArgs& args = layer_.args;
    const i64 sequence = round.sequence + s;
    auto after = [&](i64 chunk) {
      if (chunk == layer_.chunks - 1) return layer_.state_in(args.final_state, sequence, head);
      return args.chunk_states ? layer_.state_in(args.chunk_states, sequence, head, chunk, layer_.chunks - 1)
                               : layer_.state_in(carried, s, head);
    };
    profile::count(0, 2 * layer_.state_size * sizeof(float));
    layer_.read_state(round.chunk ? after(round.chunk - 1) : layer_.state_in(args.state, sequence, head), state_);
    for (i64 i = 0; i < round.tokens; i += ScanBlock::kTokens) {
      const i64 row = s * round.tokens + i;
      block_.solve(head, sequence, round.token + i, round.tokens - i, inputs.from(row), state_);
      block_.output(state_, out_);
      copy(scanned.from(row, head * args.value_width), false, out_, block_.tokens, args.value_width, false);
      block_.advance(state_);
    }
    layer_.write_state(state_, after(round.chunk));
  }

 private:
  const LinearAttention& layer_;
  ScanBlock block_;
  const Matrix state_, out_;
};

void forward(const LinearAttentionArgs& args, int threads) {
  const LinearAttention layer(args, threads);
  const std::vector<Round> rounds = layer.rounds(false);
  Scratch scratch;
  const Matrix inputs = Matrix::take(scratch, layer.round_rows, layer.channels);
  const Matrix scanned = Matrix::take(scratch, layer.round_rows, layer.values_width);
  const bool carries = layer.chunks > 1 && !args.chunk_states;
  float* carried = scratch.take<float>(carries * layer.round_sequences * args.heads * layer.state_size);
  auto convs = scratch.each<CausalConv>(layer.workers, &layer, false);
  auto scans = scratch.each<Scan>(layer.workers, &layer);
  auto norms = scratch.each<GatedNorm>(layer.workers, &layer);

  TaskGraph<Stage> graph(before_scan(rounds.size()) + 1, layer.workers);
  for (i64 r = 0; r < i64(rounds.size()); ++r) {
    graph.add({Stage::conv, r, after_scan(r - 1), before_scan(r)}, layer.channels, CausalConv::kMostChannels / 4, 1);
    for (i64 i = 0; i < rounds[r].sequences * args.heads; ++i)
      graph.add({Stage::scan, r, before_scan(r), after_scan(r), i, i + 1});
    graph.add({Stage::norm, r, after_scan(r), before_scan(r + 1)}, rounds[r].sequences * rounds[r].tokens, 1, 1);
  }
  graph.run({"conv", "scan", "norm"}, [&](const Task<Stage>& task, int worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Round& round = rounds[task.owner];
    if (task.stage == Stage::conv) return convs[worker].forward(round, task.begin, task.end, inputs);
    if (task.stage == Stage::scan)
      return scans[worker].run(round, task.begin / args.heads, task.begin % args.heads, inputs, scanned, carried);
    for (i64 row = task.begin; row < task.end; ++row)
      norms[worker].forward(round.sequence + row / round.tokens, round.token + row % round.tokens, scanned[row]);
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_linear_attention_forward, LinearAttentionArgs) { return hmc::enter(args, size, threads, hmc::forward); }
