// The LM head, with sampling in its epilogue, and the small kernel that verifies.
#pragma once
#include "gemm.h"
#include "ledger.h"

// All that a greedy or plain temperature sample keeps of each tile of the vocabulary: [samples, tiles].
struct Summaries {
    float* scores;  // the best, with noise; infinite if a logit is not finite
    int32_t* tokens;
    float *tops, *totals;  // for a draft's confidence: the largest score, and the sum of exp(score - top)
    int64_t tiles;
};

struct LmHead {
    Activations x;
    Weight head;
    int64_t first_token, vocab;  // a rank holds a part of the vocabulary
    State state;
    Batch batch;
    HeadExtras extra;
    Summaries out;

    void run() const {
        multiply(x, head, *batch.samples.count, TILE, [&](int64_t index, int64_t first, float* logits, int64_t n) {
            const Item& item = batch.samples.table[index];
            if (const float cap = extra.cap)  // a logit that is not finite must stay so
                SIMD for (int64_t i = 0; i < n; i++) logits[i] =
                    cap * (2 * sigmoid(logits[i] * (2 / cap)) - 1) + 0 * logits[i];
            if (extra.block_logits) {
                const float* added = extra.next_line(state.rows[item.row]) + first;
                SIMD for (int64_t i = 0; i < n; i++) logits[i] += round_bf16(added[i]);
            }
            float* stored = state.logits + index * vocab;
            if (!state.slots[item.slot].needs_logits)
                summarize(item, logits, first_token + first, n, index * out.tiles + first / TILE);
            else if (extra.token_ids)
                for (int64_t i = 0; i < n; i++) stored[extra.token_ids[first + i]] = logits[i];
            else std::memcpy(stored + first_token + first, logits, 4 * n);
        });
    }

    void summarize(const Item& item, float* scores, int32_t first, int32_t n, int64_t at) const {
        const bool finite = peak_of(scores, n) < INF;
        const float temperature = state.sampling_options[item.slot].temperature;
        if (temperature) SIMD for (int32_t i = 0; i < n; i++) scores[i] /= temperature;
        const Slot* seeds = temperature ? &state.slots[item.slot] : nullptr;
        const Best best = best_of(scores, first, n, seeds, item.position + 1, SHARED, extra.token_ids);
        out.scores[at] = finite ? best.score : INF, out.tokens[at] = finite ? best.token : -NOT_FINITE;
        if (!batch.draft) return;
        const float top = max_of(scores, n);
        SIMD for (int32_t i = 0; i < n; i++) scores[i] = exp_of(scores[i] - top);
        out.tops[at] = top, out.totals[at] = sum_of(scores, n);
    }
};

struct Finish {
    Summaries from;
    int64_t vocab;
    State state;
    Batch batch;
    HeadExtras extra;

    void run() const {
        const int64_t count = *batch.samples.count;
        Pick* picks = scratch<Pick, Finish>(count);
        pool->each(count, 8 * count * vocab, [&](int64_t index) {
            const Item& item = batch.samples.table[index];
            if (state.slots[item.slot].needs_logits)
                picks[index] = Sampler(state, item, index, vocab, batch.draft).pick();
            else picks[index] = reduce(index * from.tiles, (index + 1) * from.tiles);
            if (extra.confidence_bias) picks[index].confidence = chance(item);
        });
        for (int64_t index = 0; index < batch.rows; index++) {
            const Span& span = batch.spans[index];
            if (span.count)
                (batch.draft ? extend_drafts : verify)(state, state.rows[index], span, picks + span.sample_start);
        }
    }

    float chance(const Item& item) const {
        const float logit = round_bf16(extra.next_line(state.rows[item.row])[extra.width - 1]) +
                            extra.confidence_bias[state.tokens_of(item.slot)[item.position]];
        return logit == logit ? 1 / (1 + std::exp(-logit)) : 0;
    }

    Pick reduce(int64_t begin, int64_t end) const {
        Best best;
        for (int64_t i = begin; i < end; i++) best.take({from.scores[i], from.tokens[i]});
        if (!batch.draft) return {best.token, 0};
        const float top = max_of(from.tops + begin, end - begin);
        float total = 0;
        for (int64_t i = begin; i < end; i++) total += from.totals[i] * exp_of(from.tops[i] - top);
        return total == total ? Pick{best.token, 1 / total} : Pick{-NOT_FINITE, 0};
    }
};
