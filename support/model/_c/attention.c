// Tree attention that reads keys and values where they lie in the pool. As in FlashAttention, they come a
// block at a time, and a new largest score rescales what has been summed so far. Start at `attend`, at the end.

#include "heads.h"

// Rotate token n's queries and keys. The queries are scaled too, and the keys and values join the pool.
static void place(float *queries, const number *qkv, const Context *context, int64_t n) {
    const number *projected = qkv + n * PROJECTED;
    float rotated[(HEADS + KV_HEADS) * D];
    for (int h = 0; h < HEADS + KV_HEADS; h++) rotate(rotated + h * D, projected + h * D, context, n, 1);

    int64_t slot = context->nodes[n] * SLOT;
    for (int i = 0; i < HEADS * D; i++) queries[n * HEADS * D + i] = context->scale * rotated[i];
    for (int i = 0; i < SLOT; i++) context->keys[slot + i] = narrow(rotated[HEADS * D + i]);
    memcpy(context->values + slot, projected + HEADS * D + SLOT, sizeof(number[SLOT]));
}

// softmax(q k) v for one panel and KV head. If `causal`, each token sees one more key than the one before.
static void attend_panel(number *out, float *log_totals, const float *queries, const Context *context,
                         Panel panel, int kv_head, int causal) {
    LOCAL q[WIDE_D][PANEL];
    LOCAL largest[PANEL];
    LOCAL total[PANEL] = {0};        // of the weights, exp(score - largest)
    LOCAL sum[WIDE_D][PANEL] = {0};  // of the values, by those weights
    int sees[PANEL];
    to_lanes(q, queries, panel, kv_head);
    for (int lane = 0; lane < PANEL; lane++) {
        largest[lane] = -INFINITY;
        sees[lane] = panel.depth + causal * smaller(lane / GROUP, panel.tokens - 1);
    }

    int depth = sees[PANEL - 1];
    for (int start = 0; start < depth; start += BLOCK) {
        const int64_t *nodes = context->paths + panel.path + start;
        int count = smaller(BLOCK, depth - start);
        LOCAL block[BLOCK][WIDE_D], scores[BLOCK][PANEL], weights[BLOCK][PANEL], top[PANEL], rescale[PANEL];
        gather(block, context->keys + kv_head * D, nodes, depth - start);
        multiply(SET, scores, plain(block, WIDE_D), q, count, D, PANEL);

        memcpy(top, largest, sizeof top);
        for (int j = 0; j < count; j++) {
#pragma omp simd
            for (int lane = 0; lane < PANEL; lane++) {
                float score = start + j < sees[lane] ? scores[j][lane] : -INFINITY;
                top[lane] = score > top[lane] ? score : top[lane];
            }
        }
        for (int lane = 0; lane < PANEL; lane++) {
            rescale[lane] = decay(largest[lane] - top[lane]);
            largest[lane] = top[lane];
            total[lane] *= rescale[lane];
        }
        for (int j = 0; j < count; j++) {
#pragma omp simd
            for (int lane = 0; lane < PANEL; lane++) {
                float weight = decay(scores[j][lane] - top[lane]);
                weights[j][lane] = start + j < sees[lane] ? weight : 0;
                total[lane] += weights[j][lane];
            }
        }

        for (int i = 0; i < D; i++) {
            for (int lane = 0; lane < PANEL; lane++) sum[i][lane] *= rescale[lane];
        }
        gather(block, context->values + kv_head * D, nodes, depth - start);
        multiply(ADD, sum, transposed(block, WIDE_D), weights, D, count, PANEL);
    }

    for (int i = 0; i < D; i++) {
        for (int lane = 0; lane < PANEL; lane++) sum[i][lane] /= total[lane];
    }
    from_lanes(out, sum, panel, kv_head);
    for (int lane = 0; lane < panel.tokens * GROUP; lane++) {
        log_totals[query_of(panel, kv_head, lane)] = largest[lane] + logf(total[lane]);
    }
}

// Sum each run of LANES numbers, into the first `runs` places. Adding neighbours needs no sum across lanes.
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
    float largest[GROUP], total[GROUP];
} Softmax;

