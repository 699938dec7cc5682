// The one place where dense and packed matrices part ways.
#include "matrix.h"

#include <cstring>

namespace sfumato {

const float* Matrix::read(const Kernels& kernels, Size row, Size first, Size count, float* scratch) const {
    if (format == DENSE) return reinterpret_cast<const float*>(data) + row * width + first;
    const FormatKernels& packed = kernels.formats[format];
    const Size brick = (row / GROUP * width + first) / BLOCK;
    packed.decode(data + brick * packed.brick_bytes, row % GROUP, count / BLOCK, scratch);
    return scratch;
}

void interleave(const Machine& machine, int format, const std::uint8_t* blocks, Size rows, Size width,
                std::uint8_t* out) {
    const FormatKernels& packed = machine.kernels.formats[format];
    const Size brick_bytes = packed.brick_bytes, block_bytes = brick_bytes / GROUP, count = width / BLOCK;
    const std::uint32_t flip = 0x01010101u * packed.flip;
    machine.for_rows(pieces(rows, GROUP), 8 * GROUP * width, [=](Size group) {
        const Size lanes = std::min(GROUP, rows - group * GROUP);
        std::uint8_t* brick = out + group * count * brick_bytes;
        if (lanes < GROUP) std::memset(brick, 0, count * brick_bytes);
        for (Size b = 0; b < count; ++b, brick += brick_bytes)
            for (Size lane = 0; lane < lanes; ++lane) {
                const std::uint8_t* block = blocks + ((group * GROUP + lane) * count + b) * block_bytes;
                std::memcpy(brick + 2 * lane, block, 2);
                for (Size at = 0; at < block_bytes - 2; at += WORD) {
                    std::uint32_t word;
                    std::memcpy(&word, block + 2 + at, WORD);
                    word ^= flip;
                    std::memcpy(brick + SCALE_BYTES + at * GROUP + lane * WORD, &word, WORD);
                }
            }
    });
}

Input::Input(const Kernels& kernels, const Matrix& reader, Size rows)
    : kernels_(kernels),
      format_(reader.format),
      width_(reader.width),
      rounded_(format_ == DENSE ? 0 : rows * width_ / BLOCK),
      own_(format_ == DENSE ? rows * width_ : 0),
      values_(own_.data()) {}

Input::Input(const Machine& machine, const Matrix& reader, const float* x, Size rows)
    : Input(machine.kernels, reader, reader.format == DENSE ? 0 : rows) {
    values_ = x;
    if (format_ != DENSE) machine.for_rows(rows, 16 * width_, [&](Size row) { set(row, 0, width_, x + row * width_); });
}

void Input::set(Size row, Size first, Size count, const float* values) {
    if (format_ == DENSE) {
        std::copy_n(values, count, own_.data() + row * width_ + first);
    } else {
        kernels_.formats[format_].round(values, count / BLOCK, rounded_.data() + (row * width_ + first) / BLOCK);
    }
}

void Input::multiply(const Size* chosen, Size rows, const Matrix& matrix, Size first, Size count, float* out,
                     Size out_stride) const {
    if (format_ == DENSE) {
        const float* left[TILE];
        std::vector<const float*> right(count);
        for (Size r = 0; r < rows; ++r) left[r] = values_ + chosen[r] * width_;
        for (Size n = 0; n < count; ++n) right[n] = reinterpret_cast<const float*>(matrix.data) + (first + n) * width_;
        return kernels_.dots(left, rows, right.data(), count, width_, out, out_stride);
    }
    const Size blocks = width_ / BLOCK;
    const Buffer<Rounded> tile(blocks * rows);  // in the order that the kernel reads it
    Rounded* const to = tile.data();
    for (Size r = 0; r < rows; ++r) {
        const Rounded* const from = rounded_.data() + chosen[r] * blocks;
        for (Size b = 0; b < blocks; ++b) to[b * rows + r] = from[b];
    }
    kernels_.formats[format_].product(to, rows, blocks, matrix.data, first, count, out, out_stride);
}

}  // namespace sfumato
