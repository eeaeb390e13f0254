// However its pieces are run, a job gives the bytes of one call for each layer, or an error.

#include <pthread.h>
#include <stdatomic.h>

#include "common.h"

enum { LAYERS = 8, THREADS = 4 };
#define EVERY_BLOCK REQUEST(BLOCKS, IDS(3, 1, 0, 2), .tokens = &(size_t){201})

static kvpack_buffer layers[LAYERS];

// The plan and the request are gone by the time that the job runs.
static kvpack_job *new_job(void) {
    kvpack_plan *plan = amx_plan();
    kvpack_request *request = EVERY_BLOCK;
    kvpack_job *job;
    OK(kvpack_job_new(request, &job));
    memset((void *)request->ids, 0x7f, request->id_count * sizeof *request->ids);
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        OK(kvpack_job_add_in_place(job, plan, layers[layer] = bf16_cache(layer)));
    }
    kvpack_plan_free(plan);
    return job;
}

static size_t split(kvpack_job *job) {
    size_t pieces;
    OK(kvpack_job_split(job, 5, &pieces));
    EXPECT(pieces >= 3 && pieces <= 5);
    return pieces;
}

enum outcome { UNCHANGED, PACKED };

static void expect_layers(enum outcome outcome) {
    kvpack_plan *plan = amx_plan();
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        kvpack_buffer expected = bf16_cache(layer);
        if (outcome == PACKED) OK(kvpack_run_in_place(plan, expected, EVERY_BLOCK));
        EXPECT(same_bytes(layers[layer], expected));
    }
    kvpack_plan_free(plan);
}

static void finish_runs_a_whole_job(void) {
    kvpack_job *job = new_job();
    REFUSED(kvpack_job_run_piece(job, 0), JOB, "no pieces until");
    OK(kvpack_job_finish(job));
    expect_layers(PACKED);
}

static void pieces_run_neither_twice_nor_never(void) {
    kvpack_job *job = new_job();
    size_t pieces = split(job), again;
    OK(kvpack_job_run_piece(job, 1));
    REFUSED(kvpack_job_run_piece(job, 1), JOB, "piece 1 has already been run");
    REFUSED(kvpack_job_run_piece(job, pieces), JOB, "out of range");
    REFUSED(kvpack_job_split(job, 2, &again), JOB, "split once");
    EXPECT(again == 0);
    OK(kvpack_job_finish(job));
    expect_layers(PACKED);
}

struct race {
    kvpack_job *job;
    size_t pieces;
    atomic_size_t ran;
};

static void *try_every_piece(void *shared) {
    struct race *race = shared;
    for (size_t piece = 0; piece < race->pieces; piece++) {
        race->ran += kvpack_job_run_piece(race->job, piece) == KVPACK_OK;
    }
    return NULL;
}

static void one_thread_wins_each_piece(void) {
    kvpack_job *job = new_job();
    struct race race = {job, split(job), 0};
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++) EXPECT(!pthread_create(&threads[at], NULL, try_every_piece, &race));
    for (int at = 0; at < THREADS; at++) EXPECT(!pthread_join(threads[at], NULL));
    EXPECT(race.ran == race.pieces);
    // Finishing would hide a piece that did nothing.
    kvpack_job_cancel(job);
    expect_layers(PACKED);
}

static void a_refused_layer_fails_the_job(const kvpack_plan *plan) {
    kvpack_job *job = new_job();
    size_t pieces = 1;
    REFUSED(kvpack_job_add(job, plan, read_only(layers[2]), layers[3]), BUFFER, "layer 8 overlaps a buffer");
    REFUSED(kvpack_job_add_in_place(job, NULL, layers[0]), BUFFER, "layer 8 overlaps");
    REFUSED(kvpack_job_split(job, 5, &pieces), BUFFER, "layer 8 overlaps");
    EXPECT(pieces == 0);
    REFUSED(kvpack_job_run_piece(job, 0), BUFFER, "layer 8 overlaps");
    REFUSED(kvpack_job_finish(job), BUFFER, "layer 8 overlaps");
    expect_layers(UNCHANGED);

    job = new_job();
    REFUSED(kvpack_job_add(job, NULL, read_only(layers[0]), layers[1]), ARGUMENT, "plan is NULL");
    REFUSED(kvpack_job_finish(job), ARGUMENT, "plan is NULL");
    expect_layers(UNCHANGED);

    job = new_job();
    split(job);
    REFUSED(kvpack_job_add_in_place(job, plan, layers[0]), JOB, "has been split");
    REFUSED(kvpack_job_finish(job), JOB, "has been split");
    expect_layers(UNCHANGED);
}

static void cancelling_writes_nothing(void) {
    kvpack_job *job = new_job();
    REFUSED(kvpack_job_split(job, 5, NULL), ARGUMENT, "pieces is NULL");
    split(job);
    kvpack_job_cancel(job);
    expect_layers(UNCHANGED);
}

static void out_of_place(const kvpack_plan *plan) {
    kvpack_buffer sources[LAYERS];
    kvpack_job *job;
    OK(kvpack_job_new(EVERY_BLOCK, &job));
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        sources[layer] = bf16_cache(layer);
        OK(kvpack_job_add(job, plan, read_only(sources[layer]), layers[layer] = bf16_cache(99)));
    }
    OK(kvpack_job_finish(job));
    expect_layers(PACKED);
    memcpy(layers, sources, sizeof layers);
    expect_layers(UNCHANGED);
}

static void null_jobs(const kvpack_plan *plan) {
    size_t pieces = 1;
    kvpack_job *job = (kvpack_job *)&pieces;
    REFUSED(kvpack_job_new(EVERY_BLOCK, NULL), ARGUMENT, "job is NULL");
    REFUSED(kvpack_job_new(NULL, &job), ARGUMENT, "request is NULL");
    REFUSED(kvpack_job_add_in_place(job, plan, (kvpack_buffer){0}), ARGUMENT, "job is NULL");
    REFUSED(kvpack_job_add(job, plan, (kvpack_const_buffer){0}, (kvpack_buffer){0}), ARGUMENT, "job is NULL");
    REFUSED(kvpack_job_split(job, 1, &pieces), ARGUMENT, "job is NULL");
    EXPECT(pieces == 0);
    REFUSED(kvpack_job_run_piece(job, 0), ARGUMENT, "job is NULL");
    REFUSED(kvpack_job_finish(job), ARGUMENT, "job is NULL");
    kvpack_job_cancel(job);
}

int main(void) {
    kvpack_plan *plan = amx_plan();
    finish_runs_a_whole_job();
    pieces_run_neither_twice_nor_never();
    one_thread_wins_each_piece();
    a_refused_layer_fails_the_job(plan);
    cancelling_writes_nothing();
    out_of_place(plan);
    null_jobs(plan);
    kvpack_plan_free(plan);
}
