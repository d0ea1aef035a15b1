// How weights are laid out, and how they are widened in registers.
//
// A panel is PANEL outputs. For every 32-bit word of inputs (four FP8 or INT8, or two BF16) it has that word of each
// output. The left halves of all panels come first, then the right halves: two sequential streams read faster than one.
#pragma once
#include "pool.h"
#include "tables.h"

constexpr int PANEL = 4 * LANES, VECTOR_BYTES = 4 * LANES, HALF_BYTES = 2 * VECTOR_BYTES;

constexpr int DEPTH = PAIRS ? 2 : 1, INT8_DEPTH = VNNI ? 4 : 2;

// For weights of type W: the inputs that one step multiplies, the steps in a word, and the type of the sums.
template <class W>
constexpr int STEP_INPUTS = std::is_same_v<W, int8> ? INT8_DEPTH : DEPTH;
template <class W>
constexpr int WORD_STEPS = sizeof(W) == 4 ? 1 : 4 / sizeof(W) / STEP_INPUTS<W>;
template <class W>
using Sums = std::conditional_t<std::is_same_v<W, int8>, Ints, Floats>;

// Where an input of an output lies among the words of several outputs, in values of type W.
// `interleave` takes each pair of FP8 inputs from its own half of 16 bytes.
template <class W>
INLINE int64_t place_in_words(int64_t output, int64_t input) {
    if (PAIRS && std::is_same_v<W, fp8>) return output / 4 * 16 + input / 2 * 8 + output % 4 * 2 + input % 2;
    return output * 4 / sizeof(W) + input;
}

// Where a word of an output lies, in bytes.
INLINE int64_t packed_offset(const Weight& w, int64_t output, int64_t word) {
    const int64_t words = w.words(), panels = (w.outputs + PANEL - 1) / PANEL;
    return ((output / (PANEL / 2) % 2 * panels + output / PANEL) * words + word) * HALF_BYTES +
           output % (PANEL / 2) * 4;
}

// One matrix of a stack. Its scales keep their stride, which is why `experts` stays.
INLINE Weight expert_of(Weight w, int64_t expert) {
    w.values += expert * 2 * packed_offset(w, PANEL / 2, 0);
    if (w.quantized()) w.scales += expert * w.outputs;
    if (w.bias) w.bias += expert * w.outputs;
    return w;
}

#if PAIRS  // AVX-512 BF16 multiplies two inputs a lane. It flushes subnormals, so FP8 is decoded through tables.
using Bytes = uint8_t __attribute__((vector_size(64)));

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
    return (Ints)(half ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high)
                       : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
#else
    Bytes out;
    for (int i = 0; i < 64; i++) out[i] = (i & 1 ? high : low)[i / 16 * 16 + half * 8 + i % 16 / 2];
    return (Ints)out;
#endif
}

template <class W, bool GUARDED>
INLINE Ints operand(const char* words, int part) {
    if (!std::is_same_v<W, fp8>) return load<Ints>(words);
    Bytes codes = load<Bytes>(words);
    return interleave(look_up(DECODE.low, codes), look_up(DECODE.high, codes) | (codes & 0x80), part);
}

INLINE Floats dot_pairs(Ints w, uint32_t x, Floats sum) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)_mm512_set1_epi32(x));
#else
    return fma((Floats)(w << 16), from_bf16(x), fma((Floats)(w & ~0xFFFF), from_bf16(x >> 16), sum));
#endif
}

INLINE void multiply_add(Ints a, Ints b, uint32_t x, Floats& sum_a, Floats& sum_b) {
    sum_a = dot_pairs(a, x, sum_a), sum_b = dot_pairs(b, x, sum_b);
}
#else
// A load that starts a little early puts the wanted input at the top of each lane, which saves a shift.
// That needs memory that is GUARDED by a few bytes before it.
template <class W, bool GUARDED>
INLINE Ints operand(const char* words, int part) {
    if (WORD_STEPS<W> == 1) return load<Ints>(words);
    if (std::is_same_v<W, int8>) return (Ints)(load<Shorts>(words - 1 + part) >> 8);
    if (sizeof(W) == 2) return part ? load<Ints>(words) & ~0xFFFF : load<Ints>(words) << 16;
    return (GUARDED ? load<Ints>(words - 3 + part) : load<Ints>(words) << 8 * (3 - part)) >> 4 & FP8_FIELDS;
}

