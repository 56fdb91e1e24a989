/* What lies in a group's shared segment. docs/architecture.md describes the protocol.
 *
 * Every word has one writer, but for `sleepers`, `bell` and `wants`. All atomics are sequentially
 * consistent. Publishing a slot needs only release and acquire; going to sleep needs the total order,
 * so that either the sleeper sees the new slot or its writer sees the sleeper. */
#ifndef OARLOCK_SEGMENT_H
#define OARLOCK_SEGMENT_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_RANKS 64
#define LINE 64
#define APART 128 /* processors fetch cache lines in pairs */

typedef uint64_t Ranks; /* a set of ranks, one bit each */

#define RANK_BIT(rank) ((Ranks)1 << (rank))
#define FOR_RANKS(rank, ranks)                                                                     \
    for (Ranks rest_##rank = (ranks), rank; rest_##rank && (rank = __builtin_ctzll(rest_##rank), 1); \
         rest_##rank &= rest_##rank - 1)

/* What ranks must agree on. It has no padding, so memcmp compares it. */
typedef struct {
    int64_t count; /* elements, or UNEVEN */
    int32_t root;  /* a message's tag */
    uint8_t kind, dtype, reduction;
    uint8_t parts; /* how many more collectives the same call makes */
} Call;

#define UNEVEN (-1)

/* Starts each slot. The payload follows. */
typedef struct {
    alignas(LINE) _Atomic uint64_t stamp; /* the step that the slot holds, plus one */
    Call call;
    double factor; /* of a pre-multiplied sum; each rank has its own */
    size_t bytes;  /* of a whole message */
} Header;

/* Follows the payload of a collective's first slot, if its count is UNEVEN. In bytes. */
typedef struct {
    size_t sends[MAX_RANKS], expects[MAX_RANKS];
} Splits;

/* A rank posts what others need in INPUTS. A large all-reduce hands its sums back in RESULTS. */
enum { INPUTS, RESULTS, STAGES };

typedef struct {
    alignas(APART) _Atomic uint32_t bell; /* the futex that this rank sleeps on */
    _Atomic Ranks wants;                  /* who should ring it */
    _Atomic uint32_t state;               /* zero, or why it stopped */
    _Atomic Ranks blames;
    alignas(APART) _Atomic uint64_t taken[STAGES];       /* steps that it has read from everyone */
    alignas(APART) _Atomic uint64_t received[MAX_RANKS]; /* slots that it has read from each lane */
} Member;

/* The segment starts with this. Each rank's rings follow. */
typedef struct {
    alignas(APART) _Atomic Ranks sleepers;
    Member members[];
} Roster;

/* One kind of ring: where it lies within a rank's part, and its measures. */
typedef struct {
    size_t offset, stride, payload;
    uint64_t slots; /* a power of two */
} Ring;

typedef struct {
    size_t roster_bytes, rank_bytes, total_bytes;
    Ring stages[STAGES];
    Ring lane; /* the first of a rank's lanes: one ring of messages to each other rank */
} Geometry;

Geometry geometry_for(int size);

#endif
