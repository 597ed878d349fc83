// The C interface of the CPU kernels. It is installed beside them, and `hmc_kernels/_backends/cpu/api.py` reads
// its enums, structs, constants and entry points. Every field is eight bytes wide, so there is no padding.
//
// Python checks shapes and dtypes. The kernels check what only the data can tell, such as expert ids.
#pragma once

#include <cstdint>

namespace hmc {

using i64 = std::int64_t;

enum class Dtype : i64 { f32, bf16, f16 };
enum class Status : int { ok, bad_value, out_of_memory, internal };

// A strided [batch, row, column] view, with strides in elements. `data` is null where an optional
// operand is absent. Columns are contiguous, except in weights, where the rows may be instead.
struct View {
  void* data;
  Dtype dtype;
  i64 batch_stride, row_stride, column_stride;
};

// How the elements of a matrix become values. `rounded` is a plain matrix that is rounded to MXFP8 as it is read,
// in blocks along the contracted axis. The rest are codes, each of which is multiplied by its block's scale. From an
// integer, its block's zero point is subtracted first.
enum class Coding : i64 { plain, rounded, e4m3, e5m2, e2m1, uint4, uint8 };
enum class ScaleType : i64 { e8m0, float32, bfloat16, float16, e4m3 };

// Goes with a View, whose strides then count codes. Along the contiguous axis a block is a multiple of 16 long, or 1
// for 8-bit floats. Codes of four bits are two to a byte, the first in the low half.
struct Quantization {
  Coding coding;
  ScaleType scale_type;
  const void* scales;
  i64 batch_stride, row_stride, column_stride;
  i64 block_rows, block_columns;
  // These two are optional, and have a row for each contiguous row of codes.
  View zero_points;    // packed like the codes, with strides in bytes; without them, the middle of the range
  View global_scales;  // one float, which multiplies the row's scales or `divides` them
  i64 divides;
  i64 int8_activations;  // the other operand is rounded to 8 bits by block, and the product is in integers
};

// Runs of rows, each with a matrix or with blocks of its own. Without `ends`, all rows are one run.
struct Groups {
  i64 count;
  const std::int64_t* ends;
};

// Values to MXFP8, or codes to values. Column-wise blocks restart in each group, whose scales start at row
// (its first row / 32 + its number).
struct QuantizeArgs {
  i64 batch, rows, columns;
  View values;
  Groups groups;
  // hmc_quantize only. The outputs are contiguous, and either direction may be null.
  Coding coding;
  i64 ceil_scales, column_scale_rows;
  std::uint8_t *row_codes, *row_scales, *column_codes, *column_scales;
  // hmc_dequantize only.
  View codes;
  Quantization quantization;
};

// For each group of values, the scale and zero point with the least squared error, and the codes under them.
struct ScaleSearchArgs {
  i64 groups, size;  // 16 or 32
  Coding coding;
  ScaleType scale_type;
  i64 candidates;
  const float* factors;  // a candidate is one of these times the scale that spans the group, rounded to its type
  View x;                // [groups, size]
  std::uint8_t *codes, *zero_points;  // the latter are optional, and one to a byte
  float* scales;
};

enum class Score : i64 { softmax, sigmoid, sqrtsoftplus };

struct RouteArgs {
  i64 tokens, experts, top_k;
  Score score;
  i64 normalize;
  double scale, epsilon, min_sum;
  View logits;            // [T, E]
  View weights;           // [T, K]: written by forward; backward reads its gradient here
  std::int64_t* indices;  // [T, K]
  // Forward only.
  i64 groups, top_groups, group_top;
  double group_fill;
  i64 select_on_logits;
  Dtype score_precision, choice_precision;  // what the selection is rounded to
  View bias, vision_bias;                   // [E]
  const std::uint8_t* vision_mask;          // [T]
  const std::int64_t* hash_table;           // [vocabulary, K]
  const std::int64_t* token_ids;            // [T]
  i64 vocabulary;
  // Backward only.
  View grad_logits;  // [T, E]
};

enum class Function : i64 { silu, gelu_tanh, relu2 };

struct ActivationArgs {
  Function function;
  i64 interleaved;
  double alpha, up_offset;
  double limit;  // infinite for none
  i64 limit_after;
  double gate_cap, up_cap;  // 0 for none
};

// Adds scale * lora_b[e]^T lora_a[e] to each matrix. In a factor, either the columns or the experts are contiguous.
struct LoraArgs {
  i64 rank;  // 0 for none
  double scale;
  View lora_a, lora_b;  // [E, rank, inputs] and [E, rank, outputs]
  View lora_hidden;     // contiguous floats [T * K, rank] in expert order: forward writes them, backward reads them
  View grad_lora_a, grad_lora_b;  // backward only, each optional
};

// For experts that are not all in memory. Their stacks are then a cache's slots, and the kernel runs in rounds. Before
// each it calls `fetch`, which returns false if it has failed.
struct ExpertSource {
  i64 fetch;  // the address of a Fetch, or 0
  i64 block;  // which of the cache's blocks of experts this is
};
// `slots` has an entry for each expert. For some of those that hold kWanted, it puts in where they now lie.
using Fetch = bool(i64 block, i64* slots, bool first_round, bool backward);
constexpr i64 kWanted = -1, kUnwanted = -2;

struct MoeArgs {
  i64 tokens, top_k, experts, hidden, width;
  ActivationArgs activation;
  View x;                       // [T, H]
  const std::int64_t* indices;  // [T, K]
  View weights;                 // [T, K]
  View gate_up, down;           // [E, U, H] and [E, H, I]; U is 2I, or I without a gate
  View gate_up_bias, down_bias;
  View projected;  // [T * K, U] in expert order: forward writes it if present, backward reads it
  View y;          // [T, H]: written by forward; backward reads its gradient here
  // Backward only, each optional.
  View grad_x, grad_weights, grad_gate_up, grad_down, grad_gate_up_bias, grad_down_bias;
  Quantization gate_up_quantization, down_quantization;
  std::uint8_t *projected_codes, *projected_scales;  // `projected` as row-wise MXFP8, in its place
  LoraArgs gate_up_adapter, down_adapter;
  ExpertSource source;
};

// The scores are scale * logits, under the soft cap unless that is 0.
struct CrossEntropyArgs {
  i64 rows, columns, vocabulary;
  double scale, cap, label_smoothing;
  View logits;
  const std::int64_t* labels;  // columns; only without `losses` may one lie outside the block
  float *log_sums, *losses;    // both are written if `losses` is present; otherwise `log_sums` is read
  const float* weights;        // if present, the logits become the gradient of the sum of weights * losses
};

struct LinearArgs {
  i64 rows, outputs, inputs;
  View x, weight, bias;
  View y;                    // written by forward; backward reads its gradient here
  View grad_x, grad_weight;  // backward only, each optional
  Quantization quantization;
  Groups groups;  // each has its own weight, row of bias and weight gradient
};

struct RmsNormArgs {
  i64 rows, width;
  double epsilon, weight_offset;
  i64 round_before_weight;
  View x, weight;
  View y;                    // written by forward; backward reads its gradient here
  View grad_x, grad_weight;  // backward only; grad_weight is optional
};

// [batch, head, position, width], where `view` covers the heads of the first batch entry.
struct Heads {
  View view;
  i64 entry_stride;
};

struct RotaryArgs {
  i64 batch, heads, positions, width, key_heads, rotated, transposed;
  View cos, sin;  // [batch, position, rotated]
  Heads q, k, q_out, k_out;
};

struct AttentionArgs {
  i64 batch, heads, queries, width, key_heads, keys, value_width, causal;
  double scale;
  float* log_sums;  // [batch, head, query]
  Heads q, k, v, out;
  Heads grad_out, grad_q, grad_k, grad_v;  // backward only
  const std::uint8_t* mask;                // [batch, query, key], optional
  i64 mask_batch_stride, mask_row_stride;
  View sinks;  // [head], optional; forward only
};

// y = x * sigmoid(gate), where a row of `gate` has a value for each of x's, or one for all.
struct SigmoidGateArgs {
  i64 rows, width, gate_width;
  View x, gate;
  View y;                  // written by forward; backward reads its gradient here
  View grad_x, grad_gate;  // backward only
};

enum class Rule : i64 { delta, mamba2 };

// Linear attention takes this many tokens through all its stages at a time, and keeps a state between such chunks.
constexpr i64 kChunkTokens = 128;

// A causal convolution, a recurrence for each of H heads, and a gated norm. The C channels of x are queries, keys and
// values; for Mamba-2 they are values, keys and queries. A state is contiguous [H, K, V]; for Mamba-2, [H, V, K].
struct LinearAttentionArgs {
  Rule rule;
  i64 batch, tokens, heads, key_heads, key_width, value_width;
  i64 conv_width, history;  // the latter counts the rows of `conv_state`, and is less
  i64 by_channel;           // each head has K decays, and not one
  i64 norm_width, weight_width, sigmoid_gate;
  double epsilon;
  View x, conv_state;                 // [B, T, C] and [B, history, C]
  View conv_weight, conv_bias;        // contiguous [C * conv_width], and [C]
  View log_decay, beta, skip;         // [B, T, H or H * K], [B, T, H] and [H]
  View gate, norm_weight;             // [B, T, H * V] and [weight_width]; without them there is no norm
  const std::uint8_t *starts, *mask;  // [B, T]
  const float* state;                 // [B, ...]
  // Forward writes each if it is present, and backward reads it.
  float* chunk_states;  // [B, chunks - 1, ...]
  View scanned;         // [B, T, H * V], before the norm
  // Written by forward. Backward reads their gradients here.
  View y;
  float* final_state;
  // Backward only, each where its operand is present.
  View grad_x, grad_conv_state, grad_conv_weight, grad_conv_bias, grad_log_decay, grad_beta, grad_skip;
  View grad_gate, grad_norm_weight;
  float* grad_state;
};

// V4's rotary embedding, which turns neighbouring pairs in the last `rotated` values of each head.
struct PairRotaryArgs {
  i64 batch, positions, heads, width, rotated, inverse, normalize;
  double epsilon;
  View cos, sin;  // [batch, position, rotated]
  View x;         // [batch * position, head, width]; backward reads it only to undo the norm
  View y;         // written by forward; backward reads its gradient here
  View grad_x;
};

// Hyper-connections: an optional post, and then optionally the next mixes, the collapse and a norm.
// With n streams, a pointer to mixes is [T, n] or [T, n, n], contiguous, and null where they are absent.
struct MhcArgs {
  i64 tokens, streams, hidden;
  i64 mixes;  // the rows of phi: 0 for a post alone, n for pre, 2n with post, 2n + n * n with comb
  i64 iterations;
  double epsilon, norm_epsilon, clamp_min, clamp_max, post_scale, post_epsilon;
  i64 round_before_gain;
  View x, y;                                      // [T, n * D] and [T, D]; without y there is no post
  const float *last_pre, *last_post, *last_comb;  // last_pre makes it shifted; no last_comb is the identity
  const float *phi, *alpha, *bias, *gain;
  View x_out;    // after the post; backward reads it
  float* cache;  // [T, mixes + 1]: phi times the streams, and their inverse RMS; backward reads it
  // Written by forward. Backward reads their gradients here, each optional.
  View out;
  float *pre, *post, *comb;
  // Backward only. grad_x_out and grad_phi are optional.
  View grad_x_out, grad_x, grad_y;
  float *grad_last_pre, *grad_last_post, *grad_last_comb, *grad_phi, *grad_alpha, *grad_bias, *grad_gain;
};

// A query sees rows base + begin up to base + end. Its indices count from `base`.
struct KeySpan {
  i64 base, begin, end;
};

// Keys that all heads share, and the ones that each query reads: its span, or its indices within that span.
struct Keys {
  View rows;  // [count, width]
  i64 count;
  const KeySpan* spans;         // [T]
  const std::int32_t* indices;  // [T, slots], optional
  i64 slots;
  float* shares;  // [T, slots]: each slot's probability, where a kernel is asked for it
  View grad;      // backward only
};

struct MlaArgs {
  i64 queries, heads, width;
  double scale;
  View q, out;  // [T, head, width]
  Keys original, compressed;
  const float* sinks;  // [head], optional
  float* log_sums;     // [T, head]
  // Backward only.
  View grad_out, grad_q;
  float* grad_sinks;
};

struct IndexerArgs {
  i64 queries, heads, width;
  View q;                // [T, head, width]
  const float* weights;  // [T, head]
  Keys keys;
  // Of the softmax over each span, [T]. hmc_indexer writes them, and hmc_indexer_kl reads them. Optional.
  float *largest, *mass;
  // hmc_indexer only, each optional.
  i64 top_k;
  std::int32_t* picks;  // [T, top_k]
  float* scores;        // [T, top_k]
  // hmc_indexer_kl only. Without a target [T, slots], it is rebuilt from the main attention.
  const float* target;
  i64 main_heads, main_width, keys_per_entry;
  double scale;
  View main_q, main_keys;
  const float* log_sums;  // [T, main head]
  View grad_q;
  float *grad_weights, *loss;
};

// V4's compressor, for a few new tokens. A row of the tail or the window is a token's values and then its gates.
struct CompressArgs {
  i64 batch, tokens, width, ratio, overlaps;  // with an overlap, a token has two halves of this width
  View kv, gate;                              // [batch, token, halves * width]
  View position_bias;                         // [ratio, halves * width]
  const std::int64_t* counts;                 // [batch]: the tokens before these
  View tail, next_tail;                       // [batch, halves * ratio, 2 * halves * width]
  View window;                                // the tail, and then `ratio` rows for each entry
  View entries;                               // [batch, ceil(tokens / ratio), width]
};

enum class Operation : i64 {
  copy,
  add,
  subtract,
  multiply,
  divide,
  at_least,
  at_most,
  power,
  sigmoid,
  silu,
  gelu_tanh,
  tanh,
  softplus,
  exp,
  log,
  sqrt,
  rsqrt,
  cos,
  sin,
  floor,
  mean,  // over the last axis, along which `out` does not move
};
enum class NumberType : i64 { f32, bf16, f16, int64, int32 };

// Four axes, with strides in elements.
struct Strided {
  void* data;
  NumberType type;
  i64 stride0, stride1, stride2, stride3;
};

// out = operation(x, y), in float. Without `y`, the scalar stands for it. An `out` of integers takes integers, and
// the operations up to `at_most` but `divide`.
struct ElementwiseArgs {
  Operation operation;
  i64 size0, size1, size2, size3;
  Strided x, y, out;
  double scalar;
};

// Rows of a table by their ids, whatever they hold.
struct GatherArgs {
  i64 count, rows, row_bytes, stride_bytes;
  const std::int64_t* ids;
  const void* table;
  void* out;  // contiguous
};

// A call of one of the entry points below.
struct StepStage {
  void* entry;
  const void* args;
  i64 size;
};

// Calls that run one after the other, in one parallel region.
struct StepArgs {
  i64 count;
  const StepStage* stages;
};

// One stage of one task, or with a `team` of 0 a whole call. Times are nanoseconds of the monotonic clock.
struct Record {
  const char *kernel, *stage;  // no stage: all that the worker did in a parallel region
  i64 call, task, owner, team;
  i64 start, end, wait, trigger;  // it waited before its start, and signalled after its end
  double flop, bytes;
  Dtype dtype;  // of the arithmetic
};

constexpr i64 kCountStride = 8;  // a cache line for each worker's count

struct Recording {
  i64 workers, capacity;
  Record* records;     // [workers, capacity]
  i64* counts;         // [workers, kCountStride]: a count goes on beyond the capacity, though its records are dropped
  i64 calls, dropped;  // `dropped` counts the records of workers that have no buffer
};

}  // namespace hmc

