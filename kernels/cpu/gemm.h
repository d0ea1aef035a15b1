// Matrix products that stream packed weights once.
// An output is one accumulator that takes the inputs in order, whatever the number of rows.
#pragma once
#include "weights.h"

constexpr int ACCUMULATORS = LANES == 16 ? 24 : 12;  // registers that operands leave free
constexpr int BLOCK_ROWS = ACCUMULATORS / 2;         // the most that one pass over the weights takes
constexpr int EVEN_ROWS = 6;                         // of each block, where several are needed
constexpr int MAX_GROUP = 128;
constexpr int64_t STRETCH = 128;  // steps of a panel that all rows take before any goes on
constexpr int PREFETCH = 2048;    // bytes ahead, of a stream that is read once

// The vectors of outputs that the registers hold for each of M rows: a panel, or half of one.
template <int M>
constexpr int VECTORS = 4 * M <= ACCUMULATORS ? 4 : 2;

// sums[m][v] += one word of each output of `vector(v)`, times its inputs from `x + m * X_STRIDE` on.
template <class W, int64_t X_STRIDE, bool GUARDED, int M, int V, class Sum, class Vector>
INLINE void multiply_word(const Vector& vector, const uint32_t* x, Sum (&sums)[M][V]) {
    UNROLL for (int part = 0; part < WORD_STEPS<W>; part++) UNROLL for (int v = 0; v < V; v += 2) {
        const Ints a = operand<W, GUARDED>(vector(v), part), b = operand<W, GUARDED>(vector(v + 1), part);
        UNROLL for (int m = 0; m < M; m++) multiply_add(a, b, x[m * X_STRIDE + part], sums[m][v], sums[m][v + 1]);
    }
}

// The weights that a block of rows fetches while it multiplies: `bytes` of each half of a panel, from `from` on.
struct Ahead {
    const char* from;
    int64_t gap, bytes;
};

// sums[M][PANEL] += x[M][STRETCH] times `words` words of a panel whose halves lie `gap` bytes apart.
// W is uint32_t for a stretch widened beforehand. A first stretch takes its rows' `starts` in place of their sums.
template <class W, int M, class Sum>
void multiply_stretch(const char* weights, int64_t gap, const uint32_t* x, int64_t words, const uint32_t* starts,
                      Sum* sums, const Ahead& ahead) {
    constexpr int V = VECTORS<M>, PARTS = WORD_STEPS<W>;
    const int64_t pace = (uint32_t(ahead.bytes * V / 4) + uint32_t(words) - 1) / uint32_t(words);
    const char* fetched = ahead.from;
    for (int first = 0; first < 4; first += V, weights += gap) {
        Sum acc[M][V];
        if (starts)
            UNROLL for (int m = 0; m < M; m++) UNROLL for (int v = 0; v < V; v++) acc[m][v] =
                Sum(Ints{} + int32_t(starts[m]));
        else UNROLL for (int m = 0; m < M; m++) UNROLL for (int v = 0; v < V; v++) acc[m][v] = sums[4 * m + first + v];
        const char *at = weights, *next_block = (const char*)(x + M * STRETCH);
        for (const uint32_t *inputs = x, *end = x + words * PARTS; inputs < end; at += HALF_BYTES, inputs += PARTS) {
            UNROLL for (int line = 0; line < V * VECTOR_BYTES / 2; line += 64) __builtin_prefetch(fetched + line),
                __builtin_prefetch(fetched + ahead.gap + line);
            fetched += pace;
            // A prompt's inputs outgrow the caches. Its blocks are this large, and its weights widened if they need it.
            if (M >= EVEN_ROWS - 1 && PARTS == 1) __builtin_prefetch(next_block), next_block += 4 * M;
            multiply_word<W, STRETCH, true>([&](int v) { return at + v / 2 * gap + v % 2 * VECTOR_BYTES; }, inputs,
                                            acc);
        }
        UNROLL for (int m = 0; m < M; m++) UNROLL for (int v = 0; v < V; v++) sums[4 * m + first + v] = acc[m][v];
    }
}

// Calls `f` with `rows` as a compile-time constant.
template <int M = BLOCK_ROWS, class F>
INLINE void with_rows(int rows, const F& f) {
    if (rows == M) f(std::integral_constant<int, M>());
    else if constexpr (M > 1) with_rows<M - 1>(rows, f);
}

// The inputs of a product, in the order in which they are read: [stretch][row][STRETCH]. Then comes the value from
// which each row's sums start, whose bits are 0 unless they are INT8's.
struct Inputs {
    int64_t rows, steps, blocks;
    uint32_t* data;

    Inputs(const Weight& w, int64_t rows, uint32_t* data)
        : rows(rows),
          steps(steps_of(w)),
          blocks(rows <= BLOCK_ROWS ? 1 : (rows + EVEN_ROWS - 1) / EVEN_ROWS),
          data(data) {}

