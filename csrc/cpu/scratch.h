// Memory for the length of a call. A thread keeps its large blocks for its next call, up to kMostKeptBytes: malloc
// would give them back to the system, and their page faults then take a fifth of a prompt's time.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "vectors.h"

namespace {

struct Block {
  std::unique_ptr<Floats[]> vectors;
  i64 bytes = 0;
};

class KeptBlocks {
 public:
  static constexpr i64 kLeastBytes = 1 << 20;

  // The smallest that is large enough, or none.
  Block take(i64 bytes) {
    const auto found = std::find_if(blocks.begin(), blocks.end(), [&](const Block& own) { return own.bytes >= bytes; });
    if (found == blocks.end()) return {};
    Block block = std::exchange(*found, {});
    sort();
    return block;
  }

  // It takes the place of the smallest.
  void keep(Block block) {
    i64 total = block.bytes - blocks[0].bytes;
    for (const Block& own : blocks) total += own.bytes;
    if (block.bytes <= blocks[0].bytes || total > kMostKeptBytes) return;
    blocks[0] = std::move(block);
    sort();
  }

 private:
  static constexpr i64 kMostKeptBytes = 64 << 20;

  void sort() {
    std::sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) { return a.bytes < b.bytes; });
  }

  std::array<Block, 2> blocks;  // as many as a product of experts has at once
};

thread_local KeptBlocks kept_blocks;

// Elements that start on a vector's boundary.
template <typename Element>
class Aligned {
 public:
  explicit Aligned(i64 count) {
    const i64 vectors = (count * sizeof(Element) + sizeof(Floats) - 1) / sizeof(Floats);
    const i64 bytes = vectors * sizeof(Floats);
    if (bytes >= KeptBlocks::kLeastBytes) block = kept_blocks.take(bytes);
    if (!block.vectors) block = {std::unique_ptr<Floats[]>(new Floats[vectors]), bytes};
  }

  ~Aligned() {
    if (block.bytes >= KeptBlocks::kLeastBytes) kept_blocks.keep(std::move(block));
  }

  Element* data() const { return reinterpret_cast<Element*>(block.vectors.get()); }

 private:
  Block block;
};

}  // namespace
