// A panel is the part of x that a block holds in shared memory at a time, as f16. Each span of a
// token has its own prescale, so x is read only once. Converting one span of one token is a warp's
// task. A buffer has room for a fixed number of tasks, so a tile of fewer tokens has longer panels.
//
//   K_X_TYPE, K_X_ALIGNED   x's type, and whether it can be read 8 elements at a time
//   K_RESIDENT   blocks that must fit in a multiprocessor's registers
//   K_X_AHEAD    tasks of the next panel that a warp loads while it multiplies. If there are any,
//                two buffers take turns.
#pragma once

#include "tile.cuh"

// An f16 needs no prescale.
constexpr bool SCALES_X = K_X_TYPE != TYPE_F16;
static_assert(SPAN_COLUMNS == 8 * LANES && SPAN_COLUMNS % STAGE_COLUMNS == 0);

struct Panel {
    using Run = Elements<K_X_TYPE, K_X_ALIGNED, 8>;
    // Converting x is bound by the loads' latency, so they get as many registers as are free.
    static constexpr uint32_t REGISTERS = 65536 / (THREADS * K_RESIDENT);
    static constexpr uint32_t FREE_BYTES = REGISTERS >= 128 ? 256 : REGISTERS >= 80 ? 128 : 96;
    static constexpr uint32_t TOGETHER = K_X_AHEAD                      ? K_X_AHEAD
                                         : !K_X_ALIGNED                 ? 1
                                         : FREE_BYTES / sizeof(Run) < 8 ? FREE_BYTES / sizeof(Run)
                                                                        : 8;
    // The whole spans that give each partition a stage.
    static constexpr uint32_t ROUND_COLUMNS =
        divide_up(K_PARTITIONS * STAGE_COLUMNS, SPAN_COLUMNS) * SPAN_COLUMNS;
    uint64_t *sources; // [token]
    float *unscales;   // [span][tokens, rounded up to even]
    char *rows;        // [token]
    uint32_t tokens, reciprocal, columns, pitch;
    uint32_t buffer = 0; // the bytes from the first buffer to the one in use
    Run runs[TOGETHER];

    // All threads make it together.
    DEVICE Panel(const pm_cuda_arguments &args, const Tile &tile, char *memory) {
        sources = (uint64_t *)memory;
        unscales = (float *)(memory + panel_sources_bytes(K_TOKENS));
        rows = (char *)unscales + panel_unscales_bytes(args.panel_tasks);
        tokens = K_TOKENS == 1 ? 1 : tile.count;
        reciprocal = (1U << 31) / tokens + (K_TOKENS > 1);
        columns = span_of(args.panel_tasks) * SPAN_COLUMNS;
        if (columns > ROUND_COLUMNS && columns < args.split_columns)
            columns -= columns % ROUND_COLUMNS;
        pitch = (columns + PANEL_PADDING) * 2;
        for (uint32_t token = threadIdx.x; token < tokens; token += THREADS)
            sources[token] = (uint64_t)row_of(args.x, K_X_TYPE, split_item(args, tile.item(token)));
        block_sync();
    }

    // Multiplying by the reciprocal divides such small numbers exactly.
    DEVICE uint32_t span_of(uint32_t task) const {
        return (uint32_t)((uint64_t)task * reciprocal >> 31);
    }

    // The bytes from a token's row to the panel's column `at`.
    DEVICE uint32_t offset_of(uint32_t at) const { return (K_X_AHEAD ? buffer : 0) + 2 * at; }

    // Those of the span that holds the panel's column `at`.
    DEVICE float *unscales_at(uint32_t at) const {
        return unscales + offset_of(0) / 4 + at / SPAN_COLUMNS * (tokens + tokens % 2);
    }

    // Starts the loads of the warp's tasks from `next` on. One past the panel's end loads nothing,
    // but defines its registers, which frees them for the main loop.
    DEVICE void fetch(uint32_t first, uint32_t end, uint32_t next) {
        UNROLLED_FOR (uint32_t i = 0; i < TOGETHER; i++) {
            uint32_t task = next + i * WARPS, span = span_of(task);
            runs[i].load(global<char>(sources[task - span * tokens]),
                         first + span * SPAN_COLUMNS + 8 * lane_index(), end);
        }
    }

    DEVICE void convert(uint32_t next, uint32_t tasks) const {
        UNROLLED_FOR (uint32_t i = 0; i < TOGETHER; i++) {
            uint32_t task = next + i * WARPS, span = span_of(task), token = task - span * tokens;
            if (task >= tasks) break;
            float prescale =
                SCALES_X ? prescale_for(as_float(warp_max(as_bits(runs[i].amax())))) : 1;
            *(uint4 *)(rows + token * pitch + offset_of(span * SPAN_COLUMNS + 8 * lane_index())) =
                runs[i].to_16_bits(TYPE_F16, prescale);
            if (SCALES_X && lane_index() == 0)
                unscales_at(span * SPAN_COLUMNS)[token] = unscale_of(prescale);
        }
    }

    // All threads call this together. With the first panel, it also starts the ring's later stages,
    // as soon as the loads of x are on their way.
    DEVICE void load(const pm_cuda_arguments &args, const Tile &tile, WeightRing &ring,
                     uint32_t first, uint32_t end, uint32_t warp) {
        bool is_first = first == tile.first_column;
        uint32_t late_stages = is_first ? K_W_STAGES - EARLY_STAGES : 0;
        uint32_t tasks = tokens * divide_up(end - first, SPAN_COLUMNS);
        if (K_X_AHEAD)
            buffer = is_first || buffer ? 0 : panel_buffer_bytes(args.panel_tasks, K_TOKENS);
        else if (!is_first)
            block_sync();
        ROLLED_FOR (uint32_t next = warp; next < tasks; next += TOGETHER * WARPS) {
            if (!K_X_AHEAD || is_first || next != warp) fetch(first, end, next);
            ring.start(args, late_stages);
            late_stages = 0;
            convert(next, tasks);
        }
        ring.start(args, late_stages);
        if (K_X_AHEAD) fetch(end, min(end + columns, tile.end_column), warp);
        block_sync();
    }
};
