#include "core/code_stream.h"

namespace hmc {
namespace {

constexpr i64 kAhead = 4096;  // bytes between the codes that are read and those that are prefetched
constexpr i64 kStep = 2 * kScaleBlock;

struct Job {
  const float* x;  // [rows, depth rounded up to steps], zero beyond the depth
  i64 depth;
  const Weight& weight;
  i64 column, columns;
  float *scales, *out;
  i64 out_stride;
};

// What both loops below need in order to walk the rows of codes.
template <Coding C>
struct Walk {
  static constexpr i64 kStepBytes = 2 * kBlockBytes<C>;

  explicit Walk(const Job& job)
      : row_scales(job.weight, job.column, 0, job.depth, job.scales),
        codes(reinterpret_cast<const std::uint8_t*>(job.weight.address(job.column, 0))),
        stride(job.weight.bytes(job.weight.view.row_stride)),
        steps(job.depth / kStep),
        rest(job.weight.bytes(job.depth % kStep)) {
    job.scales[ceil_div(job.depth, kScaleBlock)] = 0;  // a last step may have one block only
  }
  // For many streams, it goes through the next four pages side by side while these four are read in order.
  HMC_INLINE void prefetch(i64 step) const {
    constexpr std::uintptr_t kPage = 4096, kPages = 4;
    const auto at = reinterpret_cast<std::uintptr_t>(codes + step * kStepBytes),
               line = at % (kPages * kPage) / kCacheLine;
    const auto spread = (at | (kPages * kPage - 1)) + 1 + line % kPages * kPage + line / kPages * kCacheLine;
    __builtin_prefetch(reinterpret_cast<const void*>(many_streams ? spread : at + kAhead));
  }
  // The row's last, partial step, padded with zeros.
  HMC_INLINE const std::uint8_t* last_step() {
    return static_cast<std::uint8_t*>(std::memcpy(padded, codes + steps * kStepBytes, rest));
  }

