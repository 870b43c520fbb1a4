// The kernels that run before and after a product. Like those in rows.metal, they work with any
// number of threads.

INLINE Token slot_token(thread const Call &call, uint slot) {
    return make_token(slot / call.args->batch, slot % call.args->batch);
}

// Sorts the slots into lists of up to TOKENS, with one expert in each.
//
// Grid:   There is a threadgroup for each expert, and one for the slots that name none.
// Reads:  `ids` has n rows of `batch` slots.
// Writes: y receives slots / TOKENS + matrices + 1 lists, as interface.h lays them out.
// Edges:  Lists that are left over get a count of 0.
//
// Expert e starts at list s / TOKENS + e, where s slots have a lower expert. That leaves room for
// every partly filled list, and needs no atomics.
kernel void list_slots(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    uint expert = call.group.x, slots = call.args->n * call.args->batch;
    uint2 own = uint2(0U); // slots of lower experts, and of this one
    for (uint slot = call.number; slot < slots; slot += call.threads) {
        uint named = expert_of(call, slot_token(call, slot));
        own += uint2(named < expert ? 1U : 0U, named == expert ? 1U : 0U);
    }
    threadgroup uint2 *counts = (threadgroup uint2 *)call.floats;
    counts[call.number] = own;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint2 total = uint2(0U);
    uint place = 0;
    for (uint i = 0; i < call.threads; i++) {
        place = i == call.number ? total.y : place;
        total += counts[i];
    }

    uint first = total.x / TOKENS + expert, end = (total.x + total.y) / TOKENS + expert + 1U;
    device uint *lists = (device uint *)call.y + ulong(first) * list_words(TOKENS);
    for (uint i = call.number; i < end - first; i += call.threads) {
        device uint *list = lists + ulong(i) * list_words(TOKENS);
        list[0] = expert;
        list[1] = min(total.y - min(i * TOKENS, total.y), uint(TOKENS));
    }
    for (uint slot = call.number, last = place + own.y; place < last; slot += call.threads) {
        Token token = slot_token(call, slot);
        if (expert_of(call, token) != expert) continue;
        device uint *list = lists + ulong(place / TOKENS) * list_words(TOKENS);
        list[2U + place % TOKENS * 2U] = token.row;
        list[3U + place % TOKENS * 2U] = token.batch;
        place++;
    }
}

// The reduction after a product whose k was split over SPLIT_K threadgroups.
//
// Grid:   Its first axis has a thread for each of the m * n outputs of a batch, and its second axis
//         counts the batches.
// Reads:  x holds the f32 partial sums, as [split][batch][token][row]. The epilogue reads the bias,
//         `extra` and `ids`.
// Writes: It adds the splits in a fixed order, and writes y through the epilogue.
// Edges:  Threads past the last output do nothing.
kernel void add_splits(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    constant Arguments *args = call.args;
    uint element = call.group.x * call.threads + call.number, row = element % args->m;
    Token token = make_token(element / args->m, call.group.y);
    if (token.row >= args->n) return;
    float sum = 0.0f;
    for (uint split = 0; split < SPLIT_K; split++) {
        Token partial = make_token(token.row, token.batch + split * args->batch);
        sum += load_float(TYPE_F32, find_x(call, partial), row);
    }
    float value = apply_epilogue(call, token, expert_of(call, token), row, sum);
    store_float(Y_TYPE, find_y(call, token), row, value);
}
