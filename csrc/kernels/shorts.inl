// Matmuls of two activations in int16, for attention and self-conditioning. On x86 they are twice as fast as float32,
// like bfloat16's, but keep 13 to 15 bits where that keeps 8. kernels.h says what each kernel means.
//
// No sum can leave an int32. Keys and queries are scaled to a length of MAX_SHORT, which bounds their product. Values
// are scaled to at most MAX_VALUE, and their weights to a total of at most MAX_WEIGHTS.

constexpr float MAX_SHORT = 32767, MAX_VALUE = 8191, MAX_WEIGHTS = (1 << 18) - DEPTH;

INLINE Ints rounded(Vec x, Vec factor) { return as_ints(mul_add(x, factor, splat(ROUNDER))); }
inline float inverse_of(float scale) { return scale > 1e-36f ? 1 / scale : 0; }

// NaN unless the key is finite. `next` is as long, and is prefetched.
template <class Format>
INLINE float key_scale(const Byte* key, const Byte* next, Size size) {
    Vec even = splat(0), odd = splat(0);
    for (Size at = 0; at < size * Format::BYTES; at += 2 * LANES * Format::BYTES) {
        const Vec low = Format::read(key + at), high = Format::read(key + at + LANES * Format::BYTES);
        even = mul_add(low, low, even), odd = mul_add(high, high, odd);
        prefetch(next + at);
    }
    const float scale = sqrtf(sum(even + odd)) * (1 / MAX_SHORT);
    return scale + scale * 0;
}

template <class Format>
INLINE Ints key_words(const Byte* key, Size i, Vec inverse) {
    const auto at = [=](Size column) { return rounded(Format::read(key + column * Format::BYTES), inverse); };
    return pair(at(2 * i), at(2 * i + LANES));
}

template <class Format>
INLINE float key_from(const Byte* key, Size size, Word* out) {
    const float scale = key_scale<Format>(key, key, size);
    const Vec inverse = splat(inverse_of(scale));
    for (Size i = 0; i < size / 2; i += LANES) store_ints(out + i, key_words<Format>(key, i, inverse));
    return scale;
}

float key_to_shorts(const void* from, bool halves, Size size, Word* out) {
    const Byte* const bytes = static_cast<const Byte*>(from);
    return halves ? key_from<Float16>(bytes, size, out) : key_from<Float32>(bytes, size, out);
}

// Finding a scale is one long chain of latencies, so it is done a key ahead of its use.
template <int ROWS = FEW_ROWS>
void few_scores(const Word* queries, const float* scales, Size lanes, const Byte* const* keys, const Byte* const* next,
                Size count, Size size, Size stride, float* out) {
    if constexpr (ROWS > 1)
        if (lanes <= ROWS / 2)
            return few_scores<ROWS / 2>(queries, scales, lanes, keys, next, count, size, stride, out);
    float coming = key_scale<Float16>(keys[0], next[0], size);
    for (Size n = 0; n < count; ++n) {
        const float scale = coming;
        const Vec inverse = splat(inverse_of(scale));
        if (n + 1 < count) coming = key_scale<Float16>(keys[n + 1], next[n + 1], size);
        Ints sums[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) sums[r] = splat_int(0);
        for (Size i = 0; i < size / 2; i += LANES) {
            const Ints words = key_words<Float16>(keys[n], i, inverse);
            UNROLL for (int r = 0; r < ROWS; ++r)
                sums[r] = dot_shorts(sums[r], words, load_ints(queries + least(r, lanes - 1) * (size / 2) + i));
        }
        UNROLL for (int r = 0; r < ROWS; ++r)
            if (r < lanes) out[n * stride + r] = float(sum(sums[r])) * (scale * scales[r]);
    }
}

