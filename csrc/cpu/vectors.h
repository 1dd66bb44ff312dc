// Vectors as wide as the instruction set has them, in the notation of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#ifdef __AVX2__
#include <immintrin.h>
#endif

using u8 = std::uint8_t;
using i16 = std::int16_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using i64 = std::int64_t;
using u64 = std::uint64_t;

#define TM_INLINE inline __attribute__((always_inline))
#define TM_INLINED __attribute__((always_inline))  // after a lambda's parameters

// TM_EACH_FOUR(f) lists f(first lane) for each run of four lanes.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define TM_EACH_FOUR(f) f(0), f(4), f(8), f(12)
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#define TM_EACH_FOUR(f) f(0), f(4)
#else
constexpr int kLanes = 4;
#define TM_EACH_FOUR(f) f(0)
#endif

#ifdef __clang__
#define TM_SHUFFLE(vector, ...) __builtin_shufflevector(vector, vector, __VA_ARGS__)
#else
#define TM_SHUFFLE(vector, ...) __builtin_shuffle(vector, Words{__VA_ARGS__})
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = u32 __attribute__((vector_size(4 * kLanes)));
using Ints = int __attribute__((vector_size(4 * kLanes)));
using Shorts = u16 __attribute__((vector_size(2 * kLanes)));
using Pairs = u16 __attribute__((vector_size(4 * kLanes)));  // two for each lane
using SignedPairs = i16 __attribute__((vector_size(4 * kLanes)));
using Four = float __attribute__((vector_size(16)));
using Bytes = u8 __attribute__((vector_size(kLanes)));

template <typename T>
TM_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <typename T>
TM_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof(T));
}

// Calls body(i) for each i below kCount, as a constant. Sums that are indexed by it stay in registers.
template <int kCount, typename Body>
TM_INLINE void for_each(Body body) {
  if constexpr (kCount > 0) {
    for_each<kCount - 1>(body);
    body(std::integral_constant<int, kCount - 1>());
  }
}

TM_INLINE Words widen(Shorts values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_cvtepu16_epi32(__m128i(values)));  // GCC would widen each half by itself
#else
  return __builtin_convertvector(values, Words);
#endif
}

TM_INLINE Words widen(Bytes values) { return widen(__builtin_convertvector(values, Shorts)); }
TM_INLINE Floats to_floats(Words integers) { return __builtin_convertvector(Ints(integers), Floats); }

// Each run of four lanes takes elements kFirst and kFirst + 2 of its run in `a`, then the same in `b`.
template <int kFirst>
TM_INLINE Words every_other(Words a, Words b) {
#if defined(__AVX512F__)
  return Words(_mm512_shuffle_ps(Floats(a), Floats(b), kFirst ? 0xDD : 0x88));
#elif defined(__AVX2__)
  return Words(_mm256_shuffle_ps(Floats(a), Floats(b), kFirst ? 0xDD : 0x88));  // GCC would make three of it
#else
  return Words{a[kFirst], a[kFirst + 2], b[kFirst], b[kFirst + 2]};
#endif
}

// Each run of four lanes takes elements kFirst and kFirst + 1 of its run, from `a` and `b` in turn.
template <int kFirst>
TM_INLINE Words interleaved(Words a, Words b) {
#if defined(__AVX512F__)
  return Words(kFirst ? _mm512_unpackhi_ps(Floats(a), Floats(b)) : _mm512_unpacklo_ps(Floats(a), Floats(b)));
#elif defined(__AVX2__)
  return Words(kFirst ? _mm256_unpackhi_ps(Floats(a), Floats(b)) : _mm256_unpacklo_ps(Floats(a), Floats(b)));
#else
  return Words{a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1]};
#endif
}

// Each run of four lanes takes the 16 bytes at place(run).
template <typename Place>
TM_INLINE Words load_runs(Place place) {
#ifdef __AVX2__
  const auto two = [&](int run) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(place(run))), load<__m128i>(place(run + 1)), 1);
  };
#endif
#if defined(__AVX512F__)
  return Words(_mm512_inserti64x4(_mm512_castsi256_si512(two(0)), two(2), 1));
#elif defined(__AVX2__)
  return Words(two(0));
#else
  return load<Words>(place(0));
#endif
}

// Each lane of the sums gets the two products of its signed pairs.
TM_INLINE Ints add_pair_products(Ints sums, Pairs a, Pairs b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // from the intrinsic, GCC copies the sums each time
#elif defined(__AVX512F__)
  sums += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  for (int i = 0; i < 2 * kLanes; ++i) sums[i / 2] += i16(a[i]) * i16(b[i]);
#endif
#ifdef __AVX2__
  asm("" : "+v"(sums));  // or the compiler puts all the additions last, and spills the products
#endif
  return sums;
}

// Each index is below 8, and byte 0 of the table is 0.
TM_INLINE Pairs look_up_bytes(Pairs indexes, i64 table) {
#if defined(__AVX512F__)
  return Pairs(_mm512_shuffle_epi8(_mm512_set1_epi64(table), __m512i(indexes)));
#elif defined(__AVX2__)
  return Pairs(_mm256_shuffle_epi8(_mm256_set1_epi64x(table), __m256i(indexes)));
#else
  for (int i = 0; i < 2 * kLanes; ++i) indexes[i] = table >> 8 * indexes[i] & 255;
  return indexes;
#endif
}

