// A Llama-shaped decoder layer, for sampling: the other kernels in turn, with no Python between them.

#include "heads.h"

typedef struct {
    Linear qkv, o, gate_up, down;
    const number *attention_norm, *mlp_norm;
    float eps;
} Layer;

// Room for `rows` x `width` floats, or numbers, in a scratch buffer.
static void *take(float **scratch, int64_t rows, int64_t width) {
    float *taken = *scratch;
    *scratch += rows * width;
    return taken;
}

// Floats as numbers. In bf16 they are copied to `room`.
static const number *as_numbers(const float *floats, number *room, int64_t count) {
    if (!BF16) return (const number *)floats;
#pragma omp parallel for simd
    for (int64_t i = 0; i < count; i++) room[i] = narrow(floats[i]);
    return room;
}

// Floats that `decoder_layer` takes for each token.
int scratch_width(const Layer *layer) {
    return layer->qkv.inputs + PROJECTED + 2 * HEADS * D + 3 * layer->down.inputs + HEADS;
}

// x [N, hidden] gains attention's output, and then the MLP's.
void decoder_layer(number *x, float *scratch, const Layer *layer, const Context *context) {
    int64_t tokens = context->tokens, hidden = layer->qkv.inputs, units = layer->down.inputs;
    number *normed = take(&scratch, tokens, hidden);
    number *qkv = take(&scratch, tokens, PROJECTED);
    float *queries = take(&scratch, tokens, HEADS * D);
    float *attended = take(&scratch, tokens, HEADS * D);
    number *gate_up = take(&scratch, tokens, 2 * units);
    number *active = take(&scratch, tokens, units);
    float *log_totals = take(&scratch, tokens, HEADS);

    rms_norm(normed, x, layer->attention_norm, tokens, hidden, layer->eps);
    linear(qkv, normed, &layer->qkv, NULL, tokens);
    attend(attended, queries, log_totals, qkv, context);
    linear(x, as_numbers(attended, qkv, tokens * HEADS * D), &layer->o, x, tokens);

    rms_norm(normed, x, layer->mlp_norm, tokens, hidden, layer->eps);
    linear(gate_up, normed, &layer->gate_up, NULL, tokens);
    swiglu(active, gate_up, gate_up + units, tokens, units, 2 * units);
    linear(x, active, &layer->down, x, tokens);
}
