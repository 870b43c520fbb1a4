// A panel is the part of x that a block holds in shared memory at a time, as f16. Each span of a
// token has its own prescale, so x is read only once.
//
//   K_X_TYPE, K_X_ALIGNED   x's type, and whether it can be read 8 elements at a time
//   K_RESIDENT              blocks that must fit in a multiprocessor's registers
#pragma once

#include "tile.cuh"

// An f16 needs no prescale.
constexpr bool SCALES_X = K_X_TYPE != TYPE_F16;
static_assert(SPAN_COLUMNS == 8 * LANES && SPAN_COLUMNS % STAGE_COLUMNS == 0);

// The stages of W that a warp asks for before x, whose loads wait behind them. A single token then
// arrives so soon that one stage bridges the time.
constexpr uint32_t EARLY_STAGES = K_TOKENS == 1 ? 1 : K_W_STAGES;

struct Panel {
    static constexpr uint32_t SLOTS = panel_slots(K_TOKENS);
    using Run = Elements<K_X_TYPE, K_X_ALIGNED, 8>;
    // Converting x is bound by the loads' latency, so they get as many registers as are free.
    static constexpr uint32_t REGISTERS = 65536 / (THREADS * K_RESIDENT);
    static constexpr uint32_t FREE_BYTES = REGISTERS >= 128 ? 256 : REGISTERS >= 80 ? 128 : 96;
    static constexpr uint32_t TOGETHER = !K_X_ALIGNED                   ? 1
                                         : FREE_BYTES / sizeof(Run) < 8 ? FREE_BYTES / sizeof(Run)
                                                                        : 8;
    uint64_t *sources; // [SLOTS]
    float *unscales;   // [span][SLOTS]
    char *rows;
    uint32_t pitch;

    DEVICE Panel(const pm_cuda_arguments &args, const Tile &tile, char *memory) {
        sources = (uint64_t *)memory;
        unscales = (float *)(sources + SLOTS);
        rows = (char *)(unscales + args.panel_columns / SPAN_COLUMNS * SLOTS);
        pitch = (args.panel_columns + PANEL_PADDING) * 2;
        for (uint32_t token = threadIdx.x; token < tile.count; token += THREADS)
            sources[token] = (uint64_t)row_of(args.x, K_X_TYPE, split_item(args, tile.item(token)));
    }

    // Those of the span that holds the panel's column `at`.
    DEVICE const float *unscales_at(uint32_t at) const {
        return unscales + at / SPAN_COLUMNS * SLOTS;
    }

    // All threads call this together. A warp's task is one span of one token. With the first
    // panel, it also starts the ring's later stages, as soon as the loads of x are on their way.
    DEVICE void load(const pm_cuda_arguments &args, const Tile &tile, WeightRing &ring,
                     uint32_t first, uint32_t end, uint32_t warp) const {
        uint32_t late_stages = first == tile.first_column ? K_W_STAGES - EARLY_STAGES : 0;
        uint32_t spans = divide_up(end - first, SPAN_COLUMNS), own = 8 * lane_index();
        // Multiplying by this divides such small numbers exactly.
        uint32_t tasks = tile.count * spans, reciprocal = (1U << 31) / spans + 1;
        auto token_of = [=](uint32_t task) {
            return (uint32_t)((uint64_t)task * reciprocal >> 31);
        };
        block_sync();
        ROLLED_FOR (uint32_t next = warp; next < tasks; next += TOGETHER * WARPS) {
            Run runs[TOGETHER];
            UNROLLED_FOR (uint32_t i = 0; i < TOGETHER; i++) {
                // A task past the last loads nothing, but defines its registers, which frees them
                // for the main loop.
                uint32_t task = next + i * WARPS, token = token_of(task < tasks ? task : 0);
                uint32_t column = first + (task - token * spans) * SPAN_COLUMNS + own;
                runs[i].load(global<char>(sources[token]), column, task < tasks ? end : 0);
            }
            ring.start(args, late_stages);
            late_stages = 0;
            UNROLLED_FOR (uint32_t i = 0; i < TOGETHER; i++) {
                uint32_t task = next + i * WARPS, token = token_of(task),
                         span = task - token * spans;
                if (task >= tasks) break;
                float prescale =
                    SCALES_X ? prescale_for(as_float(warp_max(as_bits(runs[i].amax())))) : 1;
                *(uint4 *)(rows + token * pitch + 2 * (span * SPAN_COLUMNS + own)) =
                    runs[i].to_16_bits(TYPE_F16, prescale);
                if (SCALES_X && own == 0) unscales[span * SLOTS + token] = unscale_of(prescale);
            }
        }
        ring.start(args, late_stages);
        block_sync();
    }
};
