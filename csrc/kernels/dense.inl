// Float32 products. Operands are lists of pointers, so routed rows and cache pages are read where they lie.

// Twelve sums and four operands fill sixteen registers.
template <int ROWS>
inline void dots_tile(const float* const* a, const float* const (&b)[4], Size width, float* out, Size out_stride,
                      Size kept) {
    Vec sums[ROWS][4];
    UNROLL for (int i = 0; i < ROWS * 4; ++i) sums[i / 4][i % 4] = splat(0);
    Size k = 0;
    for (; k + LANES <= width; k += LANES) {
        Vec left[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) left[r] = load(a[r] + k);
        UNROLL for (int n = 0; n < 4; ++n) {
            const Vec right = load(b[n] + k);
            UNROLL for (int r = 0; r < ROWS; ++r) sums[r][n] = mul_add(left[r], right, sums[r][n]);
        }
    }
    float spare[ROWS][4] = {};
    UNROLL for (int r = 0; r < ROWS; ++r)
        add_sums(sums[r][0], sums[r][1], sums[r][2], sums[r][3], kept == 4 ? out + r * out_stride : spare[r]);
    if (kept == 4 && k == width) return;
    for (int r = 0; r < ROWS; ++r)
        for (Size n = 0; n < kept; ++n) {
            float& result = out[r * out_stride + n];
            result += spare[r][n];
            for (Size i = k; i < width; ++i) result += a[r][i] * b[n][i];
        }
}

void dots(const float* const* a, Size rows, const float* const* b, Size count, Size width, float* out,
          Size out_stride) {
    for (Size n = 0; n < count; n += 4) {
        const Size kept = least(4, count - n);
        const float* const four[4] = {b[n], b[n + least(1, kept - 1)], b[n + least(2, kept - 1)], b[n + kept - 1]};
        Size r = 0;
        for (; r + 3 <= rows; r += 3) dots_tile<3>(a + r, four, width, out + r * out_stride + n, out_stride, kept);
        if (rows - r == 2) dots_tile<2>(a + r, four, width, out + r * out_stride + n, out_stride, kept);
        if (rows - r == 1) dots_tile<1>(a + r, four, width, out + r * out_stride + n, out_stride, kept);
    }
}

template <int ROWS>
inline void mix_tile(const float* weights, const Vec (*strip)[2], Size count, float* out, Size out_stride, Size kept) {
    Vec sums[ROWS][2];
    UNROLL for (int r = 0; r < ROWS; ++r) sums[r][0] = sums[r][1] = splat(0);
    for (Size n = 0; n < count; ++n) {
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const Vec weight = splat(weights[r * DEPTH + n]);
            sums[r][0] = mul_add(weight, strip[n][0], sums[r][0]);
            sums[r][1] = mul_add(weight, strip[n][1], sums[r][1]);
        }
    }
    UNROLL for (int r = 0; r < ROWS; ++r) {
        float* row = out + r * out_stride;
        store_some(row, kept, load_some(row, kept) + sums[r][0]);
        if (kept > LANES) store_some(row + LANES, kept - LANES, load_some(row + LANES, kept - LANES) + sums[r][1]);
    }
}

void mix(const float* weights, Size rows, const float* const* b, Size count, Size width, float* out, Size out_stride) {
    for (Size k = 0; k < width; k += 2 * LANES) {
        const Size kept = width - k;
        Vec strip[DEPTH][2];  // a copy, because cached values lie a power of two apart and would share one cache set
        for (Size n = 0; n < count; ++n) {
            strip[n][0] = load_some(b[n] + k, kept);
            strip[n][1] = kept > LANES ? load_some(b[n] + k + LANES, kept - LANES) : splat(0);
        }
        Size r = 0;
        for (; r + 6 <= rows; r += 6)
            mix_tile<6>(weights + r * DEPTH, strip, count, out + r * out_stride + k, out_stride, kept);
        for (; r + 4 <= rows; r += 4)
            mix_tile<4>(weights + r * DEPTH, strip, count, out + r * out_stride + k, out_stride, kept);
        for (; r < rows; ++r)
            mix_tile<1>(weights + r * DEPTH, strip, count, out + r * out_stride + k, out_stride, kept);
    }
}
