// The start of the one text that the host compiles. metal.cmake lists what follows.
#include <metal_stdlib>

using namespace metal;

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")

// This loops up to a function constant. Those are known only after the first stage of compiling, so
// the loop is unrolled to a fixed bound. Arrays that it indexes then become registers, and
// specializing drops the iterations that are left over.
#define EACH(i, count, most)                                                                       \
    UNROLL for (uint i = 0; i < (most); i++)                                                       \
        if (i < (count))
