// What latent attention does before and after `Attend`.
#pragma once
#include "cache.h"

struct SplitLatents {
    const float* product;
    Attention layer;
    State state;
    Batch batch;
    Weight into;
    Activations out;

    void run() const {
        const int64_t width = into.inputs + layer.key_size(), count = *batch.tokens.count;
        pool->each(count, 16 * width * count, [&](int64_t line) {
            const Item& token = batch.tokens.table[line];
            float *query = scratch<float, SplitLatents>(width), *latent = query + into.inputs;
            float* key = latent + layer.head_size;
            read_product(query, width, product + line * width, 1, 0);
            rms_norm(latent, layer.head_size, layer.k_norm_weight, layer.eps);
            rotate(key, layer.rotary_key, layer.rotary, token.position);
            divide(latent, layer.head_size, layer.v_scale), divide(key, layer.rotary_key, layer.k_scale);
            (layer.is_fp8 ? write_head<fp8> : write_head<bf16>)(latent, true, 0, layer, state, batch, token);
            rms_norm(query, into.inputs, layer.q_norm_weight, layer.eps);
            emit(query, into, out, line);
        });
    }
};

struct RotateQueries {
    const float* product;
    int64_t width;
    Attention layer;
    Items tokens;
    bf16* q;

    void run() const {
        const int64_t size = width / layer.heads;
        const float ratio = layer.k_scale / layer.v_scale;
        pool->each(*tokens.count, 8 * width * *tokens.count, [&](int64_t line) {
            float* x = scratch<float, RotateQueries>(width);
            read_product(x, width, product + line * width, 1, 0);
            for (float* turned = x + size - layer.rotary_key; turned < x + width; turned += size) {
                rotate(turned, layer.rotary_key, layer.rotary, tokens.table[line].position);
                SIMD for (int64_t i = 0; i < layer.rotary_key; i++) turned[i] *= ratio;
            }
            SIMD for (int64_t i = 0; i < width; i++) q[line * width + i] = to_bf16(x[i]);
        });
    }
};

struct ByHead {
    Activations x;
    Weight weight;
    Items tokens;
    int64_t rounded;
    void* out;

    void run() const {
        const int64_t rows = *tokens.count, heads = weight.experts, outputs = weight.outputs;
        pool->each(rows ? heads : 0, rows * heads * outputs * weight.inputs, [&](int64_t head) {
            const Inputs inputs(weight, rows, scratch<uint32_t, ByHead>(rows * Inputs::row_size(weight)));
            for (int64_t row = 0; row < rows; row++) lay_out(x, row * heads + head, weight, inputs, row);
            for (int64_t first = 0; first < outputs; first += PANEL) {
                const int64_t n = std::min<int64_t>(PANEL, outputs - first);
                multiply_group(
                    inputs, expert_of(weight, head), first, n, [](int64_t) { return (const float*)nullptr; },
                    [&](int64_t row, const float* values) {
                        const int64_t at = (row * heads + head) * outputs + first;
                        if (rounded) SIMD for (int64_t i = 0; i < n; i++)((bf16*)out)[at + i] = to_bf16(values[i]);
                        else std::memcpy((float*)out + at, values, 4 * n);
                    });
            }
        });
    }
};
