// How packed weights and rounded activations lie in memory. Every instruction set reads the same layout.
#pragma once

#include <cstdint>

namespace sfumato {

using Size = std::int64_t;

constexpr Size BLOCK = 32;  // values along a row that share a scale
constexpr Size GROUP = 16;  // rows stored together, each read by one lane of a vector
constexpr Size WORD = 4;    // bytes of one row that lie side by side: what an integer dot product sums into a lane

// A group of rows is a run of bricks, one for each block. A brick holds the rows' float16 scales, then the
// first word of each row's codes, then the second of each, and so on. Codes are unsigned: value + ZERO.
constexpr Size SCALE_BYTES = 2 * GROUP;

struct Q4_0 {
    static constexpr int BITS = 4, ZERO = 8;  // byte j holds codes j and j + 16
    static constexpr int FLIP = 0;            // xor this into a byte of the file to get ours
};

struct Q8_0 {
    static constexpr int BITS = 8, ZERO = 128;
    static constexpr int FLIP = 0x80;
};

template <class Format>
constexpr Size BRICK_BYTES = SCALE_BYTES + GROUP * BLOCK * Format::BITS / 8;

// One block of activations.
struct Rounded {
    std::int8_t codes[BLOCK];
    float scale;
    float offset;  // -ZERO * scale * the sum of the codes, which takes the weights' ZERO back out of a product
};

}  // namespace sfumato
