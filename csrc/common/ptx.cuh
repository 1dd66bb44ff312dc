// One small wrapper for each PTX instruction that moves data or orders it.
#pragma once

#define TM_DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kAllLanes = 0xffffffffu;

#if __CUDA_ARCH__ >= 900
constexpr bool kHasBulkCopy = true, kHasDependentLaunch = true;
#else
constexpr bool kHasBulkCopy = false, kHasDependentLaunch = false;
#endif

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

template <bool kFirst, typename First, typename Second>
struct Choice {
  using Type = First;
};

template <typename First, typename Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

template <bool kFirst, typename First, typename Second>
using Either = typename Choice<kFirst, First, Second>::Type;

TM_DEVICE int lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that a warp agrees, so what follows can use uniform registers.
TM_DEVICE int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// bits & mask | others, in one instruction even where both are constants.
TM_DEVICE u32 masked_or(u32 bits, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// Keeps the compiler from working a value out later than here, such as after a wait.
template <typename T>
TM_DEVICE void work_out_now(T& value) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
}

TM_DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch. Every kernel waits before it writes or exits. What it reads before its
// wait, and whether it releases first, is its `Order` in Python, which each launch checks.
// No load is marked read-only (__ldg, __restrict__), which would let the compiler lift it above a wait.

TM_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TM_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

TM_DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  release_next_kernel();
}

TM_DEVICE u64 cache_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

// Asynchronous copies, 16 bytes a thread. None takes a cache hint: for that form, ptxas before 13.4 can emit an
// instruction whose descriptor registers nothing sets.

TM_DEVICE void copy_16(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// Through L1, for what many warps of an SM read: L2 serves one line to them all too slowly.
TM_DEVICE void copy_16_cached(void* shared, const void* global, bool or_zero) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(or_zero ? 0 : 16)
               : "memory");
}

TM_DEVICE void copy_16_or_zero(void* shared, const void* global, bool or_zero) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(int(or_zero))
               : "memory");
}

TM_DEVICE void copy_4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

TM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
TM_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

TM_DEVICE void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

TM_DEVICE void prefetch_line_to_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

// The 128 bytes become undefined, and L2 need not write them back.
TM_DEVICE void discard_line(void* global) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory"); }

TM_DEVICE void add_releasing(int* counter, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

TM_DEVICE int load_acquiring(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// A barrier for some of the block's warps. Number 0 is __syncthreads.
TM_DEVICE void sync_threads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

TM_DEVICE void arrive_at(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A phase barrier in shared memory.
struct Barrier {
  u64 state;

  TM_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  TM_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Counts as one arrival once this thread's earlier 16-byte copies have landed.
  TM_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  TM_DEVICE void arrive_expecting(u32 bulk_bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bulk_bytes)
                 : "memory");
#endif
  }

  TM_DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Bulk copies (sm_90 and later): one thread moves a contiguous run and reports to a barrier.

TM_DEVICE void copy_bulk(void* shared, const void* global, u32 bytes, Barrier& barrier, u64 policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
#if 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1208
      "cp.async.bulk.shared::cta"  // on sm_120 the older spelling below is a call into the driver
#else
      "cp.async.bulk.shared::cluster"
#endif
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
#endif
}

// One lane calls this where there are bulk copies; elsewhere the whole warp does.
template <int kBytes>
TM_DEVICE void copy_run(void* shared, const void* global, Barrier& barrier, u64 policy) {
  if (kHasBulkCopy) {
    if (kBytes) copy_bulk(shared, global, kBytes, barrier, policy);
  } else {
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += 512) {
      const int mine = offset + 16 * lane_id();
      if (mine < kBytes) copy_16(static_cast<u8*>(shared) + mine, static_cast<const u8*>(global) + mine);
    }
  }
}

TM_DEVICE void prefetch_bulk(const void* global, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

TM_DEVICE void publish_barriers_to_bulk_copies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// True in one lane of a converged warp.
TM_DEVICE bool elect_one() {
#if __CUDA_ARCH__ >= 900
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
#else
  return lane_id() == 0;
#endif
}

// Four 8 x 8 matrices of 16-bit numbers; lane i gives the address of row i % 8 of matrix i / 8.
TM_DEVICE void load_matrices(u32 (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, each matrix transposed.
TM_DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// Of an 8 x 8 matrix of 16-bit numbers, of which a lane holds a pair.
TM_DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Past L1, and first in line to leave L2.
TM_DEVICE uint4 load_16_once(const void* global) {
  uint4 out;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)
               : "l"(global), "l"(cache_policy(true))
               : "memory");
  return out;
}
