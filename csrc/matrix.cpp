// The one place where plain and packed matrices part ways.
#include "matrix.h"

#include <cstring>
#include <numeric>

namespace sfumato {

void Matrix::read(const Kernels& kernels, const Size* chosen, Size count, Size first, Size columns, float* scratch,
                  const float** out) const {
    const FormatKernels& own = kernels.formats[format];
    for (Size i = 0, end; i < count; i = end) {
        float* const to = scratch + i * columns;
        end = i + 1;
        if (packed()) {
            while (end < std::min(count, i + GROUP) && chosen[end] / GROUP == chosen[i] / GROUP) ++end;
            const Size brick = (chosen[i] / GROUP * width + first) / own.values;
            own.decode(data + brick * GROUP * own.bytes, columns / own.values, chosen + i, end - i, to);
        } else if (format != F32) {
            own.widen(data + (chosen[i] * width + first) * own.bytes, columns, to);
        }
    }
    for (Size i = 0; i < count; ++i) {
        float* const row = scratch + i * columns;
        out[i] = format == F32 ? reinterpret_cast<const float*>(data) + chosen[i] * width + first : row;
        if (factors)
            std::transform(out[i], out[i] + columns, row, [by = factors[chosen[i]]](float x) { return x * by; });
    }
}

void interleave(const Machine& machine, const Matrix& shape, const Byte* blocks, Byte* out) {
    const FormatKernels& format = machine.kernels.formats[shape.format];
    const Size count = shape.width / format.values, group_bytes = GROUP * count * format.bytes;
    machine.for_rows(pieces(shape.rows, GROUP), 8 * GROUP * shape.width, [&](Size group) {
        const Size lanes = std::min(GROUP, shape.rows - group * GROUP);
        const Byte* const rows = blocks + group * group_bytes;
        const std::vector<Byte> copy(rows, rows + lanes * count * format.bytes);
        format.interleave(copy.data(), lanes, count, out + group * group_bytes);
    });
}

Input::Input(const Kernels& kernels, const Matrix& reader, Size rows)
    : kernels_(kernels),
      format_(kernels.formats[reader.format]),
      width_(reader.width),
      row_bytes_(width_ / format_.span * format_.span_bytes),
      rounded_(rows * row_bytes_),
      own_(row_bytes_ ? 0 : rows * width_),
      values_(own_.data()) {}

Input::Input(const Machine& machine, const Matrix& reader, const float* x, Size rows)
    : Input(machine.kernels, reader, reader.packed() ? rows : 0) {
    values_ = x;
    if (row_bytes_) machine.for_rows(rows, 16 * width_, [&](Size row) { set(row, 0, width_, x + row * width_); });
}

void Input::set(Size row, Size first, Size count, const float* values) {
    if (row_bytes_) {
        Byte* const to = rounded_.data() + row * row_bytes_ + first / format_.span * format_.span_bytes;
        format_.round(values, count / format_.span, to);
    } else {
        std::copy_n(values, count, own_.data() + row * width_ + first);
    }
}

Size Input::tile_rows() const {
    constexpr Size L2_BYTES = 300 << 10;
    return row_bytes_ ? std::clamp<Size>(L2_BYTES / row_bytes_ / 8 * 8, 16, TILE) : TILE;
}

Input::Tile::Tile(const Input& input, const Size* chosen, Size rows)
    : input_(input), chosen_(chosen), rows_(rows), rounded_(rows * input.row_bytes_) {
    if (input.row_bytes_)
        input.format_.gather(input.rounded_.data(), chosen, rows, input.width_ / input.format_.span, rounded_.data());
}

void Input::Tile::multiply(const Matrix& matrix, Size first, Size count, float* out, Size out_stride) const {
    if (matrix.packed()) {
        const FormatKernels& format = input_.format_;
        format.matmul(rounded_.data(), rows_, matrix.width / format.values, matrix.data, first, count, out,
                       out_stride);
    } else {
        Matrix bare = matrix;
        bare.factors = nullptr;
        multiply_plain(bare, first, count, out, out_stride);
    }
    if (!matrix.factors) return;
    for (Size r = 0; r < rows_; ++r)
        for (Size n = 0; n < count; ++n) out[r * out_stride + n] *= matrix.factors[first + n];
}

void Input::Tile::multiply_plain(const Matrix& matrix, Size first, Size count, float* out, Size out_stride) const {
    // A stretch of eight rows of weights stays in L1, and of the tile in L2. It depends on the width alone, so that a
    // row's sums are the same in any batch.
    constexpr Size EIGHT = 8, MAX_STRETCH = 768;
    const Size width = matrix.width, stretch = pieces(width, pieces(width, MAX_STRETCH) * BLOCK) * BLOCK;
    const float *left[TILE], *right[EIGHT];
    for (Size r = 0; r < rows_; ++r) {
        std::fill_n(out + r * out_stride, count, 0.0f);
        left[r] = input_.values_ + chosen_[r] * width;
    }
    if (rows_ <= FEW_ROWS) {
        const Byte* const weights = matrix.data + first * width * input_.format_.bytes;
        return input_.format_.matvec(left, rows_, weights, count, width, stretch, out, out_stride);
    }
    const Buffer<float> scratch(EIGHT * stretch);
    for (Size from = 0; from < width; from += stretch) {
        const Size columns = std::min(stretch, width - from);
        for (Size r = 0; r < rows_; ++r) left[r] = input_.values_ + chosen_[r] * width + from;
        for (Size n = 0; n < count; n += EIGHT) {
            const Size kept = std::min(EIGHT, count - n), bytes = input_.format_.bytes;
            Size rows[EIGHT];
            std::iota(rows, rows + EIGHT, first + n);
            matrix.read(input_.kernels_, rows, kept, from, columns, scratch.data(), right);
            // Between one tile of rows and the next, part of the next weights is prefetched.
            const Size tiles = pieces(rows_, 3), coming = std::clamp<Size>(count - n - EIGHT, 0, EIGHT);
            for (Size tile = 0, next = 0; tile < tiles; ++tile) {
                for (; next * tiles < coming * (tile + 1); ++next)
                    prefetch(matrix.data + ((first + n + EIGHT + next) * width + from) * bytes, columns * bytes);
                input_.kernels_.dots(left + 3 * tile, std::min<Size>(3, rows_ - 3 * tile), right, kept, columns,
                                     out + 3 * tile * out_stride + n, out_stride);
            }
        }
    }
}

}  // namespace sfumato
