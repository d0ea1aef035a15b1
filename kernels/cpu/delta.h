// The gated delta net. `DeltaRule` in fp8spec/kernels/tensors.py says what it remembers.
#pragma once
#include "layers.h"

struct Convolve {
    const float *qkvz, *gates;
    DeltaRule layer;
    Batch batch;
    float* lines;

    void run() const {
        constexpr float UNIT_EPS = 1e-6f;
        const int64_t channels = layer.channels, heads = layer.value_heads, count = *batch.tokens.count;
        pool->each(count, 64 * channels * count, [&](int64_t line) {
            const Item& token = batch.tokens.table[line];
            float* x = lines + line * layer.line;
            std::fill(x, x + layer.line, 0.f);
            for (int64_t back = std::min(TAPS - 1, token.position); back >= 0; back--) {
                const int64_t position = token.position - back;
                const float* taps = layer.taps + (TAPS - 1 - back) * channels;
                if (position >= batch.spans[token.row].first) {
                    const float* from = qkvz + (line - back) * layer.qkvz_width();
                    SIMD for (int64_t i = 0; i < channels; i++) x[i] += round_bf16(from[i]) * taps[i];
                } else {
                    const bf16* from = layer.recent + (token.slot * RECENT + position % RECENT) * channels;
                    SIMD for (int64_t i = 0; i < channels; i++) x[i] += from_bf16(from[i]) * taps[i];
                }
            }
            SIMD for (int64_t i = 0; i < channels; i++) x[i] = silu(x[i]);
            for (int64_t head = 0; head < 2 * layer.key_heads; head++) {
                float* own = x + head * DELTA_HEAD;
                const float squares = sum_of<true>(own, DELTA_HEAD) + UNIT_EPS;
                normalize(own, DELTA_HEAD, nullptr, head < layer.key_heads ? squares * DELTA_HEAD : squares, 0);
            }
            for (int64_t head = 0; head < heads; head++) {
                const float a = gates[(2 * line + 1) * heads + head] + layer.time_bias[head];
                const float softplus = a < 20 ? log_of(1 + exp_of(a)) : a;
                x[channels + head] = sigmoid(gates[2 * line * heads + head]);
                x[channels + heads + head] = exp_of(-layer.rates[head] * softplus);
            }
        });
    }
};

struct Recur {
    const float *lines, *qkvz;
    DeltaRule layer;
    State state;
    Batch batch;
    float* out;

    static constexpr int64_t AREA = DELTA_HEAD * DELTA_HEAD;

    void run() const {
        const int64_t heads = layer.value_heads, count = *batch.tokens.count;
        pool->each(count ? batch.rows * heads : 0, 8 * count * heads * AREA, [&](int64_t task) {
            if (batch.spans[task % batch.rows].count) follow(batch.spans[task % batch.rows], task / batch.rows);
        });
        pool->each(count, 4 * count * layer.channels, [&](int64_t line) { remember(line); });
    }

    // The state itself takes in what is certain, and a copy of it the drafts.
    void follow(const Span& span, int64_t head) const {
        const int64_t end = span.first + span.count, certain = std::min<int64_t>(state.slots[span.slot].length, end);
        float* memory = layer.states + (span.slot * layer.value_heads + head) * AREA;
        if (!span.first) std::fill(memory, memory + AREA, 0.f);
        for (int64_t position = std::min(layer.held[span.slot], span.first); position < end; position++) {
            const int64_t token = span.start + position - span.first;
            const bool replayed = position < span.first;
            const float* line = replayed ? pending(span.slot, position) : lines + token * layer.line;
            float* next = position < certain ? memory : scratch<float, Recur>(AREA);
            float unread[DELTA_HEAD];
            step(memory, next, line, head, replayed ? unread : out + (token * layer.value_heads + head) * DELTA_HEAD);
            memory = next;
        }
    }

    void step(const float* memory, float* next, const float* line, int64_t head, float* read) const {
        constexpr int V = 4;  // vectors of value features at once
        const float* q = line + head / (layer.value_heads / layer.key_heads) * DELTA_HEAD;
        const float *k = q + layer.key_heads * DELTA_HEAD, *v = line + (2 * layer.key_heads + head) * DELTA_HEAD;
        const float beta = line[layer.channels + head], decay = line[layer.channels + layer.value_heads + head];
        for (int first = 0; first < DELTA_HEAD; first += V * LANES) {
            Floats update[V] = {}, sums[V] = {};
            for (int i = 0; i < DELTA_HEAD; i++)
                UNROLL for (int j = 0; j < V; j++) update[j] =
                    fma(load<Floats>(memory + i * DELTA_HEAD + first + j * LANES), k[i], update[j]);
            UNROLL for (int j = 0; j < V; j++) update[j] =
                (load<Floats>(v + first + j * LANES) - update[j] * decay) * beta;
            for (int i = 0; i < DELTA_HEAD; i++) UNROLL for (int j = 0; j < V; j++) {
                    const int at = i * DELTA_HEAD + first + j * LANES;
                    const Floats entry = fma(update[j], k[i], load<Floats>(memory + at) * decay);
                    store(next + at, entry), sums[j] = fma(entry, q[i], sums[j]);
                }
            UNROLL for (int j = 0; j < V; j++) store(read + first + j * LANES, sums[j]);
        }
    }

    void remember(int64_t line) const {
        const Item& token = batch.tokens.table[line];
        const int32_t end = batch.spans[token.row].first + batch.spans[token.row].count;
        const int32_t length = state.slots[token.slot].length;
        if (token.position < end - RECENT) return;
        bf16* recent = layer.recent + (token.slot * RECENT + token.position % RECENT) * layer.channels;
        SIMD for (int64_t i = 0; i < layer.channels; i++) recent[i] = to_bf16(qkvz[line * layer.qkvz_width() + i]);
        if (token.position >= length)
            std::memcpy(pending(token.slot, token.position), lines + line * layer.line, 4 * layer.line);
        if (token.position == end - 1) layer.held[token.slot] = std::min(length, end);
    }

    float* pending(int64_t slot, int64_t position) const {
        return layer.pending + (slot * PENDING + position % PENDING) * layer.line;
    }
};

struct GatedNorm {
    const float *read, *qkvz;
    DeltaRule layer;
    Weight into;
    Items tokens;
    Activations out;

    void run() const {
        const int64_t n = into.inputs;
        pool->each(*tokens.count, 32 * n * *tokens.count, [&](int64_t line) {
            const float* z = qkvz + line * layer.qkvz_width() + layer.channels;
            float* x = scratch<float, GatedNorm>(n);
            std::memcpy(x, read + line * n, 4 * n);
            for (float* head = x; head < x + n; head += DELTA_HEAD)
                rms_norm(head, DELTA_HEAD, layer.norm_weight, layer.eps);
            SIMD for (int64_t i = 0; i < n; i++) x[i] *= silu(round_bf16(z[i]));
            emit(x, into, out, line);
        });
    }
};
