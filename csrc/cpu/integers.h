// Products in 16-bit integers, for results that are rounded to bfloat16. One instruction multiplies twice as many of
// those as of floats, and the codes need no conversion.
//
// A *unit* is the columns of one group, 128 at most. A route's values in a unit are rounded to 15 bits and a sign under
// the power of two above the largest. Its sum over a unit is then exact, and the units are added up in order, in
// float32. So a route gets the same bits among any others.
//
// A vector holds a pair of neighbouring columns for each of kLanes lines of a slab, and a route's pair is broadcast.
#pragma once

#include <numeric>
#include <utility>
#include <vector>

#include "routes.h"
#include "scratch.h"

#ifdef __AVX2__
constexpr bool kTakesIntegers = kCode != Code::e4m3;
#else
constexpr bool kTakesIntegers = false;
#endif

namespace {

constexpr bool kHasNibbles = kIsInteger && kPlanes == 1;
constexpr int kStepColumns = 16, kSteps = kTileK / kStepColumns;
constexpr int kStageTiles = kSpanTiles > 1 ? 2 : 1;  // k tiles that are decoded together
constexpr int kStageBytes = kStageTiles * kStoredTileBytes;
// On an Ice Lake Xeon, 4,096 is slower and 16,384 no faster. Less than a stage would ask for what is read at once.
constexpr int kAheadBytes = std::max(8192, kStageBytes);
constexpr int kStageColumns = kStageTiles * kTileK, kUnitColumns = kStageColumns / kGroups;
constexpr int kMostTogether = kLanes == 16 ? 12 : 6;  // routes whose sums fill the registers
constexpr i64 kMostInTask = 48;                       // routes that share one decoding
constexpr int kCoarseBits = 11;  // a value that lies so far below its unit's largest keeps four bits at most

struct Unit {
  float scale;
  int sum;
};

// The routes' rows as integers.
class RoundedRoutes {
 public:
  RoundedRoutes(const Matrix& matrix, i64 count)
      : width((matrix.k_tiles + kStageTiles - 1) / kStageTiles * kStageColumns),
        stride(width + 32),
        values(count * stride),
        all_units(new Unit[count * width / kUnitColumns]) {}

  const i16* row(i64 route) const { return values.data() + route * stride; }
  const Unit* units(i64 route) const { return all_units.get() + route * width / kUnitColumns; }

  // False if outliers leave most values of a unit too few bits.
  bool set(const Matrix& matrix, const Routes& routes, i64 source, i64 route) {
    bool is_fine = true;
    for (i64 first = 0; first < width; first += kStageColumns) {
      alignas(64) float stage[kStageColumns];
      for (int tile = 0; tile < kStageTiles; ++tile)
        read_tile(matrix, routes, source, first + tile * kTileK, stage + tile * kTileK);
      for (int start = 0; start < kStageColumns; start += kUnitColumns) {
        Unit& unit = all_units[(route * width + first + start) / kUnitColumns];
        is_fine &= round_unit(stage + start, values.data() + route * stride + first + start, unit);
      }
    }
    return is_fine;
  }

  const i64 width;
  const i64 stride;  // at a power of two, the rows would share their places in L1

 private:
  static bool round_unit(const float* __restrict__ x, i16* __restrict__ out, Unit& unit) {
    constexpr int kInfinity = 0x7F800000, kLeast = 15 << 23;
    const auto size = [&](int i) { return load<int>(x + i) & 0x7FFFFFFF; };
    int largest = 0;
    for (int i = 0; i < kUnitColumns; ++i) largest = std::max(largest, size(i));
    if (largest >= kInfinity || (largest && largest < kLeast)) return false;
    const int scale_bits = std::max(largest & kInfinity, kLeast) - (14 << 23);
    const int inverse_bits = (254 << 23) - scale_bits;
    const float inverse = load<float>(&inverse_bits);
    Ints sums = {}, balances = {};  // a comparison gives -1 where it holds
    for (int i = 0; i < kUnitColumns; i += kLanes) {
      const Floats given = floats_at(x + i);
      const Ints nearest = Ints(given * inverse + 0x1.8p23f) - 0x4B400000;
      const Ints rounded = nearest > 32767 ? Ints{} + 32767 : nearest;
      store(out + i, __builtin_convertvector(rounded, Shorts));
      sums += rounded;
      const Ints sizes = Ints(given) & 0x7FFFFFFF;
      balances += ((sizes < largest - (kCoarseBits << 23)) | 1) & (sizes != 0);
    }
    int balance = 0;
    unit = {load<float>(&scale_bits), 0};
    for (int i = 0; i < kLanes; ++i) unit.sum += sums[i], balance += balances[i];
    return balance >= 0;
  }

