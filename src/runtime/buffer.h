/* A buffer: one range of bytes, over one allocation or several. */
#ifndef PM_RUNTIME_BUFFER_H
#define PM_RUNTIME_BUFFER_H

#include "runtime/context.h"

struct pm_buffer {
    pm_handle handle;
    pm_context *context;
    uint64_t size;
    /* Where wrapped memory starts, which shows two buffers over the same bytes; or else 0. */
    uint64_t address;
    /* All but the last piece have this size. If there are several, no element straddles two. */
    uint64_t piece_bytes;
    size_t piece_count;
    pm_memory **pieces;
    bool is_placeholder; /* it counts no pieces, but the first is its stand-in */
};

/* A buffer over an engine's memory, for a back end that can import it. */
pm_status pm_buffer_import(pm_context *context, pm_native_memory native, uint64_t size,
                           pm_buffer **buffer, pm_error *error);

/* Refuses a placeholder, which the message calls `name`. */
pm_status pm_buffer_check_real(const pm_buffer *buffer, const char *name, pm_error *error);

/* That the buffer is real and one allocation. `benefit` ends the message with what that gives. */
pm_status pm_buffer_check_one_piece(const pm_buffer *buffer, const char *benefit, pm_error *error);

/* The bytes from `offset` to where a full piece would end. */
static inline uint64_t pm_buffer_room(const pm_buffer *buffer, uint64_t offset) {
    return buffer->piece_bytes - offset % buffer->piece_bytes;
}

static inline pm_memory *pm_buffer_piece(const pm_buffer *buffer, uint64_t offset) {
    return buffer->pieces[offset / buffer->piece_bytes];
}

#endif
