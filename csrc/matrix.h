// A weight matrix, plain or packed, and activations in the format that it reads. Ops need not know which it is.
#pragma once

#include "machine.h"

namespace sfumato {

// [rows, width], or the first of a stack of them.
struct Matrix {
    int format;  // an index into Kernels::formats
    const Byte* data;
    Size rows, width;
    Size bytes;            // from one matrix of a stack to the next
    const float* factors;  // one for each row, or null

    const FormatKernels& sizes() const { return PORTABLE.formats[format]; }
    bool packed() const { return sizes().matmul; }

    Matrix operator[](Size index) const {
        return {format, data + index * bytes, rows, width, bytes, factors ? factors + index * rows : nullptr};
    }

    // Points `out` at the columns [first, first + columns) of some rows, whole blocks of them. Unless they are float32
    // already they are decoded into `scratch`, which is cheapest when rows of one group follow each other.
    void read(const Kernels& kernels, const Size* chosen, Size count, Size first, Size columns, float* scratch,
              const float** out) const;
};

// Lays out a packed matrix's blocks, as files hold them, in bricks. The last group is padded with zeros.
// `out` may be `blocks`, if there is nothing to pad.
void interleave(const Machine& machine, const Matrix& shape, const Byte* blocks, Byte* out);

// Rows of activations, rounded once however many tasks and experts go on to read them.
class Input {
public:
    // To be filled with `set`.
    Input(const Kernels& kernels, const Matrix& reader, Size rows);
    // `x` must outlive this.
    Input(const Machine& machine, const Matrix& reader, const float* x, Size rows);

    // `first` and `count` are multiples of `cut()`, unless they reach the row's end.
    void set(Size row, Size first, Size count, const float* values);
    Size cut() const { return std::max(BLOCK, format_.span); }

    // The most rows in a tile: few enough to stay in L2 while the weights stream past.
    Size tile_rows() const;

    // Some of the rows, gathered in the order that the kernel reads them.
    class Tile {
    public:
        Tile(const Input& input, const Size* chosen, Size rows);
        // out[r][n] = row chosen[r] . matrix[first + n]
        void multiply(const Matrix& matrix, Size first, Size count, float* out, Size out_stride) const;

    private:
        void multiply_plain(const Matrix& matrix, Size first, Size count, float* out, Size out_stride) const;

        const Input& input_;
        const Size *const chosen_, rows_;
        const Buffer<Byte> rounded_;
    };

private:
    const Kernels& kernels_;
    const FormatKernels& format_;
    const Size width_, row_bytes_;  // the latter is 0 unless rows are rounded
    Buffer<Byte> rounded_;
    Buffer<float> own_;
    const float* values_;
};

}  // namespace sfumato
