// Where memory runs out, a call says so before its first write, and the process lives.

#define _DEFAULT_SOURCE
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common.h"

enum { LARGE = 64 << 20, SPARE = 8 << 20 };

// ASan cannot run under RLIMIT_AS, so there its allocator has the limit.
const char *__asan_default_options(void) { return "allocator_may_return_null=1:max_allocation_size_mb=8"; }

static void cap_memory(void) {
#ifndef __SANITIZE_ADDRESS__
    rlim_t pages;
    FILE *sizes = fopen("/proc/self/statm", "r");
    EXPECT(sizes && fscanf(sizes, "%lu", &pages) == 1 && !fclose(sizes));
    rlim_t limit = pages * (rlim_t)getpagesize() + SPARE;
    EXPECT(!setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}));
#endif
}

static void *large_zeros(void) {
    void *data = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(data != MAP_FAILED);
    return data;
}

static void id_lists(const int64_t *ids) {
    const size_t count = LARGE / sizeof *ids;
    const kvpack_request *requests[] = {
        REQUEST(BLOCKS, .ids = ids, .id_count = count),
        REQUEST(SLOTS, .ids = ids, .id_count = count),
        REQUEST(MAPPED, .ids = ids, .id_count = count, SOURCES(0)),
        REQUEST(MAPPED, IDS(0), .source_blocks = ids, .source_block_count = count),
    };
    kvpack_plan *plan = amx_plan();
    kvpack_buffer cache = bf16_cache(1), other = bf16_cache(2);
    for (size_t at = 0; at < COUNT(requests); at++) {
        kvpack_job *job;
        REFUSED(kvpack_job_new(requests[at], &job), MEMORY, "67108864 bytes for a copy of the request's ids");
        EXPECT(job == NULL);
        REFUSED(kvpack_run(plan, read_only(other), cache, requests[at]), MEMORY, "ids");
        REFUSED(kvpack_run_in_place(plan, cache, requests[at]), MEMORY, "ids");
    }
    EXPECT(same_bytes(cache, bf16_cache(1)) && same_bytes(other, bf16_cache(2)));
    kvpack_plan_free(plan);
}

// In place, an unpaged token-major cache needs scratch as large as itself.
static void scratch(uint32_t *words) {
    for (uint32_t at = 0; at < LARGE / sizeof *words; at++) words[at] = at;
    kvpack_format to = fused(KVPACK_DTYPE_BF16, KVPACK_LAYOUT_PLAIN);
    to.blocks = 1;
    to.block_size = LARGE / (HEADS * 2 * DIM * sizeof(uint16_t));
    kvpack_format from = to;
    from.order = KVPACK_ORDER_TOKEN_MAJOR;
    kvpack_plan *plan = plan_of(from, to, NULL), *small_plan = amx_plan();
    kvpack_buffer cache = {words, LARGE, NULL, 0}, small = bf16_cache(1);
    const kvpack_request *request = REQUEST(BLOCKS, IDS(0));
    REFUSED(kvpack_run_in_place(plan, cache, request), MEMORY, "cannot allocate");

    kvpack_job *job;
    OK(kvpack_job_new(request, &job));
    OK(kvpack_job_add_in_place(job, small_plan, small));
    REFUSED(kvpack_job_add_in_place(job, plan, cache), MEMORY, "cannot allocate");
    REFUSED(kvpack_job_finish(job), MEMORY, "cannot allocate");

    for (uint32_t at = 0; at < LARGE / sizeof *words; at++) EXPECT(words[at] == at);
    EXPECT(same_bytes(small, bf16_cache(1)));
    kvpack_plan_free(plan);
    kvpack_plan_free(small_plan);
}

int main(void) {
    void *ids = large_zeros(), *cache = large_zeros();
    cap_memory();
    id_lists(ids);
    scratch(cache);
}
