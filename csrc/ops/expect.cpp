// The mean embedding under a distribution, in float32.
#include <numeric>

#include "ops/ops.h"

namespace sfumato {

constexpr Size COLUMNS = 256;  // whole blocks of any format, and few enough to keep the decoded tokens in L2
constexpr Size TOKENS = 8192;  // of a task. Each has sums of its own, which are added in order at the end

void expect_dense(const Machine& machine, const float* probabilities, Size stride, const std::vector<Size>& rows,
                  const Matrix& embedding, float* out) {
    if (rows.empty()) return;
    const Size count = rows.size(), vocab = embedding.rows, hidden = embedding.width, tasks = pieces(vocab, TOKENS);
    const Buffer<float> all_sums(tasks * count * hidden);
    machine.run(tasks, count * vocab * hidden, [&](Size task) {
        const Buffer<float> weights(count * DEPTH), decoded(DEPTH * COLUMNS);
        float* const sums = all_sums.data() + task * count * hidden;
        std::fill_n(sums, count * hidden, 0.0f);
        for (Size start = task * TOKENS; start < std::min(vocab, (task + 1) * TOKENS); start += DEPTH) {
            const Size tokens = std::min(DEPTH, vocab - start);
            Size chosen[DEPTH];
            const float* vectors[DEPTH];
            std::iota(chosen, chosen + tokens, start);
            for (Size r = 0; r < count; ++r)
                std::copy_n(probabilities + rows[r] * stride + start, tokens, weights.data() + r * DEPTH);
            for (Size first = 0; first < hidden; first += COLUMNS) {
                const Size width = std::min(COLUMNS, hidden - first);
                embedding.read(machine.kernels, chosen, tokens, first, width, decoded.data(), vectors);
                machine.kernels.mix(weights.data(), count, vectors, tokens, width, sums + first, hidden);
            }
        }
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
