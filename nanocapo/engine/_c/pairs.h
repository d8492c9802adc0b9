// Products in bf16, on a CPU where one instruction multiplies two pairs of them and adds the results in fp32.
// Two numbers that are neighbours along the summed axis then travel as one float, so a tile's loop is that
// of tile.h, and half as long.

#include "tile.h"

#if BF16 && defined(__AVX512BF16__) && !defined(__AMX_BF16__)  // with AMX, oneDNN is much faster
#define PAIRED 1
#include <immintrin.h>

// As `add_to_tile`, where a and b hold pairs.
static inline void add_products(Tile tile, Matrix a, const float *b, int64_t pitch, int inner) {
#pragma GCC unroll 8
    for (int k = 0; k < inner; k++) {
        const vector *row = (const vector *)(b + k * pitch);
        for (int i = 0; i < ROWS; i++) {
            __m512bh pair = (__m512bh)_mm512_set1_ps(a.at[i * a.pitch + k * a.step]);
            for (int v = 0; v < VECTORS; v++) {
                tile[i][v] = _mm512_dpbf16_ps(tile[i][v], (__m512bh)row[v], pair);
            }
        }
    }
}

// from [rows, columns] -> to [rows, columns / 2], rounded to bf16.
static inline void pair_columns(float *to, const float *from, int rows, int columns) {
    const vector *floats = (const vector *)from;
    for (int v = 0; v < rows * columns / (2 * LANES); v++) {
        ((vector *)to)[v] = (vector)_mm512_cvtne2ps_pbh(floats[2 * v + 1], floats[2 * v]);
    }
}

// from [rows, columns] -> to [rows / 2, columns], rounded to bf16. An odd row out is paired with zeros.
static inline void pair_rows(float *to, const float *from, int rows, int columns) {
    uint16_t in_turn[2 * LANES];  // 0, 16, 1, 17, ...
    for (int i = 0; i < 2 * LANES; i++) in_turn[i] = i / 2 + i % 2 * LANES;
    __m512i order = _mm512_loadu_si512(in_turn);

    for (int i = 0; i < rows; i += 2) {
        for (int j = 0; j < columns; j += LANES) {
            vector upper = *(const vector *)(from + i * columns + j);
            vector lower = i + 1 < rows ? *(const vector *)(from + (i + 1) * columns + j) : (vector){0};
            __m512i side_by_side = (__m512i)_mm512_cvtne2ps_pbh(lower, upper);
            *(vector *)(to + i / 2 * columns + j) = (vector)_mm512_permutexvar_epi16(order, side_by_side);
        }
    }
}
#else
#define PAIRED 0
#define add_products add_to_tile
#endif