// Each byte is below 16, and becomes that byte of the table.
TM_INLINE Words look_up_nibbles(Words indexes, u64 low, u64 high) {
#if defined(__AVX512F__)
  return Words(_mm512_shuffle_epi8(_mm512_set4_epi64(high, low, high, low), __m512i(indexes)));
#elif defined(__AVX2__)
  return Words(_mm256_shuffle_epi8(_mm256_set_epi64x(high, low, high, low), __m256i(indexes)));
#else
  u8 bytes[sizeof(Words)];
  store(bytes, indexes);
  for (u8& byte : bytes) byte = (byte < 8 ? low : high) >> byte % 8 * 8;
  return load<Words>(bytes);
#endif
}

// Each run of four lanes takes kCount values, which lie two floats apart.
template <int kCount>
TM_INLINE Floats spread(const float* values) {
  // One load and one shuffle. It reads up to a vector past them.
  const auto from = [&] {
    if constexpr (kCount > 1 && kLanes >= 8) return load<Floats>(values);
    else return values;
  }();
#define TM_RUN(at) from[0], from[kCount / 4 * 2], from[2 * kCount / 4 * 2], from[3 * kCount / 4 * 2]
  return Floats{TM_EACH_FOUR(TM_RUN)};
#undef TM_RUN
}

// A float of 1 + kExponent + kMantissa bits, from the low bits of each word. It meets no subnormal, which is slow.
template <int kExponent, int kMantissa>
TM_INLINE Floats small_floats(Words codes) {
  constexpr int kBits = kExponent + kMantissa, kBias = (1 << (kExponent - 1)) - 1;
  constexpr float kLeastNormal = 2.0f / (1 << kBias);
  const Floats as_normal = Floats(((codes & ((1 << kBits) - 1)) << (23 - kMantissa)) + ((127 - kBias) << 23));
  const Floats size = as_normal < kLeastNormal ? 2.0f * as_normal - kLeastNormal : as_normal;
  return Floats(Words(size) | (codes >> kBits << 31));
}

// Within two units of the last place. It is 0 below e^-87, and infinite above e^88.
TM_INLINE Floats exp_of(Floats x) {
  const Floats shifted = x * 1.44269504f + 0x1.8p23f;  // which leaves the nearest integer in the low bits
  const Floats twos = shifted - 0x1.8p23f;
  const Floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  Floats series = rest * (1.0f / 5040) + 1.0f / 720;
  for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * rest + coefficient;
  const Floats value = series * Floats((Words(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : x > 88.0f ? Floats{} + __builtin_inff() : value;
}

// a * b + c. Left to itself, a compiler may fuse either of two products in a sum, and not the same one everywhere.
TM_INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

TM_INLINE void store_floats(float* target, Floats values) { store(target, values); }

template <typename Element>
Floats add_products(Floats sums, Floats a, Floats b);

template <>
TM_INLINE Floats add_products<float>(Floats sums, Floats a, Floats b) {
  return sums + a * b;
}

#ifdef __AVX512F__
// Only for CPUs with AVX512-BF16. As assembly, they need neither a build of their own nor a compiler that knows them.
TM_INLINE void store_floats(u16* bfloat16s, Floats values) {
  Shorts rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(values));
  store(bfloat16s, rounded);
}

// Each lane of `a` and `b` holds two bfloat16s.
template <>
TM_INLINE Floats add_products<u16>(Floats sums, Floats a, Floats b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#endif

TM_INLINE Four sum_runs(Floats values) {
  Four parts[kLanes / 4];
  std::memcpy(parts, &values, sizeof(values));
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

TM_INLINE float sum_lanes(Floats values) {
  const Four sum = sum_runs(values);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

TM_INLINE Four sum_lanes_of_each(const Floats (&values)[4]) {
  const auto pairs = [](Floats a, Floats b) {
    return Floats(every_other<0>(Words(a), Words(b))) + Floats(every_other<1>(Words(a), Words(b)));
  };
  return sum_runs(pairs(pairs(values[0], values[1]), pairs(values[2], values[3])));
}

TM_INLINE Floats floats_at(const float* source) { return load<Floats>(source); }
TM_INLINE Floats floats_at(const u16* bfloat16s) { return Floats(widen(load<Shorts>(bfloat16s)) << 16); }
TM_INLINE float float_of(float value) { return value; }
TM_INLINE float float_of(u16 bfloat16) {
  const u32 bits = u32(bfloat16) << 16;
  return load<float>(&bits);
}

template <typename Element>
TM_INLINE float dot(const Element* a, const float* b, i64 count) {
  constexpr int kChains = 4;  // one would wait for each sum
  Floats sums[kChains] = {};
  i64 i = 0;
  for (; i + kChains * kLanes <= count;) {
    for (Floats& sum : sums) sum += floats_at(a + i) * floats_at(b + i), i += kLanes;
  }
  for (; i + kLanes <= count; i += kLanes) sums[0] += floats_at(a + i) * floats_at(b + i);
  float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += float_of(a[i]) * b[i];
  return sum;
}
