// Matrix products that stream packed weights once and widen them in registers.
//
// Weights lie in panels of PANEL outputs, each one contiguous: for every 32-bit word of inputs (four FP8 or two BF16),
// that word of each output. An output is one accumulator that takes the inputs in order, whatever the number of rows.
#pragma once
#include "pool.h"
#include "tables.h"

constexpr int PANEL = 4 * LANES;
constexpr int BLOCK_ROWS = 6;
constexpr int ACCUMULATORS = LANES == 16 ? 24 : 12;  // registers that operands leave free
constexpr int PREFETCH = 3072;                       // bytes ahead

#if PAIRS  // AVX-512 BF16 multiplies two inputs a lane. It flushes subnormals, so FP8 is decoded through tables.
using Bytes = uint8_t __attribute__((vector_size(64)));
constexpr int DEPTH = 2;

struct DecodeTables {
    uint8_t low[128], high[128];
    constexpr DecodeTables() : low(), high() {
        for (int code = 1; code < 128; code++) {
            int exponent = code >> 3, fraction = code & 7;
            if (exponent == 0)
                for (exponent = 1; fraction < 8; fraction <<= 1) exponent--;
            int value = (exponent + 120) << 7 | (fraction & 7) << 4;
            low[code] = value & 255, high[code] = value >> 8;
        }
    }
};
constexpr DecodeTables DECODE;

INLINE Bytes look_up(const uint8_t* table, Bytes codes) {
#if defined(__AVX512VBMI__)
    return (Bytes)_mm512_permutex2var_epi8(load<__m512i>(table), (__m512i)codes, load<__m512i>(table + 64));
#else
    for (int i = 0; i < 64; i++) codes[i] = table[codes[i] & 127];
    return codes;
#endif
}

INLINE Ints interleave(Bytes low, Bytes high, int half) {  // within each 16 bytes
#if defined(__AVX512BW__)
    return (Ints)(half ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high) : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
#else
    Bytes out;
    for (int i = 0; i < 64; i++) out[i] = (i & 1 ? high : low)[i / 16 * 16 + half * 8 + i % 16 / 2];
    return (Ints)out;
#endif
}

template <class W> INLINE Ints operand(const char* words, int part) {
    if (sizeof(W) == 2) return load<Ints>(words);
    Bytes codes = load<Bytes>(words);
    return interleave(look_up(DECODE.low, codes), look_up(DECODE.high, codes) | (codes & 0x80), part);
}

INLINE Floats multiply_add(Ints w, uint32_t x, Floats sum) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)_mm512_set1_epi32(x));
#else
    return fma((Floats)(w << 16), from_bf16(x), fma((Floats)(w & ~0xFFFF), from_bf16(x >> 16), sum));
#endif
}
#else
constexpr int DEPTH = 1;

// A load that starts a little early puts the wanted input at the top of each lane, which saves a shift.
template <class W> INLINE Ints operand(const char* words, int part) {
    if (sizeof(W) == 2) return part ? load<Ints>(words) & ~0xFFFF : load<Ints>(words) << 16;
    return load<Ints>(words - 3 + part) >> 4 & FP8_FIELDS;
}

INLINE Floats multiply_add(Ints w, uint32_t x, Floats sum) { return fma((Floats)w, bits<float>(x), sum); }
#endif

struct Pack {
    Weight from;
    char* to;

    void run() const {
        int64_t words = from.inputs / (from.scales ? 4 : 2), panels = (from.outputs + PANEL - 1) / PANEL;
        pool->each(panels, from.outputs * words, [&](int64_t panel) {
            for (int column = 0; column < PANEL; column++) {
                int64_t output = panel * PANEL + column;
                for (int64_t word = 0; word < words; word++) {
                    uint32_t value = output < from.outputs ? load<uint32_t>(from.values + 4 * (output * words + word)) : 0;
                    char* line = to + 4 * PANEL * (panel * words + word);
                    if (PAIRS && from.scales) {  // `interleave` takes each pair from its own half of 16 bytes
                        bf16* pairs = (bf16*)line + column / 4 * 8 + column % 4;
                        pairs[0] = bf16(value), pairs[4] = bf16(value >> 16);
                    } else {
                        ((uint32_t*)line)[column] = value;
                    }
                }
            }
        });
    }
};

// sums[M][PANEL] = x[inputs / DEPTH][M] times a panel. With many rows, the registers hold half a panel at a time.
template <class W, int M> void multiply_panel(const char* panel, const uint32_t* x, int64_t words, Floats* sums) {
    constexpr int V = 4 * M <= ACCUMULATORS ? 4 : 2, PARTS = 4 / sizeof(W) / DEPTH;
    const int64_t stretch = V == 4 ? words : 32;  // short, so that both halves keep memory busy
    for (int i = 0; i < 4 * M; i++) sums[i] = Floats{};
    for (int64_t begin = 0; begin < words; begin += stretch) {
        for (int half = 0; half < 4; half += V) {
            Floats acc[M][V];
            UNROLL for (int m = 0; m < M; m++) UNROLL for (int v = 0; v < V; v++) acc[m][v] = sums[4 * m + half + v];
            const char* at = panel + 4 * (begin * PANEL + half * LANES);
            const uint32_t* inputs = x + begin * PARTS * M;
            for (int64_t left = std::min(stretch, words - begin); left; left--, at += 4 * PANEL, inputs += PARTS * M) {
                UNROLL for (int line = 0; line < 4 * V * LANES; line += 64) __builtin_prefetch(at + PREFETCH + line);
                UNROLL for (int part = 0; part < PARTS; part++) UNROLL for (int v = 0; v < V; v += 2) {
                    Ints a = operand<W>(at + 4 * LANES * v, part), b = operand<W>(at + 4 * LANES * (v + 1), part);
                    UNROLL for (int m = 0; m < M; m++) {
                        acc[m][v] = multiply_add(a, inputs[part * M + m], acc[m][v]);
                        acc[m][v + 1] = multiply_add(b, inputs[part * M + m], acc[m][v + 1]);
                    }
                }
            }
            UNROLL for (int m = 0; m < M; m++) UNROLL for (int v = 0; v < V; v++) sums[4 * m + half + v] = acc[m][v];
        }
    }
}

