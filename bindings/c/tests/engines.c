// Caches as other engines hold them: scales by head, int8, gaps in block lists, slots, ROCm's layouts and rotary orders.

#include "common.h"

static kvpack_format tiny(uint32_t dtype, size_t blocks, size_t heads, size_t block_size, size_t dim) {
    kvpack_format format = fused(dtype, KVPACK_LAYOUT_PLAIN);
    format.blocks = blocks, format.heads = heads, format.block_size = block_size;
    format.key_dim = format.value_dim = dim;
    return format;
}

#define IN(array) ((kvpack_const_buffer){array, sizeof array, NULL, 0})
#define OUT(array) ((kvpack_buffer){array, sizeof array, NULL, 0})
#define HOLDS(array, type, ...) EXPECT(!memcmp(array, (type[]){__VA_ARGS__}, sizeof array))

static void scales_by_head(void) {
    kvpack_format narrow = tiny(KVPACK_DTYPE_FP8_E4M3FNUZ, 1, 2, 1, 1), wide = tiny(KVPACK_DTYPE_F32, 1, 2, 1, 1);
    const float scales[] = {2, 3};
    uint8_t ones[] = {0x40, 0x40, 0x40, 0xc0};
    float result[4];
    kvpack_options options = *OPTIONS(.cast = KVPACK_CAST_DEQUANTIZE, .key_scales = scales, .scale_count = 2);
    options.value_scale = 5;
    kvpack_plan *plan = plan_of(narrow, wide, &options);
    OK(kvpack_run(plan, IN(ones), OUT(result), REQUEST(BLOCKS, IDS(0))));
    HOLDS(result, float, 2, 5, 3, -5);
    kvpack_plan_free(plan);

    options.scale_count = 1;
    REFUSED(kvpack_plan_new(&narrow, &wide, &options, &plan), PLAN, "scales for 1 heads, but the source has 2");
    options.key_scale = 1;
    REFUSED(kvpack_plan_new(&narrow, &wide, &options, &plan), ARGUMENT, "not both");
    REFUSED(kvpack_plan_new(&narrow, &wide, OPTIONS(.scale_count = 2), &plan), ARGUMENT, "needs key_scales");
    REFUSED(kvpack_plan_new(&wide, &wide, OPTIONS(.key_scales = scales, .scale_count = 2), &plan), ARGUMENT, "only to");
}