  Aligned<i16> values;
  std::unique_ptr<Unit[]> all_units;
};

// Lane l of out[i] is word i of the four that lie at place(l).
template <typename Place>
TM_INLINE void load_transposed(Place place, Words (&out)[4]) {
  Words in[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) in[i] = load_runs([&](int run) { return place(4 * run + i); });
  const Words evens[] = {every_other<0>(in[0], in[1]), every_other<0>(in[2], in[3])};
  const Words odds[] = {every_other<1>(in[0], in[1]), every_other<1>(in[2], in[3])};
  out[0] = every_other<0>(evens[0], evens[1]);
  out[1] = every_other<0>(odds[0], odds[1]);
  out[2] = every_other<1>(evens[0], evens[1]);
  out[3] = every_other<1>(odds[0], odds[1]);
}

// Codes `pair` and `pair + 2` of each word. Those of e2m1 are twice their values. Half 1 of nibbles gets the whole
// bytes, and `Sides` takes half 0 out of its sums.
TM_INLINE Pairs codes_of(Words words, int half, int pair) {
  const Pairs bits = Pairs(words);
  if constexpr (kHasNibbles) {
    if (half == 0) return (pair ? bits >> 8 : bits) & 15;
  }
  if constexpr (kIsInteger) return pair ? bits >> 8 : bits & 255;
  const Pairs sizes = look_up_bytes(bits >> Piece::size_bit(half, pair) & 7, 0x0C08060403020100);
  const Pairs signs = Pairs(SignedPairs(bits << (15 - Piece::sign_bit(half, pair))) >> 15);
  return (sizes ^ signs) - signs;
}

// Calls visit(group, pair of columns in the k tile, codes of half 0, of half 1) for kLanes lines from `lines` on.
template <typename Visit>
TM_INLINE void decode_lines(const u8* lines, Visit visit) {
#pragma GCC unroll 4
  for (int lane = 0; lane < 4; ++lane) {
    for_each<kPlanes>([&](auto plane) TM_INLINED {
      Words words[4];
      load_transposed([&](int line) { return lines + (line / 8 * kPlanes + plane) * 512 + line % 8 * 64 + 16 * lane; },
                      words);
      for_each<8 / kPlanes>([&](auto i) TM_INLINED {
        constexpr int kStep = 2 * decltype(plane)::value + decltype(i)::value / 2, kPair = decltype(i)::value % 2;
        const Words first = words[i / 2 * kPlanes], second = words[i / 2 * kPlanes + kPlanes - 1];
        visit(std::integral_constant<int, kStep * kGroups / kSteps>(), 8 * kStep + 4 * kPair + lane,
              codes_of(first, 0, kPair), codes_of(second, 1, kPair));
      });
    });
  }
}

// A route's sums over a unit, for both halves of kLanes lines.
struct UnitSums {
  Ints first = {}, second = {};

  TM_INLINE void add(Pairs first_codes, Pairs second_codes, const i16* pair) {
    const Pairs values = Pairs(Words{} + load<u32>(pair));
    first = add_pair_products(first, first_codes, values);
    second = add_pair_products(second, second_codes, values);
  }
};

using SlabSums = float[2][kLines];  // [half][line]

// The scales, and zero points or minima, of kLanes lines in one span.
class Sides {
 public:
  TM_INLINE Sides(const Slab& slab, int first_line) {
    read(slab.scales, first_line, scales);
    if constexpr (kHasOffsets) read(slab.zeros, first_line, zeros);
  }

  TM_INLINE void add(UnitSums own, int group, Unit unit, SlabSums& sums, int line) const {
    if constexpr (kHasNibbles) own.second = (own.second - own.first) >> 4;
    add_half(own.first, 2 * group, unit, sums[0] + line);
    add_half(own.second, 2 * group + 1, unit, sums[1] + line);
  }

