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
            rescale[lane] = softmax_weight(largest[lane] - top[lane]);
            largest[lane] = top[lane];
            total[lane] *= rescale[lane];
        }
        for (int j = 0; j < count; j++) {
#pragma omp simd
            for (int lane = 0; lane < PANEL; lane++) {
                float weight = softmax_weight(scores[j][lane] - top[lane]);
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

// Go on from where its panel has left one token, along `depth` more nodes. All arguments are that token's.
// The softmax so far acts as one key, whose score is the log of its total and whose value is its result.
static void attend_alone(number *out, const float *log_totals, const float *query, const Context *context,
                         const int64_t *path, int64_t depth) {
    LOCAL largest[HEADS], total[HEADS], sum[HEADS][D];
    for (int h = 0; h < HEADS; h++) {
        largest[h] = log_totals[h];
        total[h] = 1;
        for (int i = 0; i < D; i++) sum[h][i] = widen(out[h * D + i]);
    }

    for (int64_t start = 0; start < depth; start += BLOCK) {
        const int64_t *nodes = path + start;
        int count = smaller(BLOCK, depth - start);
        LOCAL scores[HEADS][BLOCK], weights[HEADS][BLOCK];
        for (int j = 0; j < count; j++) {
            for (int kv_head = 0; kv_head < KV_HEADS; kv_head++) {
                int64_t at = nodes[j] * SLOT + kv_head * D;
                prefetch(context->values + at, sizeof(number[D]));
                for (int h = kv_head * GROUP; h < (kv_head + 1) * GROUP; h++) {
                    scores[h][j] = dot(query + h * D, context->keys + at);
                }
            }
        }

        for (int h = 0; h < HEADS; h++) {
            for (int j = count; j < BLOCK; j++) scores[h][j] = -INFINITY;  // whole vectors are faster
            float top = largest[h];
#pragma omp simd reduction(max : top)
            for (int j = 0; j < BLOCK; j++) top = scores[h][j] > top ? scores[h][j] : top;
            float added = 0;
#pragma omp simd reduction(+ : added)
            for (int j = 0; j < BLOCK; j++) {
                weights[h][j] = softmax_weight(scores[h][j] - top);
                added += weights[h][j];
            }

            float rescale = softmax_weight(largest[h] - top);
            largest[h] = top;
            total[h] = total[h] * rescale + added;
            for (int i = 0; i < D; i++) sum[h][i] *= rescale;
        }

        for (int j = 0; j < count; j++) {
            for (int kv_head = 0; kv_head < KV_HEADS; kv_head++) {
                const number *value = context->values + nodes[j] * SLOT + kv_head * D;
                if (start + BLOCK + j < depth) {
                    prefetch(context->keys + nodes[BLOCK + j] * SLOT + kv_head * D, sizeof(number[D]));
                }
                for (int h = kv_head * GROUP; h < (kv_head + 1) * GROUP; h++) {
#pragma omp simd
                    for (int i = 0; i < D; i++) sum[h][i] += weights[h][j] * widen(value[i]);
                }
            }
        }
    }
    for (int h = 0; h < HEADS; h++) {
        for (int i = 0; i < D; i++) out[h * D + i] = narrow(sum[h][i] / total[h]);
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
