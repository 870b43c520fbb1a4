#include "basics.h"

#include <stdarg.h>
#include <stdio.h>

void error_print(pm_error *error, pm_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error->status = status;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

/* Steele, Lea and Flood's SplitMix64. */
uint64_t random_next(uint64_t *stream) {
    uint64_t bits = *stream += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

uint64_t random_stream(uint64_t seed, uint64_t part) {
    uint64_t stream = random_next(&seed) ^ part;
    return random_next(&stream);
}

float random_normal(uint64_t *stream) {
    /* The sum of four uniform numbers from 0 to 65535 has a deviation of 65536 / sqrt(3). */
    uint64_t bits = random_next(stream);
    uint64_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return ((float)(int32_t)sum - 131070.0f) * (1.7320508f / 65536.0f);
}
