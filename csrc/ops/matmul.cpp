// Matmuls with weight matrices: one alone, the router, and the gated MLP, routed or not.
#include <cmath>
#include <numeric>
#include <optional>

#include "ops/ops.h"

namespace sfumato {
namespace {

constexpr Size COLUMNS = 768;  // most outputs of a task, which keeps its results in L2
constexpr Size STRIP = 2 * GROUP;  // most outputs that a kernel takes at once

// Up to TILE rows that go to the same expert. A busy expert has several tiles, so no task is much longer than another.
struct Tile {
    Size expert, first, rows;
};

// Every choice of every row, in the order of the experts.
struct Schedule {
    std::vector<Size> rows;
    std::vector<float> weights;
    std::vector<Tile> tiles;

    Schedule(const Routes& routes, Size count, Size most) : rows(count), weights(count) {
        std::vector<Size> starts(*std::max_element(routes.experts, routes.experts + count) + 2);
        for (Size i = 0; i < count; ++i) starts[routes.experts[i] + 1] += routes.experts[i] != Routes::NONE;
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        for (Size expert = 0; expert + 1 < Size(starts.size()); ++expert)
            for (Size first = starts[expert]; first < starts[expert + 1]; first += most)
                tiles.push_back({expert, first, std::min(most, starts[expert + 1] - first)});
        for (Size i = 0; i < count; ++i) {
            if (routes.experts[i] == Routes::NONE) continue;
            const Size place = starts[routes.experts[i]]++;
            rows[place] = i / routes.top_k;
            weights[place] = routes.weights[i];
        }
        rows.resize(starts.back());
    }
};

// Gate, up, the activation and rounding, in one task for each strip of a tile.
void project_up(const Machine& machine, const Input& input, const Schedule& schedule, const Matrix& gate_up,
                Activation activation, Input& inner) {
    std::vector<Tile> tiles = schedule.tiles;  // the short ones last, so that the threads end together
    std::stable_sort(tiles.begin(), tiles.end(), [](const Tile& a, const Tile& b) { return a.rows > b.rows; });
    // With a few rows every tile takes as long as reading its expert, so there are no short ones to end on.
    const Size others = tiles[0].rows <= FEW_ROWS ? pieces(tiles.size(), 4) : tiles.size();
    const Size width = gate_up.rows / 2, step = machine.share(width, others, inner.cut(), COLUMNS);
    const Size strips = pieces(width, step), work = schedule.rows.size() * gate_up.rows * gate_up.width;
    machine.run(tiles.size() * strips, work, [&](Size task) {
        const Tile& tile = tiles[task / strips];
        const Size first = task % strips * step, count = std::min(step, width - first);
        const Input::Tile rows(input, &schedule.rows[tile.first], tile.rows);
        const Buffer<float> gate(tile.rows * count), up(tile.rows * count);
        rows.multiply(gate_up[tile.expert], first, count, gate.data(), count);
        rows.multiply(gate_up[tile.expert], width + first, count, up.data(), count);
        for (Size r = 0; r < tile.rows; ++r) {
            machine.kernels.gate(activation, gate.data() + r * count, up.data() + r * count, count);
            inner.set(tile.first + r, first, count, gate.data() + r * count);
        }
    });
}

// A task takes one strip of the output through every expert. So tasks are equal however skewed the routes are, and
// each sum is taken in one order.
void project_down(const Machine& machine, const Input& inner, const Schedule& schedule, const Matrix& down, Size rows,
                  float* out) {
    const Size width = down.rows, step = machine.share(width, 1, STRIP, COLUMNS);
    machine.run(pieces(width, step), schedule.rows.size() * width * down.width, [&](Size task) {
        const Size first = task * step, count = std::min(step, width - first);
        const Buffer<float> result(TILE * count), sums(rows * count);
        std::fill_n(sums.data(), rows * count, 0.0f);
        for (const Tile& tile : schedule.tiles) {
            Size places[TILE];
            std::iota(places, places + tile.rows, tile.first);
            Input::Tile(inner, places, tile.rows).multiply(down[tile.expert], first, count, result.data(), count);
            for (Size r = 0; r < tile.rows; ++r)
                machine.kernels.add(result.data() + r * count, schedule.weights[places[r]], count,
                                    sums.data() + schedule.rows[places[r]] * count);
        }
        for (Size r = 0; r < rows; ++r) std::copy_n(sums.data() + r * count, count, out + r * width + first);
    });
}

}  // namespace

void linear(const Machine& machine, const float* x, Size rows, const Parts& weight, float* out, Size out_stride) {
    std::vector<Size> all(rows);
    std::iota(all.begin(), all.end(), 0);
    for (const Matrix& part : weight) {
        const Input input(machine, part, x, rows);
        const Size count = pieces(rows, input.tile_rows()), height = pieces(rows, 4 * std::max<Size>(count, 1)) * 4;
        std::vector<std::optional<Input::Tile>> tiles(count);
        machine.run(count, rows * part.width, [&](Size i) {
            tiles[i].emplace(input, &all[i * height], std::min(height, rows - i * height));
        });
        const Size step = machine.share(part.rows, count, STRIP, COLUMNS);
        machine.run(count * pieces(part.rows, step), rows * part.rows * part.width, [&](Size task) {
            // Tasks that follow each other share their weights, which then come from memory only once.
            const Size tile = task % count, first = task / count * step;
            float* const to = out + tile * height * out_stride + first;
            tiles[tile]->multiply(part, first, std::min(step, part.rows - first), to, out_stride);
        });
        out += part.rows;
    }
}

void gate(const Machine& machine, Activation activation, const float* gate_up, Size rows, Size width, float* out) {
    machine.for_rows(rows, 16 * width, [&](Size row) {
        std::copy_n(gate_up + 2 * row * width, width, out + row * width);
        machine.kernels.gate(activation, out + row * width, gate_up + (2 * row + 1) * width, width);
    });
}

void route(const Machine& machine, const float* x, Size rows, const Matrix& router, const float* expert_scale,
           Size top_k, Size* experts, float* weights) {
    const Buffer<float> all(rows * router.rows);
    linear(machine, x, rows, {router}, all.data(), router.rows);
    const float factor = 1 / std::sqrt(float(router.width));
    machine.for_rows(rows, 16 * top_k * router.rows, [&](Size row) {
        float *scores = all.data() + row * router.rows, *shares = weights + row * top_k;
        Size* chosen = experts + row * top_k;
        const float top = machine.kernels.highest(scores, router.rows) * factor;  // a NaN here reaches every weight
        for (Size k = 0; k < top_k; ++k) {
            chosen[k] = std::max_element(scores, scores + router.rows) - scores;
            shares[k] = scores[chosen[k]] * factor;
            scores[chosen[k]] = -INFINITY;
        }
        const float total = machine.kernels.exponentiate(shares, top, top_k).total;
        for (Size k = 0; k < top_k; ++k) shares[k] *= expert_scale[chosen[k]] / total;
    });
}

void experts(const Machine& machine, const float* x, Size rows, const Routes& routes, const Matrix& gate_up,
             const Matrix& down, Activation activation, float* out) {
    if (rows == 0) return;
    const Input input(machine, gate_up, x, rows);
    const Schedule schedule(routes, rows * routes.top_k, input.tile_rows());
    if (schedule.tiles.empty()) return void(std::fill_n(out, rows * down.rows, 0.0f));
    Input inner(machine.kernels, down, schedule.rows.size());
    project_up(machine, input, schedule, gate_up, activation, inner);
    project_down(machine, inner, schedule, down, rows, out);
}

void mlp(const Machine& machine, const float* x, Size rows, const Matrix& gate_up, const Matrix& down,
         Activation activation, float* out) {
    const std::vector<Size> only(rows, 0);
    const std::vector<float> whole(rows, 1);
    experts(machine, x, rows, {only.data(), whole.data(), 1}, gate_up, down, activation, out);
}

}  // namespace sfumato
