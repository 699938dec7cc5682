// A weight matrix, dense or packed, and activations in the form that it reads. Ops need not know which it is.
#pragma once

#include "machine.h"

namespace sfumato {

constexpr int DENSE = -1;

// [rows, width], or the first of a stack of them.
struct Matrix {
    int format;  // DENSE, or an index into Kernels::formats
    const std::uint8_t* data;
    Size rows, width;
    Size bytes;  // from one matrix of a stack to the next

    Matrix operator[](Size index) const { return {format, data + index * bytes, rows, width, bytes}; }

    // Columns [first, first + count) of a row, whole blocks if it is packed. They are then decoded into `scratch`.
    const float* read(const Kernels& kernels, Size row, Size first, Size count, float* scratch) const;
};

// Lays out a matrix of blocks, as files hold them, in bricks. The last group is padded with zeros.
void interleave(const Machine& machine, int format, const std::uint8_t* blocks, Size rows, Size width,
                std::uint8_t* out);

// Rows of activations, rounded once however many tasks and experts go on to read them.
class Input {
public:
    // To be filled with `set`.
    Input(const Kernels& kernels, const Matrix& reader, Size rows);
    // `x` must outlive this.
    Input(const Machine& machine, const Matrix& reader, const float* x, Size rows);

    void set(Size row, Size first, Size count, const float* values);

    // out[r][n] = row chosen[r] . matrix[first + n], for at most TILE rows.
    void multiply(const Size* chosen, Size rows, const Matrix& matrix, Size first, Size count, float* out,
                  Size out_stride) const;

private:
    const Kernels& kernels_;
    const int format_;
    const Size width_;
    Buffer<Rounded> rounded_;
    Buffer<float> own_;
    const float* values_;
};

}  // namespace sfumato
