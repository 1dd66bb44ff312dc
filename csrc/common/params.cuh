// What lets the compiler compare a kernel's parameter struct with the one that Python packs.
// torch_marlin/_runtime/params.py writes the assertions.
#pragma once

#include "common/numbers.cuh"

enum class FieldKind { unknown, reads, writes, int32, uint32, int64, float32, float_type };

template <typename T>
constexpr FieldKind kKindOf = FieldKind::unknown;
template <typename T>
constexpr FieldKind kKindOf<const T*> = FieldKind::reads;
template <typename T>
constexpr FieldKind kKindOf<T*> = FieldKind::writes;
template <>
constexpr FieldKind kKindOf<int> = FieldKind::int32;
template <>
constexpr FieldKind kKindOf<u32> = FieldKind::uint32;
template <>
constexpr FieldKind kKindOf<i64> = FieldKind::int64;
template <>
constexpr FieldKind kKindOf<float> = FieldKind::float32;
template <>
constexpr FieldKind kKindOf<FloatType> = FieldKind::float_type;

template <typename Params>
__device__ Params params_of(void (*kernel)(Params));

// NVRTC has no offsetof. This is what nvcc's stands for.
#define TM_CHECK_FIELD(Struct, field, offset, kind)                                                  \
  static_assert(__INTADDR__(&((Struct*)0)->field) == offset, "Python packs " #field " at " #offset); \
  static_assert(kKindOf<decltype(Struct::field)> == FieldKind::kind, "Python packs " #field " as " #kind)