INLINE void multiply_add(Ints a, Ints b, const uint32_t& x, Floats& sum_a, Floats& sum_b) {
#if LANES == 8  // with 16 registers, the compiler's own order spills accumulators and halves the speed
    Floats spread, first = sum_a, second = sum_b;
    asm volatile("vbroadcastss %3, %2; vfmadd231ps %2, %4, %0; vfmadd231ps %2, %5, %1"
                 : "+x"(first), "+x"(second), "=&x"(spread)
                 : "m"(x), "x"(a), "x"(b));
    sum_a = first, sum_b = second;
#else
    sum_a = fma((Floats)a, bits<float>(x), sum_a), sum_b = fma((Floats)b, bits<float>(x), sum_b);
#endif
}
#endif

#if VNNI
// VNNI multiplies four unsigned bytes a lane by four signed ones. So INT8 weights are stored raised by INT8_OFFSET,
// and a sum starts from minus that many times the sum of its inputs.
constexpr int INT8_OFFSET = 128;

INLINE uint32_t pack_int8_weights(uint32_t word) { return word ^ 0x80808080; }
INLINE uint32_t pack_int8_inputs(const int8_t* from) { return load<uint32_t>(from); }

INLINE Ints dot_int8(Ints w, uint32_t x, Ints sum) {
#if defined(__AVX512VNNI__) && LANES == 16
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, _mm512_set1_epi32(x));
#else
    UNROLL for (int shift = 0; shift < 32; shift += 8) sum += (w >> shift & 255) * int8_t(x >> shift);
    return sum;
#endif
}
#else
// INT8 is widened to 16 bits, and multiplied two inputs a lane into 32 bits. Unlike the instruction that multiplies
// bytes, that cannot saturate. A word holds its inputs in the order 0, 2, 1, 3, so that one shift widens a pair.
constexpr int INT8_OFFSET = 0;

INLINE uint32_t pack_int8_weights(uint32_t word) {
    return (word & 0xFF0000FF) | (word >> 8 & 0xFF00) | (word << 8 & 0xFF0000);
}
INLINE uint32_t pack_int8_inputs(const int8_t* from) { return uint16_t(from[0]) | uint32_t(from[1]) << 16; }

INLINE Ints dot_int8(Ints w, uint32_t x, Ints sum) {
#if defined(__SSE2__) && LANES == 4
    return sum + (Ints)_mm_madd_epi16((__m128i)w, _mm_set1_epi32(x));
#else
    return sum + (w << 16 >> 16) * int16_t(x) + (w >> 16) * int16_t(x >> 16);
#endif
}
#endif

INLINE void multiply_add(Ints a, Ints b, const uint32_t& x, Ints& sum_a, Ints& sum_b) {
#if LANES == 8 && VNNI
    Ints spread, first = sum_a, second = sum_b;
    asm volatile("vbroadcastss %3, %2;" VNNI_ENCODING "vpdpbusd %2, %4, %0;" VNNI_ENCODING "vpdpbusd %2, %5, %1"
                 : "+x"(first), "+x"(second), "=&x"(spread)
                 : "m"(x), "x"(a), "x"(b));
    sum_a = first, sum_b = second;
#elif LANES == 8  // in this order it needs two spare registers, which is all that there are
    Ints spread, product, first = sum_a, second = sum_b;
    asm volatile("vbroadcastss %4, %2; vpmaddwd %2, %5, %3; vpmaddwd %2, %6, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
                 : "+x"(first), "+x"(second), "=&x"(spread), "=&x"(product)
                 : "m"(x), "x"(a), "x"(b));
    sum_a = first, sum_b = second;
#else
    sum_a = dot_int8(a, x, sum_a), sum_b = dot_int8(b, x, sum_b);
#endif
}

struct Pack {
    Weight from;
    char* to;

    void run() const {
        int64_t words = from.words(), panels = (from.outputs + PANEL - 1) / PANEL;
        pool->each(from.experts * panels, from.experts * from.outputs * words, [&](int64_t task) {
            const int64_t panel = task % panels;
            const char* values = from.values + task / panels * from.outputs * words * 4;
            for (int64_t output = panel * PANEL; output < (panel + 1) * PANEL; output++) {
                char* at = to + task / panels * panels * PANEL * words * 4 + packed_offset(from, output, 0);
                for (int64_t word = 0; word < words; word++, at += HALF_BYTES) {
                    uint32_t value = output < from.outputs ? load<uint32_t>(values + 4 * (output * words + word)) : 0;
                    if (from.is_fp8()) {
                        for (int input : {0, 2})
                            std::memcpy(at - output % 4 * 4 + place_in_words<fp8>(output % 4, input),
                                        (const char*)&value + input, 2);
                    } else {
                        *(uint32_t*)at = from.is_int8() ? pack_int8_weights(value) : value;
                    }
                }
            }
        });
    }
};
