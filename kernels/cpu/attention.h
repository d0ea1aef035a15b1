// Paged attention for prompts, decoding and verification alike.
//
// A *line* is one query head of one token. Up to BLOCK_ROWS lines that share a KV head read the cache together.
// Each score sums over features in order, and each output over positions in order, whatever else is in the block.
#pragma once
#include "cache.h"

constexpr float PROBABILITY_SCALE = 128;             // small probabilities would vanish in FP8 without it
constexpr int CHUNK = 64, CHUNK_RUNS = CHUNK / RUN;  // positions whose scores lie together, for each line
constexpr int RUNS_AHEAD = 2 * CHUNK_RUNS;           // a run is too short for the hardware to prefetch

struct AttentionBlock {
    const Span* span;
    int32_t kv_head, first_line, lines;
};

// One block of M lines, over a cache of type T.
template <class T, int M>
class BlockAttention {
public:
    BlockAttention(const Attention& layer, const State& state, const AttentionBlock& block, const bf16* q)
        : layer(layer), state(state), size(layer.head_size), key_size(layer.key_size()) {
        const int32_t group = layer.heads / layer.kv_heads;
        for (int m = 0; m < M; m++) {
            const int32_t token = (block.first_line + m) / group, next = block.span->first + token + 1;
            const int64_t head = block.kv_head * group + (block.first_line + m) % group;
            at[m] = (block.span->start + token) * layer.heads + head;
            end[m] = layer.causal ? next : block.span->first + block.span->count;
            begin[m] = layer.window ? std::max<int64_t>(next - layer.window, 0) : 0;
            score_scale[m] =
                read_query(q + at[m] * key_size, queries[m]) * float(layer.score_scale * M_LOG2E) * RESTORED;
        }
        low = begin[0] & -RUN, width = end[M - 1] - low, chunks = (width + CHUNK - 1) / CHUNK;
        scores = scratch<float, AttentionBlock>(chunks * M * CHUNK);
        weights = scratch<uint32_t, AttentionBlock>(chunks * M * CHUNK / DEPTH);
    }

    // The thread is likely to take `next` afterwards.
    void run(const AttentionBlock& block, const AttentionBlock& next, float* results) {
        const char** keys = scratch<const char*, AttentionBlock>(2 * chunks * CHUNK_RUNS + RUNS_AHEAD);
        const char** values = list_runs(keys, layer.keys, block, low, end[M - 1], chunks * CHUNK_RUNS);
        const char** later = list_runs(values, layer.values, block, low, end[M - 1], chunks * CHUNK_RUNS);
        const int64_t next_low = layer.window ? std::max<int64_t>(next.span->first + 1 - layer.window, 0) : 0;
        list_runs(later, layer.keys, next, next_low, next.span->first + 1, RUNS_AHEAD);
        if (layer.rotary_key) transpose_latents(values);
        T ends[2][RUN * MAX_HEAD_SIZE];
        if (sizeof(T) > 1) {  // every FP8 code widens to a finite number
            clear_unseen(values, 0, ends[0]);
            clear_unseen(values, (width - 1) / RUN, ends[1]);
        }

        score(keys);
        float totals[M];
        for (int m = 0; m < M; m++) totals[m] = layer.fp8_products ? soften<true>(m) : soften<false>(m);
        Floats sums[M][MAX_HEAD_SIZE / LANES];
        mix(values, sums);
        for (int m = 0; m < M; m++) {
            const float scale = float(layer.v_scale) * RESTORED / totals[m];
            for (int64_t v = 0; v < size / LANES; v++) store(results + at[m] * size + v * LANES, sums[m][v] * scale);
        }
    }

private:
    static constexpr int V = VECTORS<M>, WORD = 4 / sizeof(T), PARTS = WORD_STEPS<T>;
    static constexpr float RAISED = sizeof(T) == 1 && !PAIRS ? RAISE : 1, RESTORED = RAISED > 1 ? RESTORE : 1;

    // `count` runs from that of position `from` on. The last one before `to` stands in for those that are missing.
    const char** list_runs(const char** list, char* cache, const AttentionBlock& block, int64_t from, int64_t to,
                           int64_t count) const {
        const int32_t* pages = state.pages_of(block.span->slot);
        for (int64_t i = 0; i < count; i++)
            *list++ = (const char*)run_of<T>(cache, layer, pages, block.kv_head, std::min(from + i * RUN, to - 1));
        return list;
    }

