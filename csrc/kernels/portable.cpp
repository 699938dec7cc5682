// The primitives in plain C++, for any processor. This is also their definition: another instruction set supplies the
// same names, and then includes table.inl.
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

namespace sfumato {
namespace {

constexpr Size LANES = 4;             // 128 bits, which is a register on nearly every processor
constexpr int REGISTERS = 16;         // for vectors
constexpr int ROWS_AT_ONCE = 2;       // of activations in a packed matmul,
constexpr int GROUPS_AT_ONCE = 1;     // and of weights. Each row takes GROUP / LANES registers for each group
constexpr bool NARROW_SUMS = true;    // whether `dot` keeps two int16 in a lane, or one int32
constexpr bool SIGNED_CODES = false;  // whether it takes the weights' codes as int8, or as uint8
constexpr bool QUICK_SHORTS = false;  // whether `dot_shorts` is quicker than two `mul_add`
constexpr bool SUPERBLOCKS = true;    // whether Q4_K and Q6_K keep integer sums for 256 columns, or for 32

// GCC does not find the vectors from plain loops, and its matmuls then run five times slower.
#if defined(__GNUC__)
using Vec = float __attribute__((vector_size(16)));
using Ints = std::uint32_t __attribute__((vector_size(16)));
using Signed = std::int32_t __attribute__((vector_size(16)));
using Shorts = std::uint16_t __attribute__((vector_size(16)));
using SignedShorts = std::int16_t __attribute__((vector_size(16)));
#else
#include "kernels/vectors.inl"
#endif

template <class To, class From>
INLINE To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class T>
INLINE T read(const void* p, int i = 0) {
    T value;
    memcpy(&value, static_cast<const Byte*>(p) + i * sizeof value, sizeof value);
    return value;
}

template <class To = Vec, class Lane>
INLINE To each(Lane lane) {
    return To{lane(0), lane(1), lane(2), lane(3)};
}

INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
INLINE Vec load(const float* p) { return read<Vec>(p); }
INLINE void store(float* p, Vec a) { memcpy(p, &a, sizeof a); }
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }
// If `b` is NaN, so is the result of these two.
INLINE Vec larger(Vec a, Vec b) { return each([&](int i) { return a[i] > b[i] ? a[i] : b[i]; }); }
INLINE Vec smaller(Vec a, Vec b) { return each([&](int i) { return a[i] < b[i] ? a[i] : b[i]; }); }
INLINE Vec swap_pairs(Vec a) { return Vec{a[1], a[0], a[3], a[2]}; }
INLINE Vec zero_if_less(Vec x, Vec a, Vec b) { return each([&](int i) { return a[i] < b[i] ? 0 : x[i]; }); }
INLINE float sum(Vec a) { return (a[0] + a[2]) + (a[1] + a[3]); }
INLINE float largest(Vec a) { return fmaxf(fmaxf(a[0], a[1]), fmaxf(a[2], a[3])); }

INLINE void add_sums(Vec a, Vec b, Vec c, Vec d, float* out) {
    out[0] += sum(a), out[1] += sum(b), out[2] += sum(c), out[3] += sum(d);
}

// Lanes of 32 bits. `>>` brings in zeros; `to_float` takes them as signed.
INLINE Ints splat_int(std::uint32_t x) { return Ints{x, x, x, x}; }
INLINE Ints load_ints(const void* p) { return read<Ints>(p); }
INLINE Ints load_shorts(const void* p) { return each<Ints>([&](int i) { return 0u + read<std::uint16_t>(p, i); }); }
INLINE Ints load_bytes(const void* p) { return each<Ints>([&](int i) { return 0u + read<Byte>(p, i); }); }
INLINE void store_ints(void* p, Ints a) { memcpy(p, &a, sizeof a); }
INLINE int sum(Ints a) { return int(a[0] + a[1] + a[2] + a[3]); }
INLINE Vec to_float(Ints a) { return each([&](int i) { return float(same_bits<Signed>(a)[i]); }); }
INLINE Vec as_float(Ints a) { return same_bits<Vec>(a); }
INLINE Ints as_ints(Vec a) { return same_bits<Ints>(a); }

// The low byte of each lane.
INLINE void store_bytes(void* p, Ints a) {
    for (int i = 0; i < LANES; ++i) static_cast<Byte*>(p)[i] = Byte(a[i]);
}

// Each byte, which is below 16, through a table.
INLINE Ints look_up(const Byte* table, Ints a) {
    Byte bytes[sizeof a];
    for (int i = 0; i < int(sizeof a); ++i) bytes[i] = table[read<Byte>(&a, i)];
    return load_ints(bytes);
}

INLINE Vec load_halves(const Byte* p) {
    const Ints halves = load_shorts(p), size = halves & splat_int(0x7FFF);
    const Ints beyond = (size + splat_int(0x400)) >> 15;  // 1 for infinity and NaN, whose exponent is all ones again
    const Vec normal = as_float((size << 13) + ((splat_int(112) << 23) + beyond * splat_int(112 << 23)));
    return as_float(as_ints(smaller(normal, normal + normal - splat(0x1p-14f))) | halves >> 15 << 31);
}

inline void store_halves(void* p, Vec a) {
    for (int i = 0; i < LANES; ++i) {
        const float size = fabsf(a[i]);
        const std::uint32_t bits = same_bits<std::uint32_t>(size), sign = same_bits<std::uint32_t>(a[i]) >> 31;
        std::uint32_t half = (bits + 0xFFF + (bits >> 13 & 1) - (112 << 23)) >> 13;  // ties go to the even one
        if (size < 0x1p-14f) half = std::uint32_t(nearbyintf(size * 0x1p24f));
        if (!(size < 65520)) half = size == size ? 0x7C00 : 0x7E00;
        const std::uint16_t stored = std::uint16_t(half | sign << 15);
        memcpy(static_cast<Byte*>(p) + 2 * i, &stored, 2);
    }
}

// Adds the products of a lane's four codes and four signed activations to its sum, which may wrap.
INLINE Ints dot(Ints sum, Ints codes, Ints x) {
    const Shorts pairs = same_bits<Shorts>(codes);
    const Shorts even = same_bits<Shorts>(same_bits<SignedShorts>(same_bits<Shorts>(x) << 8) >> 8);
    const Shorts odd = same_bits<Shorts>(same_bits<SignedShorts>(x) >> 8);
    return same_bits<Ints>(same_bits<Shorts>(sum) + (pairs << 8 >> 8) * even + (pairs >> 8) * odd);
}

INLINE Ints high_short(Ints a) { return same_bits<Ints>(same_bits<Signed>(a) >> 16); }

// What `dot` gave, as one int32.
INLINE Ints widened(Ints sum) { return high_short(sum << 16) + high_short(sum); }

// A lane as two int16: their products added to a sum, their products' low bits, and two numbers' low bits joined.
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    return sum + high_short(a << 16) * high_short(b << 16) + high_short(a) * high_short(b);
}
INLINE Ints times_shorts(Ints a, Ints b) { return same_bits<Ints>(same_bits<Shorts>(a) * same_bits<Shorts>(b)); }
INLINE Ints pair(Ints low, Ints high) { return (low & splat_int(0xFFFF)) | high << 16; }

// Where it matters, keeps a value in a register and its work in the order written.
INLINE void pin(Ints&) {}

#include "kernels/table.inl"

}  // namespace

const Kernels PORTABLE = table("portable");

}  // namespace sfumato
