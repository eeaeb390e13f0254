// Each misuse gives its status and a message that names the cause, and writes nothing.

#include <pthread.h>

#include "common.h"

static void formats(void) {
    size_t bytes;
    kvpack_format format;
#define BAD(change, status, text) \
    (format = fused(KVPACK_DTYPE_BF16, KVPACK_LAYOUT_AMX), change, \
     REFUSED(kvpack_format_bytes(&format, &bytes), status, text))
    BAD(format.dtype = 0, ARGUMENT, "format: dtype is 0");
    BAD(format.dtype = KVPACK_LAYOUT_VEC, ARGUMENT, "KVPACK_DTYPE_*");
    BAD(format.layout = UINT32_MAX, ARGUMENT, "layout is 4294967295");
    BAD(format.arrangement = 0, ARGUMENT, "arrangement is 0");
    BAD(format.order = 0, ARGUMENT, "order is 0");
    BAD(format.values.block = 1, ARGUMENT, "strides apply only");
    BAD(format.arrangement = KVPACK_ARRANGEMENT_STRIDED, ARGUMENT, "order must be 0");
    BAD((format.arrangement = KVPACK_ARRANGEMENT_STRIDED, format.order = 0), FORMAT, "overlapping strides");
    BAD(format.heads = 0, FORMAT, "heads is 0");
    BAD(format.blocks = SIZE_MAX, FORMAT, "overflows");
    BAD(format.block_size = 24, FORMAT, "multiple of 16");
    BAD(format.dtype = KVPACK_DTYPE_F32, FORMAT, "cannot hold f32");
    BAD(format.value_dim = 0, FORMAT, "value_dim is 0");
    BAD(format.latent = 1, FORMAT, "value_dim is 64");
    BAD((format.heads = 1, format.latent = 1, format.value_dim = 0), FORMAT, "cannot be packed");
    BAD((format.heads = 1, format.latent = 1, format.value_dim = format.order = 0, format.values.offset = 1,
         format.arrangement = KVPACK_ARRANGEMENT_STRIDED), ARGUMENT, "no strides for values");
    // Each value is one element further from its key than the last, and none ever reaches the next key.
    BAD((format.arrangement = KVPACK_ARRANGEMENT_STRIDED, format.order = 0, format.layout = KVPACK_LAYOUT_PLAIN,
         format.blocks = 1 << 23, format.heads = format.block_size = format.key_dim = format.value_dim = 1,
         format.keys.block = 1 << 24, format.values = (kvpack_strides){.offset = 1, .block = (1 << 24) + 1}),
        FORMAT, "comparisons");

    uint32_t layout;
    format = fused(KVPACK_DTYPE_BF16, KVPACK_LAYOUT_PLAIN);
    REFUSED(kvpack_format_bytes(NULL, &bytes), ARGUMENT, "format is NULL");
    REFUSED(kvpack_format_bytes(&format, NULL), ARGUMENT, "bytes is NULL");
    REFUSED(kvpack_format_bytes((void *)((char *)&format + 1), &bytes), ARGUMENT, "misaligned");
    REFUSED(kvpack_layout_read_by_vllm(7, &format, &layout), ARGUMENT, "model_dtype is 7");
    REFUSED(kvpack_layout_read_by_vllm(KVPACK_DTYPE_FP8_E4M3, &format, &layout), ARGUMENT, "a model computes in");
    REFUSED(kvpack_layout_read_by_vllm(KVPACK_DTYPE_BITS16, &format, &layout), ARGUMENT, "a model computes in");
    REFUSED(kvpack_layout_read_by_vllm(format.dtype, NULL, &layout), ARGUMENT, "cache is NULL");
    REFUSED(kvpack_layout_read_by_vllm(format.dtype, &format, NULL), ARGUMENT, "layout is NULL");
}

