/* Send and receive. Each ordered pair of ranks has a lane: a ring that carries whole messages, in order.
 *
 * A send is done once it is in the lane. A message that no receive asks for stays there, unless a
 * receive with another tag has to look past it; then it moves to the heap, as a stray. */
#include <stdlib.h>
#include <string.h>

#include "engine.h"

static Header *lane_slot(const Engine *engine, int from, int to, uint64_t step) {
    return slot_of(engine, from, &engine->geometry.lane, index_among_peers(to, from), step);
}

static bool lane_has_room(Engine *engine, int to) {
    Lane *lane = &engine->lanes[to];
    uint64_t slots = engine->geometry.lane.slots;
    if (lane->sent >= lane->known_received + slots) lane->known_received = member(engine, to)->received[engine->rank];
    return lane->sent < lane->known_received + slots;
}

static const Header *arrived_from(const Engine *engine, int from) {
    uint64_t step = engine->lanes[from].received;
    const Header *slot = lane_slot(engine, from, engine->rank, step);
    return slot->stamp == step + 1 ? slot : NULL;
}

static void remove_send(Engine *engine, Op *op) {
    Queue *sends = &engine->lanes[op->peer].sends;
    queue_remove(sends, op);
    if (!sends->head) engine->sending &= ~RANK_BIT(op->peer);
}

static void send_slot(Engine *engine, int to) {
    Lane *lane = &engine->lanes[to];
    Op *op = lane->sends.head;
    Header *slot = lane_slot(engine, engine->rank, to, lane->sent);
    Span part = part_of(op->source, op->moved, engine->geometry.lane.payload);
    if (part.bytes) memcpy(payload_of(slot), part.data, part.bytes);
    slot->call = op->call;
    slot->bytes = op->source.bytes;
    slot->stamp = ++lane->sent;
    wake(engine, RANK_BIT(to));
    op->started = true;
    op->moved += part.bytes;
    op->moved_at = now_ns();
    if (op->moved == op->source.bytes) {
        remove_send(engine, op);
        finish_op(engine, op, DONE);
    }
}

static bool asks_for(const Op *recv, int from, const Call *send) {
    return (recv->peer == from || recv->peer == ANY_RANK) && recv->call.root == send->root;
}

/* Binds `recv` to a message. If they disagree, it fails the receive and returns false. */
static bool accept_message(Engine *engine, Op *recv, int from, const Call *send) {
    recv->peer = from;
    recv->started = true;
    if (recv->call.count == send->count && recv->call.dtype == send->dtype) return true;
    recv->offered = *send;
    finish_op(engine, recv, MISMATCHED);
    return false;
}

/* One that is not kept has no buffer, and its data is dropped. */
static Op *new_stray(int from, const Header *slot, bool kept) {
    Op *stray = malloc(sizeof(Op) + (kept ? slot->bytes : 0));
    if (!stray) return NULL;
    Span buffer = {kept ? (char *)(stray + 1) : NULL, slot->bytes};
    *stray = (Op){.call = slot->call, .peer = from, .target = buffer, .stray = true};
    return stray;
}

static bool is_dropped(const Op *op) { return op->stray && !op->target.data; }

/* Where the message that starts in `slot` goes. NULL if memory is short. */
static Op *destination_for(Engine *engine, int from, const Header *slot) {
    Op *recv = engine->recvs.head;
    while (recv && !asks_for(recv, from, &slot->call)) recv = recv->next;
    if (recv) {
        queue_remove(&engine->recvs, recv);
        return accept_message(engine, recv, from, &slot->call) ? recv : new_stray(from, slot, false);
    }
    Op *stray = new_stray(from, slot, true);
    if (stray) queue_push(&engine->strays, stray);
    return stray;
}