 private:
  TM_INLINE void add_half(Ints products, int side, Unit unit, float* sums) const {
    if constexpr (kHasZeros) products -= __builtin_convertvector(zeros[side], Ints) * unit.sum;
    else if constexpr (kIsInteger && !kHasMinima) products -= Stored::kMiddle * unit.sum;
    const float scale = kIsInteger ? unit.scale : 0.5f * unit.scale;
    // The unit's scale goes first, since a large weight times the integers would overflow.
    Floats total = fused(__builtin_convertvector(products, Floats) * scale, scales[side], load<Floats>(sums));
    if constexpr (kHasMinima) total = fused(Floats{} + unit.sum * scale, zeros[side], total);
    store(sums, total);
  }

  TM_INLINE static void read(const float* values, int first_line, Floats (&out)[2 * kGroups]) {
    for (int first = 0; first < 2 * kGroups; first += 4) {
      Words words[4];
      load_transposed([&](int line) { return values + (first_line + line) * 2 * kGroups + first; }, words);
      for (int i = 0; i < std::min(4, 2 * kGroups); ++i) out[first + i] = Floats(words[i]);
    }
  }

  Floats scales[2 * kGroups], zeros[2 * kGroups];  // [group][half]
};

// A slab times some routes.
class SlabProduct {
 public:
  SlabProduct(Slab& slab, const RoundedRoutes& x, i64 first, i64 count, SlabSums* sums)
      : slab(slab), x(x), first(first), count(count), sums(sums) {}

  void run() {
    for (i64 column = 0; column < x.width; column += kStageColumns) {
      const i64 k_tile = column / kTileK;
      if (k_tile % kSpanTiles == 0) slab.read_span(k_tile / kSpanTiles);
      for (int line = 0; line < kLines; line += kLanes) {
        if (count == 1) multiply_one(column, line);
        else multiply_several(column, line);
      }
    }
  }

 private:
  // As `decode_lines`. Later bytes are asked for one cache line at a time, since a burst would stall the arithmetic.
  template <typename Visit>
  TM_INLINE void decode(i64 k_tile, int line, Visit visit) {
    constexpr int kBytes = kStoredTileBytes / kLines * kLanes, kCacheLines = (kBytes + 63) / 64, kPairs = kTileK / 2;
    const int part = line / kLanes * kStageTiles + k_tile % kStageTiles;  // so they are asked for in order
    const u8* ahead = slab.codes + k_tile / kStageTiles * kStageBytes + part * kBytes + kAheadBytes;
    const u8* lines = slab.lines_of(k_tile, line, kLanes, expanded);
    decode_lines(lines, [&](auto group, int pair, Pairs first, Pairs second) TM_INLINED {
      const int turn = pair % 4 * 8 + pair / 4, cache_line = turn * kCacheLines / kPairs;
      if (cache_line != (turn + 1) * kCacheLines / kPairs) __builtin_prefetch(ahead + 64 * cache_line);
      visit(group, pair, first, second);
    });
  }

  TM_INLINE void multiply_one(i64 column, int line) {
    const Sides sides(slab, line);
    const Unit* units = x.units(first) + column / kUnitColumns;
    UnitSums products[kGroups];
#pragma GCC unroll 2
    for (int tile = 0; tile < kStageTiles; ++tile) {
      const i16* own = x.row(first) + column + tile * kTileK;
      decode(column / kTileK + tile, line, [&](auto group, int pair, Pairs first, Pairs second) TM_INLINED {
        products[group].add(first, second, own + 2 * pair);
      });
    }
    for_each<kGroups>([&](auto group) TM_INLINED { sides.add(products[group], group, units[group], sums[0], line); });
  }

  TM_INLINE void multiply_several(i64 column, int line) {
    for (int tile = 0; tile < kStageTiles; ++tile) {
      decode(column / kTileK + tile, line, [&](int, int pair, Pairs first, Pairs second) TM_INLINED {
        decoded[tile * kTileK / 2 + pair][0] = first;
        decoded[tile * kTileK / 2 + pair][1] = second;
      });
    }
    const Sides sides(slab, line);
    i64 route = 0;
    for (; route + kMostTogether <= count; route += kMostTogether)
      multiply_together<kMostTogether>(sides, column, line, route);
    multiply_rest<kMostTogether - 1>(sides, column, line, route);
  }

