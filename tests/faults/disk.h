/* Wrappers of write(), fsync() and rename(), each a place for a DISK_FAULT. A write that is struck
 * gets half of its bytes out first. */
#ifndef PM_TESTS_FAULTS_DISK_H
#define PM_TESTS_FAULTS_DISK_H

#include <stdbool.h>

/* Whether a fault kills the process. If not, the disk is full. */
extern bool disk_faults_kill;

#endif
