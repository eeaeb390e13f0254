// A decode engine's side of a hand-off: packs one request's blocks in every layer, on the engine's threads.
// It is both C and C++:
//
//     cc handoff.c -fopenmp $(pkg-config --cflags --libs kvpack)

#include <kvpack.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 4, BLOCKS = 8, HEADS = 8, BLOCK_SIZE = 64, DIM = 128, TILE = BLOCK_SIZE * 2 * DIM };

static void check(kvpack_status status) {
    if (status != KVPACK_OK) {
        fprintf(stderr, "kvpack: %s\n", kvpack_last_error());
        exit(EXIT_FAILURE);
    }
}

static kvpack_format cache_format(kvpack_layout layout) {
    kvpack_format format;
    memset(&format, 0, sizeof format);
    format.struct_size = sizeof format;
    format.dtype = KVPACK_DTYPE_BF16;
    format.layout = layout;
    format.arrangement = KVPACK_ARRANGEMENT_FUSED;
    format.order = KVPACK_ORDER_HEAD_MAJOR;
    format.blocks = BLOCKS;
    format.heads = HEADS;
    format.block_size = BLOCK_SIZE;
    format.key_dim = format.value_dim = DIM;
    return format;
}

static size_t pack(const kvpack_plan *plan, const kvpack_buffer *layers, const kvpack_request *request) {
    kvpack_job *job;
    size_t pieces;
    check(kvpack_job_new(request, &job));
    for (int layer = 0; layer < LAYERS; layer++) {
        kvpack_job_add_in_place(job, plan, layers[layer]);
    }
    kvpack_job_split(job, 16, &pieces);
#pragma omp parallel for
    for (size_t piece = 0; piece < pieces; piece++) {
        kvpack_job_run_piece(job, piece);
    }
    // This one status covers the steps above: it is KVPACK_OK only if every layer is packed.
    check(kvpack_job_finish(job));
    return pieces;
}

// Stands in for what prefill sent: element `index` of a plain layer.
static uint16_t received(int layer, size_t index) {
    return (uint16_t)(index % 65521 + (size_t)layer);
}

// Reads a block's keys as an AMX attention kernel would, and counts those that are wrong.
static size_t wrong_keys(int layer, const uint16_t *cache, size_t block, size_t live) {
    size_t wrong = 0;
    for (size_t tile = block * HEADS * TILE; tile < (block + 1) * HEADS * TILE; tile += TILE) {
        for (size_t t = 0; t < BLOCK_SIZE; t++) {
            for (size_t d = 0; d < DIM; d++) {
                uint16_t key = cache[tile + t / 16 * 16 * DIM + d / 2 * 32 + t % 16 * 2 + d % 2];
                wrong += key != (t < live ? received(layer, tile + t * 2 * DIM + d) : 0);
            }
        }
    }
    return wrong;
}

int main(void) {
    check(kvpack_check_abi(KVPACK_ABI_MAJOR, KVPACK_ABI_MINOR));

    // Once, at start-up.
    kvpack_format plain = cache_format(KVPACK_LAYOUT_PLAIN), packed = cache_format(KVPACK_LAYOUT_AMX);
    kvpack_plan *plan;
    const char *backend;
    size_t bytes;
    check(kvpack_plan_new(&plain, &packed, NULL, &plan));
    check(kvpack_plan_backend(plan, &backend));
    check(kvpack_format_bytes(&plain, &bytes));

    kvpack_buffer layers[LAYERS];
    for (int layer = 0; layer < LAYERS; layer++) {
        uint16_t *cache = (uint16_t *)malloc(bytes);
        if (!cache) abort();
        for (size_t index = 0; index < bytes / sizeof *cache; index++) cache[index] = received(layer, index);
        kvpack_buffer buffer = {cache, bytes, NULL, 0};
        layers[layer] = buffer;
    }

    // For each request: its 101 tokens are in blocks 5 and 2.
    const int64_t blocks[] = {5, 2};
    const size_t tokens = 101;
    kvpack_request request;
    memset(&request, 0, sizeof request);
    request.struct_size = sizeof request;
    request.kind = KVPACK_REQUEST_BLOCKS;
    request.ids = blocks;
    request.id_count = 2;
    request.tokens = &tokens;
    size_t pieces = pack(plan, layers, &request);

    size_t wrong = 0;
    for (int layer = 0; layer < LAYERS; layer++) {
        const uint16_t *cache = (const uint16_t *)layers[layer].data;
        wrong += wrong_keys(layer, cache, 5, BLOCK_SIZE) + wrong_keys(layer, cache, 2, tokens - BLOCK_SIZE);
        free(layers[layer].data);
    }
    kvpack_plan_free(plan);
    printf("kvpack %s, %s backend: %d layers in %zu pieces, %zu wrong keys\n", kvpack_version(), backend, LAYERS,
           pieces, wrong);
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
