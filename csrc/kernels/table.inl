// Builds the table of kernels from an instruction set's primitives. Each set's file includes this once.

constexpr Size VECTORS = GROUP / LANES;

// Adding this to a small number leaves no bits for its fraction. The number, rounded, is then in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// Added to an int16 that shares an int32 with another, this keeps it from borrowing.
constexpr Word SHORT_BIAS = 0x8000;

inline Size least(Size a, Size b) { return a < b ? a : b; }
inline float greatest(float a, float b) { return a > b ? a : b; }
inline Word pair(Word low, Word high) { return (low & 0xFFFF) | high << 16; }

INLINE std::uint32_t read_word(const void* p) {
    std::uint32_t word;
    memcpy(&word, p, sizeof word);
    return word;
}

// In a register, or GCC would load it again for each use.
INLINE Vec held(Vec a) {
    Ints bits = as_ints(a);
    pin(bits);
    return as_float(bits);
}

INLINE Vec magnitude(Vec a) { return as_float(as_ints(a) & splat_int(0x7FFFFFFF)); }

// The first `count` values, where that may be fewer than a vector.
inline Vec load_some(const float* p, Size count, float filler = 0) {
    if (count >= LANES) return load(p);
    float values[LANES];
    for (Size i = 0; i < LANES; ++i) values[i] = i < count ? p[i] : filler;
    return load(values);
}

inline void store_some(float* p, Size count, Vec a) {
    if (count >= LANES) return store(p, a);
    float values[LANES];
    store(values, a);
    for (Size i = 0; i < count; ++i) p[i] = values[i];
}

#if defined(__GNUC__)
// Hides where a pointer points, or GCC would load all the codes before the loop over rows and run out of registers.
template <class T>
INLINE void pin(T*& address) {
    asm volatile("" : "+r"(address));
}
#else
template <class T>
INLINE void pin(T*&) {}
#endif

// In this order:
#include "kernels/plain.inl"
#include "kernels/dense.inl"
#include "kernels/rows.inl"
#include "kernels/formats.inl"
#include "kernels/bricks.inl"
#include "kernels/rounding.inl"
#include "kernels/strips.inl"
#include "kernels/dots.inl"
#include "kernels/spans.inl"
#include "kernels/superblocks.inl"
#include "kernels/packed.inl"
#include "kernels/shorts.inl"

template <class F>
constexpr FormatKernels plain(const char* name) {
    return {name, 1, F::BYTES, widen<F>, matvec<F>, few_dots<F>, few_mix<F>,
            1, 0, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr};
}

template <class F>
constexpr FormatKernels packed(const char* name) {
    using Input = typename Loop<F>::Input;
    return {name, F::VALUES, F::BYTES, nullptr, nullptr, nullptr, nullptr,
            sizeof(Input::codes), sizeof(Input), interleave<F>, round_all<Input>, gather<Input>, matmul<F>, decode<F>,
            columns_to_shorts<F>};
}

constexpr Kernels table(const char* name) {
    return {name,
            {plain<Float32>("f32"), plain<Float16>("f16"), plain<BFloat16>("bf16"), plain<Float8>("fp8"),
             packed<Q4_0>("q4_0"), packed<Q5_0>("q5_0"), packed<Q5_1>("q5_1"),
             packed<Q8_0>("q8_0"), packed<Q4_K>("q4_k"), packed<Q5_K>("q5_k"), packed<Q6_K>("q6_k"),
             packed<IQ4_NL>("iq4_nl"), packed<IQ4_XS>("iq4_xs"), packed<Odd4>("odd4"), packed<MXFP4>("mxfp4"),
             packed<NVFP4>("nvfp4"), packed<Affine<4>>("affine4"), packed<Affine<8>>("affine8")},
            dots, mix, narrow, add, norm, gate, rope, temper, highest, exponentiate,
            {QUICK_SHORTS, key_to_shorts, few_scores, values_to_shorts, weights_to_shorts, short_softmax,
             short_matmul}};
}