    // A latent is cached once, as a key. To be mixed, it is laid out again as a value.
    void transpose_latents(const char** values) const {
        const int64_t runs = (width + RUN - 1) / RUN;
        T* copy = scratch<T, BlockAttention>(runs * RUN * size);
        for (int64_t run = 0; run < runs; run++, copy += RUN * size) {
            const T* key = (const T*)values[run];
            for (int64_t i = 0; i < size; i++)
                UNROLL for (int offset = 0; offset < RUN; offset++) copy[place_in_run<T>(size, i, offset)] =
                    key[place_in_run<T>(RUN, offset, i)];
            values[run] = (const char*)copy;
        }
    }

    // A position that no line sees has a weight of 0, which would not cancel a stale NaN.
    void clear_unseen(const char** values, int64_t index, T* copy) const {
        std::memcpy(copy, values[index], RUN * size * sizeof(T));
        values[index] = (const char*)copy;
        for (int64_t offset = 0, position = low + index * RUN; offset < RUN; offset++, position++)
            if (position < begin[0] || position >= end[M - 1])
                for (int64_t i = 0; i < size; i++) copy[place_in_run<T>(size, i, offset)] = 0;
    }

    // Writes `n` numbers that BF16 holds exactly, as the inputs of a product.
    static INLINE void write_inputs(const float* x, int64_t n, uint32_t* to) {
        using Half [[gnu::may_alias]] = bf16;
        if (PAIRS) SIMD for (int64_t i = 0; i < n; i++)((Half*)to)[i] = bf16(bits<uint32_t>(x[i]) >> 16);
        else SIMD for (int64_t i = 0; i < n; i++) to[i] = bits<uint32_t>(x[i] * RAISED);
    }

    // Returns the query's scale.
    float read_query(const bf16* from, uint32_t* to) const {
        float query[MAX_HEAD_SIZE];
        SIMD for (int64_t i = 0; i < key_size; i++) query[i] = from_bf16(from[i]);
        const float scale = layer.fp8_products ? fp8_scale(peak_of(query, key_size)) : 1;
        if (layer.fp8_products) SIMD for (int64_t i = 0; i < key_size; i++) query[i] = round_fp8(query[i] / scale);
        write_inputs(query, key_size, to);
        return scale;
    }

    float* score_at(int m, int64_t offset) const { return scores + (offset / CHUNK * M + m) * CHUNK + offset % CHUNK; }

    void score(const char* const* keys) const {
        for (uint64_t offset = 0; offset < uint64_t(width); offset += V * LANES) {
            Floats sums[M][V] = {};
            const char* const* runs = keys + offset / RUN;
            const uint32_t* query = queries[0];
            for (int64_t byte = offset % RUN * 4, stop = key_size * RUN * sizeof(T); byte < stop; byte += 4 * RUN) {
                UNROLL for (int v = 0; v < V * LANES; v += RUN) __builtin_prefetch(runs[v / RUN + RUNS_AHEAD] + byte);
                multiply_word<T, MAX_HEAD_SIZE / DEPTH, false>(
                    [&](int v) { return runs[v * LANES / RUN] + byte + v * LANES % RUN * 4; }, query, sums);
                query += PARTS;
            }
            float* to = score_at(0, offset);
            UNROLL for (int m = 0; m < M; m++) UNROLL for (int v = 0; v < V; v++)
                store(to + m * CHUNK + v * LANES, sums[m][v]);
        }
    }

    // From a line's scores to its rounded weights. Returns their sum, with any sink's.
    template <bool FP8_PRODUCTS>
    float soften(int m) const {
        for (int64_t offset = 0; offset < begin[m] - low; offset++) *score_at(m, offset) = -INF;
        for (int64_t chunk = (end[m] - low) / CHUNK; chunk < chunks; chunk++) {
            float* x = score_at(m, chunk * CHUNK);
            const int32_t seen = end[m] - low - chunk * CHUNK;
            SIMD for (int32_t i = 0; i < CHUNK; i++) x[i] = i < seen ? x[i] : -INF;
        }
        Floats tops = Floats{} - INF, totals = {};
        for (int64_t chunk = 0; chunk < chunks; chunk++) UNROLL for (int i = 0; i < CHUNK; i += LANES) {
                const Floats x = load<Floats>(score_at(m, chunk * CHUNK) + i);
                tops = x > tops ? x : tops;
            }
        const float scale = score_scale[m], top = std::ceil(max_of((const float*)&tops, LANES) * scale);
        for (int64_t chunk = 0; chunk < chunks; chunk++) {
            const float* x = score_at(m, chunk * CHUNK);
            float rounded[CHUNK];
            SIMD for (int i = 0; i < CHUNK; i++) {
                // Weights below 2^-60 change no sum, and would make products subnormal, which is slow.
                const float power = x[i] * scale - top, weight = power < -60 ? 0 : exp2_within_range(power);
                rounded[i] = FP8_PRODUCTS ? round_fp8(weight * PROBABILITY_SCALE) : round_bf16(weight);
            }
            UNROLL for (int i = 0; i < CHUNK; i += LANES) totals += load<Floats>(rounded + i);
            write_inputs(rounded, CHUNK, weights + (chunk * M + m) * CHUNK / DEPTH);
        }
        const float sink = layer.sinks ? exp2_of(layer.sinks[at[m] % layer.heads] * float(M_LOG2E) - top) : 0;
        return sum_of((const float*)&totals, LANES) + sink * (FP8_PRODUCTS ? PROBABILITY_SCALE : 1);
    }

