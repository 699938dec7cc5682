// Attention straight from the cache's pages, with a running softmax: memory does not grow with context. The matmuls
// are in float32, or in int16 where the cache is float16 and that is quicker.
#include <cfloat>
#include <cmath>

#include "ops/ops.h"

namespace sfumato {
namespace {

constexpr Size QUERIES = 128;  // most that a task takes
constexpr Size AHEAD = 4;

struct Query {
    Size offset;       // among the queries, and in the output
    Size first, last;  // sees the positions [first, last)
    float top = -INFINITY, total = 0;
};

// Turns one query's scores for the positions [start, start + count) into weights, rescaling what it has so far.
void weigh(const Kernels& kernels, Query& query, Size start, Size count, float* scores, float* mixed, Size size) {
    const Size from = std::clamp<Size>(query.first - start, 0, count), to = std::clamp(query.last - start, from, count);
    std::fill(scores, scores + from, 0.0f);
    std::fill(scores + to, scores + count, 0.0f);
    if (from == to) return;
    const float top = kernels.highest(scores + from, to - from);
    if (!(top <= query.top)) {  // higher, or NaN
        if (query.total != 0) {
            const float shrink = std::exp(query.top - top);
            for (Size i = 0; i < size; ++i) mixed[i] *= shrink;
            query.total *= shrink;
        }
        query.top = top;
    }
    query.total += kernels.exponentiate(scores + from, query.top, to - from).total;
}

// Where one head's keys and values lie, for the positions [start, start + count). Blocks end at multiples of DEPTH, so
// that a query's sums are cut alike whichever others share its tile.
struct Block {
    Size start, count;
    const Byte *keys[DEPTH], *values[DEPTH];