    static int64_t steps_of(const Weight& w) { return w.inputs / (w.is_int8() ? INT8_DEPTH : DEPTH); }
    static int64_t row_size(const Weight& w) { return padded(steps_of(w)) + LANES; }
    static int64_t padded(int64_t steps) { return (steps + STRETCH - 1) / STRETCH * STRETCH; }

    uint32_t& start_of(int64_t row) const { return data[rows * padded(steps) + row]; }

    template <class F>
    INLINE void each_block(int64_t step, const F& f) const {
        const int64_t length = std::min(STRETCH, steps - step);
        const uint32_t least = uint32_t(rows) / uint32_t(blocks), larger = rows - least * blocks;
        for (int64_t block = 0, row = 0; block < blocks; block++)  // 13 rows are 5 + 4 + 4
            with_rows(least + (block < larger), [&](auto M) {
                f(M, row, data + step * rows + row * STRETCH, length);
                row += M;
            });
    }
};

// What rows from `row` on fetch while they multiply `bytes` of each half from `weights` on. Several passes share the
// fetching of as many bytes again, so that the memory is busy during all of them.
template <int M>
INLINE Ahead ahead_of(const char* weights, int64_t gap, int64_t bytes, const Inputs& x, int64_t row) {
    if (x.blocks == 1 && VECTORS<M> == 4) return {weights + PREFETCH, gap, bytes};
    const uint32_t share = (uint32_t(bytes) + uint32_t(x.rows) - 1) / uint32_t(x.rows);
    return {weights + bytes + share * row, gap, share * M};
}

// `done(row, rows)` is called as soon as a block's sums are whole, so that its stores drain behind the next block.
template <class W, class Done>
void multiply_panel(const char* panel, int64_t gap, const Inputs& x, Sums<W>* sums, const Done& done) {
    constexpr int PARTS = WORD_STEPS<W>;
    // Widening takes slots from the multipliers, so many rows share it, through the first-level cache.
    const bool widened = PARTS > 1 && x.blocks >= (PAIRS ? 3 : 4);
    for (int64_t step = 0; step < x.steps; step += STRETCH) {
        const int64_t words = std::min(STRETCH, x.steps - step) / PARTS;
        Ints wide[2][STRETCH][2];
        for (int64_t word = 0; widened && word < words; word++)
            UNROLL for (int part = 0; part < PARTS; part++) UNROLL for (int v = 0; v < 4; v++)
                wide[v / 2][word * PARTS + part][v % 2] =
                    operand<W, true>(panel + v / 2 * gap + word * HALF_BYTES + v % 2 * VECTOR_BYTES, part);
        x.each_block(step, [&](auto M, int64_t row, const uint32_t* inputs, int64_t length) {
            const uint32_t* starts = step ? nullptr : &x.start_of(row);
            const Ahead ahead = ahead_of<M>(panel, gap, words * HALF_BYTES, x, row);
            if (widened)
                multiply_stretch<uint32_t, M>((const char*)wide, sizeof wide[0], inputs, length, starts, sums + 4 * row,
                                              ahead);
            else multiply_stretch<W, M>(panel, gap, inputs, words, starts, sums + 4 * row, ahead);
            if (step + STRETCH >= x.steps) done(row, M);
        });
        panel += words * HALF_BYTES;
    }
}

// The same for a weight with block scales, of which `count` outputs from `first` on are in this panel.
template <class Scales>
void multiply_blocks(const Weight& w, int64_t first, int64_t count, const Inputs& x, const Scales& scales_of,
                     Floats* sums) {
    const bool blocked_inputs = w.input_format() == InputFormat::FP8_BLOCKS;
    constexpr int PARTS = WORD_STEPS<fp8>, STEPS = BLOCK / DEPTH;
    const int64_t gap = packed_offset(w, PANEL / 2, 0);
    std::fill(sums, sums + 4 * x.rows, Floats{});
    for (int64_t step = 0; step < x.steps; step += STEPS) {
        const int64_t block = step / STEPS;
        Floats scales[4] = {};
        std::memcpy(scales, w.scales + block * w.experts * w.outputs + first, 4 * count);
        const char* weights = w.values + packed_offset(w, first, step / PARTS);
        const int64_t within = step % STRETCH, words = std::min<int64_t>(STEPS, x.steps - step) / PARTS;
        x.each_block(step - within, [&](auto M, int64_t row, const uint32_t* inputs, int64_t) {
            Floats partial[4 * M];
            const Ahead ahead = ahead_of<M>(weights, gap, words * HALF_BYTES, x, row);
            multiply_stretch<fp8, M>(weights, gap, inputs + within, words, &x.start_of(row), partial, ahead);
            for (int m = 0; m < M; m++) {
                const float input_scale = blocked_inputs ? scales_of(row + m)[block] : 1;
                for (int v = 0; v < 4; v++) sums[4 * (row + m) + v] += partial[4 * m + v] * (scales[v] * input_scale);
            }
        });
    }
}