void values_to_shorts(const Byte* const* values, const Byte* const* next, Size count, Size size, Size stride, Word* out,
                      float* scales) {
    const auto measure = [=](Size n) {
        Vec reach[2] = {splat(0), splat(0)}, poison[2] = {splat(0), splat(0)};
        for (Size i = 0; i < size; i += 2 * LANES) {
            prefetch(next[n] + 2 * i);
            UNROLL for (int k = 0; k < 2; ++k) {
                const Vec value = magnitude(load_halves(values[n] + 2 * (i + k * LANES)));
                reach[k] = larger(reach[k], value), poison[k] = poison[k] + value;
            }
        }
        scales[n] = largest(larger(reach[0], reach[1])) * (1 / MAX_VALUE) + sum(poison[0] + poison[1]) * 0;
    };
    measure(0), measure(1);
    for (Size n = 0; n < count; n += 2, out += stride) {
        const Vec low = splat(inverse_of(scales[n])), high = splat(inverse_of(scales[n + 1]));
        if (n + 2 < count) measure(n + 2), measure(n + 3);
        const Byte *const first = values[n], *const second = values[n + 1];
        for (Size i = 0; i < size; i += LANES) {
            const Ints even = rounded(load_halves(first + 2 * i), low);
            store_ints(out + i, pair(even, rounded(load_halves(second + 2 * i), high)));
        }
    }
}

void weights_to_shorts(const float* weights, const float* factors, Size count, Size lanes, Size stride, Word* out,
                       float* scales) {
    for (Size v = 0; v < lanes; v += LANES) {
        const auto at = [=](Size n) { return load(weights + n * stride + v) * splat(factors[n]); };
        Vec reach = splat(0), total = splat(0);
        for (Size n = 0; n < count; ++n) {
            const Vec size = magnitude(at(n));
            reach = larger(reach, size), total = total + size;
        }
        const Vec scale = larger(reach * splat(1 / MAX_SHORT), total * splat(1 / MAX_WEIGHTS));
        const Vec inverse = zero_if_less(splat(1) / scale, scale, splat(1e-36f));
        store(scales + v, scale);
        for (Size n = 0; n < count; n += 2)
            store_ints(out + n / 2 * stride + v, pair(rounded(at(n), inverse), rounded(at(n + 1), inverse)));
    }
}

void short_softmax(float* scores, Size count, Size lanes, Size stride, float* top, float* total, float* shrink) {
    for (Size v = 0; v < lanes; v += LANES) {
        Vec highest = load(top + v), mass = splat(0);
        for (Size n = 0; n < count; ++n) highest = larger(load(scores + n * stride + v), highest);
        for (Size n = 0; n < count; ++n) {
            const Vec weight = weight_of(load(scores + n * stride + v) - highest);
            store(scores + n * stride + v, weight);
            mass = mass + weight;
        }
        const Vec kept = weight_of(load(top + v) - highest);
        store(shrink + v, kept), store(top + v, highest), store(total + v, mul_add(load(total + v), kept, mass));
    }
}

template <int ROWS, int WIDTH>
INLINE void short_tile(const ShortMatmul& work, Size row, Size lane) {
    Ints sums[ROWS][WIDTH];
    UNROLL for (int i = 0; i < ROWS * WIDTH; ++i) sums[i / WIDTH][i % WIDTH] = splat_int(0);
    const Word *a = work.a + row * work.a_row, *b = work.b + lane;
    const Size a_row = work.a_row, a_step = work.a_step, stride = work.stride;
    for (Size k = work.depth; k > 0; --k, a += a_step, b += stride) {
        Ints right[WIDTH];
        UNROLL for (int v = 0; v < WIDTH; ++v) pin(right[v] = load_ints(b + v * LANES));
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const Ints left = splat_int(a[r * a_row]);
            UNROLL for (int v = 0; v < WIDTH; ++v) pin(sums[r][v] = dot_shorts(sums[r][v], left, right[v]));
        }
    }
    const float *const keep = work.keep, *const row_scales = work.row_scales + row, *const scales = work.lane_scales;
    float* const out = work.out + row * stride;
    UNROLL for (int i = 0; i < ROWS * WIDTH; ++i) {
        const Size r = i / WIDTH, v = lane + i % WIDTH * LANES;
        const Vec before = keep ? load(out + r * stride + v) * load(keep + v) : splat(0);
        const Vec scale = splat(row_scales[r]) * load(scales + v);
        store(out + r * stride + v, mul_add(to_float(sums[r][i % WIDTH]), scale, before));
    }
}

template <int ROWS, int WIDTH>
void short_rows(const ShortMatmul& work, Size row, Size lane) {
    for (; work.rows - row >= ROWS; row += ROWS) short_tile<ROWS, WIDTH>(work, row, lane);
    if constexpr (ROWS > 1) short_rows<ROWS == 6 ? 4 : ROWS / 2, WIDTH>(work, row, lane);
}

