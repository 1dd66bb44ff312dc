// The kinds of code and scale, for the GPU and the CPU. Their names are those of torch_marlin/_weights.
#pragma once

enum class Code { int2, int3, int4, int5, int6, int8, iq4, e2m1, e4m3 };
enum class Scale { none, float16, bfloat16, float32, e4m3, e8m0 };

// What iq4's codes stand for, plus 128, as bytes from the lowest on.
constexpr unsigned long long kIq4Low = 0x766a5d4f3f2d1801, kIq4High = 0xf1d9c5b5a6998d81;

// `Settings` has kCode, kScale, kHasZeros, kHasMinima, kMultiplied and kMultiplierBits.
template <typename Settings>
struct WeightFormat {
  static constexpr Code kCode = Settings::kCode;
  static constexpr Scale kScale = Settings::kScale;
  static constexpr bool kHasZeros = Settings::kHasZeros;
  static constexpr bool kHasMinima = Settings::kHasMinima;
  static constexpr int kMultiplied = Settings::kMultiplied;  // with superblocks, the groups in a k tile; otherwise 0
  static constexpr int kMultiplierBits = Settings::kMultiplierBits;

  static constexpr int kBits = kCode == Code::int2                          ? 2
                               : kCode == Code::int3                        ? 3
                               : kCode == Code::int5                        ? 5
                               : kCode == Code::int6                        ? 6
                               : kCode == Code::int8 || kCode == Code::e4m3 ? 8
                                                                            : 4;
  static constexpr bool kIsInteger = kCode != Code::e2m1 && kCode != Code::e4m3;
  static constexpr int kValueBits = kCode == Code::iq4 ? 8 : kBits;  // of an integer, after any table
  static constexpr int kMiddle = 1 << (kValueBits - 1);
  static constexpr int kScaleBytes = kScale == Scale::none                            ? 0
                                     : kScale == Scale::float32                       ? 4
                                     : kScale == Scale::e4m3 || kScale == Scale::e8m0 ? 1
                                                                                      : 2;
  static constexpr int kZeroBytes = kHasMinima ? kScaleBytes : kHasZeros;

  // A tile's bytes: kPlanes planes of 4 bits, one of 2 bits, one of 1, the scales' multipliers and the minima's.
  static constexpr int kPlanes = kBits / 4;
  static constexpr int kTwosStart = 512 * kPlanes;
  static constexpr int kOnesStart = kTwosStart + 128 * (kBits & 2);
  static constexpr int kMultipliersStart = 128 * kBits;
  static constexpr int kMinimaStart = kMultipliersStart + (kMultiplierBits == 8 ? 16 * kMultiplied : 0);
  static constexpr int kTileCodeBytes = kMultipliersStart + 2 * kMultiplied * kMultiplierBits * (1 + kHasMinima);
};
