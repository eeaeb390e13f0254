// Decode attention, whole and in pieces. Its keys are zero, so each output is a mean of values.

#include "common.h"

enum { QUERY_HEADS = 2 * HEADS, ROW = QUERY_HEADS * DIM, GAP = 64 };

#define ATTENTION(...) \
    (&(kvpack_attention_options){.struct_size = sizeof(kvpack_attention_options), .dtype = KVPACK_DTYPE_F32, __VA_ARGS__})

static int8_t cache[BLOCKS * HEADS * TILE];
static float query[3 * (ROW + GAP)], output[3 * ROW];

static int is_near(float found, float right) { return found - right < 1e-3f && right - found < 1e-3f; }

int main(void) {
    // Each value is its token's place in its block, plus the block's id.
    for (size_t at = 0; at < sizeof cache; at++)
        cache[at] = (int8_t)(at % (2 * DIM) < DIM ? 0 : at % TILE / (2 * DIM) + at / (HEADS * TILE));
    const kvpack_format format = fused(KVPACK_DTYPE_INT8, KVPACK_LAYOUT_AMX);
    kvpack_plan *plan = plan_of(fused(KVPACK_DTYPE_INT8, KVPACK_LAYOUT_PLAIN), format, NULL);
    const kvpack_buffer layer = {cache, sizeof cache, NULL, 0}, out = {output, sizeof output, NULL, 0};
    const kvpack_const_buffer queries = {query, sizeof query, NULL, 0};
    OK(kvpack_run_in_place(plan, layer, REQUEST(BLOCKS, IDS(0, 1, 2, 3))));

    const float ones[HEADS] = {1, 1, 1, 1}, scales[HEADS] = {1, 2, 3, 4}, sinks[QUERY_HEADS] = {0};
    kvpack_attention *attention;
    OK(kvpack_attention_new(&format, ATTENTION(.query_heads = QUERY_HEADS, .query_stride = ROW + GAP, .window = 63,
                                               .sinks = sinks, .key_scales = ones, .value_scales = scales,
                                               .scale_count = HEADS), &attention));
    int32_t tables[2][2] = {{-1, 3}, {2, -1}};
    kvpack_batch batch = {sizeof batch, 2, tables[0], 2, (int32_t[]){128, 4}, (int32_t[]){0, 1, 3}};
    // The sums of the values that each query sees, over their count and the sink.
    const float right[3] = {(63 * 32 + 63 * 3) / 64.0f, (2 + 3 + 4) / 4.0f, (2 + 3 + 4 + 5) / 5.0f};
    OK(kvpack_attend(attention, queries, read_only(layer), &batch, out));
    for (size_t at = 0; at < COUNT(output); at++) EXPECT(is_near(output[at], right[at / ROW] * scales[at % ROW / DIM / 2]));

    static float in_pieces[COUNT(output)];
    const kvpack_buffer other = {in_pieces, sizeof in_pieces, NULL, 0};
    kvpack_job *job;
    tables[1][0] = BLOCKS;
    REFUSED(kvpack_attend(attention, queries, read_only(layer), &batch, other), REQUEST, "request 1's table is block 4");
    REFUSED(kvpack_attention_job(attention, queries, read_only(layer), NULL, other, &job), ARGUMENT, "batch is NULL");
    EXPECT(!job && in_pieces[0] == 0);
    tables[1][0] = 2;
    OK(kvpack_attention_job(attention, queries, read_only(layer), &batch, other, &job));
    // The job needs neither any more.
    kvpack_attention_free(attention);
    memset(tables, 0x7f, sizeof tables);
    size_t pieces;
    OK(kvpack_job_split(job, 4, &pieces));
#pragma omp parallel for
    for (size_t piece = 0; piece < pieces; piece++) OK(kvpack_job_run_piece(job, piece));
    OK(kvpack_job_finish(job));
    EXPECT(!memcmp(output, in_pieces, sizeof output));

    REFUSED(kvpack_attention_new(&format, ATTENTION(.query_heads = HEADS), &attention), ARGUMENT, "give its scales");
    REFUSED(kvpack_attention_new(&format, ATTENTION(.query_heads = HEADS, .key_scales = ones, .scale_count = 1), &attention),
            ARGUMENT, "options->value_scales is NULL");
    REFUSED(kvpack_attention_new(&format, ATTENTION(.query_heads = HEADS, .key_scales = ones), &attention), ARGUMENT,
            "need scale_count");
    EXPECT(!attention);
    kvpack_plan_free(plan);
}
