// A mixture of experts: routing, and products that read each chosen expert once.
#pragma once
#include "layers.h"

struct Route {
    const float* logits;
    Router router;
    Items tokens;
    Routes routes;

    void run() const {
        const int64_t experts = router.experts, pairs = *tokens.count * routes.top_k;
        int16_t* chosen = scratch<int16_t, Route>(pairs);
        for (int64_t line = 0; line < *tokens.count; line++) choose(line, chosen + line * routes.top_k);
        int32_t next[MAX_EXPERTS] = {};
        for (int64_t pair = 0; pair < pairs; pair++) next[chosen[pair]]++;
        routes.starts[0] = 0;
        for (int64_t e = 0; e < experts; e++)
            routes.starts[e + 1] = routes.starts[e] + next[e], next[e] = routes.starts[e];
        for (int64_t pair = 0; pair < pairs; pair++) routes.pairs[next[chosen[pair]]++] = pair;
        *routes.count = pairs;
    }

    void choose(int64_t line, int16_t* chosen) const {
        constexpr float LEAST_TOTAL = 1e-20f;
        const int64_t experts = router.experts, top_k = routes.top_k;
        const float *own = logits + line * router.weight.outputs, *bias = router.choice_bias,
                    top = max_of(own, experts);
        float scores[MAX_EXPERTS], ranked[MAX_EXPERTS], *shares = routes.shares + line * top_k;
        if (bias)
            SIMD for (int64_t e = 0; e < experts; e++) scores[e] = sigmoid(own[e]), ranked[e] = scores[e] + bias[e];
        else SIMD for (int64_t e = 0; e < experts; e++) scores[e] = exp_of(own[e] - top), ranked[e] = own[e];
        bool taken[MAX_EXPERTS] = {};
        if (router.groups > 1) bar_groups(ranked, taken);
        for (int64_t i = 0; i < top_k; i++)
            chosen[i] = take_best(ranked, taken, experts), shares[i] = scores[chosen[i]];
        const float all = sum_of(scores, experts), sum = sum_of(shares, top_k) + LEAST_TOTAL;
        const float total = (router.renormalize ? sum : bias ? 1 : all) + 0 * sum_of(own, experts);
        for (int64_t i = 0; i < top_k; i++)
            shares[i] = shares[i] / total * (router.share_scales ? router.share_scales[chosen[i]] : 1);
        if (router.recent) std::copy_n(chosen, top_k, router.recent + tokens.table[line].source * top_k);
    }

    // Marks as taken the experts that are not in one of the best groups.
    void bar_groups(const float* ranked, bool* taken) const {
        const int64_t size = router.experts / router.groups;
        float worth[MAX_EXPERTS] = {};
        bool kept[MAX_EXPERTS] = {};
        for (int64_t group = 0, first = 0; group < router.groups; group++, first += size)
            for (int i = 0; i < 2; i++) worth[group] += ranked[first + take_best(ranked + first, taken + first, size)];
        for (int64_t i = 0; i < router.top_groups; i++) take_best(worth, kept, router.groups);
        for (int64_t e = 0; e < router.experts; e++) taken[e] = !kept[e / size];
    }

    static int64_t take_best(const float* values, bool* taken, int64_t n) {
        int64_t best = std::find(taken, taken + n, false) - taken;
        for (int64_t i = best + 1; i < n; i++) best = !taken[i] && values[i] > values[best] ? i : best;
        return taken[best] = true, best;
    }
};

// `experts_up`, or `experts_down` if `down` is set.
struct Grouped {
    Activations x;
    Weight weight;
    Routes routes;
    int64_t down;
    float* product;

    void run() const {
        const int64_t size = Inputs::row_size(weight), panels = (weight.outputs + PANEL - 1) / PANEL;
        uint32_t* data = scratch<uint32_t, Inputs>(*routes.count * size);
        int64_t used[MAX_EXPERTS], count = 0;
        for (int64_t e = 0; e < weight.experts; e++)
            if (routes.starts[e] < routes.starts[e + 1]) used[count++] = e;
        auto inputs_of = [&](int64_t e) {
            return Inputs(weight, routes.starts[e + 1] - routes.starts[e], data + routes.starts[e] * size);
        };
        auto line_of = [&](int64_t pair) { return down ? pair : pair / routes.top_k; };

        pool->each(count, *routes.count * size, [&](int64_t task) {
            const Inputs inputs = inputs_of(used[task]);
            const int32_t* pairs = routes.pairs + routes.starts[used[task]];
            for (int64_t row = 0; row < inputs.rows; row++) lay_out(x, line_of(pairs[row]), weight, inputs, row);
        });
        pool->each(count * panels, *routes.count * weight.outputs * weight.inputs, [&](int64_t task) {
            const int64_t e = used[task / panels], first = task % panels * PANEL;
            const int64_t n = std::min<int64_t>(PANEL, weight.outputs - first);
            const int32_t* pairs = routes.pairs + routes.starts[e];
            multiply_group(
                inputs_of(e), expert_of(weight, e), first, n,
                [&](int64_t row) { return x.scales_of(line_of(pairs[row]), weight); },
                [&](int64_t row, const float* values) {
                    const int64_t pair = pairs[row], token = pair / routes.top_k;
                    float* to = product + (down ? pair % routes.top_k * routes.bound + token : pair) * weight.outputs;
                    const float share = down ? routes.shares[pair] : 1;
                    SIMD for (int64_t i = 0; i < n; i++) to[first + i] = values[i] * share;
                });
        });
    }
};
