// What the attention kernels share. The build defines D (a head's width), KV_HEADS, GROUP (query heads a KV
// head) and PANEL (queries that are attended together).
//
// A panel's tokens see one path. For one KV head, each of their queries has a lane of a vector. So a key is
// read once for all of them, and a softmax needs no sum across lanes.

#define VECTORS 2
#include "kernels.h"
#include "pairs.h"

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

// from [N, HEADS, D] -> to [PANEL, WIDE_D], with zeros in the spare places.
static inline void to_rows(float to[PANEL][WIDE_D], const float *from, Panel panel, int kv_head) {
    memset(to, 0, sizeof(float[PANEL][WIDE_D]));
    for (int lane = 0; lane < panel.tokens * GROUP; lane++) {
        memcpy(to[lane], from + query_of(panel, kv_head, lane) * D, sizeof(float[D]));
    }
}

// A riffle interleaves the two halves of a panel's numbers, which is work for whole vectors. Each moves one
// bit of a number's row to the low end of its index, so log2(PANEL) of them are a transpose.
enum { HALF = PANEL * WIDE_D / 2, RIFFLES = 5 };
_Static_assert(PANEL == 1 << RIFFLES && RIFFLES % 2, "a transpose is one riffle, and then pairs of them");

static inline void riffle(float *restrict to, const float *restrict from) {
    for (int i = 0; i < HALF; i++) {
        to[2 * i] = from[i];
        to[2 * i + 1] = from[HALF + i];
    }
}

static inline void unriffle(float *restrict to, const float *restrict from) {
    for (int i = 0; i < HALF; i++) {
        to[i] = from[2 * i];
        to[HALF + i] = from[2 * i + 1];
    }
}

static inline void to_lanes(float to[WIDE_D][PANEL], const float rows[PANEL][WIDE_D]) {
    LOCAL spare[PANEL * WIDE_D];
    riffle((float *)to, (const float *)rows);
    for (int done = 1; done < RIFFLES; done += 2) {
        riffle(spare, (float *)to);
        riffle((float *)to, spare);
    }
}

// from [WIDE_D, PANEL] -> to [N, HEADS, D]: the way back through `to_lanes` and `to_rows`.
static inline void from_lanes(float *to, const float from[WIDE_D][PANEL], Panel panel, int kv_head) {
    LOCAL rows[PANEL][WIDE_D], spare[PANEL * WIDE_D];
    unriffle((float *)rows, (const float *)from);
    for (int done = 1; done < RIFFLES; done += 2) {
        unriffle(spare, (float *)rows);
        unriffle((float *)rows, spare);
    }
    for (int lane = 0; lane < panel.tokens * GROUP; lane++) {
        memcpy(to + query_of(panel, kv_head, lane) * D, rows[lane], sizeof(float[D]));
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
// Where products are PAIRED, a and b are first rounded to bf16, as on a GPU.
static inline __attribute__((always_inline)) void multiply(Mode mode, void *c, Matrix a, const void *b,
                                                           int rows, int inner, int columns) {
#if PAIRED
    LOCAL a_pairs[WIDE_D * BLOCK / 2], b_pairs[WIDE_D * PANEL / 2];
    if (a.step == 1) {
        pair_columns(a_pairs, a.at, pieces(rows, ROWS) * ROWS, a.pitch);
        a = plain(a_pairs, a.pitch / 2);
    } else {
        pair_rows(a_pairs, a.at, inner, a.step);
        a = transposed(a_pairs, a.step);
    }
    pair_rows(b_pairs, b, inner, columns);
    b = b_pairs;
    inner = pieces(inner, 2);
#endif
    for (int j = 0; j < columns; j += COLUMNS) {
        for (int i = 0; i < rows; i += ROWS) {
            float *corner = (float *)c + i * columns + j;
            Matrix own_rows = {a.at + i * a.pitch, a.pitch, a.step};
            Tile tile = {0};
            if (mode == ADD) load_tile(tile, corner, columns);
            add_products(tile, own_rows, (const float *)b + j, columns, inner);
            store_tile(corner, columns, tile);
        }
    }
}

// One head of token n: x cos + rotate_half(x) sin, where `signed_sin` holds rotate_half's minus.
// With `turn` -1 it is the transpose, which gives the gradient.
static inline void rotate(float *restrict out, const float *x, const Context *context, int64_t n,
                          float turn) {
    const number *cos = context->cos + n * D;
    const number *signed_sin = context->signed_sin + n * D;
    for (int i = 0; i < D / 2; i++) {
        int j = i + D / 2;
        out[i] = x[i] * widen(cos[i]) + turn * x[j] * widen(signed_sin[i]);
        out[j] = x[j] * widen(cos[j]) + turn * x[i] * widen(signed_sin[j]);
    }
}
