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

// A matrix where it lies: entry (i, j) is at[i * pitch + j * step]. Swapping the two transposes it.
typedef struct { const float *at; int64_t pitch, step; } Matrix;

static inline void load_tile(Tile tile, const float *from, int64_t pitch) {
    for (int i = 0; i < ROWS; i++) {
        for (int v = 0; v < VECTORS; v++) tile[i][v] = ((const vector *)(from + i * pitch))[v];
    }
}

static inline void store_tile(float *to, int64_t pitch, Tile tile) {
    for (int i = 0; i < ROWS; i++) {
        for (int v = 0; v < VECTORS; v++) ((vector *)(to + i * pitch))[v] = tile[i][v];
    }
}

// tile += a [ROWS, inner] x b [inner, COLUMNS], where b's rows are `pitch` apart.
static inline void add_to_tile(Tile tile, Matrix a, const float *b, int64_t pitch, int inner) {
#pragma GCC unroll 8
    for (int k = 0; k < inner; k++) {
        const vector *row = (const vector *)(b + k * pitch);
#ifndef __AVX512F__  // with 16 registers, GCC would read the row again for each i, which is a quarter slower
        vector read_once[VECTORS];
        for (int v = 0; v < VECTORS; v++) read_once[v] = ((const volatile vector *)row)[v];
        row = read_once;
#endif
        for (int i = 0; i < ROWS; i++) {
            for (int v = 0; v < VECTORS; v++) tile[i][v] += a.at[i * a.pitch + k * a.step] * row[v];
        }
    }
}
