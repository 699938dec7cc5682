// How a matmul walks through the weights: a strip of one or two groups at a time, brick by brick.

// A brick of each of some groups that lie `apart` bytes apart, as a row of vectors.
struct Bricks {
    const Byte* first;
    Size apart;

    INLINE Lanes operator[](int v) const { return {first + v / VECTORS * apart, v % VECTORS * LANES}; }
};

// Prefetches the weights that will be wanted soon. After a group's last come those of the group that takes its place.
struct Ahead {
    static constexpr Size DISTANCE = 4096;
    const Byte* next;
    Size group_bytes;

    INLINE Ahead(const Byte* strip, Size at, Size bytes, int groups)
        : next(strip + at + DISTANCE + (at + DISTANCE < bytes ? 0 : (groups - 1) * bytes)), group_bytes(bytes) {}

    // Part `part` of PARTS, of the `turn`th BYTES of each group. A superblock is not read in order, so the processor
    // does not make up for prefetches that it drops, and those to L1 are dropped sooner.
    template <int GROUPS, int BYTES, int PARTS = 1>
    INLINE void fetch(Size turn, int part) const {
        UNROLL for (int line = part * 64; line < BYTES; line += PARTS * 64)
            UNROLL for (int group = 0; group < GROUPS; ++group)
                if (const Byte* const at = next + group * group_bytes + turn * BYTES + line; PARTS > 1) {
                    prefetch_to_l2(at);
                } else {
                    prefetch(at);
                }
    }
};