static void receive_slot(Engine *engine, int from, const Header *slot) {
    Lane *lane = &engine->lanes[from];
    Op *op = lane->filling ? lane->filling : destination_for(engine, from, slot);
    if (!op) {
        engine_halt(engine, OUT_OF_MEMORY, 0);
        return;
    }
    size_t left = op->target.bytes - op->moved, payload = engine->geometry.lane.payload;
    size_t bytes = left < payload ? left : payload;
    if (bytes && !is_dropped(op)) memcpy(op->target.data + op->moved, payload_of(slot), bytes);
    op->moved += bytes;
    op->moved_at = now_ns();
    member(engine, engine->rank)->received[from] = ++lane->received;
    wake(engine, RANK_BIT(from));
    engine->last_sender = from;

    bool whole = bytes == left;
    lane->filling = whole ? NULL : op;
    engine->filling = whole ? engine->filling & ~RANK_BIT(from) : engine->filling | RANK_BIT(from);
    if (whole && is_dropped(op)) free(op);
    else if (whole && !op->stray) finish_op(engine, op, DONE);
}

/* Hands a stray to the receive that asks for it. The rest of it may still be on its way. */
static void adopt(Engine *engine, Op *recv, Op *stray) {
    Lane *lane = &engine->lanes[stray->peer];
    bool arriving = lane->filling == stray;
    if (accept_message(engine, recv, stray->peer, &stray->call)) {
        if (stray->moved) memcpy(recv->target.data, stray->target.data, stray->moved);
        recv->moved = stray->moved;
        if (arriving) lane->filling = recv;
        else finish_op(engine, recv, DONE);
    } else if (arriving) {
        stray->target.data = NULL;
        return;
    }
    free(stray);
}

void message_queue(Engine *engine, Op *op) {
    if (op->call.kind == SEND) {
        queue_push(&engine->lanes[op->peer].sends, op);
        engine->sending |= RANK_BIT(op->peer);
        return;
    }
    Op *stray = engine->strays.head;
    while (stray && !asks_for(op, stray->peer, &stray->call)) stray = stray->next;
    if (stray) adopt(engine, op, queue_remove(&engine->strays, stray));
    else queue_push(&engine->recvs, op);
}

static Ranks senders_for(const Engine *engine, const Op *recv) {
    return recv->peer == ANY_RANK ? engine->peers : RANK_BIT(recv->peer);
}

static Ranks awaited_senders(const Engine *engine) {
    Ranks senders = engine->filling;
    for (Op *recv = engine->recvs.head; recv; recv = recv->next) senders |= senders_for(engine, recv);
    return senders;
}

static bool receive_from_one(Engine *engine, Ranks senders) {
    FOR_RANKS(from, senders) {
        const Header *slot = arrived_from(engine, from);
        if (slot) {
            receive_slot(engine, from, slot);
            return true;
        }
    }
    return false;
}

bool message_advance(Engine *engine) {
    bool moved = false;
    FOR_RANKS(to, engine->sending) {
        if (!lane_has_room(engine, to)) continue;
        send_slot(engine, to);
        moved = true;
    }
    /* Senders take turns, so that a busy one cannot starve the others. */
    Ranks senders = awaited_senders(engine), served = (RANK_BIT(engine->last_sender) << 1) - 1;
    return receive_from_one(engine, senders & ~served) || receive_from_one(engine, senders & served) || moved;
}

Ranks message_missing(Engine *engine, Op *op) {
    if (op->call.kind == SEND) return lane_has_room(engine, op->peer) ? 0 : RANK_BIT(op->peer);
    FOR_RANKS(from, senders_for(engine, op)) {
        if (arrived_from(engine, from)) return 0;
    }
    return senders_for(engine, op);
}

Ranks message_wants(Engine *engine) { return engine->sending | awaited_senders(engine); }

bool message_withdraw(Engine *engine, Op *op) {
    if (op->started) return false;
    if (op->call.kind == SEND) remove_send(engine, op);
    else queue_remove(&engine->recvs, op);
    finish_op(engine, op, FAILED);
    return true;
}

void message_fail_all(Engine *engine) {
    FOR_RANKS(rank, engine->peers) {
        Lane *lane = &engine->lanes[rank];
        while (lane->sends.head) finish_op(engine, queue_remove(&lane->sends, lane->sends.head), FAILED);
        if (lane->filling && is_dropped(lane->filling)) free(lane->filling);
        else if (lane->filling && !lane->filling->stray) finish_op(engine, lane->filling, FAILED);
        lane->filling = NULL;
    }
    engine->sending = engine->filling = 0;
    while (engine->recvs.head) finish_op(engine, queue_remove(&engine->recvs, engine->recvs.head), FAILED);
    while (engine->strays.head) free(queue_remove(&engine->strays, engine->strays.head));
}