// Copies a line of activations into its row of the inputs.
INLINE void lay_out(const Activations& x, int64_t line, const Weight& w, const Inputs& inputs, int64_t row) {
    const float raise = w.is_fp8() && !PAIRS ? RAISE : 1;
    int32_t total = 0;
    for (int64_t step = 0; step < inputs.steps; step += STRETCH) {
        uint32_t* to = inputs.data + step * inputs.rows + row * STRETCH;
        const int64_t length = std::min(STRETCH, inputs.steps - step);
        if (w.is_int8()) {
            const int8_t* from = x.values_of<int8_t>(line, w) + step * INT8_DEPTH;
            SIMD for (int64_t k = 0; k < length; k++) to[k] = pack_int8_inputs(from + INT8_DEPTH * k);
            for (int64_t k = 0; k < length * INT8_DEPTH; k++) total += from[k];
        } else {
            const bf16* from = x.values_of<bf16>(line, w) + step * DEPTH;
            for (int64_t k = 0; k < length; k++)
                to[k] = PAIRS ? load<uint32_t>(from + 2 * k) : bits<uint32_t>(from_bf16(from[k]) * raise);
        }
    }
    inputs.start_of(row) = -INT8_OFFSET * total;
}

// Hands `epilogue(row, values)` each row's scaled product for `count` outputs. `scales_of(row)` is that row's
// `Activations::scales_of`.
template <class Scales, class Epilogue>
void multiply_group(const Inputs& inputs, const Weight& w, int64_t first, int64_t count, const Scales& scales_of,
                    const Epilogue& epilogue) {
    const int64_t rows = inputs.rows, gap = packed_offset(w, PANEL / 2, 0);
    float* sums = scratch<float, Weight>(rows * MAX_GROUP);  // under INT8 weights, it holds int32
    if (w.quantized()) prefetch_vector(w.scales + first, count);
    if (w.bias) prefetch_vector(w.bias + first, count);
    const bool is_int8 = w.is_int8(), scaled = w.quantized() && !w.blocked(), by_token = w.scaled_by_token();
    const float restore = w.is_fp8() && !PAIRS ? RESTORE : 1;
    const float *scales = scaled ? w.scales + first : nullptr, *bias = w.bias ? w.bias + first : nullptr;
    auto finish = [&](int64_t row) {
        float line[MAX_GROUP];
        const float scale = by_token ? *scales_of(row) : 1;
        for (uint64_t i = 0; i < uint64_t(count); i += LANES) {
            Floats value = load<Floats>(sums + (i / PANEL * rows + row) * PANEL + i % PANEL);
            if (is_int8) value = __builtin_convertvector((Ints)value, Floats);
            value = value * restore * scale;
            if (scales) value *= load_some(scales + i, count - i);
            if (bias) value += load_some(bias + i, count - i);
            store(line + i, value);
        }
        epilogue(row, line);
    };
    for (int64_t column = 0; column < count; column += PANEL) {
        const char* panel = w.values + packed_offset(w, first + column, 0);
        Floats* into = (Floats*)(sums + column * rows);
        auto done = [&](int64_t row, int64_t n) __attribute__((noinline)) {
            for (int64_t m = 0; m < n && column + PANEL >= count; m++) finish(row + m);
        };
        if (w.blocked()) {
            multiply_blocks(w, first + column, std::min<int64_t>(PANEL, count - column), inputs, scales_of, into);
            done(0, rows);
        } else if (w.is_int8()) multiply_panel<int8>(panel, gap, inputs, (Ints*)into, done);
        else if (w.is_fp8()) multiply_panel<fp8>(panel, gap, inputs, into, done);
        else multiply_panel<bf16>(panel, gap, inputs, into, done);
    }
}

// Hands `epilogue(row, first output, values, count)` the scaled product, `group` outputs at a time, from any thread.
template <class Epilogue>
void multiply(const Activations& x, const Weight& w, int64_t rows, int64_t group, const Epilogue& epilogue) {
    if (!rows) return;
    const Inputs inputs(w, rows, scratch<uint32_t, Inputs>(rows * Inputs::row_size(w)));
    pool->each(rows, rows * inputs.steps, [&](int64_t row) { lay_out(x, row, w, inputs, row); });
    pool->each((w.outputs + group - 1) / group, rows * w.outputs * w.inputs, [&](int64_t task) {
        const int64_t first = task * group, count = std::min(group, w.outputs - first);
        multiply_group(
            inputs, w, first, count, [&](int64_t row) { return x.scales_of(row, w); },
            [&](int64_t row, float* values) { epilogue(row, first, values, count); });
    });
}

struct Linear {
    Activations x;
    Weight weight;
    Items tokens;
    float* product;

    void run() const {
        multiply(x, weight, *tokens.count, PANEL, [&](int64_t row, int64_t first, const float* values, int64_t count) {
            float* to = product + row * weight.outputs + first;
            if (count == PANEL) std::memcpy(to, values, 4 * PANEL);  // a constant size is inlined
            else std::memcpy(to, values, 4 * count);
            if (row + EVEN_ROWS < *tokens.count)  // rows lie too far apart for the hardware to prefetch
                for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(to + EVEN_ROWS * weight.outputs + i, 1);
        });
    }
};