// Calls `f` with `rows` as a compile-time constant.
template <int M = BLOCK_ROWS, class F> INLINE void with_rows(int rows, const F& f) {
    if (rows == M) f(std::integral_constant<int, M>());
    else if constexpr (M > 1) with_rows<M - 1>(rows, f);
}

// Hands `epilogue(row, first output, values, count)` the scaled product, `group` outputs at a time, from any thread.
template <class Epilogue>
void multiply(const Activations& x, const Weight& w, int64_t rows, int64_t group, const Epilogue& epilogue) {
    if (!rows) return;
    const int64_t steps = w.inputs / DEPTH, words = w.inputs / (w.scales ? 4 : 2);
    const int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    const bool raised = w.scales && !PAIRS;
    auto first_row = [&](int64_t block) { return block * rows / blocks; };  // even blocks: seven rows are 3 + 4

    uint32_t* packed = scratch<uint32_t, Pack>(rows * steps);
    pool->each(blocks, 4 * rows * steps, [&](int64_t block) {
        with_rows(first_row(block + 1) - first_row(block), [&](auto M) {
            const bf16* from = x.values + first_row(block) * w.inputs;
            uint32_t* to = packed + first_row(block) * steps;
            const float raise = raised ? RAISE : 1;
            for (int64_t k = 0; k < steps; k++) for (int m = 0; m < M; m++) {
                const bf16* at = from + m * w.inputs + k * DEPTH;
                to[k * M + m] = PAIRS ? load<uint32_t>(at) : bits<uint32_t>(from_bf16(*at) * raise);
            }
        });
    });

    pool->each((w.outputs + group - 1) / group, rows * w.outputs * w.inputs, [&](int64_t task) {
        const int64_t first = task * group, count = std::min(group, w.outputs - first);
        float* values = scratch<float, Weight>(BLOCK_ROWS * group);
        for (int64_t block = 0; block < blocks; block++) {
            const int64_t row = first_row(block), height = first_row(block + 1) - row;
            for (int64_t column = 0; column < count; column += PANEL) {
                Floats sums[4 * BLOCK_ROWS];
                const char* panel = w.values + 4 * (first + column) * words;
                with_rows(height, [&](auto M) {
                    (w.scales ? multiply_panel<fp8, M> : multiply_panel<bf16, M>)(panel, packed + row * steps, words, sums);
                });
                for (int m = 0; m < height; m++) std::memcpy(values + m * group + column, sums + 4 * m, 4 * PANEL);
            }
            for (int m = 0; m < height; m++) {
                float* line = values + m * group;
                if (w.scales) {
                    const float restore = raised ? RESTORE : 1, scale = x.scales[row + m];
                    SIMD for (int64_t i = 0; i < count; i++) line[i] = line[i] * restore * scale * w.scales[first + i];
                }
                if (w.bias) SIMD for (int64_t i = 0; i < count; i++) line[i] += w.bias[first + i];
                epilogue(row + m, first, line, count);
            }
        }
    });
}

struct Linear {
    Activations x;
    Weight weight;
    Items tokens;
    float* product;

    void run() const {
        // Many rows: a block of them is reused from the cache by several panels. Few: small tasks balance better.
        int64_t group = *tokens.count > 4 * BLOCK_ROWS && weight.inputs <= 4096 ? 2 * PANEL : PANEL;
        multiply(x, weight, *tokens.count, group, [&](int64_t row, int64_t first, const float* values, int64_t count) {
            std::memcpy(product + row * weight.outputs + first, values, 4 * count);
        });
    }
};

// The memory's own speed, with the same threads and prefetching, as a yardstick for the kernels.
struct Read {
    const char* data;
    int64_t bytes;
    int32_t* checksum;

    void run() const {
        constexpr int64_t CHUNK = 1 << 16;
        pool->each(bytes / CHUNK, bytes, [&](int64_t task) {
            Ints sum = {};
            for (const char *at = data + task * CHUNK, *end = at + CHUNK; at < end; at += 64) {
                __builtin_prefetch(at + PREFETCH);
                UNROLL for (int i = 0; i < 64; i += 4 * LANES) sum ^= load<Ints>(at + i);
            }
            int32_t folded = 0;
            UNROLL for (int lane = 0; lane < LANES; lane++) folded ^= sum[lane];
            __atomic_fetch_xor(checksum, folded, __ATOMIC_RELAXED);
        });
    }
};
