// Stands in for the kernels' instructions.cuh, and for what NVRTC declares by itself. It includes
// no standard header and leaves all real work to the emulator, so that kernels compile quickly.
#pragma once
#include "abi.h"

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
using int32_t = int;

#define __device__
#define DEVICE inline
#define UNROLLED_FOR for
#define ROLLED_FOR for
#define KERNEL(THREADS, RESIDENT)                                                                  \
    constexpr uint32_t EMULATED_THREADS = THREADS, EMULATED_RESIDENT = RESIDENT;                   \
    static void run
#define CONSTANT_ARGUMENT const
// Inlining lets a report name the kernel's line.
#define INSTRUCTION __attribute__((always_inline)) inline

// ---- The language ----

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

struct EmulatedIndex {
    uint32_t x;
};
#define threadIdx (EmulatedIndex{emulated_thread_index()})
#define blockIdx (EmulatedIndex{emulated_block_index()})
#define blockDim (EmulatedIndex{emulated_block_threads()})

INSTRUCTION uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }
INSTRUCTION uint32_t max(uint32_t a, uint32_t b) { return a > b ? a : b; }
extern "C" {
float fabsf(float), rintf(float), expf(float), erfcf(float);
float fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
}

// The emulator's compiler ends each source with EMULATED_ENTRY.
template <class A> constexpr emulated_kernel emulated_entry(void (*)(A)) {
    return {nullptr, {sizeof(A), 0}};
}
template <class A, class B> constexpr emulated_kernel emulated_entry(void (*)(A, B)) {
    return {nullptr, {sizeof(A), sizeof(B)}};
}
#define UNCHECKED __attribute__((no_sanitize("thread", "undefined")))
template <class A> UNCHECKED void emulated_call(void (*run)(A), void *const *parameters) {
    run(*(A *)parameters[0]);
}
template <class A, class B>
UNCHECKED void emulated_call(void (*run)(A, B), void *const *parameters) {
    run(*(A *)parameters[0], *(B *)parameters[1]);
}
#define EMULATED_ENTRY                                                                             \
    static void emulated_run(void *const *parameters) { emulated_call(run, parameters); }          \
    extern "C" __attribute__((visibility("default"))) const emulated_kernel emulated = {           \
        emulated_run,                                                                              \
        {emulated_entry(run).parameter_bytes[0], emulated_entry(run).parameter_bytes[1]},          \
        EMULATED_THREADS,                                                                          \
        EMULATED_RESIDENT};

// ---- Memory ----

INSTRUCTION char *shared_memory() { return emulated_shared_memory(); }
INSTRUCTION uint32_t shared_address(const void *place) { return emulated_shared_address(place); }
template <class T> INSTRUCTION T *global(uint64_t address) { return (T *)address; }

// ---- Bits and small floats ----

INSTRUCTION float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
INSTRUCTION uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
INSTRUCTION uint64_t double_bits(double value) { return __builtin_bit_cast(uint64_t, value); }
INSTRUCTION uint32_t count_bits(uint32_t word) { return __builtin_popcount(word); }

INSTRUCTION uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    return emulated_permute(low, high, selector);
}

INSTRUCTION uint32_t and_or(uint32_t word, uint32_t mask, uint32_t other) {
    return (word & mask) | other;
}

// Multiplying by -1 and adding -0 are exact.
INSTRUCTION uint32_t half2_sub(uint32_t a, uint32_t b) {
    return emulated_half2_fma(b, 0xbc00bc00, a);
}
INSTRUCTION uint32_t half2_mul(uint32_t a, uint32_t b) {
    return emulated_half2_fma(a, b, 0x80008000);
}
INSTRUCTION uint32_t half2_fma(uint32_t a, uint32_t b, uint32_t c) {
    return emulated_half2_fma(a, b, c);
}

INSTRUCTION uint32_t half2_broadcast(uint32_t word, bool high) {
    return (high ? word >> 16 : word & 0xffff) * 0x10001;
}

INSTRUCTION float2 half2_to_floats(uint32_t word) {
    return {emulated_half_to_float(word & 0xffff), emulated_half_to_float(word >> 16)};
}

INSTRUCTION uint32_t floats_to_half2(float low, float high) {
    return emulated_floats_to_half2(low, high);
}
INSTRUCTION uint32_t floats_to_bfloat2(float low, float high) {
    return emulated_floats_to_bfloat2(low, high);
}

INSTRUCTION float quick_reciprocal(float value) { return emulated_reciprocal(value); }

INSTRUCTION float rounded_product(float a, float b) {
    float product = a * b;
    asm("" : "+x"(product));
    return product;
}

// ---- Warps, blocks, clusters and grids ----

