// Values to MXFP8 codes and scales, in either or both directions, and packed codes back to values.
#include "core/blocks.h"
#include "core/entry.h"
#include "core/scratch.h"
#include "core/tasks.h"

namespace hmc {
namespace {

// A tile is one column-wise block high, and stays in cache between its two directions.
constexpr i64 kTileColumns = 2048;

struct Tile {
  i64 batch, row, rows, scale_row, column, columns;
};

template <class Body>
void for_each_tile(const QuantizeArgs& args, int threads, Body&& body) {
  std::vector<Tile> bands;
  for (i64 g = 0; g < count_of(args.groups); ++g) {
    const i64 start = start_of(args.groups, g, args.rows), end = start_of(args.groups, g + 1, args.rows);
    for (i64 row = start, scale_row = start / kScaleBlock + g; row < end; row += kScaleBlock)
      bands.push_back({0, row, std::min(kScaleBlock, end - row), scale_row++, 0, 0});
  }
  const i64 column_tiles = ceil_div(args.columns, kTileColumns), each = column_tiles * bands.size(),
            count = args.batch * each;
  // Long runs of tiles, so that two workers seldom fault in the same page.
  const int workers = workers_for(args.batch * args.rows * args.columns / 2, threads);
  const i64 run = std::max<i64>(1, ceil_div(count, 4 * workers));
  parallel_for(ceil_div(count, run), workers, [&](i64 task, int) {
    for (i64 i = task * run; i < std::min(count, (task + 1) * run); ++i) {
      Tile tile = bands[i % each / column_tiles];
      tile.batch = i / each, tile.column = i % column_tiles * kTileColumns;
      tile.columns = std::min(kTileColumns, args.columns - tile.column);
      profile::count(0, tile.rows * tile.columns * (size_of(args.values.dtype) + 1));
      body(tile);
    }
  });
}

template <class T>
void quantize_tile(const QuantizeArgs& args, const Tile& tile) {
  const Element element = args.coding == Coding::e5m2 ? kE5M2 : kE4M3;
  const bool ceil = args.ceil_scales;
  const T* from = static_cast<const T*>(offset(args.values, tile.batch, tile.row, tile.column).data);
  const i64 stride = args.values.row_stride, width = args.columns, row = tile.batch * args.rows + tile.row;
  const i64 rows = tile.rows, columns = tile.columns;
  if (args.row_codes)
    for (i64 r = 0; r < rows; ++r)
      quantize_row(Row(offset(args.values, tile.batch, 0, tile.column), tile.row + r, columns), element, ceil,
                   args.row_codes + (row + r) * width + tile.column,
                   args.row_scales + (row + r) * ceil_div(width, kScaleBlock) + tile.column / kScaleBlock);
  if (!args.column_codes) return;
  // Both passes go row by row, as memory does.
  Ints scales[kTileColumns / kLanes];
  std::fill_n(scales, ceil_div(columns, kLanes), Ints{});
  for (i64 r = 0; r < rows; ++r)
    for (i64 c = 0; c < columns; c += kLanes)
      scales[c / kLanes] = larger(scales[c / kLanes], magnitude(load(from + r * stride + c, columns - c)));
  std::uint8_t* bytes =
      args.column_scales + (tile.batch * args.column_scale_rows + tile.scale_row) * width + tile.column;
  for (i64 c = 0; c < columns; c += kLanes) {
    scales[c / kLanes] = element.scale_byte(scales[c / kLanes], ceil);
    store_bytes(bytes + c, (Bits)scales[c / kLanes], columns - c);
  }
  for (i64 r = 0; r < rows; ++r) {
    std::uint8_t* codes = args.column_codes + (row + r) * width + tile.column;
    for (i64 c = 0; c < columns; c += kLanes)
      store_bytes(codes + c, element.encode(load(from + r * stride + c, columns - c), scales[c / kLanes]), columns - c);
  }
}

void quantize(const QuantizeArgs& args, int threads) {
  for (std::uint8_t* codes : {args.row_codes, args.column_codes})
    prefer_huge_pages(codes, args.batch * args.rows * args.columns);
  with_type(args.values.dtype, [&](auto type) {
    for_each_tile(args, threads, [&](const Tile& tile) { quantize_tile<decltype(type)>(args, tile); });
  });
}

void dequantize(const QuantizeArgs& args, int threads) {
  prefer_huge_pages(args.values, args.batch * args.rows * args.columns);
  for_each_tile(args, threads, [&](const Tile& tile) {
    Weight weight(args.codes, args.quantization, tile.batch);
    const View out = offset(args.values, tile.batch, tile.row, tile.column);
    if (!args.groups.ends) return decode(weight, tile.row, tile.rows, tile.column, tile.columns, out, true);
    // The tile is a block, wherever it starts.
    weight.view.data = const_cast<char*>(weight.address(tile.row, 0));
    weight.quantization.scales =
        static_cast<const char*>(weight.quantization.scales) + tile.scale_row * weight.quantization.row_stride;
    decode(weight, 0, tile.rows, tile.column, tile.columns, out, true);
  });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_quantize, QuantizeArgs) { return hmc::enter(args, size, threads, hmc::quantize); }
HMC_KERNEL(hmc_dequantize, QuantizeArgs) { return hmc::enter(args, size, threads, hmc::dequantize); }
