// The mean embedding under a distribution.
#include <numeric>

#include "ops/ops.h"

namespace sfumato {
namespace {

constexpr Size COLUMNS = 256;  // whole blocks of any format, and few enough to keep the decoded tokens in L2
constexpr Size TOKENS = 8192;  // of a task. Each has sums of its own, which are added in order at the end

// Rows of probabilities, and the tokens [first, end) that a task takes from them.
struct Slice {
    const float* probabilities;
    Size stride;
    const std::vector<Size>& rows;
    Size first, end;

    const float* at(Size r, Size token) const { return probabilities + rows[r] * stride + token; }
};

// Both set `sums`, [rows][hidden].
void sum_in_floats(const Kernels& kernels, const Slice& slice, const Matrix& embedding, float* sums) {
    const Size count = slice.rows.size(), hidden = embedding.width;
    const Buffer<float> weights(count * DEPTH), decoded(DEPTH * COLUMNS);
    std::fill_n(sums, count * hidden, 0.0f);
    for (Size start = slice.first; start < slice.end; start += DEPTH) {
        const Size tokens = std::min(DEPTH, slice.end - start);
        Size chosen[DEPTH];
        const float* vectors[DEPTH];
        std::iota(chosen, chosen + tokens, start);
        for (Size r = 0; r < count; ++r) std::copy_n(slice.at(r, start), tokens, weights.data() + r * DEPTH);
        for (Size first = 0; first < hidden; first += COLUMNS) {
            const Size width = std::min(COLUMNS, hidden - first);
            embedding.read(kernels, chosen, tokens, first, width, decoded.data(), vectors);
            kernels.mix(weights.data(), count, vectors, tokens, width, sums + first, hidden);
        }
    }
}

void sum_in_shorts(const Kernels& kernels, const Slice& slice, const Matrix& embedding, float* sums) {
    const FormatKernels& format = kernels.formats[embedding.format];
    const Size lanes = slice.rows.size(), stride = pieces(lanes, GROUP) * GROUP;
    const Size hidden = embedding.width, blocks = hidden / format.values;
    const Buffer<float> weights(DEPTH * stride), totals(hidden * stride);
    const Buffer<Word> rounded(DEPTH / 2 * stride), columns(BLOCK * DEPTH / 2);
    std::vector<float> weight_scales(stride);
    const std::vector<float> ones(stride, 1);
    std::fill_n(totals.data(), hidden * stride, 0.0f);
    for (Size start = slice.first; start < slice.end; start += DEPTH) {
        const Size tokens = std::min(DEPTH, slice.end - start);
        // Tokens a group apart share a word.
        const auto place = [](Size n) { return n / (2 * GROUP) * (2 * GROUP) + n % GROUP * 2 + n / GROUP % 2; };
        float factors[DEPTH] = {}, column_scales[BLOCK];
        if (tokens < DEPTH || start == slice.first) std::fill_n(weights.data(), DEPTH * stride, 0.0f);
        for (Size r = 0; r < lanes; ++r)
            for (Size n = 0; n < tokens; n += GROUP) prefetch(slice.at(r, start + n));
        for (Size n = 0; n < tokens; ++n) factors[place(n)] = embedding.factors ? embedding.factors[start + n] : 1;
        for (Size r = 0; r < lanes; ++r)
            for (Size n = 0; n < tokens; ++n) weights.data()[place(n) * stride + r] = *slice.at(r, start + n);
        kernels.shorts.weights(weights.data(), factors, DEPTH, lanes, stride, rounded.data(), weight_scales.data());

        const Byte* const bricks = embedding.data + start * blocks * format.bytes;
        for (Size first = 0; first < hidden; first += BLOCK) {
            format.columns_to_shorts(bricks, blocks, pieces(tokens, GROUP), first, columns.data(), column_scales);
            kernels.shorts.matmul({columns.data(), rounded.data(), DEPTH / 2, 1, BLOCK, DEPTH / 2, lanes, stride,
                                   column_scales, weight_scales.data(), ones.data(), totals.data() + first * stride});
        }
    }
    for (Size r = 0; r < lanes; ++r)
        for (Size i = 0; i < hidden; ++i) sums[r * hidden + i] = totals.data()[i * stride + r];
}

}  // namespace

void expect_dense(const Machine& machine, const float* probabilities, Size stride, const std::vector<Size>& rows,
                  const Matrix& embedding, float* out) {
    if (rows.empty()) return;
    const Size count = rows.size(), vocab = embedding.rows, hidden = embedding.width, tasks = pieces(vocab, TOKENS);
    const auto sum = machine.kernels.shorts.quick && embedding.packed() ? sum_in_shorts : sum_in_floats;
    const Buffer<float> all_sums(tasks * count * hidden);
    machine.run(tasks, count * vocab * hidden, [&](Size task) {
        const Slice slice{probabilities, stride, rows, task * TOKENS, std::min(vocab, (task + 1) * TOKENS)};
        sum(machine.kernels, slice, embedding, all_sums.data() + task * count * hidden);
    });
    machine.for_rows(count, tasks * hidden, [&](Size r) {
        for (Size task = 0; task < tasks; ++task)
            machine.kernels.add(all_sums.data() + (task * count + r) * hidden, 1, hidden, out + rows[r] * hidden);
    });
}

// A task takes a strip of columns through all the shares.
void expect_sparse(const Machine& machine, std::vector<Share> shares, const Matrix& embedding, float* out) {
    // In the order of the tokens, each is decoded once for all rows, and each group of rows is fetched once.
    std::sort(shares.begin(), shares.end(), [](const Share& a, const Share& b) { return a.token < b.token; });
    std::vector<Size> tokens;
    for (const Share& share : shares)
        if (tokens.empty() || tokens.back() != share.token) tokens.push_back(share.token);

    const Size hidden = embedding.width;
    const Size step = machine.share(hidden, 1, std::max(BLOCK, embedding.sizes().values), COLUMNS);
    machine.run(pieces(hidden, step), 4 * shares.size() * hidden, [&](Size task) {
        const Size first = task * step, width = std::min(step, hidden - first);
        const Buffer<float> decoded(GROUP * width);
        auto share = shares.begin();
        for (Size start = 0; start < Size(tokens.size()); start += GROUP) {
            const Size count = std::min<Size>(GROUP, tokens.size() - start);
            const float* vectors[GROUP];
            embedding.read(machine.kernels, &tokens[start], count, first, width, decoded.data(), vectors);
            for (Size i = 0; i < count; ++i)
                for (; share != shares.end() && share->token == tokens[start + i]; ++share)
                    machine.kernels.add(vectors[i], share->probability, width, out + share->row * hidden + first);
        }
    });
}

}  // namespace sfumato
