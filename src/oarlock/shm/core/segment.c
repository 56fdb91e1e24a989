/* Sizes a group's segment. */
#include "segment.h"

#define KIB ((size_t)1024)
#define PAGE (4 * KIB)

/* With the stages, this keeps a rank under 8 MiB in groups of up to 8. */
#define ALL_LANES_BYTES (3584 * KIB)

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static Ring ring(size_t offset, size_t payload, size_t trailer, uint64_t slots) {
    return (Ring){offset, round_up(sizeof(Header) + payload + trailer, APART), payload, slots};
}

static size_t end_of(Ring ring, size_t copies) { return ring.offset + copies * ring.stride * ring.slots; }

Geometry geometry_for(int size) {
    size_t peers = size > 1 ? (size_t)size - 1 : 1;
    /* Two ranks are fastest with rings that stay in the cache. More ranks share each slot, and may share
     * cores: a longer ring lets each do more in its turn. */
    size_t payload = (size <= 2 ? 128 : 256) * KIB;
    uint64_t slots = size <= 2 ? 4 : 8;
    size_t lane_payload = (size <= 8 ? 64 : 16) * KIB;
    uint64_t lane_slots = 32;
    while (lane_slots > 4 && lane_slots * lane_payload * peers > ALL_LANES_BYTES) lane_slots /= 2;

    Geometry geometry;
    geometry.stages[INPUTS] = ring(0, payload, sizeof(Splits), slots);
    geometry.stages[RESULTS] = ring(end_of(geometry.stages[INPUTS], 1), payload / peers / LINE * LINE, 0, slots);
    geometry.lane = ring(end_of(geometry.stages[RESULTS], 1), lane_payload, 0, lane_slots);
    geometry.roster_bytes = round_up(sizeof(Roster) + (size_t)size * sizeof(Member), PAGE);
    geometry.rank_bytes = round_up(end_of(geometry.lane, peers), PAGE);
    geometry.total_bytes = geometry.roster_bytes + (size_t)size * geometry.rank_bytes;
    return geometry;
}
