/* Collectives. They run one at a time, in steps of one slot, and each step has up to three phases:
 *
 *   post     copy what the others need into our INPUTS ring
 *   combine  copy or reduce from everyone's INPUTS; a large all-reduce puts its share in our RESULTS
 *   fetch    copy the other shares from everyone's RESULTS
 *
 * Every rank posts every step, even an empty one. The first carries its call, and no rank writes to a
 * tensor before it has seen that all calls are equal. */
#include <string.h>

#include "engine.h"

/* Above this it pays to reduce a share each and swap them, rather than all reduce everything. */
static size_t two_phase_bytes(int size) { return size == 2 ? 32768 : 8192; }

static void copy(void *to, const void *from, size_t bytes) {
    if (bytes && to != from) memcpy(to, from, bytes);
}

static uint64_t steps_for(const Op *op, size_t bytes) { return bytes ? (bytes + op->piece - 1) / op->piece : 1; }

static Span step_part(const Op *op, Span span, uint64_t step) { return part_of(span, step * op->piece, op->piece); }

/* Turns an all-reduce into a reduce-scatter of shares, followed by an all-gather of them. */
static void split_into_shares(const Engine *engine, Op *op) {
    size_t lines = (op->source.bytes + LINE - 1) / LINE;
    size_t share = (lines + engine->size - 1) / engine->size * LINE;
    for (int rank = 0; rank < engine->size; rank++) {
        op->sends[rank] = part_of(op->source, rank * share, share);
        op->recvs[rank] = part_of(op->target, rank * share, share);
    }
    op->target = op->recvs[engine->rank];
    op->two_phases = true;
}

bool collective_plan(const Engine *engine, Op *op) {
    int kind = op->call.kind;
    if (kind == ALL_REDUCE || kind == REDUCE || kind == REDUCE_SCATTER) {
        op->kernel = kernel_for(op->call.dtype, op->call.reduction);
        if (!op->kernel) return false;
    }
    size_t longest = op->call.count == UNEVEN || kind & ELSEWHERE ? 0 : op->call.count * op->item_bytes;
    if (kind == ALL_REDUCE && engine->size > 1 && longest > two_phase_bytes(engine->size)) {
        split_into_shares(engine, op);
        longest = op->sends[0].bytes;
    }
    op->same_for_all = !op->two_phases && kind != SCATTER && kind != REDUCE_SCATTER && kind != ALL_TO_ALL;
    if (op->same_for_all)
        for (int rank = 0; rank < engine->size; rank++) op->sends[rank] = op->source;
    op->piece = engine->geometry.stages[op->same_for_all ? INPUTS : RESULTS].payload;
    op->steps = steps_for(op, longest);
    return true;
}

/* Spans that start together are safe: each piece is posted before it is written to. */
static bool overlap_askew(Span a, Span b) {
    uintptr_t first = (uintptr_t)a.data, second = (uintptr_t)b.data;
    return a.bytes && b.bytes && first != second && first < second + b.bytes && second < first + a.bytes;
}

bool collective_overwrites_its_input(const Engine *engine, const Op *op) {
    for (int to = 0; to < (op->same_for_all ? 1 : engine->size); to++) {
        if (overlap_askew(op->sends[to], op->target)) return true;
        for (int from = 0; from < engine->size; from++)
            if (overlap_askew(op->sends[to], op->recvs[from])) return true;
    }
    return false;
}

static Header *stage_slot(const Engine *engine, int owner, int stage, uint64_t step) {
    return slot_of(engine, owner, &engine->geometry.stages[stage], 0, step);
}

Splits *splits_of(const Engine *engine, const Header *header) {
    return (Splits *)(payload_of(header) + engine->geometry.stages[INPUTS].payload);
}

/* Who has not yet posted the step that we read next. */
static Ranks absent_writers(const Engine *engine, int stage) {
    uint64_t step = engine->taken[stage];
    Ranks absent = 0;
    FOR_RANKS(rank, engine->peers) {
        if (stage_slot(engine, rank, stage, step)->stamp != step + 1) absent |= RANK_BIT(rank);
    }
    return absent;
}

/* Who has not yet read the slot that we write next. */
static Ranks slow_readers(Engine *engine, int stage) {
    uint64_t step = engine->posted[stage], slots = engine->geometry.stages[stage].slots;
    if (step < engine->known_taken[stage] + slots) return 0;
    uint64_t least = step;
    Ranks slow = 0;
    FOR_RANKS(rank, engine->peers) {
        uint64_t taken = member(engine, rank)->taken[stage];
        if (step >= taken + slots) slow |= RANK_BIT(rank);
        if (taken < least) least = taken;
    }
    engine->known_taken[stage] = least;
    return slow;
}

static void publish(Engine *engine, int stage, Header *slot) { slot->stamp = ++engine->posted[stage]; }

static void release(Engine *engine, int stage) { member(engine, engine->rank)->taken[stage] = ++engine->taken[stage]; }

static void post(Engine *engine, Op *op) {
    Header *slot = stage_slot(engine, engine->rank, INPUTS, engine->posted[INPUTS]);
    if (op->same_for_all) {
        Span part = step_part(op, op->source, op->posted);
        bool only_we_read = (op->call.kind == REDUCE || op->call.kind == GATHER) && op->call.root == engine->rank;
        if (engine->peers && !only_we_read) copy(payload_of(slot), part.data, part.bytes);
    } else {
        FOR_RANKS(rank, engine->peers) {
            Span part = step_part(op, op->sends[rank], op->posted);
            copy(payload_of(slot) + index_among_peers(rank, engine->rank) * op->piece, part.data, part.bytes);
        }
    }
    if (op->posted == 0 && op->call.count == UNEVEN) {
        Splits *splits = splits_of(engine, slot);
        for (int rank = 0; rank < engine->size; rank++) {
            splits->sends[rank] = op->sends[rank].bytes;
            splits->expects[rank] = op->kernel ? op->target.bytes : op->recvs[rank].bytes;
        }
    }
    slot->call = op->call;
    slot->factor = op->factor;
    publish(engine, INPUTS, slot);
    op->posted++;
}

