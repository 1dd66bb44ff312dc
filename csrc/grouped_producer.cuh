// The warps that choose a team's work and copy it into the ring. See grouped_gemm.cu.
#pragma once

#include "grouped_ring.cuh"

constexpr int kSlabCodeBytes = kDepth * kSlabTiles * kTileCodeBytes;  // in a stage
constexpr int kSlabScaleBytes = kStageSpans * kSlabTiles * kTileScaleBytes;
constexpr int kSlabZeroBytes = kStageSpans * kSlabTiles * kTileZeroBytes;

TM_DEVICE TokenTile load_tile(const Params& p, int item_index) {
  const int index = min(u32(item_index) / p.row_blocks, p.tile_capacity - 1);
  if (!p.tiles) return make_tile(0, 0, p.dense_tokens, index, kMaxTokens);
  const int4 words = __ldcg(reinterpret_cast<const int4*>(p.tiles) + index);
  return {words.x, words.y, words.z, words.w};
}

// Within a band the token tile changes fastest, and the tiles are as equal as kTokenStep allows.
TM_DEVICE Item find_item(const Params& p, int item_index, const TokenTile& tile) {
  const u32 in_band = tile.index * p.row_blocks + u32(item_index) % p.row_blocks;
  if (tile.band_count <= kMaxTokens) return {tile.expert, int(in_band) * kSlabs, tile.band_first, tile.band_count};
  const u32 tiles = ceil_div(tile.band_count, kMaxTokens), steps = ceil_div(tile.band_count, kTokenStep);
  const u32 which = in_band % tiles;
  const int begin = steps * which / tiles * kTokenStep, end = steps * (which + 1) / tiles * kTokenStep;
  return {tile.expert, int(in_band / tiles) * kSlabs, tile.band_first + begin, min(end, tile.band_count) - begin};
}

struct Producer {
  const Params& p;
  Ring& ring;
  const int thread;  // among the team's producers
  const int warp;
  Cursor cursor;

  static constexpr int kPassTokens = kProducers / 8;
  static constexpr int kPasses = ceil_div(kMaxTokens, kPassTokens);
  static constexpr int kColumnPasses = ceil_div(kMaxTokens, kProducers);

  TM_DEVICE int slabs_of(const Item& item) const {
    return min(kSlabs, ceil_div(p.weights.rows, kSlabRows) - item.slab);
  }

  // One thread calls this where there are bulk copies; elsewhere every producer does.
  TM_DEVICE void copy_run(void* shared, const void* global, int bytes, u64 policy) {
    if (kHasBulkCopy) {
      if (bytes) copy_bulk(shared, global, bytes, ring.full[cursor.stage], policy);
    } else {
#pragma unroll
      for (int offset = 0; offset < bytes; offset += 16 * kProducers) {
        const int mine = offset + 16 * thread;
        if (mine < bytes) copy_16(static_cast<u8*>(shared) + mine, static_cast<const u8*>(global) + mine);
      }
    }
  }

  // Returns the bytes on their way.
  TM_DEVICE u32 copy_slab(const Item& item, int slab, u32 k_tile, bool last, u64 policy) {
    StageWeights& stage = ring.weights[cursor.stage];
    const Weights& w = p.weights;
    const int source = item.slab + slab;
    const u64 span = k_tile / kSpanTiles * kSlabTiles;
    copy_run(stage.codes[slab], w.codes(item.expert, source) + u64(k_tile) * (kSlabTiles * kTileCodeBytes),
             kSlabCodeBytes, policy);
    copy_run(stage.scales(slab), w.scales(item.expert, source) + span * kTileScaleBytes, kSlabScaleBytes, policy);
    copy_run(stage.zeros(slab), w.zeros(item.expert, source) + span * kTileZeroBytes, kSlabZeroBytes, policy);
    if (last) {
      copy_run(stage.row_scales + slab * kSlabRows, w.row_scales(item.expert) + source * kSlabRows, 4 * kSlabRows, policy);
    }
    return kSlabCodeBytes + kSlabScaleBytes + kSlabZeroBytes + (last ? 4 * kSlabRows : 0);
  }

