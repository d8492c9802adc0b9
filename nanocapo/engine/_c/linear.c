// A linear layer, for sampling. A decode step has few rows, so it waits for the weights about as long
// as it computes. Libraries do the one and then the other; here the next weights are fetched meanwhile.
//
// The weights are packed in strips, [outputs / COLUMNS, inputs, COLUMNS], each read from end to end.
// Zeros pad them to whole strips and strides.
//
// In bf16, two neighbouring inputs travel as one float, and so do their weights; see pairs.h.

#include <omp.h>

#define VECTORS 3
#include "kernels.h"
#include "pairs.h"

enum {
    BLOCK = 64,          // rows that go through a strip together
    INNER = 768,         // inputs that are summed at a time, so that a block and two strips fit the L2 cache
    STRIDE = 64 / ROWS,  // inputs between two rounds of fetching: as many multiplies, whatever the tile
    STREAMS = 6,         // places in the next strip that are fetched at once: memory is slower from just one
    // Cache lines of each stream that hold one stride's weights.
    LINES = STRIDE * COLUMNS * sizeof(float) / CACHE_LINE / STREAMS,
};

int has_linear(void) { return PAIRED || !BF16; }  // whether this is worth calling

static inline int64_t in_floats(int64_t inputs) { return inputs * sizeof(number) / sizeof(float); }
static inline int64_t padded(int64_t inputs) { return pieces(in_floats(inputs), STRIDE) * STRIDE; }

int packed_rows(int64_t inputs) { return padded(inputs); }
int packed_columns(int64_t outputs) { return pieces(outputs, COLUMNS) * COLUMNS; }

// `weights` has the address of each output's row.
void pack_weights(float *strips, const float **weights, int64_t inputs, int64_t outputs) {
#pragma omp parallel for
    for (int64_t column = 0; column < outputs; column += COLUMNS) {
        float *strip = strips + column * padded(inputs);
        int width = smaller(COLUMNS, outputs - column);
        memset(strip, 0, padded(inputs) * sizeof(float[COLUMNS]));
        for (int64_t k = 0; k < in_floats(inputs); k++) {
            for (int j = 0; j < width; j++) strip[k * COLUMNS + j] = weights[column + j][k];
        }
    }
}

// Copy rows of x so that each tile's lie in the order of their use: [tiles, inner / STRIDE, ROWS, STRIDE].
static void pack_rows(float *packed, const float *x, int64_t pitch, int rows, int inner) {
    for (int first = 0; first < rows; first += ROWS) {
        for (int k = 0; k < inner; k += STRIDE) {
            for (int i = 0; i < ROWS; i++, packed += STRIDE) {
                int row = smaller(first + i, rows - 1);  // the last fills a short tile
                const float *from = x + row * pitch + k;
                if (k + STRIDE <= inner) {
                    memcpy(packed, from, sizeof(float[STRIDE]));
                } else {
                    for (int j = 0; j < STRIDE; j++) packed[j] = k + j < inner ? from[j] : 0;
                }
            }
        }
    }
}

typedef struct { const float *at; int inner; } Strip;  // a part of one: [inner, COLUMNS]

static inline Strip strip_of(const Linear *layer, int64_t column, int64_t k) {
    int64_t inputs = padded(layer->inputs);
    return (Strip){layer->strips + column * inputs + k * COLUMNS, smaller(INNER, inputs - k)};
}

// What is still to be fetched of the next strip: from `at` to `end`, and the same in each later stream.
typedef struct { const char *at, *end; int64_t stream; int lines_a_stride; } Fetch;

static inline Fetch plan_fetch(Strip next, int tiles) {
    const char *at = (const char *)next.at;
    int64_t stream = next.inner * sizeof(float[COLUMNS]) / STREAMS;
    return (Fetch){at, at + stream, stream, pieces(LINES, tiles)};  // spread over the block's tiles
}

