/* Random operations with random delays, for the sanitizers. Ranks are threads, since ThreadSanitizer
 * sees only one process. Each has one thread for collectives, one for messages, and the engine's helper.
 *
 *     soak RANKS ROUNDS SEED
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define MILLISECOND 1000000
#define TAGS 3

static int size, rounds;
static unsigned seed;

static int32_t value(int round, int from, int to, size_t index) { return round + from * 31 + to * 7 + index % 1000; }

static size_t random_count(unsigned *shared) {
    size_t limits[] = {1, 20, 3000, 40000, 40000, 700000};
    size_t limit = limits[rand_r(shared) % 6];
    return rand_r(shared) % limit;
}

static void dawdle(unsigned *own) {
    if (rand_r(own) % 4 == 0) usleep(rand_r(own) % 3000);
}

static Span filled(size_t count, int round, int from, int to) {
    int32_t *data = malloc(count * 4);
    for (size_t i = 0; i < count; i++) data[i] = value(round, from, to, i);
    return (Span){(char *)data, count * 4};
}

static void require_from(Span span, int round, int from, int to) {
    for (size_t i = 0; i < span.bytes / 4; i++) REQUIRE(((int32_t *)span.data)[i] == value(round, from, to, i));
}

static void start(Engine *engine, Op *op, unsigned *own) {
    dawdle(own);
    engine_start(engine, op, rand_r(own) % 2 * MILLISECOND);
}

/* A lost wake-up would sleep through the whole wait. */
static void finish(Engine *engine, Op *op, unsigned *own) {
    dawdle(own);
    int64_t began = now_ns(), limit = (int64_t)60000 * MILLISECOND;
    if (rand_r(own) % 4 == 0)
        while (op->status == PENDING && now_ns() - began < limit) usleep(200); /* only the helper moves it */
    else
        engine_wait(engine, op, limit, rand_r(own) % 2);
    REQUIRE(now_ns() - began < limit);
}

static void collective(Engine *engine, int round, unsigned *shared, unsigned *own) {
    int kinds[] = {BARRIER, ALL_REDUCE, ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL};
    int kind = kinds[rand_r(shared) % 7], me = engine->rank, root = kind == BROADCAST ? rand_r(shared) % size : 0;
    size_t count = kind == BARRIER ? 0 : random_count(shared);
    bool reduces = kind == ALL_REDUCE || kind == REDUCE_SCATTER, personal = kind == REDUCE_SCATTER || kind == ALL_TO_ALL;
    Span sends[MAX_RANKS] = {0}, recvs[MAX_RANKS] = {0}, ours = filled(count, round, me, 0);
    Op op = {.call = {kind == ALL_TO_ALL ? UNEVEN : (int64_t)count, root, kind, I32, reduces ? SUM : 0, 0},
             .item_bytes = 4, .sends = sends, .recvs = recvs};
    if (reduces) op.target = ours;
    if (kind == ALL_REDUCE || kind == ALL_GATHER || (kind == BROADCAST && me == root)) op.source = ours;
    for (int rank = 0; rank < size; rank++) {
        if (personal) sends[rank] = filled(kind == ALL_TO_ALL ? count / (me + 1) : count, round, me, rank);
        if (kind == ALL_TO_ALL) recvs[rank] = filled(count / (rank + 1), 0, 0, 0);
        if (kind == ALL_GATHER || (kind == BROADCAST && rank == root && me != root)) recvs[rank] = filled(count, 0, 0, 0);
    }
    REQUIRE(collective_plan(engine, &op));
    start(engine, &op, own);
    finish(engine, &op, own);
    REQUIRE(op.status == DONE);
    for (size_t i = 0; reduces && i < count; i++) {
        int32_t sum = 0;
        for (int rank = 0; rank < size; rank++) sum += value(round, rank, personal ? me : 0, i);
        REQUIRE(((int32_t *)ours.data)[i] == sum);
    }
    for (int rank = 0; rank < size; rank++) {
        if (!reduces) require_from(recvs[rank], round, rank, personal ? me : 0);
        if (!reduces) free(recvs[rank].data);
        if (personal) free(sends[rank].data);
    }
    free(ours.data);
}

/* Sends with several tags, and receives them in another order. One receive may ask for a wrong count. */
static void messages(Engine *engine, int round, unsigned *shared, unsigned *own) {
    int shift = 1 + rand_r(shared) % (size - 1), to = (engine->rank + shift) % size;
    int from = (engine->rank + size - shift) % size, first = rand_r(own) % TAGS, wrong = rand_r(own) % (4 * TAGS);
    Op sends[TAGS], recvs[TAGS];
    for (int tag = 0; tag < TAGS; tag++) {
        size_t count = random_count(shared), asked = count + (tag == wrong);
        int label = round * TAGS + tag;
        sends[tag] = (Op){.call = {count, label, SEND, I32}, .peer = to, .source = filled(count, round, engine->rank, tag)};
        recvs[tag] = (Op){.call = {asked, label, RECV, I32}, .peer = rand_r(own) % 2 ? from : ANY_RANK,
                          .target = filled(asked, 0, 0, 0)};
        start(engine, &sends[tag], own);
    }
    for (int turn = 0; turn < TAGS; turn++) {
        int tag = (first + turn) % TAGS;
        start(engine, &recvs[tag], own);
        finish(engine, &recvs[tag], own);
        REQUIRE(recvs[tag].status == (tag == wrong ? MISMATCHED : DONE) && recvs[tag].peer == from);
        if (tag != wrong) require_from(recvs[tag].target, round, from, tag);
        free(recvs[tag].target.data);
    }
    for (int tag = 0; tag < TAGS; tag++) {
        finish(engine, &sends[tag], own);
        REQUIRE(sends[tag].status == DONE);
        free(sends[tag].source.data);
    }
}

typedef struct {
    Engine *engine;
    void (*play)(Engine *, int, unsigned *, unsigned *);
    pthread_t thread;
} Player;

static void *play(void *argument) {
    Player *player = argument;
    unsigned shared = seed, own = seed + 1 + player->engine->rank;
    for (int round = 0; round < rounds; round++) player->play(player->engine, round, &shared, &own);
    return NULL;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4);
    size = atoi(argv[1]), rounds = atoi(argv[2]), seed = atoi(argv[3]);
    size_t bytes = geometry_for(size).total_bytes;
    void *segment = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    Engine *engines = calloc(size, sizeof(Engine));
    Player players[2 * MAX_RANKS];
    for (int rank = 0; rank < size; rank++) engine_open(&engines[rank], segment, rank, size);
    for (int i = 0; i < 2 * size; i++) {
        players[i] = (Player){.engine = &engines[i / 2], .play = i % 2 ? messages : collective};
        pthread_create(&players[i].thread, NULL, play, &players[i]);
    }
    for (int i = 0; i < 2 * size; i++) pthread_join(players[i].thread, NULL);

    /* Closing fails what is pending, under the helper's feet. */
    Op orphan = {.call = {.kind = RECV, .root = rounds * TAGS}, .peer = ANY_RANK};
    engine_start(&engines[0], &orphan, 0);
    usleep(3000);
    for (int rank = 0; rank < size; rank++) engine_close(&engines[rank]);
    REQUIRE(orphan.status == FAILED);
    free(engines);
    puts("ok");
}
