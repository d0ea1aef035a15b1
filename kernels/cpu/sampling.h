// From one line of logits to one token. fp8spec/kernels/reference/sampling.py defines each result.
#pragma once
#include <functional>
#include <numeric>

#include "pool.h"
#include "tables.h"

constexpr int TILE = 128;  // of the vocabulary

struct Pick {
    int32_t token;  // or minus a Fault
    float confidence;
};

struct Best {
    float score = -INF;
    int32_t token = 0;

    void take(const Best& later) {
        if (later.score > score) *this = later;
    }
};

// The first word of Philox4x32-10, mapped into (0, 1).
INLINE float uniform(const Slot& slot, uint32_t token, uint32_t position, uint32_t stream) {
    uint32_t c0 = token, c1 = position, c2 = stream, c3 = 0, k0 = slot.seed_low, k1 = slot.seed_high;
    UNROLL for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
        const uint64_t a = uint64_t(c0) * 0xD2511F53, b = uint64_t(c2) * 0xCD9E8D57;
        c0 = uint32_t(b >> 32) ^ c1 ^ k0, c1 = uint32_t(b), c2 = uint32_t(a >> 32) ^ c3 ^ k1, c3 = uint32_t(a);
    }
    return std::min((float(int32_t(c0 >> 16)) * 65536 + (float(int32_t(c0 & 0xFFFF)) + 0.5f)) * 0x1p-32f, 1 - 0x1p-24f);
}

// The best of up to TILE scores; with Gumbel noise, unless `slot` is null. They are those of the tokens from `first`
// on, or of those that `ids` lists from there.
inline Best best_of(const float* scores, int32_t first, int32_t n, const Slot* slot, int32_t position, Noise stream,
                    const int32_t* ids = nullptr) {
    float noisy[TILE];
    int32_t tokens[TILE];
    if (ids) std::copy_n(ids + first, n, tokens);
    else std::iota(tokens, tokens + n, first);
    if (slot) {
        const Slot seeds = *slot;
        for (int32_t i = 0; i < n; i++) {
            const float u = uniform(seeds, tokens[i], position, stream);
            const float small = log_ratio(u / (2 - u)), large = -log_of(1 - u);  // both are -log(1 - u)
            noisy[i] = scores[i] - log_of(u < 0.25f ? small : large);
        }
        scores = noisy;
    }
    const float top = max_of(scores, n);
    return {top, tokens[std::find(scores, scores + n - 1, top) - scores]};
}

// One sample's logits, under all of its request's options.
class Sampler {
public:
    Sampler(const State& state, const Item& item, int64_t index, int32_t vocab, bool draft)
        : state(state),
          item(item),
          slot(state.slots[item.slot]),
          options(state.sampling_options[item.slot]),
          index(index),
          vocab(vocab),
          position(item.position + 1),
          offset(position - slot.length),
          draft(draft),
          tokens(state.tokens_of(item.slot)),
          logits(state.logits + index * vocab),
          scores(scratch<float, Sampler>(2 * vocab)),
          weights(scores + vocab) {}

    Pick pick() {
        if (!(peak_of(logits, vocab) < INF)) return {-NOT_FINITE, 0};
        const Pick result = offset < 0 ? Pick{tokens[position], 0} : draw();
        if (slot.logprobs >= 0 && !draft && result.token >= 0) report_logprobs(result.token);
        return result;
    }

private:
    Pick draw() {
        adjust();
        if (options.temperature) SIMD for (int32_t i = 0; i < vocab; i++) scores[i] /= options.temperature;
        const float top = max_of(scores, vocab);
        if (top == -INF) return {-NOTHING_ALLOWED, 0};
        float total = weigh(scores, top);
        if (options.temperature) total = truncate(top, total);
        Noise stream = SHARED;
        if (options.temperature && state.proposals) {
            const Row& row = state.rows[item.row];
            float* q = state.proposals + int64_t(row.proposal + offset) * vocab;
            if (draft) {
                SIMD for (int32_t i = 0; i < vocab; i++) q[i] = weights[i] / total;
                stream = DRAFT;
            } else if (offset < row.submitted && !row.copied) {
                const int32_t drafted = tokens[position];
                if (uniform(slot, 0, position, ACCEPT) * q[drafted] < weights[drafted] / total) return {drafted, 0};
                SIMD for (int32_t i = 0; i < vocab; i++) {
                    const float residual = weights[i] / total - q[i];
                    scores[i] = residual > 1e-37f ? log_of(residual) : -INF;
                }
                if (max_of(scores, vocab) == -INF) return {drafted, 0};
            }
        }
        Best best;
        for (int32_t first = 0; first < vocab; first += TILE) {
            const int32_t n = std::min(TILE, vocab - first);
            if (max_of(scores + first, n) + 23 > best.score)  // no noise is as large as that
                best.take(best_of(scores + first, first, n, options.temperature ? &slot : nullptr, position, stream));
        }
        return {best.token, 1 / total};
    }

