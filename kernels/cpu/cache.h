// The KV cache's layout, and RoPE, which writes it.
#pragma once
#include "layers.h"

// The cache holds each head's K and V in *runs* of positions, as words that the products of attention read like
// weights. A run of K is [feature / word][position][word], and one of V is [position / word][feature][word].
constexpr int RUN = 16;

template <class T>
INLINE T* run_of(char* cache, const Attention& layer, const int32_t* pages, int64_t kv_head, int64_t position) {
    const int64_t page = pages[position >> __builtin_ctzll(layer.page_size)];
    const int64_t offset = position & (layer.page_size - RUN);
    return (T*)cache + ((page * layer.kv_heads + kv_head) * layer.page_size + offset) * layer.key_size();
}

template <class T>
INLINE int64_t place_in_run(uint32_t outputs, uint32_t output, uint32_t input) {
    constexpr int WORD = 4 / sizeof(T);
    return input / WORD * outputs * WORD + place_in_words<T>(output, input % WORD);
}

// Rounds one head of a token into the cache. `x` is in units of its scale.
template <class T>
void write_head(const float* x, bool is_key, int64_t kv_head, const Attention& layer, const State& state,
                const Batch& batch, const Item& token) {
    const int64_t size = layer.key_size(), offset = token.position % RUN;
    T codes[MAX_HEAD_SIZE];
    int clipped = 0, faults = 0;
    for (int64_t i = 0; i < size; i++) {
        clipped += std::fabs(x[i]) > FP8_LIMIT, faults += !(std::fabs(x[i]) < INF);
        codes[i] = sizeof(T) == 1 ? to_fp8(x[i]) : to_bf16(x[i]);
    }
    T* run = run_of<T>(is_key ? layer.keys : layer.values, layer, state.pages_of(token.slot), kv_head, token.position);
    for (int64_t i = 0; i < size; i += 4) {
        T* to = run + (is_key ? place_in_run<T>(RUN, offset, i) : place_in_run<T>(size, i, offset));
        if (is_key) UNROLL for (int j = 0; j < 4; j++) to[place_in_run<T>(RUN, 0, j)] = codes[i + j];
        else UNROLL for (int j = 0; j < 4; j++) to[place_in_words<T>(j, 0)] = codes[i + j];
    }
    if (batch.draft) return;
    Slot& slot = state.slots[token.slot];
    if (clipped && layer.is_fp8) __atomic_fetch_add(&slot.clipped, clipped, __ATOMIC_RELAXED);
    if (faults) __atomic_fetch_add(&slot.faults, faults, __ATOMIC_RELAXED);
}

INLINE void divide(float* x, int64_t n, float scale) { SIMD for (int64_t i = 0; i < n; i++) x[i] /= scale; }

INLINE void rotate(float* x, int64_t size, const float* rotary, int64_t position) {
    const int64_t half = size / 2;
    const float* angles = rotary + position * size;
    SIMD for (int64_t i = 0; i < half; i++) {
        const float a = x[i], b = x[half + i], cos = angles[i], sin = angles[half + i];
        x[i] = a * cos - b * sin, x[half + i] = b * cos + a * sin;
    }
}

struct MeanSquares {
    const float* qkv;
    Attention layer;
    Items tokens;
    float* out;

    void run() const {
        const int64_t q = layer.heads * layer.head_size, k = layer.kv_heads * layer.head_size;
        pool->each(*tokens.count, 4 * q * *tokens.count, [&](int64_t line) {
            float* x = scratch<float, MeanSquares>(q + k);
            read_product(x, q + k, qkv + line * layer.qkv_width(), 1, 0);
            out[2 * line] = sum_of<true>(x, q) / q, out[2 * line + 1] = sum_of<true>(x + q, k) / k;
        });
    }
};

struct Rope {
    const float* qkv;
    Attention layer;
    State state;
    Batch batch;
    const float* squares;
    int64_t ranks, rank_stride;
    bf16* q;

    void run() const {
        const int64_t size = layer.head_size, heads = layer.heads + 2 * layer.kv_heads, count = *batch.tokens.count;
        pool->each(count, 16 * heads * size * count, [&](int64_t line) {
            const Item& token = batch.tokens.table[line];
            for (int64_t head = 0; head < heads; head++) {
                const int64_t kv = head - layer.heads;  // below 0 for Q
                const bool is_value = kv >= layer.kv_heads;
                const float* from = qkv + line * layer.qkv_width() + head * size;
                float x[MAX_HEAD_SIZE];
                prefetch_product(from, size);
                SIMD for (int64_t i = 0; i < size; i++) x[i] = round_bf16(from[i]);
                if (is_value) {
                    if (layer.v_norm) rms_norm(x, size, nullptr, layer.eps);
                } else {
                    if (layer.q_norm_weight) norm(x, line, kv >= 0, kv < 0 ? head : kv);
                    rotate(x, size, layer.rotary, token.position);
                    if (layer.key_balance) balance(x, head);
                }
                if (kv < 0) {
                    SIMD for (int64_t i = 0; i < size; i++) q[(line * layer.heads + head) * size + i] = to_bf16(x[i]);
                    continue;
                }
                divide(x, size, is_value ? layer.v_scale : layer.k_scale);
                (layer.is_fp8 ? write_head<fp8> : write_head<bf16>)(x, !is_value, is_value ? kv - layer.kv_heads : kv,
                                                                    layer, state, batch, token);
            }
        });
    }

    void norm(float* x, int64_t line, bool is_key, int64_t head) const {
        const float* gains = is_key ? layer.k_norm_weight : layer.q_norm_weight;
        if (!squares) return rms_norm(x, layer.head_size, gains, layer.eps);
        float total = 0;
        for (int64_t rank = 0; rank < ranks; rank++) total += squares[rank * rank_stride + 2 * line + is_key];
        normalize(x, layer.head_size, gains + head * layer.head_size, total / ranks, layer.eps);
    }

    // `head` counts the heads of Q, then those of K.
    void balance(float* x, int64_t head) const {
        const int64_t size = layer.head_size;
        const bool is_query = head < layer.heads;
        const int64_t kv_head = is_query ? head / (layer.heads / layer.kv_heads) : head - layer.heads;
        const float* factors = layer.key_balance + kv_head * size;
        if (is_query) SIMD for (int64_t i = 0; i < size; i++) x[i] /= factors[i];
        else SIMD for (int64_t i = 0; i < size; i++) x[i] *= factors[i];
        hadamard(x, size);
    }
};