    void find(const Pages& pages, Size request, Size head, Size first, Size end) {
        start = first, count = std::min(DEPTH - first % DEPTH, end - first);
        for (Size n = 0; n < count;) {  // a page at a time, since finding one takes a division
            const Size last = std::min(count, n + pages.page_size - (start + n) % pages.page_size);
            for (Size at = pages.offset(request, start + n, head); n < last; ++n, at += pages.token_bytes())
                keys[n] = pages.keys + at, values[n] = pages.values + at;
        }
    }
};

// As float32, which for a float16 cache takes a copy in `scratch`.
void fetch(const Kernels& kernels, const Pages& pages, const Byte* const* stored, Size count, float* scratch,
           const float** out) {
    const Size size = pages.head_size;
    for (Size n = 0; n < count; ++n) {
        out[n] = pages.halves ? scratch + n * size : reinterpret_cast<const float*>(stored[n]);
        if (!pages.halves) continue;
        if (n + AHEAD < count) prefetch(stored[n + AHEAD], 2 * size);
        kernels.formats[F16].widen(stored[n], size, scratch + n * size);
    }
}

// Queries of one request that share a key head, in the order of their positions.
void attend_in_floats(const Kernels& kernels, const float* queries, std::vector<Query>& tile, const Pages& pages,
                 Size request, Size head, float* out) {
    const Size rows = tile.size(), size = pages.head_size, end = tile.back().last;
    const bool few = rows <= FEW_ROWS;  // as in decoding, which goes at the pace of memory
    const FormatKernels& format = kernels.formats[pages.halves ? F16 : F32];
    const Buffer<float> own(rows * size), mixed(rows * size), scores(rows * DEPTH);
    const Buffer<float> widened(pages.halves && !few ? DEPTH * size : 0);
    const float *left[QUERIES], *cached[DEPTH];
    for (Size r = 0; r < rows; ++r) {
        left[r] = own.data() + r * size;
        std::copy_n(queries + tile[r].offset, size, own.data() + r * size);
    }
    std::fill_n(mixed.data(), rows * size, 0.0f);
    Block blocks[2], *block = &blocks[0], *next = &blocks[1];
    block->find(pages, request, head, tile.front().first, end);
    for (; block->count > 0; std::swap(block, next)) {
        const Size count = block->count;
        next->find(pages, request, head, block->start + count, end);
        std::fill_n(scores.data(), rows * DEPTH, 0.0f);
        if (few) {
            format.few_dots(left, rows, block->keys, block->values, count, size, scores.data());
        } else {
            fetch(kernels, pages, block->keys, count, widened.data(), cached);
            kernels.dots(left, rows, cached, count, size, scores.data(), DEPTH);
        }
        for (Size r = 0; r < rows; ++r)
            weigh(kernels, tile[r], block->start, count, scores.data() + r * DEPTH, mixed.data() + r * size, size);
        if (few) {
            std::fill(next->keys + next->count, next->keys + DEPTH, block->keys[0]);  // something to prefetch
            format.few_mix(scores.data(), rows, block->values, next->keys, count, size, mixed.data());
        } else {
            fetch(kernels, pages, block->values, count, widened.data(), cached);
            kernels.mix(scores.data(), rows, cached, count, size, mixed.data(), size);
        }
    }
    for (Size r = 0; r < rows; ++r) {
        const float *from = mixed.data() + r * size, inverse = 1 / tile[r].total;
        std::transform(from, from + size, out + tile[r].offset, [=](float value) { return value * inverse; });
    }
}

// The same, with a query in each lane, so that the softmax sums nothing across lanes and no key has to be transposed.
// Few queries would leave the lanes empty, so their matmuls run along the columns instead, to the same exact sums.
void attend_in_shorts(const Kernels& kernels, const float* queries, std::vector<Query>& tile, const Pages& pages,
                      Size request, Size head, float* out) {
    const ShortKernels& shorts = kernels.shorts;
    const Size lanes = tile.size(), size = pages.head_size, end = tile.back().last;
    const bool few = lanes <= FEW_ROWS;
    // Rows a power of two apart would share a few sets of the cache.
    const Size stride = (pieces(lanes, GROUP) | 1) * GROUP, key_words = size / 2 + GROUP, value_words = size + GROUP;
    const Size lane_step = few ? value_words : 1, column_step = few ? 1 : stride;  // in `mixed`
    const Buffer<Word> cached(DEPTH * key_words), weights(DEPTH / 2 * stride), rounded(size / 2 * stride);
    const Buffer<float> scores(DEPTH * stride), mixed(size * stride);
    std::vector<float> query_scales(stride), weight_scales(stride);
    std::vector<float> top(stride, -FLT_MAX), total(stride), shrink(stride);
    const std::vector<float> ones(size, 1);
    std::fill_n(rounded.data(), size / 2 * stride, 0);
    std::fill_n(scores.data(), DEPTH * stride, 0.0f);
    std::fill_n(mixed.data(), size * stride, 0.0f);
    for (Size lane = 0; lane < lanes; ++lane) {
        Word* const words = few ? rounded.data() + lane * size / 2 : cached.data();
        query_scales[lane] = shorts.key(queries + tile[lane].offset, false, size, words);
        for (Size i = 0; i < size / 2 && !few; ++i) rounded.data()[i * stride + lane] = words[i];
    }

    Block blocks[2], *block = &blocks[0], *next = &blocks[1];
    block->find(pages, request, head, tile.front().first, end);
    for (; block->count > 0; std::swap(block, next)) {
        const Size count = block->count, even = count + count % 2;
        next->find(pages, request, head, block->start + count, end);
        std::fill(next->keys + next->count, next->keys + DEPTH, block->keys[0]);  // something to prefetch
        float scales[DEPTH];
        if (few) {
            shorts.few_scores(rounded.data(), query_scales.data(), lanes, block->keys, block->values, count, size,
                              stride, scores.data());
        } else {
            for (Size n = 0; n < count; ++n) {
                prefetch(block->values[n], 2 * size);
                scales[n] = shorts.key(block->keys[n], true, size, cached.data() + n * key_words);
            }
            shorts.matmul({cached.data(), rounded.data(), key_words, 1, count, size / 2, lanes, stride, scales,
                           query_scales.data(), nullptr, scores.data()});
        }
        for (Size lane = 0; lane < lanes; ++lane) {
            const Size from = std::clamp<Size>(tile[lane].first - block->start, 0, count);
            for (Size n = 0; n < from; ++n) scores.data()[n * stride + lane] = -INFINITY;
            for (Size n = std::clamp(tile[lane].last - block->start, from, count); n < even; ++n)
                scores.data()[n * stride + lane] = -INFINITY;
        }
        shorts.softmax(scores.data(), even, lanes, stride, top.data(), total.data(), shrink.data());

        block->values[even - 1] = block->values[count - 1];
        shorts.values(block->values, next->keys, even, size, value_words, cached.data(), scales);
        shorts.weights(scores.data(), scales, even, lanes, stride, weights.data(), weight_scales.data());
        if (few) {
            for (Size lane = 0; lane < lanes; ++lane)
                for (Size i = 0; i < size; ++i) mixed.data()[lane * value_words + i] *= shrink[lane];
            shorts.matmul({weights.data(), cached.data(), 1, stride, lanes, even / 2, size, value_words,
                           weight_scales.data(), ones.data(), ones.data(), mixed.data()});
        } else {
            shorts.matmul({cached.data(), weights.data(), 1, value_words, size, even / 2, lanes, stride, ones.data(),
                           weight_scales.data(), shrink.data(), mixed.data()});
        }
    }
    for (Size lane = 0; lane < lanes; ++lane) {
        const float *const from = mixed.data() + lane * lane_step, inverse = 1 / total[lane];
        for (Size i = 0; i < size; ++i) out[tile[lane].offset + i] = from[i * column_step] * inverse;
    }
}

}  // namespace

void store(const Machine& machine, const float* projected, Size tokens, const Heads& heads, const Pages& pages,
           float* queries) {
    const Size size = pages.head_size, half = size / 2;
    machine.for_rows(pages.requests * tokens, 16 * heads.projected * size, [&](Size row) {
        const Size request = row / tokens, position = pages.lengths[request] + row % tokens;
        const auto read = [&](Size head, bool normed, const float* gain, float* out) {
            std::copy_n(projected + (row * heads.projected + head) * size, size, out);
            if (heads.bias) machine.kernels.add(heads.bias + head * size, 1, size, out);
            if (normed) machine.kernels.norm(out, gain, heads.eps, size, out);
        };
        const auto read_and_rotate = [&](Size head, const float* gain, float scale, float* out) {
            read(head, gain, gain, out);
            machine.kernels.rope(out, heads.cos + row * half, heads.sin + row * half, scale, half);
        };
        for (Size head = 0; head < heads.count; ++head)
            read_and_rotate(head, heads.query_gain, heads.scale, queries + (row * heads.count + head) * size);
        if (heads.projected == heads.count) return;
        const Buffer<float> vector(size);
        for (Size head = 0; head < pages.kv_heads; ++head) {
            const auto keep = [&](Byte* store) {
                Byte* const to = store + pages.offset(request, position, head);
                if (pages.halves) return machine.kernels.narrow(vector.data(), size, to);
                std::copy_n(vector.data(), size, reinterpret_cast<float*>(to));
            };
            read_and_rotate(heads.count + head, heads.key_gain, 1, vector.data());
            keep(pages.keys);
            read(heads.projected - pages.kv_heads + head, heads.value_norm, nullptr, vector.data());
            keep(pages.values);
        }
    });
}

void attend(const Machine& machine, const float* queries, Size tokens, Size heads, const Pages& pages, Size block,
            float* out) {
    const bool causal = block > 0;
    const Size sharing = heads / pages.kv_heads, each = tokens * sharing, tiles = pieces(each, QUERIES);
    const Size longest = *std::max_element(pages.lengths, pages.lengths + pages.requests) + tokens;
    const Size work = 2 * pages.requests * std::max(each, FEW_ROWS) * pages.kv_heads * pages.head_size * longest;
    // A causal query gets the same result alone as in a prefill, so both take one road. Alone, rounding a small head
    // costs more than it saves.
    const bool in_shorts = machine.kernels.shorts.quick && pages.halves && pages.head_size % BLOCK == 0 &&
                           (!causal || pages.head_size >= 256);
    const auto attend_tile = in_shorts ? attend_in_shorts : attend_in_floats;
    machine.run(pages.requests * pages.kv_heads * tiles, work, [&](Size task) {
        const Size request = task / tiles / pages.kv_heads, head = task / tiles % pages.kv_heads;
        const Size length = pages.lengths[request], first = task % tiles * QUERIES;
        std::vector<Query> tile;
        for (Size i = first; i < std::min(each, first + QUERIES); ++i) {
            const Size token = i / sharing;
            const Size index = (request * tokens + token) * heads + head * sharing + i % sharing;
            const Size at = length + token, end = length + tokens;
            tile.push_back({index * pages.head_size, pages.horizon(causal ? at : length),
                            causal ? std::min(end, at - at % block + block) : end});
        }
        attend_tile(machine.kernels, queries, tile, pages, request, head, out);
    });
}

}  // namespace sfumato
