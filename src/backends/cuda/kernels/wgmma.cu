// A product with many tokens on Hopper. x is in 16 bits with one row for each item.
//
// W is wgmma's operand in registers, so decoded weights never pass through shared memory, and a
// warp decodes one step while the tensor cores multiply the step before. One more thread, the
// producer, fetches x with bulk copies. The macros are those of mma.cu, and:
//
//   K_PRODUCER_THREADS   a warp, or a warpgroup whose registers the others need
#include "decoder.cuh"
#include "tile.cuh"

// A stage of x has one step for each partition.
constexpr uint32_t STEP_BYTES = K_TOKENS * STEP_COLUMNS * 2,
                   X_STAGE_BYTES = K_PARTITIONS * STEP_BYTES;
// The registers of two steps take turns, so the main loop is unrolled over an even number.
constexpr uint32_t LOOP_STEPS = STAGE_STEPS > 2 ? STAGE_STEPS : 2;
static_assert(K_ROW_WARPS % 4 == 0 && K_X_STAGES <= MOST_X_STAGES);

// A place in the ring of x, with the parity of its barriers' phase.
struct Slot {
    uint32_t index = 0, parity = 0;

    DEVICE char *tile(uint32_t partition) const {
        return shared_memory() + HEADER_BYTES + index * X_STAGE_BYTES + partition * STEP_BYTES;
    }

    DEVICE void advance() {
        if (++index == K_X_STAGES) index = 0, parity ^= 1;
    }
};

// With multicast, each block fetches its share of the tokens for all that use them.
DEVICE void produce(const Tile &tile, const TensorMap *map, uint32_t k, uint32_t steps,
                    uint32_t first_rank) {
    uint32_t token = blockIdx.x % K_MULTICAST * (K_TOKENS / K_MULTICAST);
    Slot slot;
    ROLLED_FOR (uint32_t step = 0; step < steps; step++, slot.advance()) {
        uint64_t *full = &header().full[slot.index];
        barrier_wait(&header().empty[slot.index], slot.parity ^ 1);
        barrier_expect(full, X_STAGE_BYTES);
        UNROLLED_FOR (uint32_t partition = 0; partition < K_PARTITIONS; partition++) {
            uint32_t stage = step / STAGE_STEPS * K_PARTITIONS + partition;
            uint32_t column =
                tile.first_column + stage * STAGE_COLUMNS + step % STAGE_STEPS * STEP_COLUMNS;
            // Past k there are zeros, whereas another block's columns might hold an infinity.
            if (K_PARTITIONS > 1 && column >= tile.end_column) column = divide_up(k, 8) * 8;
            char *target = slot.tile(partition);
            if constexpr (K_MULTICAST > 1)
                copy_box(target + token * 128, map, column, tile.first + token, full,
                         ((1 << K_MULTICAST) - 1) << first_rank);
            else
                copy_box(target, map, column, tile.first, full);
        }
    }
}

using Decoders = Decoder<K_OPERAND_TYPE>[WARP_BANDS];
using Sums = float[WARP_BANDS][K_TOKENS / 2];

DEVICE void pin(Sums &sums) {
    UNROLLED_FOR (auto &band : sums) {
        UNROLLED_FOR (float &sum : band) pin(sum);
    }
}

