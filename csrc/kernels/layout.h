// How packed weights lie in memory. Every instruction set reads the same layout.
#pragma once

#include <cstdint>

namespace sfumato {

using Size = std::int64_t;
using Byte = std::uint8_t;
using Word = std::uint32_t;

constexpr Size GROUP = 16;  // rows stored together, each read by one lane of a vector
constexpr Size WORD = 4;    // bytes of one row that lie side by side: what an integer dot product sums into a lane

// A group of rows is a run of bricks, and a brick is one block of each row, transposed: the first field of all the
// rows, then the second, and so on. A field is a word of codes or a scale. So what a file has at byte `n` of a
// block starts at byte `n * GROUP` of the brick, and the weights take exactly the memory that they took in the file.

}  // namespace sfumato
