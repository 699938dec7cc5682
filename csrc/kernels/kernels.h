// The table of inner loops that each instruction set fills in. They run on one thread and allocate nothing.
#pragma once

#include "kernels/layout.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled early.
#if defined(__GNUC__)
#define UNROLL _Pragma("GCC unroll 16")
#else
#define UNROLL
#endif

namespace sfumato {

constexpr Size TILE = 64;    // most rows of activations in one product: at the real width they fill half of L2
constexpr Size DEPTH = 128;  // most vectors in one `mix`

struct FormatKernels {
    const char* name;
    Size brick_bytes;
    int flip;
    void (*round)(const float* x, Size blocks, Rounded* out);
    // out[r][n] = x[r] . matrix[first + n], where x is [blocks][rows].
    void (*product)(const Rounded* x, Size rows, Size blocks, const std::uint8_t* matrix, Size first, Size count,
                    float* out, Size out_stride);
    // The values of one row of a group, from `blocks` bricks.
    void (*decode)(const std::uint8_t* bricks, Size lane, Size blocks, float* out);
};

constexpr int FORMATS = 2;

struct Mass {
    float total;   // of e^d
    float moment;  // of d * e^d
};

struct Kernels {
    const char* name;
    FormatKernels formats[FORMATS];

    // out[r][n] = a[r] . b[n]
    void (*dots)(const float* const* a, Size rows, const float* const* b, Size count, Size width, float* out,
                 Size out_stride);
    // out[r] += the sum over n of weights[r][n] * b[n], where weights is [rows][DEPTH].
    void (*mix)(const float* weights, Size rows, const float* const* b, Size count, Size width, float* out,
                Size out_stride);

    // out += factor * x
    void (*add)(const float* x, float factor, Size count, float* out);
    // RMS norm. `gain` may be null, and `out` may be `x`.
    void (*norm)(const float* x, const float* gain, float eps, Size count, float* out);
    // gate = GELU(gate) * up
    void (*gate)(float* gate, const float* up, Size count);
    // x = tanh(x / cap) * cap / temperature
    void (*temper)(float* x, float cap, float temperature, Size count);
    // The largest value, or NaN if any is not finite.
    float (*highest)(const float* x, Size count);
    // x = e^d, with d = x - top.
    Mass (*exponentiate)(float* x, float top, Size count);
};

extern const Kernels PORTABLE, AVX2;

}  // namespace sfumato