static void plans(void) {
    kvpack_format from = fused(KVPACK_DTYPE_BF16, KVPACK_LAYOUT_PLAIN);
    kvpack_format to = fused(KVPACK_DTYPE_FP8_E4M3, KVPACK_LAYOUT_VEC);
    kvpack_plan *plan = (kvpack_plan *)&from;
    REFUSED(kvpack_plan_new(NULL, &to, NULL, &plan), ARGUMENT, "source is NULL");
    EXPECT(plan == NULL);
    REFUSED(kvpack_plan_new(&from, NULL, NULL, &plan), ARGUMENT, "destination is NULL");
    REFUSED(kvpack_plan_new(&from, &from, NULL, NULL), ARGUMENT, "plan is NULL");
#define WITH(...) kvpack_plan_new(&from, &to, OPTIONS(__VA_ARGS__), &plan)
    REFUSED(WITH(.cast = KVPACK_CAST_NONE), PLAN, "loses precision");
    REFUSED(WITH(.cast = KVPACK_CAST_QUANTIZE, .key_scale = 1), PLAN, "value scale is 0");
    REFUSED(WITH(.cast = KVPACK_CAST_ROUND, .value_scale = 1), ARGUMENT, "scales apply only");
    REFUSED(WITH(.cast = 1), ARGUMENT, "cast is 1");
    REFUSED(WITH(.stores = 1), ARGUMENT, "stores is 1");
    REFUSED(WITH(.backend = "sse\xff"), ARGUMENT, "unknown backend");
    REFUSED(WITH(.destination_head = 1), ARGUMENT, "needs source_heads");
    REFUSED(WITH(.source_heads = &(kvpack_heads){2, 5}), PLAN, "heads 2..5");
    REFUSED(WITH(.source_heads = &(kvpack_heads){0, 0}), PLAN, "heads 0..0");

    const char *name;
    REFUSED(kvpack_plan_backend(NULL, &name), ARGUMENT, "plan is NULL");
    REFUSED(kvpack_heads_of_rank(8, 3, 0, &(kvpack_heads){0, 0}), ARGUMENT, "must divide");
    REFUSED(kvpack_heads_of_rank(8, 2, 0, NULL), ARGUMENT, "held is NULL");
    kvpack_plan_free(NULL);
}

static void backends(void) {
    // No CPU has both.
    const char *name = kvpack_backend_available("neon") == KVPACK_OK ? "avx2" : "neon";
    kvpack_format format = fused(KVPACK_DTYPE_BF16, KVPACK_LAYOUT_PLAIN);
    kvpack_plan *plan;
    REFUSED(kvpack_plan_new(&format, &format, OPTIONS(.backend = name), &plan), BACKEND, name);
    REFUSED(kvpack_backend_enable(name), BACKEND, "not available");
    REFUSED(kvpack_backend_enable(NULL), ARGUMENT, "name is NULL");
    REFUSED(kvpack_backend_available("AVX2"), ARGUMENT, "expected one of");
    REFUSED(kvpack_backend_selected(NULL, &name), ARGUMENT, "name is NULL");
    REFUSED(kvpack_backend_selected(&name, NULL), ARGUMENT, "reason is NULL");
}

static void buffers(const kvpack_plan *plan, kvpack_buffer cache, kvpack_buffer other) {
    const kvpack_request *request = REQUEST(BLOCKS, IDS(0));
    char *data = cache.data;
    size_t bytes = cache.bytes;
#define IN_PLACE(...) kvpack_run_in_place(plan, (kvpack_buffer){__VA_ARGS__}, request)
    REFUSED(IN_PLACE(NULL, bytes, NULL, 0), BUFFER, "cache.data is NULL");
    REFUSED(IN_PLACE(data, bytes - 1, NULL, 0), BUFFER, "its format needs");
    REFUSED(IN_PLACE(data, SIZE_MAX, NULL, 0), BUFFER, "bytes long");
    REFUSED(IN_PLACE(data, bytes, NULL, 2), BUFFER, "cache.values is NULL");
    REFUSED(IN_PLACE(data, bytes, other.data, bytes), BUFFER, "takes 1 buffer");
#define FROM(...) kvpack_run(plan, (kvpack_const_buffer){__VA_ARGS__}, cache, request)
    REFUSED(FROM(NULL, bytes, NULL, 0), BUFFER, "source.data is NULL");
    REFUSED(FROM(other.data, 0, NULL, 0), BUFFER, "the source has 0");
    REFUSED(FROM(data, bytes, NULL, 0), BUFFER, "overlaps");
    REFUSED(kvpack_run(plan, read_only(other), (kvpack_buffer){0}, request), BUFFER, "destination.data is NULL");
    REFUSED(kvpack_run(NULL, read_only(other), cache, request), ARGUMENT, "plan is NULL");
    REFUSED(kvpack_run_in_place(NULL, cache, request), ARGUMENT, "plan is NULL");

    char *both = calloc(2, bytes);
    kvpack_const_buffer low = {both, bytes, NULL, 0};
    REFUSED(IN_PLACE(both + 1, bytes, NULL, 0), BUFFER, "not aligned");
    REFUSED(kvpack_run(plan, low, (kvpack_buffer){both + bytes - 2, bytes, NULL, 0}, request), BUFFER, "overlaps");
    OK(kvpack_run(plan, low, (kvpack_buffer){both + bytes, bytes, NULL, 0}, request));
    free(both);
}

