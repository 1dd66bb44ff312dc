// What a kernel expects of an sm_80 GPU, on the CPU. Each thread is a coroutine, and blocks run one after another.
//
// A warp runs as far ahead of the others as its barriers let it, an asynchronous copy lands only when it is waited for,
// and shared memory starts as NaN. So a missing barrier or wait usually shows in the result.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <vector>

template <typename T, int kCount>
struct Vector;
template <typename T>
struct alignas(2 * sizeof(T)) Vector<T, 2> {
  T x, y;
};
template <typename T>
struct alignas(4 * sizeof(T)) Vector<T, 4> {
  T x, y, z, w;
};
using uint2 = Vector<unsigned, 2>;
using uint4 = Vector<unsigned, 4>;
using int2 = Vector<int, 2>;
using int4 = Vector<int, 4>;
using float2 = Vector<float, 2>;
using float4 = Vector<float, 4>;

struct Dims {
  unsigned x, y, z;
};
static Dims threadIdx, blockIdx, blockDim, gridDim;

namespace device {

template <typename To, typename From>
To bits(From value) {
  return __builtin_bit_cast(To, value);
}

[[noreturn]] inline void fail(const char* reason) {
  fprintf(stderr, "%s, in thread %u of block (%u, %u, %u)\n", reason, threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z);
  abort();
}

// Threads.

constexpr int kMaxThreads = 1024, kStackBytes = 128 << 10, kMaxSharedBytes = 256 << 10;
constexpr int kMaxPolls = 100;  // in a row, each of which pauses its thread

struct Copy {
  void* target;
  const void* source;
  int bytes, kept, group;
};

struct Thread {
  jmp_buf resume;
  Dims index;
  bool has_started, has_ended;
  unsigned exchanges;
  int groups;
  std::vector<Copy> copies;
};

struct Gate {
  int arrived, count;
  unsigned passes;
  int last_count;
};

struct Warp {
  Gate gate;
  int running;
  alignas(16) char slots[2][32][32];
};

static Thread threads[kMaxThreads];
static Warp warps[kMaxThreads / 32];
static Gate barriers[16];
static int current, running;
static unsigned long progress;
static jmp_buf scheduler;
alignas(1024) static unsigned char shared[kMaxSharedBytes];

inline Thread& thread() { return threads[current]; }
inline Warp& warp() { return warps[current / 32]; }
inline int lane() { return current % 32; }

inline void pause() {
  if (!_setjmp(thread().resume)) _longjmp(scheduler, 1);
}

// Returns how many threads came with a true predicate. `expected` falls when a thread ends.
inline int pass(Gate& gate, const int& expected, bool predicate = false, bool waits = true) {
  const unsigned passes = gate.passes;
  ++gate.arrived, ++progress;
  gate.count += predicate;
  while (gate.passes == passes) {
    if (gate.arrived >= expected) gate = {0, 0, passes + 1, gate.count}, ++progress;
    else if (waits) pause();
    else break;
  }
  return gate.last_count;
}

// Each lane's value.
template <typename T>
struct Lanes {
  const char (*slots)[32];

  explicit Lanes(const T& own) {
    static_assert(sizeof(T) <= 32);
    auto& turn = warp().slots[thread().exchanges++ % 2];
    memcpy(turn[lane()], &own, sizeof(T));
    slots = turn;
    pass(warp().gate, warp().running);
  }

  const T& operator[](int index) const { return *reinterpret_cast<const T*>(slots[index & 31]); }
};

template <typename T, typename Combine>
T reduce(T value, Combine combine) {
  const Lanes<T> all(value);
  T total = all[0];
  for (int other = 1; other < 32; ++other) total = combine(total, all[other]);
  return total;
}

// Memory.

template <typename T = char>
T* at(unsigned address) {
  return reinterpret_cast<T*>(shared + int(address));
}

inline void check_alignment(const void* pointer, int bytes) {
  if (uintptr_t(pointer) % bytes) fail("misaligned address");
}

template <typename T>
T load(const T* pointer) {
  check_alignment(pointer, alignof(T));
  return *pointer;
}

inline void copy_later(unsigned target, const void* source, int bytes, int kept) {
  check_alignment(at(target), bytes);
  if (kept) check_alignment(source, bytes);
  thread().copies.push_back({at(target), source, bytes, kept, thread().groups});
}

inline void land_copies(int pending_groups) {
  std::erase_if(thread().copies, [&](const Copy& copy) {
    if (copy.group >= thread().groups - pending_groups) return false;
    memset(copy.target, 0, copy.bytes);
    if (copy.kept) memcpy(copy.target, copy.source, copy.kept);
    return true;
  });
}

struct PhaseBarrier {
  short expected, missing, phase;

