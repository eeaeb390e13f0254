// The kernels of the `amx` backend. Each moves one patch: 32 tokens x 32 channels of 16-bit elements.
//
// Tiles gather rows that lie a stride apart into a dense stage, and scatter them from it. Tiles only
// load and store, since multiplying by the identity would flush denormals and spread NaNs. The lanes are
// shuffled by the generator's networks, which read or write the packed side directly where that is dense
// already. Casts, streaming stores, and other sizes and layouts use the `avx512` backend's kernels.
//
// Strides are in bytes. Source and destination need no alignment, and never overlap unless a copy is
// onto itself. Every kernel must run between kvpack_amx_enter and kvpack_amx_leave.
#include <immintrin.h>

#include "tiles.h"

#define INLINE static inline __attribute__((always_inline))
#include "networks.h"

typedef struct {
    _Alignas(64) char rows[2 * TILE_ROWS * TILE_ROW_BYTES];
} stage;

// Saves the thread's tile configuration, and sets up eight full tiles.
void kvpack_amx_enter(tile_config *saved) {
    static const tile_config ours __attribute__((aligned(64))) = {
        .palette = 1,
        .row_bytes = {[0 ... 7] = TILE_ROW_BYTES},
        .rows = {[0 ... 7] = TILE_ROWS},
    };
    store_config(saved);
    load_config(&ours);
}

void kvpack_amx_leave(const tile_config *saved) {
    if (saved->palette == 0) {
        release_tiles();
    } else {
        load_config(saved);
    }
}

// Plain rows, and `vec` values in either direction.
void kvpack_amx_copy(const char *from, size_t from_stride, char *to, size_t to_stride) {
    LOAD_TILE(0, from, from_stride);
    LOAD_TILE(1, from + TILE_ROWS * from_stride, from_stride);
    STORE_TILE(0, to, to_stride);
    STORE_TILE(1, to + TILE_ROWS * to_stride, to_stride);
}

// Tiles are not renamed, so gathers and scatters have their own and need not wait for each other.
INLINE void gather(const char *from, size_t stride, stage *to) {
    LOAD_TILE(0, from, stride);
    LOAD_TILE(1, from + TILE_ROWS * stride, stride);
    STORE_TILE(0, to->rows, TILE_ROW_BYTES);
    STORE_TILE(1, to->rows + TILE_ROWS * TILE_ROW_BYTES, TILE_ROW_BYTES);
}

INLINE void scatter(const stage *from, char *to, size_t stride) {
    LOAD_TILE(2, from->rows, TILE_ROW_BYTES);
    LOAD_TILE(3, from->rows + TILE_ROWS * TILE_ROW_BYTES, TILE_ROW_BYTES);
    STORE_TILE(2, to, stride);
    STORE_TILE(3, to + TILE_ROWS * stride, stride);
}

// `vec` keys, in either direction.
void kvpack_amx_transpose(const char *from, size_t from_stride, char *to, size_t to_stride) {
    stage gathered, shuffled;
    gather(from, from_stride, &gathered);
    PackKeysAllx1Of2(gathered.rows, TILE_ROW_BYTES, shuffled.rows, TILE_ROW_BYTES);
    scatter(&shuffled, to, to_stride);
}

#define PANELS(half, network)                                                                           \
    void kvpack_amx_pack_##half(const char *from, size_t token_stride, char *to, size_t panel_stride) { \
        stage gathered;                                                                                 \
        gather(from, token_stride, &gathered);                                                          \
        Pack##network(gathered.rows, TILE_ROW_BYTES, to, panel_stride);                                 \
    }                                                                                                   \
    void kvpack_amx_unpack_##half(const char *from, size_t panel_stride, char *to, size_t token_stride) { \
        stage shuffled;                                                                                 \
        Unpack##network(from, panel_stride, shuffled.rows, TILE_ROW_BYTES);                             \
        scatter(&shuffled, to, token_stride);                                                           \
    }

PANELS(keys, Keys16x2Of2)
PANELS(values, Values16x2Of2)
