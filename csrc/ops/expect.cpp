// The mean embedding under a distribution, in float32. A task takes a strip of columns through the whole vocabulary.
#include <numeric>

#include "ops/ops.h"

namespace sfumato {

// Columns in a strip: whole blocks, and few enough to keep its decoded tokens and its sums in L2.
static Size strip_of(const Machine& machine, const Matrix& embedding) {
    return machine.share(embedding.width, 1, std::max(BLOCK, embedding.sizes().values), 256);
}

void expect_dense(const Machine& machine, const float* probabilities, Size stride, const std::vector<Size>& rows,
                  const Matrix& embedding, float* out) {
    if (rows.empty()) return;
    const Size count = rows.size(), vocab = embedding.rows, hidden = embedding.width;
    const Size step = strip_of(machine, embedding);
    machine.run(pieces(hidden, step), count * vocab * hidden, [&](Size task) {
        const Size first = task * step, width = std::min(step, hidden - first);
        const Buffer<float> weights(count * DEPTH), decoded(DEPTH * width), sums(count * width);
        std::fill_n(sums.data(), count * width, 0.0f);
        for (Size start = 0; start < vocab; start += DEPTH) {
            const Size tokens = std::min(DEPTH, vocab - start);
            Size chosen[DEPTH];
            const float* vectors[DEPTH];
            std::iota(chosen, chosen + tokens, start);
            embedding.read(machine.kernels, chosen, tokens, first, width, decoded.data(), vectors);
            for (Size r = 0; r < count; ++r)
                std::copy_n(probabilities + rows[r] * stride + start, tokens, weights.data() + r * DEPTH);
            machine.kernels.mix(weights.data(), count, vectors, tokens, width, sums.data(), width);
        }
        for (Size r = 0; r < count; ++r)
            machine.kernels.add(sums.data() + r * width, 1, width, out + rows[r] * hidden + first);
    });
}

void expect_sparse(const Machine& machine, std::vector<Share> shares, const Matrix& embedding, float* out) {
    // In the order of the tokens, each is decoded once for all rows, and each group of rows is fetched once.
    std::sort(shares.begin(), shares.end(), [](const Share& a, const Share& b) { return a.token < b.token; });
    std::vector<Size> tokens;
    for (const Share& share : shares)
        if (tokens.empty() || tokens.back() != share.token) tokens.push_back(share.token);

    const Size hidden = embedding.width, step = strip_of(machine, embedding);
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
