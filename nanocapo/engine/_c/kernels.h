// The kernels that call one another, and the records that Python fills for them; see ../_native.py.

#pragma once

#include "numbers.h"

typedef struct {
    const float *strips;  // the weights, packed by linear.c
    const float *bias;
    int64_t inputs, outputs;
} Linear;

typedef struct {  // a few neighbouring tokens that see one path; see heads.h
    int64_t first;
    int64_t tokens;
    int64_t path;   // where it starts, among all the paths
    int64_t depth;  // keys that the first token sees
} Panel;

typedef struct {  // all that attention needs in one layer, but for its N tokens' projections
    int64_t tokens;
    const number *cos, *signed_sin;  // [N, D]
    number *keys, *values;           // the pool: [slots, KV_HEADS, D] each
    const int64_t *nodes;            // [N]: each token's slot there
    const int64_t *paths;
    float scale;
    const Panel *panels;  // prefill and training: `paths` lie end to end, and these cut up the runs
    int64_t panel_count;
    const int64_t *positions;  // a decode step: `paths` is [N, width], and row n ends at positions[n]
    int64_t width;
} Context;

void linear(number *out, const number *x, const Linear *layer, const number *residual, int64_t rows);
void rms_norm(number *out, const number *x, const number *weight, int64_t rows, int64_t width, float eps);
void swiglu(number *out, const number *gates, const number *ups, int64_t rows, int64_t units, int64_t pitch);
void attend(float *out, float *queries, float *log_totals, const number *qkv, const Context *context);
void attend_panels(float *out, float *log_totals, const float *queries, const Context *context,
                   const Panel *panels, int64_t count, int causal);
void decode(float *out, float *log_totals, const float *queries, const Context *context);
