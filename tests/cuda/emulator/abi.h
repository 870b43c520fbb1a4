/* Between the emulator and the compiled kernels, in the subset of C and C++ that both read. */
#ifndef PM_TESTS_CUDA_EMULATOR_ABI_H
#define PM_TESTS_CUDA_EMULATOR_ABI_H

#ifdef __cplusplus
extern "C" {
#else
#include <stdbool.h>
#endif
#pragma GCC visibility push(default)

enum { EMULATED_PARAMETERS = 2 };

/* Each shared object has one of these, named `emulated`. */
typedef struct emulated_kernel {
    void (*run)(void *const *parameters);
    unsigned parameter_bytes[EMULATED_PARAMETERS];
    unsigned most_threads, resident_blocks;
} emulated_kernel;

/* These four never change within a thread. */
__attribute__((const)) unsigned emulated_thread_index(void);
__attribute__((const)) unsigned emulated_block_index(void);
__attribute__((const)) unsigned emulated_block_threads(void);
__attribute__((const)) char *emulated_shared_memory(void);

/* The rest are instructions. Each takes the operands that it has in PTX. */
__attribute__((const)) unsigned emulated_permute(unsigned low, unsigned high, unsigned selector);
__attribute__((const)) unsigned emulated_half2_fma(unsigned a, unsigned b, unsigned c);
__attribute__((const)) float emulated_half_to_float(unsigned half);
__attribute__((const)) unsigned emulated_floats_to_half2(float low, float high);
__attribute__((const)) unsigned emulated_floats_to_bfloat2(float low, float high);
__attribute__((const)) float emulated_reciprocal(float value);

void emulated_warp_sync(void);
unsigned emulated_warp_ballot(bool is_for);
unsigned emulated_warp_max(unsigned value);
unsigned emulated_warp_read(unsigned value, unsigned lane);
unsigned emulated_shared_address(const void *place);
void emulated_block_sync(void);
void emulated_threads_sync(unsigned threads);
void emulated_cluster_sync(void);
void emulated_cluster_load(void *values, const void *place, unsigned bytes, unsigned rank);
void emulated_wait_for_earlier_kernels(void);

void emulated_copy_async(void *target, const void *source, bool exists);
void emulated_commit_copies(void);
void emulated_wait_for_copies(unsigned pending);

void emulated_barrier_init(void *barrier, unsigned arrivals);
void emulated_publish_barriers(void);
void emulated_barrier_arrive(void *barrier, unsigned expected_bytes);
void emulated_barrier_arrive_at(void *barrier, unsigned rank);
void emulated_barrier_wait(void *barrier, unsigned parity);
void emulated_copy_box(void *target, const void *map, int column, int row, void *barrier,
                       bool multicasts, unsigned ranks);

void emulated_load_matrices(unsigned *words, const void *row);
void emulated_mma(float *sums, const unsigned *a, const unsigned *b, bool is_bf16);
void emulated_set_registers(unsigned count, bool takes);
void emulated_wgmma_fence(void);
void emulated_wgmma(float *sums, const unsigned *a, unsigned long long descriptor, unsigned columns,
                    bool is_bf16);
void emulated_wgmma_commit(void);
void emulated_wgmma_wait(unsigned pending);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
