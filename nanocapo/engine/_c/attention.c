// Tree attention that reads keys and values where they lie in the pool. As in FlashAttention, they come a
// block at a time, and a new largest score rescales what has been summed so far.
// Start at `attend`, at the end.

#include "heads.h"

// Rotate token n's queries and keys. The queries are scaled too, and the keys and values join the pool.
static void place(float *queries, const number *qkv, const Context *context, int64_t n) {
    const number *projected = qkv + n * PROJECTED;
    float widened[(HEADS + KV_HEADS) * D], rotated[(HEADS + KV_HEADS) * D];
    for (int i = 0; i < (HEADS + KV_HEADS) * D; i++) widened[i] = widen(projected[i]);
    for (int h = 0; h < HEADS + KV_HEADS; h++) rotate(rotated + h * D, widened + h * D, context, n, 1);

    int64_t slot = context->nodes[n] * SLOT;
    for (int i = 0; i < HEADS * D; i++) {
        // Paired products would round it, and decode.c's others would not. One softmax needs one query.
        float query = context->scale * rotated[i];
        queries[n * HEADS * D + i] = PAIRED ? widen(narrow(query)) : query;
    }
    for (int i = 0; i < SLOT; i++) context->keys[slot + i] = narrow(rotated[HEADS * D + i]);
    memcpy(context->values + slot, projected + HEADS * D + SLOT, sizeof(number[SLOT]));
}

// softmax(q k) v for one panel and KV head. If `causal`, each token sees one more key than the one before.
static void attend_panel(float *out, float *log_totals, const float *queries, const Context *context,
                         Panel panel, int kv_head, int causal) {
    LOCAL q_rows[PANEL][WIDE_D], q[WIDE_D][PANEL];
    LOCAL largest[PANEL];
    LOCAL total[PANEL] = {0};        // of the weights, exp(score - largest)
    LOCAL sum[WIDE_D][PANEL] = {0};  // of the values, by those weights
    int sees[PANEL];
    to_rows(q_rows, queries, panel, kv_head);
    to_lanes(q, q_rows);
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
            rescale[lane] = fast_exp(largest[lane] - top[lane]);
            largest[lane] = top[lane];
            total[lane] *= rescale[lane];
        }
        for (int j = 0; j < count; j++) {
#pragma omp simd
            for (int lane = 0; lane < PANEL; lane++) {
                float weight = fast_exp(scores[j][lane] - top[lane]);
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

void attend_panels(float *out, float *log_totals, const float *queries, const Context *context,
                   const Panel *panels, int64_t count, int causal) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int kv_head = 0; kv_head < KV_HEADS; kv_head++) {  // outermost, so that a path stays in the cache
        for (int64_t p = 0; p < count; p++) {
            attend_panel(out, log_totals, queries, context, panels[p], kv_head, causal);
        }
    }
}

// qkv [N, PROJECTED], not yet rotated -> out [N, HEADS, D]. For the backward pass it leaves the queries
// [N, HEADS, D], and the log of each softmax's denominator [N, HEADS].
void attend(float *out, float *queries, float *log_totals, const number *qkv, const Context *context) {
#pragma omp parallel for
    for (int64_t n = 0; n < context->tokens; n++) place(queries, qkv, context, n);

    if (context->positions) {
        decode(out, log_totals, queries, context);
    } else {
        attend_panels(out, log_totals, queries, context, context->panels, context->panel_count, 1);
    }
}
