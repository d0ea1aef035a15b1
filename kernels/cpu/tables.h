// The device's tables, as fp8spec/layout.py names them, and the bundles of fp8spec/kernels/tensors.py.
// Every field of a bundle is eight bytes wide: fp8spec/kernels/cpu/calls.py writes them in this order.
#pragma once
#include "simd.h"

constexpr int BLOCK = 128, ROTATION = 64, BINS = 16, EXCERPT = 96, MAX_BIASES = 1024, MAX_BANS = 1344;
constexpr int MAX_HEAD_SIZE = 576, MAX_EXPERTS = 512;  // the sizes of arrays on the stack
constexpr int WIDTH_MULTIPLE = 32;                     // of the inputs of every matrix
constexpr int DELTA_HEAD = 128, TAPS = 4, PENDING = 16, RECENT = PENDING + TAPS - 1;

// `WeightFormat.code` and `InputFormat`, of fp8spec/kernels/formats.py.
enum Format : int64_t {
    BF16,
    FP8,
    FP8_WEIGHT_ONLY,
    FP8_BLOCKS,
    FP8_BLOCKS_PER_TOKEN,
    FP8_BLOCKS_WEIGHT_ONLY,
    INT8,
    INT8_ROTATED,
    FORMATS
};
enum class InputFormat { BF16, FP8, FP8_BLOCKS, INT8, INT8_ROTATED };
struct FormatTraits {
    InputFormat inputs;
    bool fp8, blocked, int8;
};
constexpr FormatTraits TRAITS[] = {
    {InputFormat::BF16, false, false, false},         // BF16
    {InputFormat::FP8, true, false, false},           // FP8
    {InputFormat::BF16, true, false, false},          // FP8_WEIGHT_ONLY
    {InputFormat::FP8_BLOCKS, true, true, false},     // FP8_BLOCKS
    {InputFormat::FP8, true, true, false},            // FP8_BLOCKS_PER_TOKEN
    {InputFormat::BF16, true, true, false},           // FP8_BLOCKS_WEIGHT_ONLY
    {InputFormat::INT8, false, false, true},          // INT8
    {InputFormat::INT8_ROTATED, false, false, true},  // INT8_ROTATED
};
static_assert(sizeof TRAITS / sizeof *TRAITS == FORMATS);

enum Fault { NOT_FINITE = 1, NOTHING_ALLOWED = 2 };
enum Noise { SHARED, DRAFT, ACCEPT };
enum Reads : int64_t { UNSEEN, NEWEST, VERIFIED };
enum class GluKind : int64_t { SILU, GELU, CLAMPED };

struct Slot {
    int32_t length, cached, draft_cached, prompt, limit;
    uint32_t seed_low, seed_high;
    int32_t needs_logits, top_k, logprobs, biases, bans, masked, clipped, faults, unused;
};
struct Sampling {
    float temperature, top_p, min_p, repetition, frequency, presence, unused[2];
};
struct Ban {
    int32_t token, until, prefix[30];
};
struct Row {
    int32_t slot, feed, samples, draft_feed, drafts_left, proposal, may_copy, excerpt;
    int32_t proposed, submitted, match, copied, guess, emitted, fault, sample_start, first, count;
    int32_t draft_cached, clipped, unused[12], drafts[16], confidence[16], tokens[16];
};
struct Policy {
    float acceptance[BINS], keep[BINS], go[BINS], copy_alone[BINS], copy_instead[BINS];
};
struct Span {
    int32_t slot, first, start, count, sample_start, samples, unused[2];
};
struct Item {
    int32_t row, slot, position, source;
};

struct Weight {
    const char* values;
    int64_t outputs, inputs;
    const float *scales, *bias;
    double input_scale;  // 0 for a scale per token
    int64_t experts;
    Format format;
    const float* input_mean;

    bool is_fp8() const { return TRAITS[format].fp8; }
    bool is_int8() const { return TRAITS[format].int8; }
    bool quantized() const { return is_fp8() || is_int8(); }
    bool blocked() const { return TRAITS[format].blocked; }
    InputFormat input_format() const { return TRAITS[format].inputs; }
    bool scaled_by_token() const { return is_int8() || input_format() == InputFormat::FP8; }
    int64_t words() const { return inputs / (quantized() ? 4 : 2); }  // of 32 bits, for each output
    int64_t blocks() const { return (inputs + BLOCK - 1) / BLOCK; }
};
struct Activations {
    void* values;  // int8_t as the input of an INT8 weight, else bf16
    float* scales;

    template <class T>
    T* values_of(int64_t token, const Weight& w) const {
        return static_cast<T*>(values) + token * w.inputs;
    }

    // Where the scales of one token begin, as the input of `w`. BF16 inputs have none.
    float* scales_of(int64_t token, const Weight& w) const {
        if (w.input_format() == InputFormat::BF16) return nullptr;
        return scales + token * (w.input_format() == InputFormat::FP8_BLOCKS ? w.blocks() : 1);
    }
};
struct Attention {
    int64_t heads, kv_heads, head_size, page_size;
    const float* rotary;
    char *keys, *values;  // [page, kv_head, runs]: see RUN in layers.h
    int64_t is_fp8;
    double k_scale, v_scale;
    int64_t window;
    const float *q_norm_weight, *k_norm_weight;
    double eps;
    int64_t fp8_products;
    double score_scale;  // k_scale times the softmax scale
    const float* key_balance;
    int64_t causal, v_norm;
    const float* sinks;
    int64_t gated, rotary_key;

    int64_t key_size() const { return head_size + rotary_key; }
    int64_t qkv_width() const { return ((1 + gated) * heads + 2 * kv_heads) * head_size; }
};
struct DeltaRule {
    int64_t key_heads, value_heads;
    const float *taps, *rates, *time_bias, *norm_weight;
    double eps;
    float* states;
    int32_t* held;
    float* pending;
    bf16* recent;
    int64_t channels, line;

    int64_t qkvz_width() const { return channels + value_heads * DELTA_HEAD; }
};
struct Items {
    Item* table;
    int32_t* count;
};
struct Router {
    Weight weight;
    int64_t top_k, renormalize;
    int16_t* recent;
    const float* choice_bias;
    int64_t groups, top_groups;
    const float* share_scales;
    int64_t experts;
};
struct Routes {
    float* shares;
    int32_t *pairs, *count, *starts;
    int64_t bound, top_k;
};
struct DraftPass {
    Reads reads;
    int64_t limit, shift, block, mask_token, fill_in;
};
struct HeadExtras {
    const int32_t* token_ids;
    const float *block_logits, *confidence_bias;
    double cap;
    int64_t width;  // of the block's logits

    const float* next_line(const Row& row) const { return block_logits + (row.sample_start + row.proposed) * width; }
};
struct Batch {
    int64_t rows, draft;
    Span* spans;
    Items tokens, samples;
};
struct State {
    Slot* slots;
    const Sampling* sampling_options;
    int32_t* tokens;
    const int32_t *pages, *bias_ids;
    const float* bias_values;
    const Ban* bans;
    const uint32_t* masks;
    Row* rows;
    const int32_t* excerpts;
    const Policy* policy;
    float *logits, *logprobs;
    int32_t* logprob_ids;
    float* proposals;
    const int32_t* window_pages;  // a layer that uses them is given them as `pages`
    int64_t token_stride, page_stride, mask_lines, logprob_stride;

    int32_t* tokens_of(int slot) const { return tokens + slot * token_stride; }
    const int32_t* pages_of(int slot) const { return pages + slot * page_stride; }
};
