// What the attention kernels share. The build defines D (a head's width), KV_HEADS, GROUP (query heads a KV
// head) and PANEL (queries that are attended together).
//
// A panel's tokens see one path. For one KV head, each of their queries has a lane of a vector. So a key is
// read once for all of them, and a softmax needs no sum across lanes.

#define VECTORS 2
#include "kernels.h"
#include "tile.h"

enum {
    HEADS = GROUP * KV_HEADS,
    PROJECTED = (HEADS + 2 * KV_HEADS) * D,  // a token's queries, keys and values, side by side
    SLOT = KV_HEADS * D,                     // a node's keys in the pool, or its values
    WIDE_D = (D + 31) / 32 * 32,             // a head, padded with zeros to whole tiles
    BLOCK = 32,                              // keys that are scored at a time
};

// A lane's query, as an index into [N, HEADS].
static inline int64_t query_of(Panel panel, int kv_head, int lane) {
    int64_t token = panel.first + lane / GROUP;
    return token * HEADS + kv_head * GROUP + lane % GROUP;
}

// from [N, HEADS, D] -> to [WIDE_D, PANEL], with zeros in the spare lanes.
static inline void to_lanes(float to[WIDE_D][PANEL], const float *from, Panel panel, int kv_head) {
    memset(to, 0, sizeof(float[WIDE_D][PANEL]));
    for (int lane = 0; lane < panel.tokens * GROUP; lane++) {
        const float *query = from + query_of(panel, kv_head, lane) * D;
        for (int i = 0; i < D; i++) to[i][lane] = query[i];
    }
}

static inline void from_lanes(float *to, const float from[WIDE_D][PANEL], Panel panel, int kv_head) {
    for (int lane = 0; lane < panel.tokens * GROUP; lane++) {
        float *query = to + query_of(panel, kv_head, lane) * D;
        for (int i = 0; i < D; i++) query[i] = from[i][lane];
    }
}

// One head's keys or values for the next block of the `left` nodes. A short block repeats its last node.
static inline void gather(float to[BLOCK][WIDE_D], const number *pool, const int64_t *nodes, int64_t left) {
    for (int j = 0; j < BLOCK; j++) {
        if (BLOCK + j < left) prefetch(pool + nodes[BLOCK + j] * SLOT, sizeof(number[D]));
        const number *head = pool + nodes[smaller(j, left - 1)] * SLOT;
        for (int i = 0; i < WIDE_D; i++) to[j][i] = i < D ? widen(head[i]) : 0;
    }
}

static inline Matrix plain(const void *at, int columns) { return (Matrix){at, columns, 1}; }
static inline Matrix transposed(const void *at, int columns) { return (Matrix){at, 1, columns}; }

typedef enum { SET, ADD } Mode;

// c [rows, columns] = a [rows, inner] x b [inner, columns], or += that. Rows are rounded up to whole tiles.
static inline __attribute__((always_inline)) void multiply(Mode mode, void *c, Matrix a, const void *b,
                                                           int rows, int inner, int columns) {
    for (int j = 0; j < columns; j += COLUMNS) {
        for (int i = 0; i < rows; i += ROWS) {
            float *corner = (float *)c + i * columns + j;
            Matrix own_rows = {a.at + i * a.pitch, a.pitch, a.step};
            Tile tile = {0};
            if (mode == ADD) load_tile(tile, corner, columns);
            add_to_tile(tile, own_rows, (const float *)b + j, columns, inner);
            store_tile(corner, columns, tile);
        }
    }
}

// One head of token n: x cos + rotate_half(x) sin, where `signed_sin` holds rotate_half's minus.
// With `turn` -1 it is the transpose, which gives the gradient.
static inline void rotate(float *restrict out, const number *x, const Context *context, int64_t n,
                          float turn) {
    const number *cos = context->cos + n * D;
    const number *signed_sin = context->signed_sin + n * D;
    for (int i = 0; i < D / 2; i++) {
        int j = i + D / 2;
        out[i] = widen(x[i]) * widen(cos[i]) + turn * widen(x[j]) * widen(signed_sin[i]);
        out[j] = widen(x[j]) * widen(cos[j]) + turn * widen(x[i]) * widen(signed_sin[j]);
    }
}
