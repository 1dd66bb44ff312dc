// A long run in chunks of 16 tokens, each a few small matrix products (Yang et al., "Gated Delta Networks", 2024).
//
// With the state S [V, K] before a chunk, and its q, k and v as they came, not normalized:
//
//   added   = solve (v - key_factors * k S^T)         for Mamba-2 just v
//   out     = query_factors * q S^T + mix added + skip v
//   S       = decay S + (carried * added)^T k
//
// Nothing in a `Table` depends on S, so chunk_tables.cu makes them all at once. Only scan_chunks.cu goes in order.
#pragma once

#include "common/tf32.cuh"
#include "recurrent/inputs.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kKeyWidth = settings::kKeyWidth;
constexpr bool kCorrects = settings::kCorrects;  // the delta rule
constexpr int kChunkTokens = 16;

// A value for each token, so ordered that a lane finds the four of its fragments together.
struct alignas(16) Row {
  float values[kChunkTokens];

  TM_DEVICE float& operator[](int token) { return values[token % 8 / 2 * 4 + token / 8 * 2 + token % 2]; }

  // Of tokens 8 * half + 2 * (lane % 4), and the next.
  TM_DEVICE float2 own(int half) const {
    const float4 all = reinterpret_cast<const float4*>(values)[lane_id() % 4];
    return half ? float2{all.z, all.w} : float2{all.x, all.y};
  }
};

struct Table {
  Row key_factors, query_factors, carried;
  Row decay;  // the same in each place
  Row mix[kChunkTokens];
  Row solve[kCorrects ? kChunkTokens : 1];
};

struct Chunks {
  Runs runs;
  Table* tables;  // [tokens / 16 + runs, heads]
  int heads, group;
  int most_logged;  // runs of up to so many tokens are gated_recurrence.cu's

  // No two runs share a table, though some tables have no chunk.
  TM_DEVICE int first_of(int run) const { return runs.end_of(run - 1) / kChunkTokens + run; }

  TM_DEVICE Table& table(int chunk, int head) const { return tables[i64(chunk) * heads + head]; }

  TM_DEVICE bool takes(const Run& run) const {
    return run.end - run.start > most_logged && run.position >= 0 && run.slot >= 0;
  }
};

static_assert(sizeof(Table) == 4 * settings::kTableFloats, "the launcher allocates this much");