INSTRUCTION void warp_sync() { emulated_warp_sync(); }
INSTRUCTION uint32_t warp_ballot(bool vote) { return emulated_warp_ballot(vote); }
INSTRUCTION uint32_t warp_max(uint32_t value) { return emulated_warp_max(value); }
INSTRUCTION uint32_t warp_read(uint32_t value, uint32_t lane) {
    return emulated_warp_read(value, lane);
}

INSTRUCTION float warp_xor(float value, uint32_t mask) {
    return as_float(emulated_warp_read(as_bits(value), threadIdx.x ^ mask));
}

// A fiber is never interrupted.
INSTRUCTION uint32_t shared_add(uint32_t *counter, uint32_t value) {
    return (*counter += value) - value;
}

INSTRUCTION void block_sync() { emulated_block_sync(); }
template <uint32_t THREADS> INSTRUCTION void threads_sync() { emulated_threads_sync(THREADS); }
INSTRUCTION void cluster_sync() { emulated_cluster_sync(); }

INSTRUCTION float4 cluster_load(const float4 *place, uint32_t rank) {
    float4 values;
    emulated_cluster_load(&values, place, sizeof values, rank);
    return values;
}

INSTRUCTION void start_next_kernel() {}
INSTRUCTION void wait_for_earlier_kernels() { emulated_wait_for_earlier_kernels(); }

// ---- Asynchronous copies of 16 bytes ----

INSTRUCTION void copy_async(void *target, const void *source, bool exists) {
    emulated_copy_async(target, source, exists);
}

INSTRUCTION void commit_copies() { emulated_commit_copies(); }
template <uint32_t PENDING> INSTRUCTION void wait_for_copies() {
    emulated_wait_for_copies(PENDING);
}

// ---- Matrix instructions of one warp ----

INSTRUCTION void load_matrices(uint32_t *words, const void *row) {
    emulated_load_matrices(words, row);
}

template <bool BF16> INSTRUCTION void mma(float *sums, const uint32_t *a, const uint32_t *b) {
    emulated_mma(sums, a, b, BF16);
}

// ---- Barriers in shared memory, and bulk copies ----

INSTRUCTION void barrier_init(uint64_t *barrier, uint32_t arrivals) {
    emulated_barrier_init(barrier, arrivals);
}
INSTRUCTION void publish_barriers() { emulated_publish_barriers(); }
INSTRUCTION void barrier_arrive(uint64_t *barrier) { emulated_barrier_arrive(barrier, 0); }
INSTRUCTION void barrier_arrive(uint64_t *barrier, uint32_t rank) {
    emulated_barrier_arrive_at(barrier, rank);
}
INSTRUCTION void barrier_expect(uint64_t *barrier, uint32_t bytes) {
    emulated_barrier_arrive(barrier, bytes);
}
INSTRUCTION void barrier_wait(uint64_t *barrier, uint32_t parity) {
    emulated_barrier_wait(barrier, parity);
}

struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

INSTRUCTION void copy_box(void *target, const TensorMap *map, uint32_t column, uint32_t row,
                          uint64_t *barrier) {
    emulated_copy_box(target, map, column, row, barrier, false, 0);
}

INSTRUCTION void copy_box(void *target, const TensorMap *map, uint32_t column, uint32_t row,
                          uint64_t *barrier, uint16_t ranks) {
    emulated_copy_box(target, map, column, row, barrier, true, ranks);
}

// ---- Matrix instructions of a warpgroup ----

template <uint32_t COUNT> INSTRUCTION void give_up_registers() {
    emulated_set_registers(COUNT, false);
}
template <uint32_t COUNT> INSTRUCTION void take_registers() { emulated_set_registers(COUNT, true); }

INSTRUCTION void pin(float &) {}
INSTRUCTION void pin(uint32_t &) {}

INSTRUCTION void wgmma_begin() { emulated_wgmma_fence(); }
INSTRUCTION void wgmma_commit() { emulated_wgmma_commit(); }
template <uint32_t PENDING> INSTRUCTION void wgmma_wait() { emulated_wgmma_wait(PENDING); }

// The descriptor has the start in bits 0 to 13 and the stride of eight rows in bits 32 to 45, both
// in units of 16 bytes, and the swizzle in its last two bits.
template <uint32_t TOKENS, bool BF16>
INSTRUCTION void wgmma(float *sums, uint32_t *a, const void *tile, uint32_t chunk) {
    static_assert(TOKENS >= 8 && TOKENS <= 256 && (TOKENS & (TOKENS - 1)) == 0);
    uint64_t start = shared_address(tile) + 32 * chunk;
    emulated_wgmma(sums, a, start >> 4 | 1024ULL >> 4 << 32 | 1ULL << 62, TOKENS, BF16);
}