// Every tile starts at the same place in both formats, but the destination's last row ends one row later.
static void a_destination_that_outgrows_the_source(void) {
    enum { ROW = 128, BYTES = 203 * ROW * 2 };
    kvpack_format from = {
        .struct_size = sizeof from, .dtype = KVPACK_DTYPE_BITS16, .layout = KVPACK_LAYOUT_PLAIN,
        .arrangement = KVPACK_ARRANGEMENT_STRIDED,
        .blocks = 1, .heads = 2, .block_size = 2, .key_dim = ROW, .value_dim = ROW,
        .keys = {ROW, 0, 100 * ROW, 2 * ROW}, .values = {0, 0, 200 * ROW, 2 * ROW},
    };
    kvpack_format to = from;
    to.keys.token = ROW;
    to.values.token = 3 * ROW;
    kvpack_plan *plan = plan_of(from, to, NULL);
    // ASan does not see Rust's writes, so the row past the buffer is the test's own, and is compared too.
    kvpack_buffer memory = random_cache(to, 1);
    EXPECT(memory.bytes == BYTES + ROW * 2);
    kvpack_buffer cache = {memory.data, BYTES, NULL, 0};
    kvpack_status status = kvpack_run_in_place(plan, cache, REQUEST(BLOCKS, IDS(0)));
    EXPECT(status == KVPACK_ERROR_PLAN || status == KVPACK_ERROR_BUFFER);
    EXPECT(same_bytes(memory, random_cache(to, 1)));
    kvpack_plan_free(plan);
}

static void requests(const kvpack_plan *plan, kvpack_buffer cache, kvpack_buffer other) {
#define RUN(request) kvpack_run(plan, read_only(other), cache, request)
    REFUSED(RUN(NULL), ARGUMENT, "request is NULL");
    REFUSED(RUN(&(kvpack_request){.struct_size = sizeof(kvpack_request)}), ARGUMENT, "kind is 0");
    REFUSED(RUN(REQUEST(BLOCKS, .id_count = 1)), ARGUMENT, "ids is NULL");
    REFUSED(RUN(REQUEST(BLOCKS, .ids = other.data, .id_count = SIZE_MAX)), ARGUMENT, "entries");
    REFUSED(RUN(REQUEST(BLOCKS, IDS(0), SOURCES(1))), ARGUMENT, "applies only");
    REFUSED(RUN(REQUEST(BLOCKS, IDS(0, -1))), REQUEST, "block -1");
    REFUSED(RUN(REQUEST(BLOCKS, IDS(0, BLOCKS))), REQUEST, "block 4");
    REFUSED(RUN(REQUEST(BLOCKS, IDS(0), .tokens = &(size_t){65})), REQUEST, "65 tokens");
    REFUSED(RUN(REQUEST(MAPPED, IDS(0))), REQUEST, "0 source blocks");
    REFUSED(RUN(REQUEST(MAPPED, IDS(0), SOURCES(INT64_MIN))), REQUEST, "out of range");
    REFUSED(RUN(REQUEST(MAPPED, IDS(2, 2), SOURCES(0, 1))), REQUEST, "listed twice");
    REFUSED(RUN(REQUEST(SLOTS, IDS(0, BLOCKS * BLOCK_SIZE))), REQUEST, "slot 256");
    REFUSED(RUN(REQUEST(SLOTS, IDS(0), .tokens = &(size_t){1})), REQUEST, "no token count");
    REFUSED(kvpack_run_in_place(plan, cache, REQUEST(SLOTS, IDS(0))), PLAN, "cannot run in place");
    OK(RUN(REQUEST(BLOCKS, .ids = NULL)));
}

static void *fail_on_another_thread(void *unused) {
    EXPECT(!strcmp(kvpack_last_error(), ""));
    REFUSED(kvpack_backend_available("theirs"), ARGUMENT, "theirs");
    return unused;
}

static void messages_belong_to_their_thread(void) {
    pthread_t thread;
    REFUSED(kvpack_backend_available("mine"), ARGUMENT, "mine");
    const char *message = kvpack_last_error();
    EXPECT(!pthread_create(&thread, NULL, fail_on_another_thread, NULL) && !pthread_join(thread, NULL));
    OK(kvpack_backend_available("scalar"));
    EXPECT(strstr(message, "mine"));
}

int main(void) {
    kvpack_plan *plan = amx_plan();
    kvpack_buffer cache = bf16_cache(1), other = bf16_cache(2);
    formats();
    plans();
    backends();
    buffers(plan, cache, other);
    a_destination_that_outgrows_the_source();
    requests(plan, cache, other);
    messages_belong_to_their_thread();
    EXPECT(same_bytes(cache, bf16_cache(1)) && same_bytes(other, bf16_cache(2)));
    kvpack_plan_free(plan);
}
