// A Llama-shaped decoder layer in fp32, for sampling: the other kernels in turn, with no Python between them.

#include <stdlib.h>

#include "heads.h"

#if !BF16

typedef struct {
    Linear qkv, o, gate_up, down;
    const float *attention_norm, *mlp_norm;
    float eps;
} Layer;

static float *allocate(int64_t rows, int64_t width) {
    float *room = aligned_alloc(CACHE_LINE, pieces(rows * width * sizeof(float), CACHE_LINE) * CACHE_LINE);
    if (!room) abort();
    return room;
}

// x [N, hidden] -> out, of the same shape.
void decoder_layer(float *out, const float *x, const Layer *layer, const Context *context) {
    int64_t tokens = context->tokens, hidden = layer->qkv.inputs, units = layer->down.inputs;
    float *normed = allocate(tokens, hidden);

    float *qkv = allocate(tokens, PROJECTED);
    float *queries = allocate(tokens, HEADS * D);
    float *log_totals = allocate(tokens, HEADS);
    float *attended = allocate(tokens, HEADS * D);
    rms_norm(normed, x, layer->attention_norm, tokens, hidden, layer->eps);
    linear(qkv, normed, &layer->qkv, NULL, tokens);
    attend(attended, queries, log_totals, qkv, context);
    linear(out, attended, &layer->o, x, tokens);
    free(attended), free(log_totals), free(queries), free(qkv);

    float *gate_up = allocate(tokens, 2 * units);
    float *active = allocate(tokens, units);
    rms_norm(normed, out, layer->mlp_norm, tokens, hidden, layer->eps);
    linear(gate_up, normed, &layer->gate_up, NULL, tokens);
    swiglu(active, gate_up, gate_up + units, tokens, units, 2 * units);
    linear(out, active, &layer->down, out, tokens);
    free(active), free(gate_up), free(normed);
}

#endif
