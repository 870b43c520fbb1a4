// One block sorts the items by expert, and cuts each expert's into tiles of `tile_tokens`. Entries
// that are left over get a count of 0. The order within an expert varies from run to run, which
// changes no token's result. Shared memory has a counter for each expert, one for the ids that name
// none, and the count of entries.
#include "elements.cuh"

DEVICE uint32_t sum_up_to_lane(uint32_t value) {
    UNROLLED_FOR (uint32_t distance = 1; distance < LANES; distance *= 2) {
        uint32_t other = warp_read(value, (lane_index() - distance) % LANES);
        if (lane_index() >= distance) value += other;
    }
    return value;
}

KERNEL(1024, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    uint32_t *counters = (uint32_t *)shared_memory(), bins = args.matrices + 1;
    uint32_t items = args.n * args.batch, size = args.tile_tokens;
    pm_cuda_tile_entry *tiles = global<pm_cuda_tile_entry>(args.tiles);
    for (uint32_t bin = threadIdx.x; bin < bins; bin += blockDim.x) counters[bin] = 0;
    block_sync();
    wait_for_earlier_kernels();
#pragma unroll 4
    for (uint32_t item = threadIdx.x; item < items; item += blockDim.x)
        shared_add(&counters[expert_of(args, item)], 1);
    block_sync();

    // One warp turns the counts into the places where each expert's items start.
    if (threadIdx.x < LANES) {
        uint32_t items_before = 0, tiles_before = 0;
        for (uint32_t bin = threadIdx.x; bin - threadIdx.x < bins; bin += LANES) {
            uint32_t count = bin < bins ? counters[bin] : 0, tile_count = divide_up(count, size);
            uint32_t end = items_before + sum_up_to_lane(count);
            uint32_t tiles_end = tiles_before + sum_up_to_lane(tile_count);
            if (bin < bins) counters[bin] = end - count;
            for (uint32_t first = end - count, i = tiles_end - tile_count; first < end;
                 first += size)
                tiles[i++] = {bin, first, min(end - first, size)};
            items_before = warp_read(end, LANES - 1),
            tiles_before = warp_read(tiles_end, LANES - 1);
        }
        if (threadIdx.x == 0) counters[bins] = tiles_before;
    }
    block_sync();
    for (uint32_t i = counters[bins] + threadIdx.x; i < args.token_tiles; i += blockDim.x)
        tiles[i] = {};
#pragma unroll 4
    for (uint32_t item = threadIdx.x; item < items; item += blockDim.x)
        global<uint32_t>(args.list)[shared_add(&counters[expert_of(args, item)], 1)] = item;
}