    void adjust() {
        std::memcpy(scores, logits, 4 * vocab);
        for (int i = item.slot * MAX_BIASES, end = i + slot.biases; i < end; i++)
            scores[state.bias_ids[i]] += state.bias_values[i];
        if (options.repetition != 1 || options.frequency || options.presence) penalize();
        if (slot.masked) {
            const uint32_t* mask = state.masks + (item.slot * state.mask_lines + offset) * ((vocab + 31) / 32);
            for (int32_t i = 0; i < vocab; i++) scores[i] = mask[i / 32] >> i % 32 & 1 ? scores[i] : -INF;
        }
        for (const Ban *ban = state.bans + item.slot * MAX_BANS, *end = ban + slot.bans; ban < end; ban++) {
            bool applies = position < ban->until;
            for (int i = 0; applies && i < int(std::size(ban->prefix)) && ban->prefix[i] >= 0; i++)
                applies = position - 1 - i >= slot.prompt && tokens[position - 1 - i] == ban->prefix[i];
            if (applies) scores[ban->token] = -INF;
        }
    }

    void penalize() {
        float* counts = weights;  // of generated tokens; -1 once a token has been dealt with
        for (int32_t i = 0; i < position; i++) counts[tokens[i]] = 0;
        for (int32_t i = slot.prompt; i < position; i++) counts[tokens[i]]++;
        for (int32_t i = 0; i < position; i++) {
            float &count = counts[tokens[i]], &score = scores[tokens[i]];
            if (count < 0) continue;
            score = score > 0 ? score / options.repetition : score * options.repetition;
            score -= count * options.frequency + (count > 0) * options.presence;
            count = -1;
        }
    }

    float weigh(const float* from, float top) {
        SIMD for (int32_t i = 0; i < vocab; i++) weights[i] = exp_of(from[i] - top);
        return total_weight();
    }

    float total_weight() const {
        double total = 0;
        for (int32_t first = 0; first < vocab; first += TILE)
            total += sum_of(weights + first, std::min(TILE, vocab - first));
        return total;
    }

    float cut_below(float threshold) {
        SIMD for (int32_t i = 0; i < vocab; i++) {
            const bool kept = scores[i] >= threshold;
            scores[i] = kept ? scores[i] : -INF, weights[i] = kept ? weights[i] : 0;
        }
        return total_weight();
    }

    // Returns the weight that is left. Only the few candidates for a threshold are ever put in order.
    float truncate(float top, float total) {
        float* kept = scratch<float, Sampling>(vocab);
        float threshold = options.min_p > 0 ? top + std::log(options.min_p) : -INF;
        if (0 < slot.top_k && slot.top_k < vocab)
            threshold = std::max(threshold, std::partial_sort_copy(scores, scores + vocab, kept, kept + slot.top_k,
                                                                   std::greater<>())[-1]);
        if (threshold > -INF) total = cut_below(threshold);
        if (options.top_p >= 1) return total;
        // Tokens lighter than this weigh less than 1 - top_p together, so none of them is in the nucleus.
        const float light = (1 - options.top_p) * total / vocab * 0.5f;
        int32_t n = 0;
        for (int32_t i = 0; i < vocab; i++)
            if (weights[i] > light) kept[n++] = scores[i];
        std::make_heap(kept, kept + n);
        for (double mass = 0; n && mass < double(options.top_p) * total; std::pop_heap(kept, kept + n--))
            mass += exp_of((threshold = kept[0]) - top);
        return cut_below(threshold);
    }

    void report_logprobs(int32_t token) {
        const float top = max_of(logits, vocab), log_total = std::log(weigh(logits, top));
        float* values = state.logprobs + index * state.logprob_stride;
        int32_t* ids = state.logprob_ids + index * state.logprob_stride;
        values[0] = logits[token] - top - log_total;
        ids[0] = 1 + std::count_if(logits, logits + vocab, [&](float logit) { return logit > logits[token]; });
        for (int32_t id = 0, n = 0; id < vocab && slot.logprobs; id++) {  // insertion keeps ties in order of id
            if (n == slot.logprobs && logits[id] <= logits[ids[n]]) continue;
            int32_t at = n = std::min(n + 1, slot.logprobs);
            for (; at > 1 && logits[ids[at - 1]] < logits[id]; at--) ids[at] = ids[at - 1];
            ids[at] = id;
        }
        for (int32_t i = 1; i <= slot.logprobs; i++) values[i] = logits[ids[i]] - top - log_total;
    }

    const State& state;
    const Item& item;
    const Slot& slot;
    const Sampling options;
    const int64_t index;
    const int32_t vocab, position, offset;
    const bool draft;
    const int32_t* const tokens;
    const float* const logits;
    float *const scores, *const weights;
};
