#include "packmul.h"

#define TEXT(number) #number
#define VERSION(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

const char *pm_version(void) {
    return VERSION(PM_VERSION_MAJOR, PM_VERSION_MINOR, PM_VERSION_PATCH);
}
