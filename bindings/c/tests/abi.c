// Programs built for ABI 1 depend on these numbers. Lines may be added here, but never changed.

#include "common.h"

#define SAME(expression, value) _Static_assert((expression) == (value), #expression " changed")
#define AT(type, field, word) SAME(offsetof(kvpack_##type, field), (word) * sizeof(uint32_t))
#define RUN(first, last, from, to) SAME(KVPACK_##first, from); SAME(KVPACK_##last, to)

SAME(KVPACK_ABI_MAJOR, 1);
RUN(OK, ERROR_INTERNAL, 0, 9);
SAME(KVPACK_ERROR_MEMORY, 10);
RUN(DTYPE_F16, DTYPE_BITS32, 101, 108);
RUN(LAYOUT_PLAIN, LAYOUT_BFMMLA, 201, 205);
RUN(ARRANGEMENT_FUSED, ARRANGEMENT_SEPARATE_STRIDED, 301, 306);
RUN(ORDER_HEAD_MAJOR, ORDER_TOKEN_MAJOR, 401, 402);
RUN(CAST_ROUND, CAST_QUANTIZE, 501, 502);
RUN(STORES_CACHED, STORES_STREAMING, 601, 602);
RUN(REQUEST_BLOCKS, REQUEST_SLOTS, 701, 703);
RUN(DTYPE_FP8_E4M3FNUZ, DTYPE_FP8_E5M2FNUZ, 109, 110);
RUN(LAYOUT_ROCM, LAYOUT_AITER, 206, 207);
SAME(KVPACK_CAST_DEQUANTIZE, 503);
RUN(ROTARY_TO_INTERLEAVED, ROTARY_TO_HALVES, 801, 802);
SAME(KVPACK_DTYPE_INT8, 111);
SAME(KVPACK_CAST_RESCALE, 504);
RUN(REQUEST_BLOCKS_TO_SLOTS, REQUEST_SLOTS_TO_SLOTS, 704, 706);

// Offsets are in 4-byte words, on a 64-bit target.
AT(format, dtype, 2); AT(format, layout, 3); AT(format, arrangement, 4); AT(format, order, 5);
AT(format, blocks, 6); AT(format, heads, 8); AT(format, block_size, 10); AT(format, key_dim, 12);
AT(format, value_dim, 14); AT(format, latent, 16); AT(format, keys, 18); AT(format, values, 26);
AT(options, source_heads, 2); AT(options, destination_head, 4); AT(options, cast, 6); AT(options, key_scale, 7);
AT(options, value_scale, 8); AT(options, stores, 9); AT(options, backend, 10);
AT(request, kind, 2); AT(request, ids, 4); AT(request, id_count, 6); AT(request, source_blocks, 8);
AT(request, source_block_count, 10); AT(request, tokens, 12);
AT(strides, block, 2); AT(strides, head, 4); AT(strides, token, 6); SAME(sizeof(kvpack_strides), 32);
AT(buffer, bytes, 2); AT(buffer, values, 4); SAME(sizeof(kvpack_buffer), 32);
AT(const_buffer, bytes, 2); AT(const_buffer, values, 4); SAME(sizeof(kvpack_const_buffer), 32);
AT(options, key_scales, 12); AT(options, value_scales, 14); AT(options, scale_count, 16); AT(options, rotary, 18);
AT(options, rotary_dim, 20); AT(request, null_block, 14); AT(request, source_null_block, 16);
AT(heads, end, 2); SAME(sizeof(kvpack_heads), 16);
AT(request, source_slots, 18); AT(request, source_slot_count, 20);
AT(attention_options, query_heads, 2); AT(attention_options, dtype, 4); AT(attention_options, output_dtype, 5);
AT(attention_options, query_stride, 6); AT(attention_options, output_stride, 8); AT(attention_options, scale, 10);
AT(attention_options, soft_cap, 11); AT(attention_options, window, 12); AT(attention_options, sinks, 14);
AT(attention_options, key_scales, 16); AT(attention_options, value_scales, 18);
AT(attention_options, scale_count, 20); AT(attention_options, backend, 22);
AT(batch, requests, 2); AT(batch, block_tables, 4); AT(batch, width, 6); AT(batch, lengths, 8);
AT(batch, query_starts, 10);

int main(void) {
    REFUSED(kvpack_check_abi(1, 2), ABI, "the program needs ABI 1.2");
    OK(kvpack_check_abi(1, 3));
    REFUSED(kvpack_check_abi(KVPACK_ABI_MAJOR, KVPACK_ABI_MINOR + 1), ABI, "the program needs ABI 1.");
    REFUSED(kvpack_check_abi(KVPACK_ABI_MAJOR + 1, 0), ABI, "the program needs ABI 2.0");

    // What a program built with a later header would pass.
    struct {
        kvpack_format known;
        size_t added;
    } newer = {fused(KVPACK_DTYPE_BF16, KVPACK_LAYOUT_AMX), 0};
    size_t bytes;
    newer.known.struct_size = sizeof newer;
    OK(kvpack_format_bytes(&newer.known, &bytes));
    newer.added = 1;
    REFUSED(kvpack_format_bytes(&newer.known, &bytes), ABI, "needs a newer kvpack");

    const size_t wrong_sizes[] = {0, sizeof(kvpack_format *), offsetof(kvpack_request, source_slots), SIZE_MAX};
    for (size_t at = 0; at < COUNT(wrong_sizes); at++) {
        kvpack_format format = fused(KVPACK_DTYPE_BF16, KVPACK_LAYOUT_AMX);
        kvpack_options options = {.struct_size = wrong_sizes[at]};
        kvpack_request request = {.struct_size = wrong_sizes[at]};
        kvpack_plan *plan;
        kvpack_job *job;
        REFUSED(kvpack_plan_new(&format, &format, &options, &plan), ABI, "options->struct_size");
        REFUSED(kvpack_job_new(&request, &job), ABI, "request->struct_size");
        format.struct_size = wrong_sizes[at];
        REFUSED(kvpack_format_bytes(&format, &bytes), ABI, "format->struct_size");
    }
}