  template <int kRoutes>
  TM_INLINE void multiply_rest(const Sides& sides, i64 column, int line, i64 route) {
    if (count - route == kRoutes) multiply_together<kRoutes>(sides, column, line, route);
    else if constexpr (kRoutes > 1) multiply_rest<kRoutes - 1>(sides, column, line, route);
  }

  template <int kRoutes>
  __attribute__((noinline)) void multiply_together(const Sides& sides, i64 column, int line, i64 route) {
    const i64 stride = x.stride, row_units = x.width / kUnitColumns;
    const i16* rows = x.row(first + route) + column;
    const Unit* units = x.units(first + route) + column / kUnitColumns;
    SlabSums* own_sums = sums + route;
#pragma GCC unroll 1
    for (int group = 0; group < kGroups; ++group) {
      UnitSums products[kRoutes];
#pragma GCC unroll 4
      for (int i = 0; i < kUnitColumns / 2; ++i) {
        const int pair = group * kUnitColumns / 2 + i;
        for_each<kRoutes>([&](auto own) TM_INLINED {
          products[own].add(decoded[pair][0], decoded[pair][1], rows + own * stride + 2 * pair);
        });
      }
      for_each<kRoutes>([&](auto own) TM_INLINED {
        sides.add(products[own], group, units[own * row_units + group], own_sums[own], line);
      });
    }
  }

  Slab& slab;
  const RoundedRoutes& x;
  const i64 first, count;
  SlabSums* const sums;
  Pairs decoded[kStageColumns / 2][2];  // [pair][half]
  alignas(64) u8 expanded[kIsExpanded ? kLanes * kTileBytes / kLines : 1];
};

void place_sums(const Matrix& matrix, const SlabSums& sums, i64 index, float* out) {
  float rows[kSlabRows];
  for (int line = 0; line < kLines; line += 16) {
    for (int i = 0; i < 8; ++i) {
      for (int j = 0; j < 4; ++j) rows[2 * line + 4 * i + j] = sums[j % 2][line + j / 2 * 8 + i];
    }
  }
  place_rows(matrix, rows, false, index * kSlabRows, kSlabRows, out);
}

// out [routes, rows], with the gate's rows first. Returns the routes whose values are not fit for this way.
std::vector<i64> multiply_as_integers(const Matrix& matrix, const Routes& routes, float* out, i64 threads) {
  std::vector<i64> order(routes.count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](i64 a, i64 b) { return routes.expert(a) < routes.expert(b); });
  RoundedRoutes x(matrix, routes.count);
  std::vector<char> is_fit(routes.count, true);
  parallel_for(routes.count, routes.count > 16 ? threads : 1, [&](i64 i, i64) {
    if (has(matrix, routes.expert(order[i]))) is_fit[i] = x.set(matrix, routes, order[i], i);
    else std::fill_n(out + order[i] * matrix.rows, matrix.rows, 0.0f);
  });

  std::vector<i64> unfit;
  std::vector<std::pair<i64, i64>> tasks;  // the first in the order, and the count
  for (i64 i = 0; i < routes.count; ++i) {
    const i64 expert = routes.expert(order[i]);
    if (!is_fit[i]) unfit.push_back(order[i]);
    if (!is_fit[i] || !has(matrix, expert)) continue;
    const bool joins = !tasks.empty() && tasks.back().first + tasks.back().second == i &&
                       tasks.back().second < kMostInTask && routes.expert(order[i - 1]) == expert;
    if (joins) ++tasks.back().second;
    else tasks.emplace_back(i, 1);
  }
  std::vector<i64> last_items(threads, -1);
  parallel_for(i64(tasks.size()) * matrix.slabs, threads, [&](i64 item, i64 thread) {
    const auto [first, count] = tasks[item / matrix.slabs];
    const i64 index = item % matrix.slabs;
    alignas(64) SlabSums sums[kMostInTask];
    std::memset(sums, 0, count * sizeof(SlabSums));
    Slab slab(matrix, routes.expert(order[first]), index);
    const bool was_asked_for = std::exchange(last_items[thread], item) == item - 1 && index > 0;
    if (!was_asked_for) prefetch_bytes(slab.codes, kAheadBytes);
    SlabProduct(slab, x, first, count, sums).run();
    for (i64 i = 0; i < count; ++i) place_sums(matrix, sums[i], index, out + order[first + i] * matrix.rows);
  });
  return unfit;
}

}  // namespace
