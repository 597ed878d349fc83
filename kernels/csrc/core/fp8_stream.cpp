// The stream of 8-bit floats.
#include "core/code_stream.h"

namespace hmc {
namespace {

constexpr i64 kStep = 2 * kScaleBlock;

// What both loops below need in order to walk the rows of codes.
template <int Rows>
struct Walk {
  static constexpr int kRuns = streams_for(Rows);

  explicit Walk(const StreamJob& job)
      : runs(job.columns),
        scales(job, runs, kScaleBlock),
        stride(job.weight.view.row_stride),
        steps(job.depth / kStep),
        rest(job.depth % kStep) {
    for (int s = 0; s < kRuns; ++s) codes[s] = job.codes(runs.first[s]);
  }
  HMC_INLINE const std::uint8_t* at(int stream, i64 row, i64 step) const {
    const std::uint8_t* found = codes[stream] + row * stride + step * kStep;
    prefetch_codes(found);
    return found;
  }
  // The row's last, partial step, padded with zeros.
  HMC_INLINE const std::uint8_t* last_step(int stream, i64 row) {
    return static_cast<std::uint8_t*>(std::memcpy(padded, at(stream, row, steps), rest));
  }

  const Runs<kRuns> runs;
  RunScales<kRuns> scales;
  const std::uint8_t* codes[kRuns];
  const i64 stride, steps, rest;
  std::uint8_t padded[kStep] = {};
};

template <Coding C, int Rows>
void stream_floats(const StreamJob& job) {
  Walk<Rows> walk(job);
  const i64 x_stride = round_up(job.depth, kStep);
  for (i64 c = 0; c < walk.runs.each; ++c) {
    walk.scales.next_row();
    Vec totals[walk.kRuns][Rows] = {};
    auto add = [&](int s, const std::uint8_t* codes, i64 step) __attribute__((always_inline)) {
      HMC_UNROLL
      for (int half = 0; half < 2; ++half) {
        Vec block[kBlockVectors];
        decode_block<C>(codes + half * kBlockBytes<C>, block);
        HMC_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* x = job.arranged + r * x_stride + step * kStep + half * kScaleBlock;
          Vec partial = block[0] * load(x);
          HMC_UNROLL
          for (int v = 1; v < kBlockVectors; ++v) partial += block[v] * load(x + v * kLanes);
          totals[s][r] += partial * walk.scales.row(s)[2 * step + half];
        }
      }
    };
    for (i64 step = 0; step < walk.steps; ++step) {
      HMC_UNROLL
      for (int s = 0; s < walk.kRuns; ++s) add(s, walk.at(s, c, step), step);
    }
    HMC_UNROLL
    for (int s = 0; s < walk.kRuns; ++s) {
      if (walk.rest) add(s, walk.last_step(s, c), walk.steps);
      HMC_UNROLL
      for (int r = 0; r < Rows; ++r) totals[s][r] *= kCodeUnit<C>;
    }
    store_sums(totals, walk.runs, job.out + c, job.out_stride);
  }
}

#if defined(__AVX512F__)
// Skylake and Cooper Lake lack byte permutes, so they are asked for at run time.
#define HMC_BYTE_PERMUTES __attribute__((target("avx512vbmi")))

// The two bytes of each positive code's bf16 value.
template <Coding C>
struct Table {
  Table() {
    for (int first = 0; first < 128; first += kScaleBlock) {
      std::uint8_t codes[kScaleBlock];
      for (int i = 0; i < kScaleBlock; ++i) codes[i] = first + i;
      Vec block[kBlockVectors];
      decode_block<C>(codes, block);
      for (int i = 0; i < kScaleBlock; ++i) {
        const std::uint32_t bits = ((Bits)(block[i / kLanes] * kCodeUnit<C>))[i % kLanes];
        low[first + i] = bits >> 16, high[first + i] = bits >> 24;
      }
    }
  }
  alignas(64) std::uint8_t low[128], high[128];
};

// Interleaving the two bytes works within 16-byte lanes. So of a step's values, the first vector gets the first
// eight of every sixteen, and the second the others. Each has the step's first block in its low half.
#if defined(__AVX512BF16__)
constexpr i64 kStepWords = kStep / 2;
bool takes_pairs(Dtype dtype) { return dtype == Dtype::bf16; }

void arrange(Row x, float* to) {
  const auto* from = static_cast<const BF16*>(x.data);
  const i64 depth = x.size;
  for (i64 k = 0; k < depth; k += kStep, to += 2 * kLanes) {
    const auto a = read_raw<__m512i>(from + k, 2 * (depth - k)),
               b = read_raw<__m512i>(from + k + 32, 2 * (depth - k - 32));
    store(to, (Vec)_mm512_shuffle_i64x2(a, b, 0x88));
    store(to + kLanes, (Vec)_mm512_shuffle_i64x2(a, b, 0xdd));
  }
}

HMC_INLINE Vec multiply_pairs(__m512i first, __m512i second, const float* x) {
  const Vec partial = _mm512_dpbf16_ps(Vec{}, (__m512bh)first, (__m512bh)load(x));
  return _mm512_dpbf16_ps(partial, (__m512bh)second, (__m512bh)load(x + kLanes));
}
#else
// Without the dot-product instruction, each vector of pairs is two of floats: its even values, and its odd ones.
constexpr i64 kStepWords = kStep;
bool takes_pairs(Dtype) { return true; }

void arrange(Row x, float* to) {
  for (i64 k = 0; k < x.size; k += kStep, to += kStep) {
    const Vec a = x.get(k), b = x.get(k + kLanes), c = x.get(k + 2 * kLanes), d = x.get(k + 3 * kLanes);
    const Vec even[] = {shuffle<Unzip<0> >(a, b), shuffle<Unzip<0> >(c, d)};
    const Vec odd[] = {shuffle<Unzip<1> >(a, b), shuffle<Unzip<1> >(c, d)};
    store(to, (Vec)_mm512_shuffle_f32x4(even[0], even[1], 0x88));
    store(to + kLanes, (Vec)_mm512_shuffle_f32x4(odd[0], odd[1], 0x88));
    store(to + 2 * kLanes, (Vec)_mm512_shuffle_f32x4(even[0], even[1], 0xdd));
    store(to + 3 * kLanes, (Vec)_mm512_shuffle_f32x4(odd[0], odd[1], 0xdd));
  }
}

HMC_INLINE Vec multiply_pairs(__m512i first, __m512i second, const float* x) {
  Vec partial = (Vec)((Bits)first << 16) * load(x);
  partial += (Vec)((Bits)first & 0xffff0000u) * load(x + kLanes);
  partial += (Vec)((Bits)second << 16) * load(x + 2 * kLanes);
  return partial + (Vec)((Bits)second & 0xffff0000u) * load(x + 3 * kLanes);
}
#endif

template <int Rows>
HMC_BYTE_PERMUTES HMC_INLINE void add_pairs(const __m512i (&table)[4], const std::uint8_t* codes, const float* x,
                                            i64 x_stride, const float* scales, Vec (&total)[Rows]) {
  __m512i bytes = read_raw<__m512i>(codes, 64);
  asm("" : "+v"(bytes));  // or the compiler loads them again for each use
  const __m512i low = _mm512_permutex2var_epi8(table[0], bytes, table[1]);
  const __m512i high = _mm512_permutex2var_epi8(table[2], bytes, table[3]) | (bytes & _mm512_set1_epi8(-128));
  const __m512i first = _mm512_unpacklo_epi8(low, high), second = _mm512_unpackhi_epi8(low, high);
  const Vec scale = _mm512_mask_blend_ps(0xff00, splat(scales[0]), splat(scales[1]));
  HMC_UNROLL
  for (int r = 0; r < Rows; ++r) total[r] += scale * multiply_pairs(first, second, x + r * x_stride);
}

template <Coding C, int Rows>
HMC_BYTE_PERMUTES void stream_pairs(const StreamJob& job) {
  static const Table<C> bytes;
  const __m512i table[4] = {_mm512_load_si512(bytes.low), _mm512_load_si512(bytes.low + 64),
                            _mm512_load_si512(bytes.high), _mm512_load_si512(bytes.high + 64)};
  Walk<Rows> walk(job);
  const i64 x_stride = round_up(job.depth, kStep);
  for (i64 c = 0; c < walk.runs.each; ++c) {
    walk.scales.next_row();
    Vec totals[walk.kRuns][Rows] = {};
    const float* x = job.arranged;
    for (i64 step = 0; step < walk.steps; ++step, x += kStepWords) {
      HMC_UNROLL
      for (int s = 0; s < walk.kRuns; ++s)
        add_pairs(table, walk.at(s, c, step), x, x_stride, walk.scales.row(s) + 2 * step, totals[s]);
    }
    HMC_UNROLL
    for (int s = 0; s < walk.kRuns; ++s)
      if (walk.rest)
        add_pairs(table, walk.last_step(s, c), x, x_stride, walk.scales.row(s) + 2 * walk.steps, totals[s]);
    store_sums(totals, walk.runs, job.out + c, job.out_stride);
  }
}
#endif

template <Coding C>
void stream(const View& x, const StreamJob& job) {
  const i64 x_stride = round_up(job.depth, kStep);
#if defined(__AVX512F__)
  if (takes_pairs(x.dtype) && __builtin_cpu_supports("avx512vbmi")) {
    for (i64 r = 0; r < job.rows; ++r) arrange(Row(x, r, job.depth), job.arranged + r * x_stride);
    return with_rows(job.rows, [&](auto count) { stream_pairs<C, count>(job); });
  }
#endif
  for (i64 r = 0; r < job.rows; ++r)
    for (i64 k = 0; k < x_stride; k += kLanes) store(job.arranged + r * x_stride + k, Row(x, r, job.depth).get(k));
  with_rows(job.rows, [&](auto count) { stream_floats<C, count>(job); });
}

}  // namespace

void stream_fp8(const View& x, const StreamJob& job) {
  job.weight.quantization.coding == Coding::e4m3 ? stream<Coding::e4m3>(x, job) : stream<Coding::e5m2>(x, job);
}

}  // namespace hmc