    void mix(const char* const* values, Floats (&results)[M][MAX_HEAD_SIZE / LANES]) const {
        for (int64_t chunk = 0; chunk < chunks; chunk++) {
            const int64_t runs = std::min<int64_t>(CHUNK_RUNS, (width - chunk * CHUNK + RUN - 1) / RUN);
            for (int64_t first = 0; first < size / LANES; first += V) {
                Floats sums[M][V];
                UNROLL for (int m = 0; m < M; m++) UNROLL for (int v = 0; v < V; v++) sums[m][v] =
                    chunk ? results[m][first + v] : Floats{};
                const uint32_t* weight = weights + chunk * M * CHUNK / DEPTH;
                for (const char *const *run = values + chunk * CHUNK_RUNS, *const *stop = run + runs; run < stop; run++)
                    for (int64_t byte = first * VECTOR_BYTES; byte < RUN / WORD * 4 * size; byte += 4 * size) {
                        UNROLL for (int line = 0; line < V * VECTOR_BYTES; line += 64)
                            __builtin_prefetch(run[RUNS_AHEAD] + byte + line);
                        multiply_word<T, CHUNK / DEPTH, false>([&](int v) { return *run + byte + v * VECTOR_BYTES; },
                                                               weight, sums);
                        weight += PARTS;
                    }
                UNROLL for (int m = 0; m < M; m++) UNROLL for (int v = 0; v < V; v++) results[m][first + v] =
                    sums[m][v];
            }
        }
    }

    const Attention& layer;
    const State& state;
    const int64_t size, key_size;
    int64_t at[M], begin[M], end[M];  // which head of Q each line is, and the positions that it sees
    int64_t low, width, chunks;       // the positions that any sees, from the start of a run
    uint32_t queries[M][MAX_HEAD_SIZE / DEPTH];
    float score_scale[M];
    float* scores;      // [chunks][M][CHUNK]
    uint32_t* weights;  // the same, as inputs
};

struct Attend {
    const bf16* q;
    Attention layer;
    State state;
    Batch batch;
    Weight into;
    const float* qkv;
    Activations out;

    void run() const {
        const int64_t count = *batch.tokens.count, group = layer.heads / layer.kv_heads;
        std::vector<AttentionBlock> blocks;
        int64_t cost = 0;
        for (int32_t head = 0; head < layer.kv_heads && count; head++) {  // outermost, so that threads get equal shares
            for (const Span* span = batch.spans; span < batch.spans + batch.rows; span++) {
                for (int32_t line = 0, lines = span->count * group; line < lines; line += BLOCK_ROWS)
                    blocks.push_back({span, head, line, std::min(BLOCK_ROWS, lines - line)});
                cost += 8 * span->count * group * (span->first + span->count) * layer.head_size;
            }
        }
        float* results = scratch<float, Attend>(count * into.inputs);
        pool->each(blocks.size(), cost, [&](int64_t task) {
            const AttentionBlock &block = blocks[task], &next = blocks[std::min<size_t>(task + 1, blocks.size() - 1)];
            with_rows(block.lines, [&](auto M) {
                if (layer.is_fp8) BlockAttention<fp8, M>(layer, state, block, q).run(block, next, results);
                else BlockAttention<bf16, M>(layer, state, block, q).run(block, next, results);
            });
        });
        pool->each(count, 8 * count * into.inputs, [&](int64_t line) {
            float* x = results + line * into.inputs;
            if (layer.gated) {
                const float* gates = qkv + (line + 1) * layer.qkv_width() - into.inputs;
                SIMD for (int64_t i = 0; i < into.inputs; i++) x[i] *= sigmoid(round_bf16(gates[i]));
            }
            emit(x, into, out, line);
        });
    }
};
