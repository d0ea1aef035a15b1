// The kernels that work on one token at a time: embedding, norm, activation, and RoPE with the cache write.
#pragma once
#include "gemm.h"

// Round `n` values that share a scale to FP8, and return that scale. `static_scale` is 0 for a dynamic one.
INLINE float quantize(const float* x, int64_t n, float static_scale, bf16* values) {
    const float peak = peak_of(x, n);
    const float scale = static_scale ? peak * 0 + static_scale : fp8_scale(peak);  // a NaN must show in the scale
    SIMD for (int64_t i = 0; i < n; i++) values[i] = bf16(bits<uint32_t>(round_fp8(x[i] / scale)) >> 16);
    return scale;
}

// The same to INT8.
INLINE float quantize(const float* x, int64_t n, float static_scale, int8_t* values) {
    const float peak = peak_of(x, n);
    const float scale = static_scale ? peak * 0 + static_scale : int8_scale(peak);
    SIMD for (int64_t i = 0; i < n; i++) values[i] = round_int8(x[i] / scale);
    return scale;
}

// The stages of a Hadamard transform from STRIDE on. Each turns two features that far apart into their sum and
// difference. The order is the same whatever LANES is, and so are the bits.
template <int STRIDE = 1>
INLINE void butterflies(Floats (&run)[ROTATION / LANES]) {
    UNROLL for (int v = 0; v < ROTATION / LANES; v++) {
        const Floats own = run[v];
        if constexpr (STRIDE < LANES) {
            Floats others, signs;
            UNROLL for (int i = 0; i < LANES; i++) others[i] = own[i ^ STRIDE], signs[i] = i & STRIDE ? -1 : 1;
            run[v] = others + own * signs;
        } else if (const int other = v ^ (STRIDE / LANES); v < other) {
            run[v] = own + run[other], run[other] = own - run[other];
        }
    }
    if constexpr (2 * STRIDE < ROTATION) butterflies<2 * STRIDE>(run);
}

// `hadamard` of fp8spec/kernels/formats.py.
inline void hadamard(float* x, int64_t n) {
    const float normalizer = 1 / std::sqrt(float(ROTATION));
    for (float* at = x; at < x + n; at += ROTATION) {
        Floats run[ROTATION / LANES];
        UNROLL for (int v = 0; v < ROTATION / LANES; v++) run[v] = load<Floats>(at + v * LANES) * normalizer;
        butterflies(run);
        UNROLL for (int v = 0; v < ROTATION / LANES; v++) std::memcpy(at + v * LANES, &run[v], sizeof(Floats));
    }
}

// Round one line as the input of `into`. It overwrites `x`.
inline void emit(float* x, const Weight& into, const Activations& out, int64_t line) {
    const int64_t n = into.inputs;
    float* scales = out.scales_of(line, into);
    if (const float* mean = into.input_mean) SIMD for (int64_t i = 0; i < n; i++) x[i] -= mean[i];
    switch (into.input_format()) {
        case InputFormat::BF16: {
            bf16* values = out.values_of<bf16>(line, into);
            SIMD for (int64_t i = 0; i < n; i++) values[i] = to_bf16(x[i]);
            break;
        }
        case InputFormat::FP8:
            *scales = quantize(x, n, into.input_scale, out.values_of<bf16>(line, into));
            break;
        case InputFormat::FP8_BLOCKS: {
            bf16* values = out.values_of<bf16>(line, into);
            for (int64_t first = 0; first < n; first += BLOCK)
                scales[first / BLOCK] = quantize(x + first, std::min<int64_t>(BLOCK, n - first), 0, values + first);
            break;
        }
        case InputFormat::INT8_ROTATED:
            hadamard(x, n);
            [[fallthrough]];
        case InputFormat::INT8:
            *scales = quantize(x, n, into.input_scale, out.values_of<int8_t>(line, into));
            break;
    }
}