// Add the next block of the `left` nodes.
static inline void add_block(Softmax *restrict softmax, const number *keys, const number *values, const int64_t *nodes,
                             int64_t left) {
    int count = smaller(BLOCK, left);
    _Alignas(CACHE_LINE) vector products[GROUP][BLOCK] = {0};
    for (int j = 0; j < count; j++) {
        vector key[HEAD_VECTORS];
        load_head(key, keys + nodes[j] * SLOT);
        prefetch(values + nodes[j] * SLOT, sizeof(number[D]));
        for (int g = 0; g < GROUP; g++) {
            vector product = {0};
            for (int v = 0; v < HEAD_VECTORS; v++) product += softmax->q[g][v] * key[v];
            products[g][j] = product;
        }
    }
    sum_lanes((float *)products, GROUP * BLOCK);

    LOCAL weights[GROUP][BLOCK];
    vector sum[GROUP][HEAD_VECTORS];
    for (int g = 0; g < GROUP; g++) {
        float *scores = (float *)products + g * BLOCK;
        for (int j = count; j < BLOCK; j++) scores[j] = -INFINITY;  // whole vectors are faster
        float top = softmax->largest[g];
#pragma omp simd reduction(max : top)
        for (int j = 0; j < BLOCK; j++) top = scores[j] > top ? scores[j] : top;
        float added = 0;
#pragma omp simd reduction(+ : added)
        for (int j = 0; j < BLOCK; j++) {
            weights[g][j] = decay(scores[j] - top);
            added += weights[g][j];
        }

        float rescale = decay(softmax->largest[g] - top);
        softmax->largest[g] = top;
        softmax->total[g] = softmax->total[g] * rescale + added;
        for (int v = 0; v < HEAD_VECTORS; v++) softmax->sum[g][v] *= rescale;
    }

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
static void attend_alone(number *out, const float *log_totals, const float *query, const Context *context,
                         const int64_t *path, int64_t depth) {
    _Alignas(CACHE_LINE) Softmax softmaxes[KV_HEADS] = {0};
    for (int h = 0; h < HEADS; h++) {
        Softmax *softmax = &softmaxes[h / GROUP];
        int g = h % GROUP;
        softmax->largest[g] = log_totals[h];
        softmax->total[g] = 1;
        memcpy(softmax->q[g], query + h * D, sizeof(float[D]));
        load_head(softmax->sum[g], out + h * D);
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
        for (int i = 0; i < D; i++) out[h * D + i] = narrow(sum[i] / softmax->total[h % GROUP]);
    }
}

// In a decode step: neighbouring rows from `first` on, and the prefix that they share.
static Panel shared_prefix(const Context *context, int64_t first) {
    Panel panel = {first, .tokens = 1, .path = first * context->width, .depth = context->positions[first] + 1};
    const int64_t *path = context->paths + panel.path;
    for (int64_t n = first + 1; n < smaller(context->tokens, first + PANEL / GROUP); n++) {
        const int64_t *other = context->paths + n * context->width;
        int64_t most = smaller(panel.depth, context->positions[n] + 1);
        int64_t shared = 0;
        while (shared < most && other[shared] == path[shared]) shared++;
        int shares_less = shared * (panel.tokens + 1) < panel.depth * (panel.tokens - 1);
        if (!shared || shares_less) break;
        panel.depth = shared;
        panel.tokens++;
    }
    if (panel.tokens == 1) panel.depth = 1;  // a panel would be mostly spare lanes
    return panel;
}

static void attend_panels(number *out, float *log_totals, const float *queries, const Context *context,
                          const Panel *panels, int64_t count, int causal) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int kv_head = 0; kv_head < KV_HEADS; kv_head++) {  // outermost, so that a path stays in the cache
        for (int64_t p = 0; p < count; p++) {
            attend_panel(out, log_totals, queries, context, panels[p], kv_head, causal);
        }
    }
}

// Each row's shared prefix is attended in a panel, and then the rest of its path alone.
static void decode(number *out, float *log_totals, const float *queries, const Context *context) {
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

// qkv [N, PROJECTED], not yet rotated -> out [N, HEADS, D]. For the backward pass it leaves the queries
// [N, HEADS, D], and the log of each softmax's denominator [N, HEADS].
void attend(number *out, float *queries, float *log_totals, const number *qkv, const Context *context) {
#pragma omp parallel for
    for (int64_t n = 0; n < context->tokens; n++) place(queries, qkv, context, n);

    if (context->positions) {
        decode(out, log_totals, queries, context);
    } else {
        attend_panels(out, log_totals, queries, context, context->panels, context->panel_count, 1);
    }
}