static void rotary_channels(void) {
    kvpack_format format = tiny(KVPACK_DTYPE_BITS8, 1, 1, 1, 6);
    uint8_t token[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    kvpack_plan *all = plan_of(format, format, OPTIONS(.rotary = KVPACK_ROTARY_TO_INTERLEAVED));
    kvpack_plan *some = plan_of(format, format, OPTIONS(.rotary = KVPACK_ROTARY_TO_HALVES, .rotary_dim = 4));
    OK(kvpack_run_in_place(all, OUT(token), REQUEST(BLOCKS, IDS(0))));
    HOLDS(token, uint8_t, 0, 3, 1, 4, 2, 5, 6, 7, 8, 9, 10, 11);
    OK(kvpack_run_in_place(some, OUT(token), REQUEST(BLOCKS, IDS(0))));
    HOLDS(token, uint8_t, 0, 1, 3, 4, 2, 5, 6, 7, 8, 9, 10, 11);
    kvpack_plan_free(all);
    kvpack_plan_free(some);

    kvpack_options odd = *OPTIONS(.rotary = KVPACK_ROTARY_TO_HALVES, .rotary_dim = 3);
    REFUSED(kvpack_plan_new(&format, &format, &odd, &all), PLAN, "must be even");
    REFUSED(kvpack_plan_new(&format, &format, OPTIONS(.rotary_dim = 4), &all), ARGUMENT, "needs rotary");
}

static void null_blocks_padding_and_a_shared_layer(void) {
    kvpack_format plain = tiny(KVPACK_DTYPE_BITS8, 2, 1, 2, 1), packed = plain;
    packed.layout = KVPACK_LAYOUT_VEC;
    uint8_t cache[] = {1, 2, 3, 4, 5, 6, 7, 8};
    kvpack_plan *plan = plan_of(plain, packed, NULL);
    kvpack_request request = *REQUEST(BLOCKS, IDS(0, 0, 1, -1), .tokens = &(size_t){6}, .null_block = &(int64_t){0});
    kvpack_job *job;
    OK(kvpack_job_new(&request, &job));
    OK(kvpack_job_add_in_place(job, plan, OUT(cache)));
    OK(kvpack_job_add_in_place(job, plan, OUT(cache)));
    OK(kvpack_job_finish(job));
    request.tokens = &(size_t){7};
    REFUSED(kvpack_run_in_place(plan, OUT(cache), &request), REQUEST, "block -1 is out of range");
    HOLDS(cache, uint8_t, 1, 2, 3, 4, 5, 7, 6, 8);

    // Each list has a null block of its own.
    uint8_t copy[8] = {0};
    OK(kvpack_run(plan, IN(cache), OUT(copy), REQUEST(MAPPED, IDS(0, 1), SOURCES(1, 0), .null_block = &(int64_t){0})));
    OK(kvpack_run(plan, IN(cache), OUT(copy), REQUEST(MAPPED, IDS(0), SOURCES(1), .source_null_block = &(int64_t){1})));
    HOLDS(copy, uint8_t, 0, 0, 0, 0, 1, 3, 2, 4);
    kvpack_plan_free(plan);
}

static void amd_layouts(void) {
    enum { X = 4, SIDE = 8 };
    kvpack_format plain = tiny(KVPACK_DTYPE_BITS32, 1, 1, SIDE, SIDE), packed = plain;
    uint32_t rows[SIDE][2][SIDE], tile[2][SIDE * SIDE];
    for (uint32_t at = 0; at < 2 * SIDE * SIDE; at++) rows[at / SIDE / 2][at / SIDE % 2][at % SIDE] = at;
    for (packed.layout = KVPACK_LAYOUT_ROCM; packed.layout <= KVPACK_LAYOUT_AITER; packed.layout++) {
        kvpack_plan *plan = plan_of(plain, packed, NULL);
        OK(kvpack_run(plan, IN(rows), OUT(tile), REQUEST(BLOCKS, IDS(0))));
        for (size_t at = 0; at < SIDE * SIDE; at++) {
            size_t t = at / SIDE, d = at % SIDE;
            size_t value = packed.layout == KVPACK_LAYOUT_ROCM ? d * SIDE + t : (t / X * SIDE + d) * X + t % X;
            EXPECT(tile[0][(d / X * SIDE + t) * X + d % X] == rows[t][0][d] && tile[1][value] == rows[t][1][d]);
        }
        kvpack_plan_free(plan);
    }
}

#define SOURCE_SLOTS(...) \
    .source_slots = (int64_t[]){__VA_ARGS__}, .source_slot_count = COUNT(((int64_t[]){__VA_ARGS__}))

static void either_side_by_slots(void) {
    kvpack_format format = tiny(KVPACK_DTYPE_BITS8, 2, 1, 2, 1);
    kvpack_plan *plan = plan_of(format, format, NULL);
    uint8_t cache[] = {1, 2, 3, 4, 5, 6, 7, 8}, saved[] = {9, 9, 9, 9, 9, 9, 9, 9};
    OK(kvpack_run(plan, IN(cache), OUT(saved), REQUEST(SLOTS_TO_BLOCKS, IDS(1, 0), SOURCE_SLOTS(-1, 3, 0))));
    HOLDS(saved, uint8_t, 1, 2, 0, 0, 9, 9, 7, 8);
    OK(kvpack_run(plan, IN(cache), OUT(saved), REQUEST(BLOCKS_TO_SLOTS, IDS(2), SOURCES(1))));
    HOLDS(saved, uint8_t, 1, 2, 0, 0, 5, 6, 7, 8);

    OK(kvpack_run_in_place(plan, OUT(cache), REQUEST(SLOTS_TO_SLOTS, IDS(1, 2), SOURCE_SLOTS(0, 1))));
    HOLDS(cache, uint8_t, 1, 2, 1, 2, 3, 4, 7, 8);
    OK(kvpack_run_in_place(plan, OUT(cache), REQUEST(MAPPED, IDS(0), SOURCES(1))));
    REFUSED(kvpack_run_in_place(plan, OUT(cache), REQUEST(SLOTS_TO_SLOTS, IDS(1), SOURCE_SLOTS(4))), REQUEST, "slot 4");
    REFUSED(kvpack_run_in_place(plan, OUT(cache), REQUEST(BLOCKS, IDS(1), SOURCE_SLOTS(0))), ARGUMENT, "source_slots");
    HOLDS(cache, uint8_t, 3, 4, 7, 8, 3, 4, 7, 8);
    kvpack_plan_free(plan);
}

static void calls_that_could_be_misread(void) {
    kvpack_format paged = tiny(KVPACK_DTYPE_BITS8, 2, 1, 2, 1), unpaged = tiny(KVPACK_DTYPE_BITS8, 1, 1, 2, 1);
    uint8_t cache[] = {1, 2, 3, 4, 5, 6, 7, 8}, only[] = {9, 9, 9, 9};
    const int64_t zero = 0, one = 1;
    kvpack_plan *plan = plan_of(paged, unpaged, NULL);
    OK(kvpack_run(plan, IN(cache), OUT(only), REQUEST(MAPPED, IDS(0), SOURCES(1), .null_block = &zero)));
    kvpack_request request = *REQUEST(BLOCKS_TO_SLOTS, IDS(0), SOURCES(0), .null_block = &zero);
    request.source_null_block = &one;
    REFUSED(kvpack_run(plan, IN(cache), OUT(only), &request), REQUEST, "takes no null block");
    request = *REQUEST(SLOTS_TO_BLOCKS, IDS(0), SOURCE_SLOTS(-1, 0), .tokens = &(size_t){1});
    REFUSED(kvpack_run(plan, IN(cache), OUT(only), &request), REQUEST, "ambiguous");
    HOLDS(only, uint8_t, 9, 9, 9, 9);
    kvpack_plan_free(plan);

    kvpack_format f16 = tiny(KVPACK_DTYPE_F16, 1, 1, 2, 1), bf16 = tiny(KVPACK_DTYPE_BF16, 1, 1, 2, 1);
    uint16_t tokens[] = {1, 2, 3, 4};
    plan = plan_of(f16, bf16, OPTIONS(.cast = KVPACK_CAST_ROUND));
    REFUSED(kvpack_run_in_place(plan, OUT(tokens), REQUEST(SLOTS_TO_SLOTS, IDS(1), SOURCE_SLOTS(0))), PLAN, "two types");
    kvpack_plan_free(plan);

    kvpack_format one_token = tiny(KVPACK_DTYPE_BITS8, 1, 2, 1, 1);
    plan = plan_of(one_token, one_token, NULL);
    REFUSED(kvpack_run_in_place(plan, OUT(cache), REQUEST(BLOCKS, IDS(0))), BUFFER, "describe the whole cache");
    kvpack_plan_free(plan);
}

static void int8_and_rescaling(void) {
    kvpack_format int8 = tiny(KVPACK_DTYPE_INT8, 1, 1, 1, 1), wide = tiny(KVPACK_DTYPE_F32, 1, 1, 1, 1);
    int8_t numbers[] = {100, -3};
    float result[2];
    kvpack_options options = *OPTIONS(.cast = KVPACK_CAST_DEQUANTIZE, .key_scale = 0.5f, .value_scale = 0.5f);
    kvpack_plan *plan = plan_of(int8, wide, &options);
    OK(kvpack_run(plan, IN(numbers), OUT(result), REQUEST(BLOCKS, IDS(0))));
    HOLDS(result, float, 50, -1.5f);
    kvpack_plan_free(plan);

    options.cast = KVPACK_CAST_RESCALE, options.key_scale = 2;
    plan = plan_of(int8, int8, &options);
    OK(kvpack_run_in_place(plan, OUT(numbers), REQUEST(BLOCKS, IDS(0))));
    HOLDS(numbers, int8_t, 127, -2);
    kvpack_plan_free(plan);
}

int main(void) {
    either_side_by_slots();
    calls_that_could_be_misread();
    int8_and_rescaling();
    scales_by_head();
    rotary_channels();
    null_blocks_padding_and_a_shared_layer();
    amd_layouts();
}
