/* Two functions of LLVM that lavapipe finds here first. Both leave less for instruction selection,
 * which is most of what compiling a pipeline costs. */
#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

typedef void *pass_runner(void *module, const char *passes, void *machine, void *options);
pass_runner LLVMRunPasses;

/* GALLIVM_PERF=nopt asks for mem2reg alone. These few of lavapipe's usual passes halve the time. */
void *LLVMRunPasses(void *module, const char *passes, void *machine, void *options) {
    if (strcmp(passes, "mem2reg") == 0) passes = "sroa,early-cse,simplifycfg,early-cse";
    return ((pass_runner *)dlsym(RTLD_NEXT, __func__))(module, passes, machine, options);
}

#ifdef __x86_64__
#define HOST_CPU_NAME "_ZN4llvm3sys14getHostCPUNameEv"

typedef struct string_ref {
    const char *text;
    size_t length;
} string_ref;

string_ref host_cpu_name(void) __asm__(HOST_CPU_NAME);

/* For most processors LLVM turns each gather into a branch for every lane; for this one it uses
 * AVX2's instruction. lavapipe names the processor's true features apart from this. */
string_ref host_cpu_name(void) {
    static const char NAME[] = "skylake";
    if (__builtin_cpu_supports("avx2")) return (string_ref){NAME, sizeof NAME - 1};
    return ((string_ref(*)(void))dlsym(RTLD_NEXT, HOST_CPU_NAME))();
}
#endif
