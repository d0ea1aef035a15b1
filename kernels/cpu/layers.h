// The kernels that work on one token at a time: embedding, norms and activation.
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

INLINE void normalize(float* x, int64_t n, const float* norm_weight, float mean_square, float eps) {
    const float factor = 1 / std::sqrt(mean_square + eps);
    if (norm_weight) SIMD for (int64_t i = 0; i < n; i++) x[i] = x[i] * factor * norm_weight[i];
    else SIMD for (int64_t i = 0; i < n; i++) x[i] *= factor;
}

INLINE void rms_norm(float* x, int64_t n, const float* norm_weight, float eps) {
    normalize(x, n, norm_weight, sum_of<true>(x, n) / n, eps);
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
    const float* gate;
    int64_t gate_width;
    double scale;
    Items items;
    int64_t read, write;  // columns of an item, or -1 for its index

    void run() const {
        pool->each(*items.count, 8 * width * *items.count, [&](int64_t line) {
            const int32_t* item = &items.table[line].row;
            const int64_t taken = read < 0 ? line : item[read], at = width * taken;
            const float share = float(update_scale) * (gate ? sigmoid(gate[(taken + 1) * gate_width - 1]) : 1);
            float* x = scratch<float, Place>(width);
            if (parts) read_product(x, width, product + at, parts, part_stride);
            else std::fill(x, x + width, 0.f);
            SIMD for (int64_t i = 0; i < width; i++) x[i] = (source ? source[at + i] : 0) + x[i] * share;
            if (norm_weight) rms_norm(x, width, norm_weight, eps);
            float* to = out + stride * (write < 0 ? line : item[write]) + column;
            SIMD for (int64_t i = 0; i < width; i++) to[i] = x[i] * float(scale);
        });
    }
};

struct Glu {
    const float* product;
    Weight into;
    Items tokens;
    GluKind kind;
    Activations out;

    void run() const {
        constexpr float CLAMP = 7, CLAMPED_SLOPE = 1.702f, GELU_LINEAR = 1.5957691216f, GELU_CUBIC = 0.0713548163f;
        if (kind == GluKind::SILU) join([](float gate, float up) { return silu(gate) * up; });
        else if (kind == GluKind::GELU)
            join([](float gate, float up) {
                return gate * sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)) * up;
            });
        else
            join([](float gate, float up) {
                gate = gate > CLAMP ? CLAMP : gate, up = up > CLAMP ? CLAMP : up < -CLAMP ? -CLAMP : up;
                return gate * sigmoid(CLAMPED_SLOPE * gate) * (up + 1);
            });
    }

    template <class F>
    void join(const F& f) const {
        const int64_t n = into.inputs;
        if (into.input_mean) prefetch_vector(into.input_mean, n);
        pool->each(*tokens.count, 32 * n * *tokens.count, [&](int64_t line) {
            const float* both = product + 2 * n * line;
            float* x = scratch<float, Glu>(n);
            for (int64_t first = 0; first < n; first += WIDTH_MULTIPLE) {
                for (const float* half : {both, both + n}) prefetch_product(half + first, WIDTH_MULTIPLE);
                SIMD for (int64_t i = first; i < first + WIDTH_MULTIPLE; i++) x[i] =
                    f(round_bf16(both[i]), round_bf16(both[n + i]));
            }
            emit(x, into, out, line);
        });
    }
};
