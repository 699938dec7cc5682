// The kernels in plain C++, for any processor. This is also the definition of each primitive that another
// instruction set has to supply before it includes table.inl.
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

namespace sfumato {
namespace {

constexpr Size LANES = 8, VECTORS = GROUP / LANES;

// Four floats, which is a register on nearly every processor. GCC does not find that out from plain loops, and its
// float32 products then run five times slower.
#if defined(__GNUC__)
using Quad = float __attribute__((vector_size(16)));
#else
struct Quad {
    float v[4];
    float operator[](int i) const { return v[i]; }
    Quad operator+(Quad b) const { return {v[0] + b[0], v[1] + b[1], v[2] + b[2], v[3] + b[3]}; }
    Quad operator-(Quad b) const { return {v[0] - b[0], v[1] - b[1], v[2] - b[2], v[3] - b[3]}; }
    Quad operator*(Quad b) const { return {v[0] * b[0], v[1] * b[1], v[2] * b[2], v[3] * b[3]}; }
    Quad operator/(Quad b) const { return {v[0] / b[0], v[1] / b[1], v[2] / b[2], v[3] / b[3]}; }
};
#endif

struct Vec {
    Quad low, high;
    float operator[](int i) const { return i < 4 ? low[i] : high[i - 4]; }
};

template <class Lane>
inline Vec each(Lane lane) {
    return {Quad{lane(0), lane(1), lane(2), lane(3)}, Quad{lane(4), lane(5), lane(6), lane(7)}};
}

template <class To, class From>
inline To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline Vec splat(float x) { return each([&](int) { return x; }); }
inline Vec load(const float* p) { return each([&](int i) { return p[i]; }); }
inline void store(float* p, Vec a) { memcpy(p, &a.low, sizeof a.low), memcpy(p + 4, &a.high, sizeof a.high); }
inline Vec operator+(Vec a, Vec b) { return {a.low + b.low, a.high + b.high}; }
inline Vec operator-(Vec a, Vec b) { return {a.low - b.low, a.high - b.high}; }
inline Vec operator*(Vec a, Vec b) { return {a.low * b.low, a.high * b.high}; }
inline Vec operator/(Vec a, Vec b) { return {a.low / b.low, a.high / b.high}; }
inline Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }
// These two return `b` if either is NaN.
inline Vec larger(Vec a, Vec b) { return each([&](int i) { return a[i] > b[i] ? a[i] : b[i]; }); }
inline Vec smaller(Vec a, Vec b) { return each([&](int i) { return a[i] < b[i] ? a[i] : b[i]; }); }
inline Vec magnitude(Vec a) { return each([&](int i) { return fabsf(a[i]); }); }
inline Vec swap_pairs(Vec a) { return each([&](int i) { return a[i ^ 1]; }); }
inline Vec zero_if_less(Vec x, Vec a, Vec b) { return each([&](int i) { return a[i] < b[i] ? 0 : x[i]; }); }

inline Vec shift_to_exponent(Vec a) {
    return each([&](int i) { return same_bits<float>(same_bits<std::uint32_t>(a[i]) << 23); });
}

inline float sum(Vec a) { return ((a[0] + a[4]) + (a[2] + a[6])) + ((a[1] + a[5]) + (a[3] + a[7])); }

inline float largest(Vec a) {
    float top = a[0];
    for (int i = 1; i < LANES; ++i) top = a[i] > top ? a[i] : top;
    return top;
}

inline void add_sums(Vec a, Vec b, Vec c, Vec d, float* out) {
    out[0] += sum(a), out[1] += sum(b), out[2] += sum(c), out[3] += sum(d);
}

inline void prefetch(const void*) {}

inline Vec load_halves(const std::uint8_t* p) {
    return each([&](int i) {
        const std::uint32_t half = p[2 * i] | p[2 * i + 1] << 8, exponent = half >> 10 & 31, fraction = half & 1023;
        const std::uint32_t wide = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
        const float value = exponent ? same_bits<float>(wide) : float(fraction) * 0x1p-24f;
        return half >> 15 ? -value : value;
    });
}

// Eight codes: some bits of each byte of two words.
inline Vec load_words(const std::uint8_t* first, const std::uint8_t* second, int shift, int mask) {
    std::uint8_t bytes[LANES];
    memcpy(bytes, first, WORD), memcpy(bytes + WORD, second, WORD);
    return each([&](int i) { return float(bytes[i] >> shift & mask); });
}

// `x` holds whole numbers within int8, or NaN, for which any code will do.
inline void store_codes(std::int8_t* out, const Vec (&x)[BLOCK / LANES]) {
    for (int i = 0; i < BLOCK; ++i) {
        const float value = x[i / LANES][i % LANES];
        out[i] = std::int8_t(value == value ? value : 0);
    }
}

// A brick's codes, row by row in int16, which is a dot product that compilers know how to vectorise.
template <class Format>
struct Brick {
    std::int16_t rows[GROUP][BLOCK];

    explicit Brick(const std::uint8_t* codes) {
        for (int j = 0; j < Format::BITS; ++j)
            for (int lane = 0; lane < GROUP; ++lane)
                for (int i = 0; i < WORD; ++i, ++codes) {
                    rows[lane][WORD * j + i] = Format::BITS == 4 ? *codes & 15 : *codes;
                    if constexpr (Format::BITS == 4) rows[lane][WORD * j + i + BLOCK / 2] = *codes >> 4;
                }
    }

    // The exact dot product of each block of activations with each row's codes.
    template <int ROWS>
    void dots(const Rounded* x, Vec (&out)[ROWS][VECTORS]) const {
        for (int r = 0; r < ROWS; ++r) {
            std::int16_t wide[BLOCK];
            for (int i = 0; i < BLOCK; ++i) wide[i] = x[r].codes[i];
            int totals[GROUP] = {};
            for (int lane = 0; lane < GROUP; ++lane)
                for (int i = 0; i < BLOCK; ++i) totals[lane] += rows[lane][i] * wide[i];
            for (int v = 0; v < VECTORS; ++v) out[r][v] = each([&](int i) { return float(totals[v * LANES + i]); });
        }
    }
};

#include "kernels/table.inl"

}  // namespace

const Kernels PORTABLE = table("portable");

}  // namespace sfumato
