// Products of packed weights and int8 activations.

static_assert(LANES == GROUP, "a lane holds one row of a group");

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

// The weights stay in registers and the activations stream past. So a brick is unpacked once for all the rows, and
// no number of rows leaves a remainder, which matters for experts: each has a different number.
template <class Format>
void product(const Rounded* x, Size rows, Size blocks, const std::uint8_t* matrix, Size first, Size count, float* out,
             Size out_stride) {
    constexpr Size BYTES = BRICK_BYTES<Format>, AHEAD = 2048;
    const std::uint8_t* brick = matrix + first / GROUP * blocks * BYTES;
    for (Size n = -(first % GROUP); n < count; n += GROUP) {
        Vec sums[TILE];
        for (Size r = 0; r < rows; ++r) sums[r] = splat(0);
        const Rounded* block = x;
        for (Size b = 0; b < blocks; ++b, brick += BYTES) {
            for (Size line = 0; line < BYTES; line += 64) prefetch(brick + AHEAD + line);
            const Vec scales = load_halves(brick);
            const Brick<Format> codes(brick + SCALE_BYTES);
            for (Size r = 0; r < rows; ++r, ++block) {
                const Vec dot = mul_add(codes.dot(block->codes), splat(block->scale), splat(block->offset));
                sums[r] = mul_add(dot, scales, sums[r]);
            }
        }
        const Size skipped = n < 0 ? -n : 0, kept = least(GROUP, count - n) - skipped;
        for (Size r = 0; r < rows; ++r) {
            const float* lanes = reinterpret_cast<const float*>(sums + r) + skipped;
            store_some(out + r * out_stride + n + skipped, kept, load_some(lanes, kept));
        }
    }
}

template <class Format>
void decode(const std::uint8_t* brick, Size lane, Size blocks, float* out) {
    constexpr int MASK = (1 << Format::BITS) - 1;
    for (Size b = 0; b < blocks; ++b, brick += BRICK_BYTES<Format>) {
        float scales[GROUP];
        store(scales, load_halves(brick));
        for (int j = 0; j < BLOCK / WORD; j += 2, out += LANES) {
            const std::uint8_t* word = brick + SCALE_BYTES + (j % Format::BITS * GROUP + lane) * WORD;
            const Vec codes = load_words(word, word + GROUP * WORD, j / Format::BITS * Format::BITS, MASK);
            store(out, (codes - splat(Format::ZERO)) * splat(scales[lane]));
        }
    }
}
