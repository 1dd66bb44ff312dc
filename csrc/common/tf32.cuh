// The tensor cores' product of floats, of which they read ten bits of mantissa. Both 16-bit floats are exact in it.
#pragma once

#include "common/ptx.cuh"

// They cut the other bits off. A value that first grows by what it loses on average has no bias. That is one
// instruction where rounding takes three, and it changes neither NaN nor a value that has ten bits already.
TM_DEVICE float for_tf32(float value) { return value * 1.00035f; }

// sums[16, 8] += a[16, 8] * b[8, 8]^T. `a` lies in the lanes as `sums` does, so one product's result can feed the next:
// lane 4 r + c has columns 2 c and 2 c + 1, of rows r and r + 8. It has the same two of b's row r.
TM_DEVICE void mma_tf32(float (&sums)[4], const float (&a)[4], float b_even, float b_odd) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b_even)), "r"(__float_as_uint(b_odd)));
}
