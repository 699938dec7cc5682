// Products of packed weights and int8 activations.

template <class Format>
void round_blocks(const float* x, Size blocks, Rounded* out) {
    for (Size b = 0; b < blocks; ++b, x += BLOCK) {
        Vec values[BLOCK / LANES], reach = splat(0), poison = splat(0), total = splat(0);
        for (Size i = 0; i < BLOCK / LANES; ++i) {
            const Vec value = values[i] = load(x + i * LANES);
            reach = larger(reach, magnitude(value));
            // x86 adds neighbouring byte products in a saturating int16. If the sum of two neighbours is in range
            // too, that is at most 255 * 128, whatever the weights are. It costs a third of a bit.
            if constexpr (Format::BITS == 8) reach = larger(reach, magnitude(value + swap_pairs(value)));
            poison = mul_add(value, splat(0), poison);  // NaN unless all are finite
        }
        const float scale = largest(reach) / 127 + sum(poison);
        const Vec inverse = splat(scale < 1e-36f ? 0 : 1 / scale);
        for (Vec& value : values) {
            value = mul_add(value, inverse, splat(ROUNDER)) - splat(ROUNDER);
            total = total + value;
        }
        store_codes(out[b].codes, values);
        out[b].scale = scale;
        out[b].offset = -Format::ZERO * sum(total) * scale;
    }
}

template <int ROWS, class Format>
inline void add_blocks(const Brick<Format>& brick, const Vec (&scales)[VECTORS], const Rounded* x,
                       float (*sums)[GROUP]) {
    Vec dots[ROWS][VECTORS];
    brick.template dots<ROWS>(x, dots);
    UNROLL for (int r = 0; r < ROWS; ++r) {
        const Vec scale = splat(x[r].scale), offset = splat(x[r].offset);
        UNROLL for (int v = 0; v < VECTORS; ++v) {
            float* sum = sums[r] + v * LANES;
            store(sum, mul_add(mul_add(dots[r][v], scale, offset), scales[v], load(sum)));
        }
    }
}

// Each brick meets all the rows before the next is fetched. So weights are read in the order they lie in and are
// unpacked once, and any number of rows is done without padding, which matters for experts: each has its own.
template <class Format>
void product(const Rounded* x, Size rows, Size blocks, const std::uint8_t* matrix, Size first, Size count, float* out,
             Size out_stride) {
    constexpr Size BYTES = BRICK_BYTES<Format>, AHEAD = 2048;
    const std::uint8_t* bytes = matrix + first / GROUP * blocks * BYTES;
    for (Size n = -(first % GROUP); n < count; n += GROUP) {
        alignas(64) float sums[TILE][GROUP];
        memset(sums, 0, rows * sizeof sums[0]);
        for (const Rounded* block = x; block < x + blocks * rows; block += rows, bytes += BYTES) {
            UNROLL for (Size line = 0; line < BYTES; line += 64) prefetch(bytes + AHEAD + line);
            Vec scales[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; ++v) scales[v] = load_halves(bytes + 2 * LANES * v);
            const Brick<Format> brick(bytes + SCALE_BYTES);
            Size r = 0;
            for (; r + 4 <= rows; r += 4) add_blocks<4>(brick, scales, block + r, sums + r);
            if (rows - r == 3) add_blocks<3>(brick, scales, block + r, sums + r);
            if (rows - r == 2) add_blocks<2>(brick, scales, block + r, sums + r);
            if (rows - r == 1) add_blocks<1>(brick, scales, block + r, sums + r);
        }
        const Size skipped = n < 0 ? -n : 0, kept = least(GROUP, count - n) - skipped;
        for (Size r = 0; r < rows; ++r) {
            float* to = out + r * out_stride + n + skipped;
            kept == GROUP ? memcpy(to, sums[r], sizeof sums[r]) : memcpy(to, sums[r] + skipped, kept * sizeof(float));
        }
    }
}

template <class Format>
void decode(const std::uint8_t* brick, Size lane, Size blocks, float* out) {
    constexpr int MASK = (1 << Format::BITS) - 1;
    for (Size b = 0; b < blocks; ++b, brick += BRICK_BYTES<Format>) {
        float scales[LANES];
        store(scales, load_halves(brick + lane / LANES * LANES * 2));
        UNROLL for (int j = 0; j < BLOCK / WORD; j += 2, out += LANES) {
            const std::uint8_t* word = brick + SCALE_BYTES + (j % Format::BITS * GROUP + lane) * WORD;
            const Vec codes = load_words(word, word + GROUP * WORD, j / Format::BITS * Format::BITS, MASK);
            store(out, (codes - splat(Format::ZERO)) * splat(scales[lane % LANES]));
        }
    }
}