  void arrive() {
    if (++progress, --missing == 0) missing = expected, phase ^= 1;
  }

  void wait(int parity) {
    while (const_cast<volatile short&>(phase) == parity) pause();
  }
};

// Numbers. kBf16 chooses between the two 16-bit floats.

template <bool kBf16>
float widen(unsigned pair, int half = 0) {
  const uint16_t own = pair >> 16 * half;
  return kBf16 ? bits<float>(unsigned(own) << 16) : float(bits<_Float16>(own));
}

template <bool kBf16>
unsigned narrow(double value) {
  if (!kBf16) return bits<uint16_t>(_Float16(value));
  const unsigned wide = bits<unsigned>(float(value));
  return value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
}

template <bool kBf16>
unsigned fma(unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int i) { return double(widen<kBf16>(a, i)) * widen<kBf16>(b, i) + widen<kBf16>(c, i); };
  return narrow<kBf16>(half(0)) | narrow<kBf16>(half(1)) << 16;
}

inline unsigned permute(unsigned low, unsigned high, unsigned selectors) {
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) {
    const unsigned selector = selectors >> 4 * i, byte = (uint64_t(high) << 32 | low) >> 8 * (selector & 7) & 0xff;
    out |= (selector & 8 ? byte >> 7 ? 0xff : 0 : byte) << 8 * i;
  }
  return out;
}

struct Fragments {
  unsigned a[4], b[2];
};

template <bool kBf16>
void mma(float* const (&sums)[4], Fragments own) {
  const Lanes<Fragments> all(own);
  for (int i = 0; i < 4; ++i) {
    const int column = lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      const float a = widen<kBf16>(all[lane() / 4 * 4 + k % 8 / 2].a[i / 2 + k / 8 * 2], k % 2);
      *sums[i] += a * widen<kBf16>(all[column * 4 + k % 8 / 2].b[k / 8], k % 2);
    }
  }
}

inline void mma_tf32(float* const (&sums)[4], Fragments own) {
  const Lanes<Fragments> all(own);
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      const unsigned a = all[lane() / 4 * 4 + k % 4].a[i / 2 + k / 4 * 2];
      const unsigned b = all[(lane() % 4 * 2 + i % 2) * 4 + k % 4].b[k / 4];
      *sums[i] += bits<float>(a & ~0x1fffu) * bits<float>(b & ~0x1fffu);
    }
  }
}

inline void load_matrices(unsigned* const (&out)[4], unsigned row, bool transposes) {
  check_alignment(at(row), 16);
  const Lanes<uint4> rows(*at<uint4>(row));
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int a, int b) -> unsigned {
      uint16_t values[8];
      memcpy(values, &rows[8 * matrix + (transposes ? b : a)], 16);
      return values[transposes ? a : b];
    };
    *out[matrix] = element(lane() / 4, lane() % 4 * 2) | element(lane() / 4, lane() % 4 * 2 + 1) << 16;
  }
}

inline unsigned transpose(unsigned own) {
  const Lanes<unsigned> all(own);
  const auto element = [&](int row, int column) { return all[4 * row + column / 2] >> column % 2 * 16 & 0xffff; };
  return element(lane() % 4 * 2, lane() / 4) | element(lane() % 4 * 2 + 1, lane() / 4) << 16;
}

// Launches.

static void (*body)();