// sums = one tile's packed rows x strip. It is not inlined, so that the tile has the registers to itself.
static __attribute__((noinline)) void multiply_tile(float sums[ROWS][COLUMNS], const float *packed,
                                                    Strip strip, Fetch *restrict fetch) {
    Tile tile = {0};
    for (int k = 0; k < strip.inner; k += STRIDE) {
        for (int line = 0; line < fetch->lines_a_stride && fetch->at < fetch->end; line++) {
            for (int s = 0; s < STREAMS; s++) prefetch(fetch->at + s * fetch->stream, CACHE_LINE);
            fetch->at += CACHE_LINE;
        }
        add_products(tile, (Matrix){packed + k * ROWS, STRIDE, 1}, strip.at + k * COLUMNS, COLUMNS, STRIDE);
    }
    store_tile(sums[0], COLUMNS, tile);
}

// Where a block's product with a strip goes: out = product + earlier + bias. `earlier` may be NULL.
typedef struct {
    number *out;
    const number *earlier;
    const float *bias;
    int64_t pitch;  // of `out` and of `earlier`
    int height, width;
} Target;

// Zeros to add for either. A test inside the loop would become a masked load, which is slow with AVX2.
static const number nothing_earlier[COLUMNS];
static const float no_bias[COLUMNS];

static void multiply_block(Target to, const float *packed, Strip strip, Strip next) {
    Fetch fetch = plan_fetch(next, pieces(to.height, ROWS));
    for (int first = 0; first < to.height; first += ROWS) {
        int end = smaller(first + ROWS, to.height);
        for (int i = first; i < end; i++) {
            prefetch(to.out + i * to.pitch, sizeof(number[COLUMNS]));
            if (to.earlier) prefetch(to.earlier + i * to.pitch, sizeof(number[COLUMNS]));
        }
        LOCAL sums[ROWS][COLUMNS];
        multiply_tile(sums, packed + first * strip.inner, strip, &fetch);
        for (int i = first; i < end; i++) {
            const number *earlier = to.earlier ? to.earlier + i * to.pitch : nothing_earlier;
#pragma omp simd
            for (int j = 0; j < to.width; j++) {
                to.out[i * to.pitch + j] = narrow(sums[i - first][j] + widen(earlier[j]) + to.bias[j]);
            }
        }
    }
}

// out [rows, outputs] = x [rows, inputs] x weights + bias, and + residual [rows, outputs] unless it is NULL.
// A task is one block by one strip. Each thread has a range of them, so it knows which strip it needs next.
void linear(number *out, const number *x, const Linear *layer, const number *residual, int64_t rows) {
    const float *floats = (const float *)x;
    int64_t inputs = in_floats(layer->inputs), outputs = layer->outputs;
    int64_t strips = pieces(outputs, COLUMNS);
    int64_t tasks = pieces(rows, BLOCK) * strips;
#pragma omp parallel
    for (int64_t k = 0; k < inputs; k += INNER) {
        int64_t first = tasks * omp_get_thread_num() / omp_get_num_threads();
        int64_t end = tasks * (omp_get_thread_num() + 1) / omp_get_num_threads();
        const number *earlier = k ? out : residual;
        LOCAL packed[BLOCK * INNER];
        for (int64_t task = first; task < end; task++) {
            int64_t row = task / strips * BLOCK;
            int64_t column = task % strips * COLUMNS;
            int64_t corner = row * outputs + column;
            Target to = {
                .out = out + corner,
                .earlier = earlier ? earlier + corner : NULL,
                .bias = k ? no_bias : layer->bias + column,
                .pitch = outputs,
                .height = smaller(BLOCK, rows - row),
                .width = smaller(COLUMNS, outputs - column),
            };
            if (task == first || column == 0) {
                pack_rows(packed, floats + row * inputs + k, inputs, to.height, smaller(INNER, inputs - k));
            }

            Strip next = {.at = layer->strips, .inner = 0};
            if (task + 1 < end) {
                next = strip_of(layer, (task + 1) % strips * COLUMNS, k);
            } else if (k + INNER < inputs) {
                next = strip_of(layer, first % strips * COLUMNS, k + INNER);
            }
            multiply_block(to, packed, strip_of(layer, column, k), next);
        }
    }
}
