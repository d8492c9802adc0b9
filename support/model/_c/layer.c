// A Llama-shaped decoder layer in fp32, for sampling: the other kernels in turn, with no Python between them.

#include "heads.h"

#if !BF16

typedef struct {
    Linear qkv, o, gate_up, down;
    const float *attention_norm, *mlp_norm;
    float eps;
} Layer;

// The next `rows` x `width` floats of a scratch buffer.
static float *take(float **scratch, int64_t rows, int64_t width) {
    float *taken = *scratch;
    *scratch += rows * width;
    return taken;
}

// Floats that `decoder_layer` takes for each token.
int scratch_width(const Layer *layer) {
    return layer->qkv.inputs + PROJECTED + 2 * HEADS * D + 3 * layer->down.inputs + HEADS;
}

// x [N, hidden] -> out, of the same shape.
void decoder_layer(float *out, float *scratch, const float *x, const Layer *layer, const Context *context) {
    int64_t tokens = context->tokens, hidden = layer->qkv.inputs, units = layer->down.inputs;
    float *normed = take(&scratch, tokens, hidden);
    float *qkv = take(&scratch, tokens, PROJECTED);
    float *queries = take(&scratch, tokens, HEADS * D);
    float *attended = take(&scratch, tokens, HEADS * D);
    float *gate_up = take(&scratch, tokens, 2 * units);
    float *active = take(&scratch, tokens, units);
    float *log_totals = take(&scratch, tokens, HEADS);

    rms_norm(normed, x, layer->attention_norm, tokens, hidden, layer->eps);
    linear(qkv, normed, &layer->qkv, NULL, tokens);
    attend(attended, queries, log_totals, qkv, context);
    linear(out, attended, &layer->o, x, tokens);

    rms_norm(normed, out, layer->mlp_norm, tokens, hidden, layer->eps);
    linear(gate_up, normed, &layer->gate_up, NULL, tokens);
    swiglu(active, gate_up, gate_up + units, tokens, units, 2 * units);
    linear(out, active, &layer->down, out, tokens);
}

#endif