inline void run_thread() {
  body();
  thread().has_ended = true;
  --running, --warp().running, ++progress;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume() {
  static char* const stacks = static_cast<char*>(malloc(size_t(kMaxThreads) * kStackBytes));
  threadIdx = thread().index;
  if (_setjmp(scheduler)) return;
  if (thread().has_started) _longjmp(thread().resume, 1);
  thread().has_started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + size_t(current) * kStackBytes, 0, kStackBytes};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

inline void run_block(int shared_bytes, bool backwards) {
  const int count = running = blockDim.x * blockDim.y * blockDim.z, warp_count = (count + 31) / 32;
  memset(shared, 0xff, shared_bytes + 4096);
  memset(barriers, 0, sizeof(barriers));
  for (int i = 0; i < warp_count; ++i) warps[i].gate = {}, warps[i].running = count - 32 * i < 32 ? count % 32 : 32;
  for (unsigned i = 0; i < count; ++i)
    threads[i] = {.index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y}};
  for (int idle_rounds = 0; running;) {
    const unsigned long before_round = progress;
    for (int turn = 0; turn < warp_count; ++turn) {
      const int first = 32 * (backwards ? warp_count - 1 - turn : turn);
      for (unsigned long before = progress - 1; before != progress;) {
        before = progress;
        for (current = first; current < first + 32 && current < count; ++current)
          if (!thread().has_ended) resume();
      }
    }
    idle_rounds = progress == before_round ? idle_rounds + 1 : 0;
    if (idle_rounds > kMaxPolls) fail("deadlock");
  }
  for (int i = 0; i < 4096; ++i)
    if (shared[shared_bytes + i] != 0xff) fail("a write past the block's shared memory");
}

template <typename Params>
void launch(void (*kernel)(Params), const Dims* sizes, int shared_bytes, const void* params) {
  static void (*own_kernel)(Params);
  static Params own_params;
  own_kernel = kernel;
  memcpy(&own_params, params, sizeof(Params));
  body = [] { own_kernel(own_params); };
  gridDim = sizes[0], blockDim = sizes[1];
  bool backwards = false;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(shared_bytes, backwards ^= true);
}

}  // namespace device

// CUDA's own functions.

template <typename A, typename B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  return std::common_type_t<A, B>(a) < std::common_type_t<A, B>(b) ? a : b;
}

template <typename A, typename B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  return std::common_type_t<A, B>(a) > std::common_type_t<A, B>(b) ? a : b;
}

#define __ldca device::load
#define __ldcg device::load
#define __threadfence()
#define __trap() device::fail("trap")
#define __nanosleep(time) device::pause()
#define __syncwarp() (void)device::Lanes<int>(0)
#define __syncthreads() (void)__syncthreads_count(false)
#define __syncthreads_or(predicate) (__syncthreads_count(predicate) > 0)
#define __syncthreads_count(predicate) device::pass(device::barriers[0], device::running, predicate)
#define __cvta_generic_to_shared(pointer) ((const unsigned char*)(pointer) - device::shared)
#define __uint_as_float device::bits<float, unsigned>
#define __int_as_float device::bits<float, int>
#define __float_as_uint device::bits<unsigned, float>
#define __float2int_rn(value) int(nearbyintf(value))
#define __fmul_rn(a, b) (float(a) * float(b))
#define __frcp_rn(value) (1.0f / (value))
#define __expf expf
#define rsqrtf(value) (1.0f / sqrtf(value))
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __byte_perm(low, high, selectors) device::permute(low, high, (selectors) & 0x7777)
#define __shfl_xor_sync(mask, value, distance) __shfl_sync(mask, value, device::lane() ^ (distance))
#define __shfl_up_sync(mask, value, by) __shfl_sync(mask, value, device::lane() - (device::lane() >= (by)) * (by))
#define __reduce_max_sync(mask, value) device::reduce(value, [](auto a, auto b) { return max(a, b); })
#define __reduce_min_sync(mask, value) device::reduce(value, [](auto a, auto b) { return min(a, b); })
#define __reduce_add_sync(mask, value) device::reduce(value, [](auto a, auto b) { return a + b; })
#define __ballot_sync(mask, predicate) __reduce_add_sync(mask, unsigned(bool(predicate)) << device::lane())
#define __all_sync(mask, predicate) (__ballot_sync(mask, !(predicate)) == 0)

template <typename T>
T __shfl_sync(unsigned, T value, int source, int width = 32) {
  return device::Lanes<T>(value)[device::lane() / width * width + source % width];
}

template <typename T>
unsigned __match_any_sync(unsigned, T value) {
  const device::Lanes<T> all(value);
  unsigned same = 0;
  for (int other = 0; other < 32; ++other) same |= unsigned(all[other] == value) << other;
  return same;
}

inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }

inline int atomicExch(int* target, int value) {
  const int old = *target;
  *target = value;
  return old;
}

template <typename T>
T atomicAdd(T* target, std::type_identity_t<T> value) {
  return (*target += value) - value;
}