INLINE void rms_norm(float* x, int64_t n, const float* norm_weight, float eps) {
    const float factor = 1 / std::sqrt(sum_of<true>(x, n) / n + eps);
    SIMD for (int64_t i = 0; i < n; i++) x[i] = x[i] * factor * norm_weight[i];
}

struct Embed {
    Weight table;
    Items tokens;
    double scale;
    float* residual;

    void run() const {
        const int64_t n = table.inputs;
        pool->each(*tokens.count, 16 * n * *tokens.count, [&](int64_t line) {
            const int64_t id = tokens.table[line].source;
            const bf16* column = (const bf16*)(table.values + packed_offset(table, id, 0));
            for (int64_t i = 0; i < n; i++)
                residual[line * n + i] = from_bf16(column[i / 2 * (HALF_BYTES / 2) + i % 2]) * float(scale);
        });
    }
};

// A prompt's product has left the nearer caches by the time that it is read. This fetches ahead of `n` entries.
INLINE void prefetch_product(const float* product, int64_t n) {
    for (int64_t i = 0; i < n; i += 16) __builtin_prefetch((const char*)(product + i) + PREFETCH);
}

// The value of `n` entries of a product.
INLINE void read_product(float* x, int64_t n, const float* product, int64_t parts, int64_t part_stride) {
    std::memcpy(x, product, 4 * n);
    for (int64_t part = 1; part < parts; part++)
        SIMD for (int64_t i = 0; i < n; i++) x[i] += product[part * part_stride + i];
    SIMD for (int64_t i = 0; i < n; i++) x[i] = round_bf16(x[i]);
}

struct Norm {
    float* residual;
    const float* product;
    int64_t parts, part_stride;
    double update_scale;
    const float* norm_weight;
    double eps;
    Weight into;
    Items items;
    int64_t is_final;
    Activations out;

    void run() const {
        const int64_t n = into.inputs;
        if (into.input_mean) prefetch_vector(into.input_mean, n);
        pool->each(*items.count, 8 * n * *items.count, [&](int64_t line) {
            const int64_t at = n * (is_final ? items.table[line].source : line);
            float* x = scratch<float, Norm>(n);
            const float scale = update_scale;
            if (parts) read_product(x, n, product + at, parts, part_stride);
            else std::memcpy(x, residual + at, 4 * n);
            if (parts) SIMD for (int64_t i = 0; i < n; i++) x[i] = residual[at + i] + x[i] * scale;
            if (!is_final) std::memcpy(residual + at, x, 4 * n);
            if (norm_weight) rms_norm(x, n, norm_weight, eps);
            emit(x, into, out, line);
        });
    }
};

struct Place {
    float* out;
    int64_t stride, column, width;
    const float *source, *product;
    int64_t parts, part_stride;
    double update_scale;
    const float* norm_weight;
    double eps;
    Items items;
    int64_t read, write;  // columns of an item, or -1 for its index

    void run() const {
        pool->each(*items.count, 8 * width * *items.count, [&](int64_t line) {
            const int32_t* item = &items.table[line].row;
            const int64_t at = width * (read < 0 ? line : item[read]);
            const float scale = update_scale;
            float* x = scratch<float, Place>(width);
            if (parts) read_product(x, width, product + at, parts, part_stride);
            else std::fill(x, x + width, 0.f);
            SIMD for (int64_t i = 0; i < width; i++) x[i] = (source ? source[at + i] : 0) + x[i] * scale;
            if (norm_weight) rms_norm(x, width, norm_weight, eps);
            std::memcpy(out + stride * (write < 0 ? line : item[write]) + column, x, 4 * width);
        });
    }
};

struct SiluMul {
    const float* product;
    Weight into;
    Items tokens;
    Activations out;

