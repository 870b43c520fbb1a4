/* This program's own malloc(), in front of glibc's or AddressSanitizer's. While a thread watches,
 * its allocations are listed until they are freed, and each is a place for a HEAP_FAULT. */
#ifndef PM_TESTS_FAULTS_HEAP_H
#define PM_TESTS_FAULTS_HEAP_H

#include <stddef.h>

typedef enum heap_scope {
    HEAP_UNWATCHED,
    HEAP_OWN_CODE, /* packmul's own calls, and not a driver's, which need not survive a failure */
    HEAP_ALL_CODE  /* also those inside the C library */
} heap_scope;

/* One thread at a time watches. It starts with an empty list. */
void heap_watch(heap_scope scope);
size_t heap_live_bytes(void);

#endif
