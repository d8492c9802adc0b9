// Attention in a decode step, where each row has one token. A prefix that neighbouring rows share is attended
// in a panel, and then the rest of each path alone. Start at `decode`, at the end.

#include "heads.h"

// Sum each run of LANES numbers, into the first `runs` places. Adding neighbours in pairs, again and again,
// is work for whole vectors, which a sum across lanes is not.
static inline void sum_lanes(float *numbers, int runs) {
#pragma GCC unroll 4
    for (int count = runs * LANES / 2; count >= runs; count /= 2) {
#pragma omp simd
        for (int i = 0; i < count; i++) numbers[i] = numbers[2 * i] + numbers[2 * i + 1];
    }
}

enum { HEAD_VECTORS = WIDE_D / LANES };

static inline void load_head(vector to[HEAD_VECTORS], const number *from) {
#pragma GCC unroll 16
    for (int v = 0; v < HEAD_VECTORS; v++) {
        for (int lane = 0; lane < LANES; lane++) {
            int i = v * LANES + lane;
            to[v][lane] = i < D ? widen(from[i]) : 0;
        }
    }
}

typedef struct {  // one token's softmax so far, for the query heads that share a KV head
    vector q[GROUP][HEAD_VECTORS], sum[GROUP][HEAD_VECTORS];
    float largest[GROUP], total[GROUP];  // as in `attend_panel`
} Softmax;

// Add the next block of the `left` nodes: their scores, then their weights, then their values.
static inline void add_block(Softmax *restrict softmax, const number *keys, const number *values,
                             const int64_t *nodes, int64_t left) {
    int count = smaller(BLOCK, left);
    _Alignas(CACHE_LINE) vector products[GROUP][BLOCK];
    for (int j = 0; j < BLOCK; j++) {
        int64_t node = nodes[smaller(j, count - 1)];  // a short block repeats its last
        vector key[HEAD_VECTORS];
        load_head(key, keys + node * SLOT);
        prefetch(values + node * SLOT, sizeof(number[D]));
        for (int g = 0; g < GROUP; g++) {
            vector product = {0};
            for (int v = 0; v < HEAD_VECTORS; v++) product += softmax->q[g][v] * key[v];
            products[g][j] = product;
        }
    }
    sum_lanes((float *)products, GROUP * BLOCK);

    LOCAL weights[GROUP][BLOCK];
    for (int g = 0; g < GROUP; g++) {
        float *scores = (float *)products + g * BLOCK;
        for (int j = count; j < BLOCK; j++) scores[j] = -INFINITY;  // whole vectors are faster
        float top = softmax->largest[g];
#pragma omp simd reduction(max : top)
        for (int j = 0; j < BLOCK; j++) top = scores[j] > top ? scores[j] : top;
        float added = 0;
#pragma omp simd reduction(+ : added)
        for (int j = 0; j < BLOCK; j++) {
            weights[g][j] = fast_exp(scores[j] - top);
            added += weights[g][j];
        }

        float rescale = fast_exp(softmax->largest[g] - top);
        softmax->largest[g] = top;
        softmax->total[g] = softmax->total[g] * rescale + added;
        for (int v = 0; v < HEAD_VECTORS; v++) softmax->sum[g][v] *= rescale;
    }

    vector sum[GROUP][HEAD_VECTORS];  // a copy, which can stay in registers
    memcpy(sum, softmax->sum, sizeof sum);
    for (int j = 0; j < count; j++) {
        vector value[HEAD_VECTORS];
        load_head(value, values + nodes[j] * SLOT);
        if (BLOCK + j < left) prefetch(keys + nodes[BLOCK + j] * SLOT, sizeof(number[D]));
        for (int g = 0; g < GROUP; g++) {
            for (int v = 0; v < HEAD_VECTORS; v++) sum[g][v] += weights[g][j] * value[v];
        }
    }
    memcpy(softmax->sum, sum, sizeof sum);
}

// Go on from where its panel has left one token, along `depth` more nodes. All arguments are that token's.
// The softmax so far acts as one key, whose score is the log of its total and whose value is its result.
static void attend_alone(float *out, const float *log_totals, const float *query, const Context *context,
                         const int64_t *path, int64_t depth) {
    for (int j = 0; j < smaller(BLOCK, depth); j++) {  // `add_block` asks for the later blocks' keys
        prefetch(context->keys + path[j] * SLOT, sizeof(number[SLOT]));
    }
    _Alignas(CACHE_LINE) Softmax softmaxes[KV_HEADS] = {0};
    for (int h = 0; h < HEADS; h++) {
        Softmax *softmax = &softmaxes[h / GROUP];
        int g = h % GROUP;
        softmax->largest[g] = log_totals[h];
        softmax->total[g] = 1;
        memcpy(softmax->q[g], query + h * D, sizeof(float[D]));
        memcpy(softmax->sum[g], out + h * D, sizeof(float[D]));
    }
    for (int64_t start = 0; start < depth; start += BLOCK) {
        for (int kv_head = 0; kv_head < KV_HEADS; kv_head++) {
            const number *keys = context->keys + kv_head * D, *values = context->values + kv_head * D;
            add_block(&softmaxes[kv_head], keys, values, path + start, depth - start);
        }
    }
    for (int h = 0; h < HEADS; h++) {
        Softmax *softmax = &softmaxes[h / GROUP];
        const float *sum = (const float *)softmax->sum[h % GROUP];
        for (int i = 0; i < D; i++) out[h * D + i] = sum[i] / softmax->total[h % GROUP];
    }
}

// Neighbouring rows from `first` on, and the prefix that they share.
static Panel shared_prefix(const Context *context, int64_t first) {
    Panel panel = {.first = first, .tokens = 1, .path = first * context->width};
    panel.depth = context->positions[first] + 1;
    const int64_t *path = context->paths + panel.path;
    for (int64_t n = first + 1; n < smaller(context->tokens, first + PANEL / GROUP); n++) {
        const int64_t *other = context->paths + n * context->width;
        int64_t most = smaller(panel.depth, context->positions[n] + 1);
        int64_t shared = 0;
        while (shared < most && other[shared] == path[shared]) shared++;
        // A panel saves the keys of every row but one. This row stays out if that saving would fall by more
        // than one row's keys, which is about what a new panel wastes.
        int64_t saved_without = panel.depth * (panel.tokens - 1);
        if (shared == 0 || shared * (panel.tokens + 1) < saved_without) break;
        panel.depth = shared;
        panel.tokens++;
    }
    // A lone row would waste most lanes, so its panel takes only the first key, to start the softmax.
    if (panel.tokens == 1) panel.depth = 1;
    return panel;
}

void decode(float *out, float *log_totals, const float *queries, const Context *context) {
    int64_t rows = context->tokens;
    Panel panels[rows];
    int64_t shared[rows];
    int64_t count = 0;
    for (int64_t n = 0; n < rows; count++) {
        panels[count] = shared_prefix(context, n);
        for (int i = 0; i < panels[count].tokens; i++) shared[n++] = panels[count].depth;
    }
    attend_panels(out, log_totals, queries, context, panels, count, 0);

#pragma omp parallel for schedule(dynamic)
    for (int64_t n = 0; n < rows; n++) {
        const int64_t *rest = context->paths + n * context->width + shared[n];
        int64_t depth = context->positions[n] + 1 - shared[n];
        int64_t at = n * HEADS * D;
        attend_alone(out + at, log_totals + n * HEADS, queries + at, context, rest, depth);
    }
}
