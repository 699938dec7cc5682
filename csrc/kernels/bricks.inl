// Into bricks at load, and out of them again as floats: for the embedding, whose rows are read one by one.

template <class Format>
void interleave(const Byte* rows, Size lanes, Size blocks, Byte* brick) {
    if (lanes < GROUP) memset(brick, 0, blocks * GROUP * Format::BYTES);
    for (Size b = 0; b < blocks; ++b, brick += GROUP * Format::BYTES)
        for (Size lane = 0; lane < lanes; ++lane) {
            const Byte* block = rows + (lane * blocks + b) * Format::BYTES;
            for (int at = Format::PAIRS_AT; at < Format::PAIRS_AT + 2 * Format::PAIRS; at += 2)
                memcpy(brick + at * GROUP + lane * 2, block + at, 2);
            if constexpr (Format::BYTES % 2) brick[lane] = block[0];
            UNROLL for (int i = Format::BYTES % 2; i < Format::BYTES - 2 * Format::PAIRS; i += WORD) {
                const int at = i < Format::PAIRS_AT ? i : i + 2 * Format::PAIRS;
                const std::uint32_t word = Format::stored(at, read_word(block + at));
                memcpy(brick + at * GROUP + lane * WORD, &word, WORD);
            }
        }
}

template <class Format>
void decode(const Byte* brick, Size blocks, const Size* rows, Size count, float* out) {
    constexpr int VALUES = Format::VALUES, RUN = Format::RUN, WORDS = Format::SPAN / WORD, RUNS = Format::SPAN / RUN;
    for (Size b = 0; b < blocks; ++b, brick += GROUP * Format::BYTES) {
        for (int line = 0; line < Shape<Format>::BRICK; line += 64) prefetch(brick + Shape<Format>::BRICK + line);
        alignas(64) Byte words[VALUES / WORD][GROUP * WORD];
        alignas(64) float scales[VALUES / RUN][GROUP], offsets[VALUES / RUN][GROUP];
        for (unsigned span = 0; span < VALUES / Format::SPAN; ++span)
            for (Size first = 0; first < GROUP; first += LANES) {
                const Lanes lanes{brick, first};
                UNROLL for (int j = 0; j < WORDS; ++j)
                    store_ints(words[span * WORDS + j] + first * WORD, Format::codes(lanes, span, j));
                UNROLL for (int run = 0; run < RUNS; ++run) {
                    Vec scale = run_scale<Format>(lanes, span, run), offset = splat(0);
                    if constexpr (Format::OFFSETS) offset = Format::offset(lanes, span);
                    store(scales[span * RUNS + run] + first, scale), store(offsets[span * RUNS + run] + first, offset);
                }
            }
        // All rows' codes are gathered before any is read, or each wide load would wait for several narrow stores.
        alignas(64) Byte codes[GROUP][VALUES];
        for (Size r = 0; r < count; ++r) {
            const Byte* const own = words[0] + rows[r] % GROUP * WORD;
            UNROLL for (int j = 0; j < VALUES / WORD; ++j) memcpy(codes[r] + j * WORD, own + j * GROUP * WORD, WORD);
        }
        for (Size r = 0; r < count; ++r)
            for (int run = 0; run < VALUES / RUN; ++run) {
                const Vec scale = splat(scales[run][rows[r] % GROUP]), offset = splat(offsets[run][rows[r] % GROUP]);
                UNROLL for (int i = 0; i < RUN; i += LANES) {
                    const Vec code = to_float(load_bytes(codes[r] + run * RUN + i));
                    const Vec value = mul_add(code - splat(Format::CENTRE + Format::ZERO), scale, offset);
                    store(out + (r * blocks + b) * VALUES + run * RUN + i, value);
                }
            }
    }
}