  RowScales row_scales;
  const std::uint8_t* codes;
  const i64 stride, steps, rest;
  const bool many_streams = prefers_many_streams();
  std::uint8_t padded[kStep] = {};
};

template <Coding C, int Rows>
void stream_floats(const Job& job) {
  Walk<C> walk(job);
  const i64 x_stride = round_up(job.depth, kStep);
  for (i64 c = 0; c < job.columns; ++c, walk.codes += walk.stride) {
    const float* scales = walk.row_scales.next();
    Vec total[Rows][2] = {};
    auto add = [&](const std::uint8_t* codes, i64 step) __attribute__((always_inline)) {
      HMC_UNROLL
      for (int half = 0; half < 2; ++half) {
        Vec block[kBlockVectors];
        decode_block<C>(codes + half * kBlockBytes<C>, block);
        HMC_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* x = job.x + r * x_stride + step * kStep + half * kScaleBlock;
          Vec partial = block[0] * load(x);
          HMC_UNROLL
          for (int v = 1; v < kBlockVectors; ++v) partial += block[v] * load(x + v * kLanes);
          total[r][half] += partial * scales[2 * step + half];
        }
      }
    };
    for (i64 step = 0; step < walk.steps; ++step) {
      walk.prefetch(step);
      add(walk.codes + step * walk.kStepBytes, step);
    }
    if (walk.rest) add(walk.last_step(), walk.steps);
    HMC_UNROLL
    for (int r = 0; r < Rows; ++r) job.out[r * job.out_stride + c] = kCodeUnit<C> * sum(total[r][0] + total[r][1]);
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
      for (int i = 0; i < kScaleBlock; ++i)
        codes[i] = C == Coding::e2m1 ? (2 * i & 15) | ((2 * i + 1) & 15) << 4 : first + i;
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

template <Coding C, int Rows>
HMC_BYTE_PERMUTES HMC_INLINE void add_pairs(const __m512i (&table)[4], const std::uint8_t* codes, const float* x,
                                            i64 x_stride, const float* scales, Vec (&total)[Rows]) {
  __m512i low, high;
  if constexpr (C == Coding::e2m1) {
    const __m512i wide = _mm512_cvtepu8_epi16(read_raw<__m256i>(codes, 32));
    const __m512i nibbles = (wide | _mm512_slli_epi16(wide, 4)) & _mm512_set1_epi8(15);
    low = _mm512_shuffle_epi8(table[0], nibbles), high = _mm512_shuffle_epi8(table[2], nibbles);
  } else {
    __m512i bytes = read_raw<__m512i>(codes, 64);
    asm("" : "+v"(bytes));  // or the compiler loads them again for each use
    low = _mm512_permutex2var_epi8(table[0], bytes, table[1]);
    high = _mm512_permutex2var_epi8(table[2], bytes, table[3]) | (bytes & _mm512_set1_epi8(-128));
  }
  const __m512i first = _mm512_unpacklo_epi8(low, high), second = _mm512_unpackhi_epi8(low, high);
  const Vec scale = _mm512_mask_blend_ps(0xff00, splat(scales[0]), splat(scales[1]));
  HMC_UNROLL
  for (int r = 0; r < Rows; ++r) total[r] += scale * multiply_pairs(first, second, x + r * x_stride);
}

template <Coding C, int Rows>
HMC_BYTE_PERMUTES void stream_pairs(const Job& job) {
  static const Table<C> bytes;
  const __m512i table[4] = {_mm512_load_si512(bytes.low), _mm512_load_si512(bytes.low + 64),
                            _mm512_load_si512(bytes.high), _mm512_load_si512(bytes.high + 64)};
  Walk<C> walk(job);
  const i64 x_stride = round_up(job.depth, kStep);
  for (i64 c = 0; c < job.columns; ++c, walk.codes += walk.stride) {
    const float *scales = walk.row_scales.next(), *x = job.x;
    Vec total[Rows] = {};
    for (i64 step = 0; step < walk.steps; ++step, x += kStepWords, scales += 2) {
      walk.prefetch(step);
      add_pairs<C>(table, walk.codes + step * walk.kStepBytes, x, x_stride, scales, total);
    }
    if (walk.rest) add_pairs<C>(table, walk.last_step(), x, x_stride, scales, total);
    HMC_UNROLL
    for (int r = 0; r < Rows; ++r) job.out[r * job.out_stride + c] = sum(total[r]);
  }
}
#endif

template <int Rows = kFewRows, class Body>
void with_rows(i64 rows, Body&& body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>{});
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

}  // namespace

void CodeStream::multiply(const View& x, i64 rows, i64 depth, const Weight& weight, i64 column, i64 columns, float* out,
                          i64 out_stride) {
  const Job job{x_, depth, weight, column, columns, scales_, out, out_stride};
  const i64 x_stride = round_up(depth, kStep);
  for (i64 r = 0; r < rows; ++r)
    std::fill(out + r * out_stride + columns, out + r * out_stride + round_up(columns, kLanes), 0.0f);
#if defined(__AVX512F__)
  if (takes_pairs(x.dtype) && __builtin_cpu_supports("avx512vbmi")) {
    for (i64 r = 0; r < rows; ++r) arrange(Row(x, r, depth), x_ + r * x_stride);
    return with_coding(weight.quantization.coding, [&](auto coding) {
      with_rows(rows, [&](auto count) { stream_pairs<decltype(coding)::value, count>(job); });
    });
  }
#endif
  for (i64 r = 0; r < rows; ++r)
    for (i64 k = 0; k < x_stride; k += kLanes) store(x_ + r * x_stride + k, Row(x, r, depth).get(k));
  with_coding(weight.quantization.coding, [&](auto coding) {
    with_rows(rows, [&](auto count) { stream_floats<decltype(coding)::value, count>(job); });
  });
}

}  // namespace hmc