template <int WIDTH>
void short_lanes(const ShortMatmul& work, Size lane) {
    constexpr int ROWS = WIDTH == REGISTERS / 8 ? 6 : 8;
    for (; work.lanes - lane > (WIDTH - 1) * LANES; lane += WIDTH * LANES) short_rows<ROWS, WIDTH>(work, 0, lane);
    if constexpr (WIDTH > 1) short_lanes<WIDTH / 2>(work, lane);
}

void short_matmul(const ShortMatmul& work) { short_lanes<REGISTERS / 8>(work, 0); }

template <class Format>
void columns_to_shorts(const Byte* bricks, Size blocks, Size groups, Size first, Word* out, float* scales) {
    using S = Shape<Format>;
    constexpr int ALL = DEPTH / LANES, RUN_WORDS = Format::RUN / WORD;
    bricks += first / Format::VALUES * S::BRICK;
    const auto rows = [=](Size v) {
        return Lanes{bricks + least(v / VECTORS, groups - 1) * blocks * S::BRICK, v % VECTORS * LANES};
    };
    for (Size group = 0; group < groups; ++group) {
        constexpr Size SHARE = S::BRICK * BLOCK / Format::VALUES;
        const Byte* const next = rows(group * VECTORS).brick + S::BRICK + first % Format::VALUES / BLOCK * SHARE;
        prefetch(next, SHARE);
    }
    UNROLL for (int part = 0; part < BLOCK / Format::RUN; ++part, out += Format::RUN * DEPTH / 2) {
        const unsigned span = first % Format::VALUES / Format::SPAN + part / S::RUNS;
        Vec by[ALL], plus[ALL], reach = splat(0), poison = splat(0);
        for (Size v = 0; v < ALL; ++v) {
            by[v] = plus[v] = splat(0);
            if (v >= groups * VECTORS) continue;
            by[v] = run_scale<Format>(rows(v), span, part % S::RUNS);
            if constexpr (Format::OFFSETS) plus[v] = Format::offset(rows(v), span);
            const Vec size = mul_add(magnitude(by[v]), splat(Format::MAX_CODE), magnitude(plus[v]));
            reach = larger(reach, size), poison = poison + size;
        }
        const float scale = largest(reach) * (1 / (MAX_VALUE - 1)) + sum(poison) * 0;
        for (Size column = 0; column < Format::RUN; ++column) scales[part * Format::RUN + column] = scale;
        const Vec inverse = splat(inverse_of(scale));
        for (Size v = 0; v < ALL; ++v) {
            by[v] = by[v] * inverse;
            plus[v] = mul_add(by[v], splat(-Format::CENTRE - Format::ZERO), plus[v] * inverse) + splat(ROUNDER);
        }
        for (Size i = 0; i < ALL / 2; ++i) {
            const Size v = i / VECTORS * 2 * VECTORS + i % VECTORS, w = v + VECTORS;
            const Lanes low = rows(v), high = rows(w);
            // Bytes 1 and 2 are masked where they lie, and their factors make up for it.
            const Vec offsets[2] = {plus[v], plus[w]};
            Vec factors[2][3];
            UNROLL for (int k = 0; k < 6; ++k)
                factors[k / 3][k % 3] = by[k < 3 ? v : w] * splat(1.0f / (1 << k % 3 * 8));
            UNROLL for (int j = 0; j < RUN_WORDS; ++j) {
                const int word = part % S::RUNS * RUN_WORDS + j;
                const Ints codes[2] = {Format::codes(low, span, word), Format::codes(high, span, word)};
                UNROLL for (int byte = 0; byte < WORD; ++byte) {
                    const auto value = [&](int n) ALWAYS {
                        const Ints code = byte < 3 ? codes[n] & splat_int(255 << 8 * byte) : codes[n] >> 24;
                        return as_ints(mul_add(to_float(code), factors[n][byte % 3], offsets[n]));
                    };
                    store_ints(out + (j * WORD + byte) * DEPTH / 2 + i * LANES, pair(value(0), value(1)));
                }
            }
        }
    }
}