    void run() const {
        const int64_t n = into.inputs;
        if (into.input_mean) prefetch_vector(into.input_mean, n);
        pool->each(*tokens.count, 32 * n * *tokens.count, [&](int64_t line) {
            const float* both = product + 2 * n * line;
            float* x = scratch<float, SiluMul>(n);
            for (int64_t first = 0; first < n; first += WIDTH_MULTIPLE) {
                for (const float* half : {both, both + n}) prefetch_product(half + first, WIDTH_MULTIPLE);
                SIMD for (int64_t i = first; i < first + WIDTH_MULTIPLE; i++) {
                    const float gate = round_bf16(both[i]);
                    x[i] = gate / (1 + exp_of(-gate)) * round_bf16(both[n + i]);
                }
            }
            emit(x, into, out, line);
        });
    }
};

// The cache holds each head's K and V in *runs* of positions, as words that the products of attention read like
// weights. A run of K is [feature / word][position][word], and one of V is [position / word][feature][word].
constexpr int RUN = 16;

template <class T>
INLINE T* run_of(char* cache, const Attention& layer, const int32_t* pages, int64_t kv_head, int64_t position) {
    const int64_t page = pages[position >> __builtin_ctzll(layer.page_size)];
    const int64_t offset = position & (layer.page_size - RUN);
    return (T*)cache + ((page * layer.kv_heads + kv_head) * layer.page_size + offset) * layer.head_size;
}

template <class T>
INLINE int64_t place_in_run(uint32_t outputs, uint32_t output, uint32_t input) {
    constexpr int WORD = 4 / sizeof(T);
    return input / WORD * outputs * WORD + place_in_words<T>(output, input % WORD);
}

struct Rope {
    const float* qkv;
    Attention layer;
    State state;
    Batch batch;
    bf16* q;

    void run() const {
        const int64_t size = layer.head_size, heads = layer.heads + 2 * layer.kv_heads, count = *batch.tokens.count;
        pool->each(count, 16 * heads * size * count, [&](int64_t line) {
            const Item& token = batch.tokens.table[line];
            for (int64_t head = 0; head < heads; head++) {
                const int64_t kv = head - layer.heads;  // below 0 for Q
                float x[MAX_HEAD_SIZE];
                prefetch_product(qkv + (line * heads + head) * size, size);
                SIMD for (int64_t i = 0; i < size; i++) x[i] = round_bf16(qkv[(line * heads + head) * size + i]);
                if (kv < layer.kv_heads) rotate(x, kv < 0 ? layer.q_norm_weight : layer.k_norm_weight, token.position);
                if (kv < layer.kv_heads && layer.key_balance) balance(x, head);
                if (kv < 0)
                    SIMD for (int64_t i = 0; i < size; i++) q[(line * layer.heads + head) * size + i] = to_bf16(x[i]);
                else if (layer.is_fp8) store<fp8>(x, kv, token);
                else store<bf16>(x, kv, token);
            }
        });
    }

    void rotate(float* x, const float* norm_weight, int64_t position) const {
        const int64_t half = layer.head_size / 2;
        const float* angles = layer.rotary + position * layer.head_size;
        if (norm_weight) rms_norm(x, layer.head_size, norm_weight, layer.eps);
        SIMD for (int64_t i = 0; i < half; i++) {
            const float a = x[i], b = x[half + i], cos = angles[i], sin = angles[half + i];
            x[i] = a * cos - b * sin, x[half + i] = b * cos + a * sin;
        }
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

    // `kv` counts the heads of K, then those of V.
    template <class T>
    void store(const float* x, int64_t kv, const Item& token) const {
        const bool is_key = kv < layer.kv_heads;
        const int64_t size = layer.head_size, offset = token.position % RUN;
        const float scale = is_key ? layer.k_scale : layer.v_scale;
        T codes[MAX_HEAD_SIZE];
        int clipped = 0, faults = 0;
        for (int64_t i = 0; i < size; i++) {
            const float value = x[i] / scale;
            clipped += std::fabs(value) > FP8_LIMIT, faults += !(std::fabs(value) < INF);
            codes[i] = sizeof(T) == 1 ? to_fp8(value) : to_bf16(value);
        }
        T* run = run_of<T>(is_key ? layer.keys : layer.values, layer, state.pages_of(token.slot),
                           is_key ? kv : kv - layer.kv_heads, token.position);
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
};
