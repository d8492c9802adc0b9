// The innermost loop of a matrix product. A tile of the result, ROWS by COLUMNS, stays in registers.
// Whoever includes this defines VECTORS, a tile's width in registers.

#include "numbers.h"

#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 8 };  // floats in a register; and the rows that 32 registers have room for
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 4 };
#else
enum { LANES = 4, ROWS = 4 };
#endif

enum { COLUMNS = VECTORS * LANES };

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));
typedef vector Tile[ROWS][VECTORS];

// A matrix where it lies: entry (i, j) is at[i * down + j * across]. Swapping the two steps transposes it.
typedef struct { const float *at; int64_t down, across; } Matrix;

static inline void load_tile(Tile tile, const float *from, int64_t down) {
    for (int i = 0; i < ROWS; i++) {
        for (int v = 0; v < VECTORS; v++) tile[i][v] = ((const vector *)(from + i * down))[v];
    }
}

static inline void store_tile(float *to, int64_t down, Tile tile) {
    for (int i = 0; i < ROWS; i++) {
        for (int v = 0; v < VECTORS; v++) ((vector *)(to + i * down))[v] = tile[i][v];
    }
}

// tile += a [ROWS, depth] x b [depth, COLUMNS], where b's rows are `down` apart.
static inline void add_to_tile(Tile tile, Matrix a, const float *b, int64_t down, int depth) {
#pragma GCC unroll 8
    for (int k = 0; k < depth; k++) {
        const vector *row = (const vector *)(b + k * down);
        for (int i = 0; i < ROWS; i++) {
            for (int v = 0; v < VECTORS; v++) tile[i][v] += a.at[i * a.down + k * a.across] * row[v];
        }
    }
}
