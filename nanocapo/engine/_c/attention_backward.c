// The gradient of attention.c's `attend`. The weights P = softmax(q k') are made again, and then
//
//     S = P * (out_grad v' - out_grad . out)      q_grad = S k      k_grad = S' q      v_grad = P' out_grad

#include "heads.h"

typedef struct { const float *out, *queries, *log_totals; } Saved;
typedef struct { float *queries, *keys, *values; } Grads;

static inline float dot(const float *a, const float *b) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < D; i++) sum += a[i] * b[i];
    return sum;
}

static inline int is_zero(const float *numbers, int count) {
    int any = 0;
    for (int i = 0; i < count; i++) any |= numbers[i] != 0;
    return !any;
}

// The gradient of `gather`.
static inline void scatter(float *pool, const float from[BLOCK][WIDE_D], const int64_t *nodes, int count) {
    for (int j = 0; j < count; j++) {
#pragma omp simd
        for (int i = 0; i < D; i++) pool[nodes[j] * SLOT + i] += from[j][i];
    }
}

static void panel_backward(Grads grads, const float *out_grads, Saved saved, const Context *context,
                           Panel panel, int kv_head) {
    LOCAL q[WIDE_D][PANEL], out_grad[WIDE_D][PANEL], q_rows[PANEL][WIDE_D], out_grad_rows[PANEL][WIDE_D];
    to_rows(q_rows, saved.queries, panel, kv_head);
    to_rows(out_grad_rows, out_grads, panel, kv_head);
    to_lanes(q, q_rows);
    to_lanes(out_grad, out_grad_rows);

    int lanes = panel.tokens * GROUP;
    LOCAL log_total[PANEL] = {0};
    LOCAL mean[PANEL] = {0};  // out_grad . out
    int sees[PANEL] = {0};
    for (int lane = 0; lane < lanes; lane++) {
        int64_t query = query_of(panel, kv_head, lane);
        log_total[lane] = saved.log_totals[query];
        mean[lane] = dot(out_grads + query * D, saved.out + query * D);
        sees[lane] = panel.depth + lane / GROUP;
    }

    LOCAL q_grad[WIDE_D][PANEL] = {0};
    // No gradient reaches the tokens after a route's last one, nor a prompt in the last layer.
    int depth = is_zero((float *)out_grad, WIDE_D * PANEL) ? 0 : sees[lanes - 1];
    for (int start = 0; start < depth; start += BLOCK) {
        const int64_t *nodes = context->paths + panel.path + start;
        int count = smaller(BLOCK, depth - start);
        LOCAL block[BLOCK][WIDE_D], weights[BLOCK][PANEL], score_grads[BLOCK][PANEL];
        gather(block, context->values + kv_head * D, nodes, depth - start);
        multiply(SET, score_grads, plain(block, WIDE_D), out_grad, count, D, PANEL);  // dL/dP; becomes S
        gather(block, context->keys + kv_head * D, nodes, depth - start);
        multiply(SET, weights, plain(block, WIDE_D), q, count, D, PANEL);  // scores; become P
        for (int j = 0; j < count; j++) {
#pragma omp simd
            for (int lane = 0; lane < PANEL; lane++) {
                float weight = fast_exp(weights[j][lane] - log_total[lane]);
                weights[j][lane] = start + j < sees[lane] ? weight : 0;
                score_grads[j][lane] = weights[j][lane] * (score_grads[j][lane] - mean[lane]);
            }
        }

        multiply(ADD, q_grad, transposed(block, WIDE_D), score_grads, D, count, PANEL);
        multiply(SET, block, plain(score_grads, PANEL), q_rows, count, lanes, WIDE_D);
        scatter(grads.keys + kv_head * D, block, nodes, count);
        multiply(SET, block, plain(weights, PANEL), out_grad_rows, count, lanes, WIDE_D);
        scatter(grads.values + kv_head * D, block, nodes, count);
    }
    from_lanes(grads.queries, q_grad, panel, kv_head);
}

static inline Grads grads_of(int64_t part, float *query_grads, float *pool_grads, int64_t tokens) {
    float *keys = pool_grads + 2 * part * tokens * SLOT;
    return (Grads){query_grads, keys, keys + tokens * SLOT};
}

// query_grads [N, HEADS, D] and pool_grads [parts, 2, N, SLOT] are scratch, and the second starts at zero.
// The panels are dealt into parts, so that no two threads add to one number.
void attend_backward(float *qkv_grads, float *query_grads, float *pool_grads, int64_t parts,
                     const float *out_grads, const float *out, const float *queries, const float *log_totals,
                     const Context *context) {
    Saved saved = {out, queries, log_totals};
#pragma omp parallel for collapse(2)
    for (int64_t part = 0; part < parts; part++) {
        for (int kv_head = 0; kv_head < KV_HEADS; kv_head++) {
            Grads grads = grads_of(part, query_grads, pool_grads, context->tokens);
            for (int64_t p = part; p < context->panel_count; p += parts) {
                panel_backward(grads, out_grads, saved, context, context->panels[p], kv_head);
            }
        }
    }

#pragma omp parallel for
    for (int64_t n = 0; n < context->tokens; n++) {  // back through `place`
        float rotated[PROJECTED] = {0};
        float *keys = rotated + HEADS * D, *values = keys + SLOT;
        int64_t slot = context->nodes[n] * SLOT;
        for (int i = 0; i < HEADS * D; i++) rotated[i] = context->scale * query_grads[n * HEADS * D + i];
        for (int64_t part = 0; part < parts; part++) {
            Grads grads = grads_of(part, query_grads, pool_grads, context->tokens);
            for (int i = 0; i < SLOT; i++) keys[i] += grads.keys[slot + i];
            for (int i = 0; i < SLOT; i++) values[i] += grads.values[slot + i];
        }

        float *projected = qkv_grads + n * PROJECTED;
        for (int h = 0; h < HEADS + KV_HEADS; h++) rotate(projected + h * D, rotated + h * D, context, n, -1);
        memcpy(projected + HEADS * D + SLOT, values, sizeof(float[SLOT]));
    }
}
