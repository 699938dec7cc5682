// Builds the table of kernels from an instruction set's primitives. Each set's file includes this once.

inline Size least(Size a, Size b) { return a < b ? a : b; }

// Adding this to a small number leaves no bits for its fraction, and so rounds it.
constexpr float ROUNDER = 0x1.8p23f;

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

#include "kernels/dense.inl"
#include "kernels/packed.inl"
#include "kernels/rows.inl"

template <class Format>
constexpr FormatKernels format(const char* name) {
    return {name, BRICK_BYTES<Format>, Format::FLIP, round_blocks<Format>, product<Format>, decode<Format>};
}

constexpr Kernels table(const char* name) {
    return {name, {format<Q4_0>("q4_0"), format<Q8_0>("q8_0")}, dots, mix, add, norm, gate, temper, highest,
            exponentiate};
}
