// The table of inner loops that each instruction set fills in. They run on one thread and allocate nothing.
#pragma once

#include <type_traits>

#include "kernels/layout.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled, and every call inlined, early.
// Sanitised and emulated builds do without, and compile many times faster.
#if defined(__GNUC__) && !defined(SFUMATO_CHECKED)
#define UNROLL _Pragma("GCC unroll 64")
#define ROLLED _Pragma("GCC unroll 1")
#define ALWAYS __attribute__((always_inline))
#else
#define UNROLL
#define ROLLED
#define ALWAYS
#endif
#define INLINE inline ALWAYS

namespace sfumato {

static INLINE void prefetch([[maybe_unused]] const void* p) {
#if defined(__GNUC__)
    __builtin_prefetch(p);
#endif
}

// Only as far as L2, which can wait for more lines at once.
static INLINE void prefetch_to_l2([[maybe_unused]] const void* p) {
#if defined(__GNUC__)
    __builtin_prefetch(p, 0, 2);
#endif
}

static INLINE void prefetch(const Byte* p, Size bytes) {
    for (Size at = 0; at < bytes; at += 64) prefetch(p + at);
}

constexpr Size TILE = 64;    // most rows of activations in one matmul: at the real width they fill half of L2
constexpr Size DEPTH = 128;  // most vectors in one `mix`
constexpr Size BLOCK = 32;   // columns that any format can be cut at
constexpr Size FEW_ROWS = 8;  // up to here, plain values are quicker widened in registers than through memory

enum class Activation { GELU_TANH, SILU };

// A format is plain (rows of floating-point numbers, which have the first four) or packed (bricks: the rest).
struct FormatKernels {
    const char* name;
    Size values, bytes;  // of a block
    void (*widen)(const void* from, Size count, float* out);
    // out[r][n] += a[r] . b[n], for few rows. Row n of `b` starts at value n * width. The sums are taken
    // `stretch` columns at a time, so the result is that of `widen` and `dots` on each stretch, bit for bit.
    void (*matvec)(const float* const* a, Size rows, const Byte* b, Size count, Size width, Size stretch, float* out,
                   Size out_stride);
    // As `dots` and `mix` below, bit for bit, for few rows and vectors of this format. While they read b[n] they
    // prefetch next[n]. `out` is [rows][DEPTH] in the first, and [rows][width] in the second.
    void (*few_dots)(const float* const* a, Size rows, const Byte* const* b, const Byte* const* next, Size count,
                     Size width, float* out);
    void (*few_mix)(const float* weights, Size rows, const Byte* const* b, const Byte* const* next, Size count,
                    Size width, float* out);

    Size span, span_bytes;  // activations that share a scale, and their size once rounded
    // `lanes` rows of `blocks` blocks, as a file holds them, into bricks.
    void (*interleave)(const Byte* rows, Size lanes, Size blocks, Byte* bricks);
    void (*round)(const float* x, Size spans, Byte* out);
    // Some of the rounded rows, from [all rows][spans] to [spans][rows].
    void (*gather)(const Byte* x, const Size* chosen, Size rows, Size spans, Byte* out);
    // out[r][n] = x[r] . matrix[first + n], where x is as `gather` leaves it.
    void (*matmul)(const Byte* x, Size rows, Size blocks, const Byte* matrix, Size first, Size count, float* out,
                    Size out_stride);
    // The values of up to GROUP rows of one group, [count][blocks * values]. Only a row's place in it is looked at.
    void (*decode)(const Byte* bricks, Size blocks, const Size* rows, Size count, float* out);
    // The columns [first, first + BLOCK) of DEPTH rows, for `ShortMatmul::a`: out is [BLOCK][DEPTH / 2], with
    // row n and row n + GROUP in one word. Only `groups` groups are read, and the rest count as zero.
    void (*columns_to_shorts)(const Byte* bricks, Size blocks, Size groups, Size first, Word* out, float* scales);
};

constexpr int FORMATS = 18, F32 = 0, F16 = 1;

struct Mass {
    float total;   // of e^d
    float moment;  // of d * e^d
};

// out[m] = out[m] * keep + (the sum over k of a[m * a_row + k * a_step] . b[k]) * (row_scales[m] * lane_scales)
struct ShortMatmul {
    const Word *a, *b;
    Size a_row, a_step, rows, depth, lanes, stride;
    const float *row_scales, *lane_scales;
    const float* keep;  // null to overwrite
    float* out;
};

// Matmuls in int16, two to a word. Queries, or rows of probabilities, lie side by side in the lanes of a vector: such
// arrays are [...][stride], `stride` is a multiple of GROUP, and `lanes` of each row are used. Every sum is exact, so a
// lane's result depends on no other lane.
struct ShortKernels {
    bool quick;  // than float32
    // A key or a query, in float32 or float16, whose `size` is a multiple of BLOCK. Returns its scale.
    float (*key)(const void* from, bool halves, Size size, Word* out);
    // What `key` and `matmul` would give, bit for bit, for up to FEW_ROWS queries, which are [lanes][size / 2] here.
    // While it reads keys[n] it prefetches next[n].
    void (*few_scores)(const Word* queries, const float* scales, Size lanes, const Byte* const* keys,
                       const Byte* const* next, Size count, Size size, Size stride, float* out);
    // An even `count` of values in float16, with 2 n and 2 n + 1 in one row of `out`, and a scale for each. Prefetches
    // as above.
    void (*values)(const Byte* const* values, const Byte* const* next, Size count, Size size, Size stride, Word* out,
                   float* scales);
    // weights[n] * factors[n], for an even `count`, with 2 n and 2 n + 1 in one word and a scale for each lane.
    void (*weights)(const float* weights, const float* factors, Size count, Size lanes, Size stride, Word* out,
                    float* scales);
    // One block of a running softmax: scores become weights. What was summed before is to be multiplied by `shrink`.
    void (*softmax)(float* scores, Size count, Size lanes, Size stride, float* top, float* total, float* shrink);
    void (*matmul)(const ShortMatmul& work);
};

struct Kernels {
    const char* name;
    FormatKernels formats[FORMATS];

    // out[r][n] += a[r] . b[n]
    void (*dots)(const float* const* a, Size rows, const float* const* b, Size count, Size width, float* out,
                 Size out_stride);
    // out[r] += the sum over n of weights[r][n] * b[n], where weights is [rows][DEPTH].
    void (*mix)(const float* weights, Size rows, const float* const* b, Size count, Size width, float* out,
                Size out_stride);

    // To float16.
    void (*narrow)(const float* x, Size count, void* out);
    // out += factor * x
    void (*add)(const float* x, float factor, Size count, float* out);
    // RMS norm. `gain` may be null, and `out` may be `x`.
    void (*norm)(const float* x, const float* gain, float eps, Size count, float* out);
    // gate = activation(gate) * up
    void (*gate)(Activation activation, float* gate, const float* up, Size count);
    // RoPE on the pairs (i, i + half), and then times `scale`.
    void (*rope)(float* x, const float* cos, const float* sin, float scale, Size half);
    // x = tanh(x / cap) * cap / temperature, or x / temperature if `cap` is 0.
    void (*temper)(float* x, float cap, float temperature, Size count);
    // The largest value, or NaN if any is not finite.
    float (*highest)(const float* x, Size count);
    // x = e^d, with d = x - top.
    Mass (*exponentiate)(float* x, float top, Size count);

    ShortKernels shorts;
};

extern const Kernels PORTABLE, AVX2, AVXVNNI, AVX512, NEON, I8MM;

}  // namespace sfumato
