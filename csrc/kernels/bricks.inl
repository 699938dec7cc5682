// Into bricks at load, and out of them again as floats: for the embedding, whose rows are read one by one.

template <class Format>
void interleave(const Byte* rows, Size lanes, Size blocks, Byte* brick) {
    if (lanes < GROUP) memset(brick, 0, blocks * GROUP * Format::BYTES);
    for (Size b = 0; b < blocks; ++b, brick += GROUP * Format::BYTES)
        for (Size lane = 0; lane < lanes; ++lane) {
            const Byte* block = rows + (lane * blocks + b) * Format::BYTES;
            for (int at = Format::PAIRS_AT; at < Format::PAIRS_AT + 2 * Format::PAIRS; at += 2)
                memcpy(brick + at * GROUP + lane * 2, block + at, 2);
            UNROLL for (int i = 0; i < Format::BYTES - 2 * Format::PAIRS; i += WORD) {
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
        alignas(64) Byte words[VALUES / WORD][GROUP * WORD];
        alignas(64) float scales[VALUES / RUN][GROUP], offsets[VALUES / RUN][GROUP];
        for (unsigned span = 0; span < VALUES / Format::SPAN; ++span)
            for (Size first = 0; first < GROUP; first += LANES) {
                const Lanes lanes{brick, first};
                UNROLL for (int j = 0; j < WORDS; ++j)
                    store_ints(words[span * WORDS + j] + first * WORD, Format::codes(lanes, span, j));
                UNROLL for (int run = 0; run < RUNS; ++run) {
                    Vec scale = Format::scale(lanes, span), offset = splat(0);
                    if constexpr (RUNS > 1) scale = scale * to_float(Format::multiple(lanes, span, run));
                    if constexpr (Format::OFFSETS) offset = Format::offset(lanes, span);
                    store(scales[span * RUNS + run] + first, scale), store(offsets[span * RUNS + run] + first, offset);
                }
            }
        for (Size r = 0; r < count; ++r) {
            const Size lane = rows[r] % GROUP;
            alignas(64) Byte codes[VALUES];
            for (int j = 0; j < VALUES / WORD; ++j) memcpy(codes + j * WORD, words[j] + lane * WORD, WORD);
            for (int i = 0; i < VALUES; i += LANES) {
                const Vec centred = to_float(load_bytes(codes + i)) - splat(Format::CENTRE + Format::ZERO);
                const Vec value = mul_add(centred, splat(scales[i / RUN][lane]), splat(offsets[i / RUN][lane]));
                store(out + (r * blocks + b) * VALUES + i, value);
            }
        }
    }
}