// An entry point takes the size of its struct, so that a stale build is an error and not a wild read.
#define HMC_EXPORT extern "C" __attribute__((visibility("default")))
#define HMC_KERNEL(name, Args) HMC_EXPORT hmc::Status name(const hmc::Args* args, hmc::i64 size, int threads)

HMC_KERNEL(hmc_route_forward, RouteArgs);
HMC_KERNEL(hmc_route_backward, RouteArgs);
HMC_KERNEL(hmc_moe_forward, MoeArgs);
HMC_KERNEL(hmc_moe_backward, MoeArgs);
HMC_KERNEL(hmc_linear_forward, LinearArgs);
HMC_KERNEL(hmc_linear_backward, LinearArgs);
HMC_KERNEL(hmc_cross_entropy, CrossEntropyArgs);
HMC_KERNEL(hmc_quantize, QuantizeArgs);
HMC_KERNEL(hmc_dequantize, QuantizeArgs);
HMC_KERNEL(hmc_scale_search, ScaleSearchArgs);
HMC_KERNEL(hmc_rms_norm_forward, RmsNormArgs);
HMC_KERNEL(hmc_rms_norm_backward, RmsNormArgs);
HMC_KERNEL(hmc_rotary, RotaryArgs);
HMC_KERNEL(hmc_attention_forward, AttentionArgs);
HMC_KERNEL(hmc_attention_backward, AttentionArgs);
HMC_KERNEL(hmc_sigmoid_gate, SigmoidGateArgs);
HMC_KERNEL(hmc_linear_attention_forward, LinearAttentionArgs);
HMC_KERNEL(hmc_linear_attention_backward, LinearAttentionArgs);
HMC_KERNEL(hmc_pair_rotary, PairRotaryArgs);
HMC_KERNEL(hmc_mhc_forward, MhcArgs);
HMC_KERNEL(hmc_mhc_backward, MhcArgs);
HMC_KERNEL(hmc_mla_forward, MlaArgs);
HMC_KERNEL(hmc_mla_backward, MlaArgs);
HMC_KERNEL(hmc_indexer, IndexerArgs);
HMC_KERNEL(hmc_indexer_kl, IndexerArgs);
HMC_KERNEL(hmc_compress, CompressArgs);
HMC_KERNEL(hmc_elementwise, ElementwiseArgs);
HMC_KERNEL(hmc_gather, GatherArgs);
HMC_KERNEL(hmc_step, StepArgs);

// Records every kernel from now on. Null ends that, and returns once no call is writing records.
HMC_EXPORT hmc::Status hmc_record(hmc::Recording* to, hmc::i64 record_size);
// Why the calling thread's last kernel did not return Status::ok.
HMC_EXPORT const char* hmc_last_error();
// Whether this processor runs the named build. Ask the portable build, which runs anywhere.
HMC_EXPORT int hmc_cpu_supports(const char* name);
// Whether pages that are mapped count against a limit even when they are marked free.
HMC_EXPORT int hmc_mappings_are_limited();
