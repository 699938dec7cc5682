// Float32 matmuls. Operands are lists of pointers, so routed rows and cache pages are read where they lie.

// Columns [first, end) of ROWS rows times COUNT rows of a plain format, of which `kept` are wanted. Three rows by four
// fill sixteen registers. Each result is summed in one order whatever ROWS, COUNT and `kept` are.
template <int ROWS, class Format, bool STREAMED, int COUNT>
INLINE void dots_tile(const float* const* a, const Byte* const (&b)[COUNT], Size first, Size end, float* out,
                      Size out_stride, Size kept) {
    Vec sums[ROWS][COUNT];
    UNROLL for (int i = 0; i < ROWS * COUNT; ++i) sums[i / COUNT][i % COUNT] = splat(0);
    const auto add = [&](auto left_at, auto right_at) ALWAYS {
        Vec left[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) left[r] = left_at(a[r]);
        UNROLL for (int n = 0; n < COUNT; ++n) {
            const Vec right = held(right_at(b[n]));
            UNROLL for (int r = 0; r < ROWS; ++r) sums[r][n] = mul_add(left[r], right, sums[r][n]);
        }
    };
    Size k = first;
    for (; k + LANES <= end; k += LANES) {
        // The next rows follow these in memory. They are fetched in the order that they lie in.
        UNROLL for (int line = 0; line < COUNT * LANES * Format::BYTES * STREAMED; line += 64)
            prefetch(b[COUNT - 1] + (b[1] - b[0]) + COUNT * k * Format::BYTES + line);
        add([=](const float* row) { return load(row + k); },
            [=](const Byte* row) { return Format::read(row + k * Format::BYTES); });
    }
    if (k < end) {
        Vec rest[COUNT];
        for (int n = 0; n < COUNT; ++n) rest[n] = read_some<Format>(b[n] + k * Format::BYTES, end - k);
        int n = 0;
        add([=](const float* row) { return load_some(row + k, end - k); }, [&](const Byte*) { return rest[n++]; });
    }
    UNROLL for (int i = 0; i < ROWS * COUNT; i += 4) {
        const int r = i / COUNT, n = i % COUNT;
        float spare[4] = {}, *row = out + r * out_stride + n;
        add_sums(sums[r][n], sums[r][n + 1], sums[r][n + 2], sums[r][n + 3], kept >= n + 4 ? row : spare);
        for (Size m = 0; kept < n + 4 && m < kept - n; ++m) row[m] += spare[m];
    }
}

template <class Format, bool STREAMED, int COUNT>
INLINE void dots_rows(const float* const* a, Size rows, const Byte* const (&b)[COUNT], Size first, Size end, float* out,
                      Size out_stride, Size kept) {
    for (; rows >= 3; rows -= 3, a += 3, out += 3 * out_stride)
        dots_tile<3, Format, STREAMED>(a, b, first, end, out, out_stride, kept);
    if (rows == 2) dots_tile<2, Format, STREAMED>(a, b, first, end, out, out_stride, kept);
    if (rows == 1) dots_tile<1, Format, STREAMED>(a, b, first, end, out, out_stride, kept);
}

void dots(const float* const* a, Size rows, const float* const* b, Size count, Size width, float* out,
          Size out_stride) {
    constexpr int COUNT = REGISTERS / 4;
    for (Size n = 0; n < count; n += COUNT) {
        const Byte* some[COUNT];
        UNROLL for (int i = 0; i < COUNT; ++i) some[i] = reinterpret_cast<const Byte*>(b[least(n + i, count - 1)]);
        dots_rows<Float32, false>(a, rows, some, 0, width, out + n, out_stride, least(COUNT, count - n));
    }
}

template <class Format>
void matvec(const float* const* a, Size rows, const Byte* b, Size count, Size width, Size stretch, float* out,
            Size out_stride) {
    for (Size n = 0; n < count; n += 4) {
        const auto row = [&](Size i) { return b + least(n + i, count - 1) * width * Format::BYTES; };
        for (Size first = 0; first < width; first += stretch)
            dots_rows<Format, true>(a, rows, {row(0), row(1), row(2), row(3)}, first, least(first + stretch, width),
                                    out + n, out_stride, least(4, count - n));
    }
}

template <class Format>
void few_dots(const float* const* a, Size rows, const Byte* const* b, const Byte* const* next, Size count, Size width,
              float* out) {
    for (Size n = 0; n < count; n += 4) {
        for (Size i = n; i < least(n + 4, count); ++i) prefetch(next[i], width * Format::BYTES);
        const auto row = [&](Size i) { return b[least(n + i, count - 1)]; };
        dots_rows<Format, false>(a, rows, {row(0), row(1), row(2), row(3)}, 0, width, out + n, DEPTH,
                                 least(4, count - n));
    }
}

// COLUMNS vectors from column k on. The last of them holds `last` values.
template <int ROWS, int COLUMNS, class Format>
INLINE void few_mix_tile(const float* weights, const Byte* const* b, const Byte* const* next, Size count, Size width,
                         Size k, Size last, float* out) {
    Vec sums[ROWS][COLUMNS];
    UNROLL for (int i = 0; i < ROWS * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] = splat(0);
    for (Size n = 0; n < count; ++n) {
        UNROLL for (int at = 0; at < COLUMNS * LANES * Format::BYTES; at += 64)
            prefetch(next[n] + k * Format::BYTES + at);
        Vec weight[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) weight[r] = splat(weights[r * DEPTH + n]);
        UNROLL for (int c = 0; c < COLUMNS; ++c) {
            const Byte* const from = b[n] + (k + c * LANES) * Format::BYTES;
            const Vec value = last == LANES ? Format::read(from) : read_some<Format>(from, last);
            UNROLL for (int r = 0; r < ROWS; ++r) sums[r][c] = mul_add(weight[r], value, sums[r][c]);
        }
    }
    UNROLL for (int i = 0; i < ROWS * COLUMNS; ++i) {
        float* const to = out + i / COLUMNS * width + k + i % COLUMNS * LANES;
        store_some(to, last, load_some(to, last) + sums[i / COLUMNS][i % COLUMNS]);
    }
}

template <class Format, int ROWS = 3>
void few_mix(const float* weights, Size rows, const Byte* const* b, const Byte* const* next, Size count, Size width,
             float* out) {
    for (; rows >= ROWS; rows -= ROWS, weights += ROWS * DEPTH, out += ROWS * width) {
        Size k = 0;
        for (; k + 4 * LANES <= width; k += 4 * LANES)
            few_mix_tile<ROWS, 4, Format>(weights, b, next, count, width, k, LANES, out);
        for (; k < width; k += LANES)
            few_mix_tile<ROWS, 1, Format>(weights, b, next, count, width, k, least(LANES, width - k), out);
    }
    if constexpr (ROWS > 1) few_mix<Format, ROWS - 1>(weights, rows, b, next, count, width, out);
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