  // Starts the weights' copies and hands the stage over. Each thread arrives for its own copies,
  // and one lane of each warp for the warp's plain stores and bulk copies.
  TM_DEVICE void finish_stage(const Item& item, int slabs, int k_tile, bool last, u64 policy) {
    Barrier& full = ring.full[cursor.stage];
    if (!kHasBulkCopy) {
      for (int slab = 0; slab < slabs; ++slab) copy_slab(item, slab, k_tile, last, policy);
    }
    full.arrive_after_copies();
    __syncwarp();
    if (elect_one()) {
      if (kHasBulkCopy) {
        u32 bytes = 0;
#pragma unroll
        for (int i = 0; i < kSlabs; i += kProducerWarps) {
          if (i + warp < slabs) bytes += copy_slab(item, i + warp, k_tile, last, policy);
        }
        full.arrive_expecting(bytes);
      } else {
        full.arrive();
      }
    }
    cursor.advance();
  }

  TM_DEVICE void produce(const Item& item, bool read_once) {
    const u64 policy = cache_policy(read_once);
    const int slabs = slabs_of(item), chunk = thread % 8, first_token = thread / 8;
    u32 rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = first_token + pass * kPassTokens;
      rows[pass] = item.first + token;
      if (p.sources && token < item.count) rows[pass] = __ldcg(p.sources + rows[pass]);
    }
    Column columns[kColumnPasses];
#pragma unroll
    for (int pass = 0; pass < kColumnPasses; ++pass) {
      const int token = thread + pass * kProducers, position = item.first + token;
      columns[pass] = {token < item.count ? position : -1, 1.0f};
      if (p.targets && token < item.count) columns[pass].target = __ldcg(p.targets + position);
      if (p.gains && token < item.count) columns[pass].gain = __ldcg(p.gains + position);
    }

    for (int k_tile = 0; k_tile < p.weights.k_tiles; k_tile += kDepth) {
      const bool last = k_tile + kDepth >= p.weights.k_tiles;
      ring.empty[cursor.stage].wait(cursor.parity ^ 1);
      StageWeights& stage = ring.weights[cursor.stage];
      if (k_tile == 0 && thread == 0) stage.item = item;
      if (last) {
#pragma unroll
        for (int pass = 0; pass < kColumnPasses; ++pass) {
          if (thread + pass * kProducers < kMaxTokens) stage.columns[thread + pass * kProducers] = columns[pass];
        }
      }
      const int offset = k_tile * kTileK * kElementBytes + 16 * chunk;
      const u8* x = p.x.data + offset;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int token = first_token + pass * kPassTokens;
        if (token < item.count) {
#pragma unroll
          for (int line = 0; line < kLines; ++line) {
            copy_16_or_zero(&ring.tokens[cursor.stage].chunks[line][token][chunk ^ token % 8],
                            x + u64(rows[pass]) * p.x.row_bytes + 128 * line, offset + 128 * line < p.x.valid_bytes);
          }
          if (kFp8 && chunk == 0) copy_4(stage.token_scales + token, p.x.scales_of(rows[pass]) + k_tile / kDepth);
        }
      }
      finish_stage(item, slabs, k_tile, last, policy);
    }
  }

  // While the previous kernel drains, its idle bandwidth brings this team's first weights into L2.
  TM_DEVICE void prefetch(const Item& item) const {
    const int k_tiles = min(p.weights.k_tiles, kStages * kDepth);
    if (item.count > 0 && thread < slabs_of(item)) {
      prefetch_bulk(p.weights.codes(item.expert, item.slab + thread), k_tiles * kSlabTiles * kTileCodeBytes);
    }
  }

  TM_DEVICE void run(int team) {
    if (!p.tiles_are_settled) follow_previous_kernel();
    int index = team * gridDim.x + blockIdx.x;
    TokenTile tile = load_tile(p, index);
    const u32 items = (p.tiles ? __ldcg(p.tile_count) : p.tile_capacity) * p.row_blocks;
    // Only as many teams work as fill every round: they share the bandwidth and end together.
    const u32 rounds = max(1u, (items + kTeams * gridDim.x - 1) / (kTeams * gridDim.x));
    const int working = (items + rounds - 1) / rounds;
    if (index >= working) index = items;
    if (p.tiles_are_settled) {
      if (index < items) prefetch(find_item(p, index, tile));
      follow_previous_kernel();
    }
    for (; index < items; index += working) {
      const Item item = find_item(p, index, tile);
      const bool read_once = tile.band_count <= kMaxTokens;
      tile = load_tile(p, index + working);
      if (item.count > 0) produce(item, read_once);
    }
    const Item done = {0, 0, 0, -1};
    ring.empty[cursor.stage].wait(cursor.parity ^ 1);
    if (thread == 0) ring.weights[cursor.stage].item = done;
    finish_stage(done, 0, 0, false, 0);
    commit_copies();
    wait_for_copies<0>();
  }
};
