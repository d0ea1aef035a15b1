// The LM head, with sampling and verification in its epilogue.
#pragma once
#include "gemm.h"
#include "ledger.h"

struct Sample {
    Activations x;
    Weight head;
    State state;
    Batch batch;

    // All that a greedy or plain temperature sample keeps of one tile of the vocabulary.
    struct Summary {
        Best best;
        float top, total;  // the largest score, and the sum of exp(score - top)
    };

    void run() const {
        const int64_t count = *batch.samples.count, tiles = (head.outputs + TILE - 1) / TILE;
        Summary* summaries = scratch<Summary, Sample>(count * tiles);
        Pick* picks = scratch<Pick, Sample>(count);
        multiply(x, head, count, TILE, [&](int64_t index, int64_t first, float* logits, int64_t n) {
            const Item& item = batch.samples.table[index];
            if (state.slots[item.slot].stored) std::memcpy(state.logits + index * head.outputs + first, logits, 4 * n);
            else summaries[index * tiles + first / TILE] = summarize(item, logits, first, n);
        });
        pool->each(count, 8 * count * head.outputs, [&](int64_t index) {
            const Item& item = batch.samples.table[index];
            if (state.slots[item.slot].stored)
                picks[index] = Sampler(state, item, index, head.outputs, batch.draft).pick();
            else picks[index] = reduce(summaries + index * tiles, tiles);
        });
        for (int64_t index = 0; index < batch.rows; index++) {
            const Span& span = batch.spans[index];
            if (span.count)
                (batch.draft ? extend_drafts : verify)(state, state.rows[index], span, picks + span.sample_start);
        }
    }

    Summary summarize(const Item& item, float* scores, int32_t first, int32_t n) const {
        if (!(peak_of(scores, n) < INF)) return {{}, 0, NAN};
        const float temperature = state.knobs[item.slot].temperature;
        if (temperature) SIMD for (int32_t i = 0; i < n; i++) scores[i] /= temperature;
        const Best best =
            best_of(scores, first, n, temperature ? &state.slots[item.slot] : nullptr, item.position + 1, SHARED);
        if (!batch.draft) return {best, 0, 1};  // only a draft needs its confidence
        const float top = max_of(scores, n);
        SIMD for (int32_t i = 0; i < n; i++) scores[i] = exp_of(scores[i] - top);
        return {best, top, sum_of(scores, n)};
    }

    static Pick reduce(const Summary* tiles, int64_t count) {
        Best best;
        float top = -INF, total = 0;
        for (int64_t i = 0; i < count; i++) best.take(tiles[i].best), top = std::max(top, tiles[i].top);
        for (int64_t i = 0; i < count; i++) total += tiles[i].total * exp_of(tiles[i].top - top);
        return total == total ? Pick{best.token, 1 / total} : Pick{-NOT_FINITE, 0};
    }
};