// There is at least one step. The compiler would wait after every wgmma if any other instruction
// could write the sums between the first and the last.
DEVICE void multiply(const pm_cuda_arguments &args, WeightRing &ring, Decoders &decoders,
                     uint32_t steps, uint32_t first_rank, uint32_t partition, Sums &sums) {
    uint32_t a[2][WARP_BANDS][STEP_REGISTERS], last_index = 0, lane = lane_index(), done = 0;
    Slot slot;
    pin(sums);
#pragma unroll 1
    do {
        const char *stage;
        UNROLLED_FOR (uint32_t i = 0; i < LOOP_STEPS; i++) {
            uint32_t step = i % STAGE_STEPS;
            if (step == 0) stage = ring.acquire();
            UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++) {
                if (step == 0) decoders[band].start_stage(stage + band * STAGE_BYTES);
                decoders[band].decode(stage + band * STAGE_BYTES, step, a[i % 2][band]);
                UNROLLED_FOR (uint32_t &word : a[i % 2][band]) pin(word);
            }
            barrier_wait(&header().full[slot.index], slot.parity);
            wgmma_begin();
            UNROLLED_FOR (uint32_t j = 0; j < 4 * WARP_BANDS; j++) {
                uint32_t chunk = j / WARP_BANDS, band = j % WARP_BANDS;
                wgmma<K_TOKENS, K_OPERAND_TYPE == TYPE_BF16>(sums[band], a[i % 2][band] + 4 * chunk,
                                                             slot.tile(partition), chunk);
            }
            wgmma_commit();
            if (step == STAGE_STEPS - 1) ring.release(args);
            wgmma_wait<1>();
            if (lane < K_MULTICAST && (i > 0 || done > 0)) {
                if constexpr (K_MULTICAST > 1)
                    barrier_arrive(&header().empty[last_index], first_rank + lane);
                else
                    barrier_arrive(&header().empty[last_index]);
            }
            last_index = slot.index;
            slot.advance();
        }
    } while ((done += LOOP_STEPS) < steps);
    wgmma_wait<0>();
    pin(sums);
}

DEVICE void consume(const pm_cuda_arguments &args, const Tile &tile, uint32_t steps,
                    uint32_t first_rank, uint32_t warp) {
    WeightRing ring(args, tile, shared_memory() + HEADER_BYTES + K_X_STAGES * X_STAGE_BYTES, warp);
    Decoders decoders;
    UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
        decoders[band].open(args, ring.bands[band]);
    ring.start_early(args);
    wait_for_earlier_kernels();
    if (K_UNSCALES) load_token_unscales(args, tile);
    ring.start(args, K_W_STAGES - EARLY_STAGES);
    Sums sums = {};
    if (steps > 0)
        multiply(args, ring, decoders, steps, first_rank, K_PARTITIONS > 1 ? warp / K_ROW_WARPS : 0,
                 sums);

    float *place = claim_sums(warp);
    UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
        put_sums(place, band, sums[band], decoders[band].unscale(0), decoders[band].unscale(1));
    finish_tile<K_UNSCALES>(args);
}

KERNEL(THREADS + K_PRODUCER_THREADS, K_RESIDENT)
(CONSTANT_ARGUMENT pm_cuda_arguments args, CONSTANT_ARGUMENT TensorMap map) {
    start_next_kernel();
    const Tile tile(args);
    if (tile.count == 0) return;
    if (threadIdx.x < K_X_STAGES) {
        barrier_init(&header().full[threadIdx.x], 1);
        barrier_init(&header().empty[threadIdx.x], WARPS * K_MULTICAST);
        publish_barriers();
    }
    if constexpr (K_MULTICAST > 1)
        cluster_sync();
    else
        block_sync();
    uint32_t steps =
        divide_up(tile.end_column - tile.first_column, K_PARTITIONS * LOOP_STEPS * STEP_COLUMNS) *
        LOOP_STEPS;
    uint32_t first_rank = K_CLUSTER_SPLITS > 1 ? tile.split * K_MULTICAST : 0, warp = warp_index();
    // Three warpgroups start with 168 registers each, which leaves 232 for two if one keeps 40.
    constexpr bool MOVES_REGISTERS = K_PRODUCER_THREADS > LANES;
    if (warp >= WARPS) {
        if constexpr (MOVES_REGISTERS) give_up_registers<40>();
        wait_for_earlier_kernels();
        if (threadIdx.x == THREADS) produce(tile, &map, args.k, steps, first_rank);
    } else {
        if constexpr (MOVES_REGISTERS) take_registers<232>();
        consume(args, tile, steps, first_rank, warp);
    }
}