const Header *collective_header(Engine *engine, int rank) {
    uint64_t step = engine->taken[INPUTS];
    const Header *header = stage_slot(engine, rank, INPUTS, step);
    return header->stamp == step + 1 ? header : NULL;
}

/* Every rank looks at the same facts, so all reach the same verdict. */
static bool calls_agree(Engine *engine, Op *op, const Header *const *slots) {
    FOR_RANKS(rank, engine->peers) {
        if (memcmp(&slots[rank]->call, &op->call, sizeof(Call))) return false;
    }
    if (op->call.count != UNEVEN) return true;
    size_t longest = 0;
    for (int from = 0; from < engine->size; from++) {
        for (int to = 0; to < engine->size; to++) {
            size_t bytes = splits_of(engine, slots[from])->sends[to];
            if (bytes != splits_of(engine, slots[to])->expects[from]) return false;
            if (bytes > longest) longest = bytes;
        }
    }
    op->steps = steps_for(op, longest);
    return true;
}

/* Returns false if the calls differ. */
static bool combine(Engine *engine, Op *op) {
    const Header *slots[MAX_RANKS];
    const void *sources[MAX_RANKS];
    double factors[MAX_RANKS];
    for (int rank = 0; rank < engine->size; rank++) {
        slots[rank] = stage_slot(engine, rank, INPUTS, engine->taken[INPUTS]);
        size_t offset = op->same_for_all ? 0 : index_among_peers(engine->rank, rank) * op->piece;
        sources[rank] = payload_of(slots[rank]) + offset;
        factors[rank] = slots[rank]->factor;
    }
    if (op->combined == 0 && !calls_agree(engine, op, slots)) return false;
    sources[engine->rank] = step_part(op, op->sends[engine->rank], op->combined).data;

    if (op->kernel) {
        Span part = step_part(op, op->target, op->combined);
        if (part.bytes) reduce(op->kernel, part.data, sources, factors, engine->size, part.bytes / op->item_bytes);
        if (op->two_phases) {
            Header *result = stage_slot(engine, engine->rank, RESULTS, engine->posted[RESULTS]);
            copy(payload_of(result), part.data, part.bytes);
            publish(engine, RESULTS, result);
        }
    } else {
        /* Ours goes first: in place, a peer's data may land where ours lies. */
        for (int turn = 0; turn < engine->size; turn++) {
            int rank = (engine->rank + turn) % engine->size;
            Span part = step_part(op, op->recvs[rank], op->combined);
            copy(part.data, sources[rank], part.bytes);
        }
    }
    release(engine, INPUTS);
    op->combined++;
    return true;
}

static void fetch(Engine *engine, Op *op) {
    FOR_RANKS(rank, engine->peers) {
        Span part = step_part(op, op->recvs[rank], op->fetched);
        copy(part.data, payload_of(stage_slot(engine, rank, RESULTS, engine->taken[RESULTS])), part.bytes);
    }
    release(engine, RESULTS);
    op->fetched++;
}

static bool may_fetch(const Op *op) { return op->two_phases && op->fetched < op->combined; }
static bool may_combine(const Op *op) { return op->combined < op->posted; }
static bool may_post(const Op *op) { return op->posted < op->steps; }

static Ranks combine_blockers(Engine *engine, const Op *op) {
    Ranks absent = absent_writers(engine, INPUTS);
    return absent || !op->two_phases ? absent : slow_readers(engine, RESULTS);
}

bool collective_advance(Engine *engine) {
    Op *op = engine->collectives.head;
    if (!op) return false;
    /* Later phases go first, while their data is still in the cache. */
    if (may_fetch(op) && !absent_writers(engine, RESULTS)) {
        fetch(engine, op);
    } else if (may_combine(op) && !combine_blockers(engine, op)) {
        if (!combine(engine, op)) {
            finish_op(engine, queue_remove(&engine->collectives, op), MISMATCHED);
            engine_halt(engine, MISMATCH, 0);
            return true;
        }
    } else if (may_post(op) && !slow_readers(engine, INPUTS)) {
        post(engine, op);
    } else {
        return false;
    }
    wake(engine, engine->peers);
    if ((op->two_phases ? op->fetched : op->combined) == op->steps)
        finish_op(engine, queue_remove(&engine->collectives, op), DONE);
    return true;
}

/* Only the last blocked phase counts: earlier ones also wait for ranks that are victims themselves. */
Ranks collective_missing(Engine *engine) {
    Op *op = engine->collectives.head;
    if (may_fetch(op)) return absent_writers(engine, RESULTS);
    return may_combine(op) ? combine_blockers(engine, op) : slow_readers(engine, INPUTS);
}

/* A phase needs all of its blockers, so it is enough to be woken by one of them. */
static Ranks one_of(Ranks blockers, const Engine *engine) { return blockers ? blockers & -blockers : engine->peers; }

Ranks collective_wants(Engine *engine) {
    Op *op = engine->collectives.head;
    Ranks wants = 0;
    if (op && may_fetch(op)) wants |= one_of(absent_writers(engine, RESULTS), engine);
    if (op && may_combine(op)) wants |= one_of(combine_blockers(engine, op), engine);
    if (op && may_post(op)) wants |= one_of(slow_readers(engine, INPUTS), engine);
    return wants;
}
