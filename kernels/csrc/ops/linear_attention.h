// How linear attention is cut into rounds. A round takes one chunk of a few sequences through every stage, so what
// lies between the stages stays in cache, and its size does not depend on the number of tokens.
#pragma once

#include "core/math.h"
#include "core/small_matmul.h"
#include "core/tasks.h"

namespace hmc {

struct Round {
  i64 sequence, sequences;  // the first, and how many
  i64 chunk, token, tokens;
};

class LinearAttention {
 public:
  LinearAttention(const LinearAttentionArgs& args, int threads)
      : args(args),
        is_delta(args.rule == Rule::delta),
        keys_width(args.key_heads * args.key_width),
        values_width(args.heads * args.value_width),
        channels(2 * keys_width + values_width),
        group(args.heads / args.key_heads),
        state_size(args.key_width * args.value_width),
        chunks(ceil_div(args.tokens, kChunkTokens)),
        chunk_tokens(std::min(args.tokens, kChunkTokens)),
        round_sequences(std::min(args.batch, kRoundTokens / chunk_tokens)),
        round_rows(round_sequences * chunk_tokens),
        workers(workers_for(args.batch * args.tokens * args.heads * state_size / 4, threads)) {}

  const LinearAttentionArgs& args;
  const bool is_delta;
  const i64 keys_width, values_width, channels, group, state_size;
  const i64 chunks, chunk_tokens, round_sequences, round_rows;
  const int workers;

  // The first channels of a head.
  i64 query_at(i64 head) const { return (is_delta ? 0 : values_width + keys_width) + head / group * args.key_width; }
  i64 key_at(i64 head) const { return (is_delta ? keys_width : values_width) + head / group * args.key_width; }
  i64 value_at(i64 head) const { return (is_delta ? 2 * keys_width : 0) + head * args.value_width; }
  // The queries and keys lie together, from here on.
  i64 queries_and_keys_at() const { return is_delta ? 0 : values_width; }

  std::vector<Round> rounds(bool reversed) const {
    std::vector<Round> all;
    for (i64 b = 0; b < args.batch; b += round_sequences)
      for (i64 i = 0; i < chunks; ++i) {
        const i64 chunk = reversed ? chunks - 1 - i : i, token = chunk * kChunkTokens;
        all.push_back(
            {b, std::min(round_sequences, args.batch - b), chunk, token, std::min(kChunkTokens, args.tokens - token)});
      }
    return all;
  }

  bool starts(i64 sequence, i64 token) const { return args.starts && args.starts[sequence * args.tokens + token]; }
  bool is_real(i64 sequence, i64 token) const { return !args.mask || args.mask[sequence * args.tokens + token]; }
  static Row row(const View& view, i64 sequence, i64 token, i64 column, i64 size) {
    return {offset(view, sequence, 0, column), token, size};
  }

  // Among states that have `count` entries for each sequence. Null stays null.
  template <class T>
  T* state_in(T* states, i64 sequence, i64 head, i64 entry = 0, i64 count = 1) const {
    return states ? states + ((sequence * count + entry) * args.heads + head) * state_size : nullptr;
  }
  Matrix take_state(Scratch& scratch) const { return Matrix::take(scratch, args.key_width, args.value_width); }
  // Into [K, V]. Null is zeros.
  void read_state(const float* from, Matrix to) const {
    const i64 rows = is_delta ? args.key_width : args.value_width, columns = state_size / rows;
    if (from)
      copy(to, true, {const_cast<float*>(from), columns}, rows, columns, !is_delta);
    else
      std::fill_n(to.data, args.key_width * to.stride, 0.0f);
  }
  void write_state(Matrix from, float* to) const {
    const i64 stride = is_delta ? args.value_width : args.key_width;
    if (to) copy({to, stride}, false, from, args.key_width, args.value_width, !is_delta);
  }

 private:
  static constexpr i64 kRoundTokens = 4 * kChunkTokens;
};

// Events of a round: all that its scan reads is ready, and the scan has ended.
constexpr i64 before_scan(i64 round) { return 2 * round; }
constexpr i64 after_scan(i64 round) { return round < 0 ? kNoEvent : 2 * round + 1; }

}  // namespace hmc
