#include "backends/cuda/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { LARGEST_IMAGE = 64 << 20 };

/* The start of a file. The image follows. */
typedef struct header {
    pm_cuda_kernel kernel;
    uint64_t origin, checksum;
} header;

/* FNV-1a. */
static uint64_t hash(const void *bytes, size_t size) {
    uint64_t sum = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; i++) sum = (sum ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3;
    return sum;
}

uint64_t pm_cuda_kernel_hash(const pm_cuda_kernel *kernel) { return hash(kernel, sizeof *kernel); }

static header header_of(const pm_cuda_cache *cache, const pm_cuda_kernel *kernel,
                        const pm_cuda_image *image) {
    return (header){*kernel, cache->origin, hash(image->bytes, image->size)};
}

bool pm_cuda_cache_open(pm_cuda_cache *cache, const pm_settings *settings, const char *nvrtc,
                        uint32_t architecture) {
    *cache = (pm_cuda_cache){.log = &settings->log};
    struct stat file;
    if (!settings->cache[0] || stat(nvrtc, &file) != 0) return false;
    uint64_t origin[] = {pm_nvrtc_signature(), architecture, (uint64_t)file.st_size,
                         (uint64_t)file.st_mtime};
    cache->origin = hash(origin, sizeof origin);
    char name[64];
    snprintf(name, sizeof name, "cuda/sm_%u-%016" PRIx64, architecture, cache->origin);
    if (pm_path_inside(settings->cache, name, &cache->folder, NULL) != PM_OK)
        cache->folder.text[0] = '\0';
    return pm_path_exists(cache->folder.text);
}

static bool locate(const pm_cuda_cache *cache, const pm_cuda_kernel *kernel, const char *suffix,
                   pm_path *path) {
    char name[64];
    snprintf(name, sizeof name, "%016" PRIx64 "%s", pm_cuda_kernel_hash(kernel), suffix);
    return cache->folder.text[0] && pm_path_inside(cache->folder.text, name, path, NULL) == PM_OK;
}

static bool read_image(const pm_cuda_cache *cache, const pm_cuda_kernel *kernel, int descriptor,
                       pm_cuda_image *image) {
    struct stat file;
    header found;
    if (fstat(descriptor, &file) != 0 || file.st_size <= (off_t)sizeof found ||
        file.st_size > LARGEST_IMAGE)
        return false;
    image->size = (size_t)file.st_size - sizeof found;
    image->bytes = malloc(image->size);
    struct iovec parts[] = {{&found, sizeof found}, {image->bytes, image->size}};
    if (!image->bytes || readv(descriptor, parts, PM_COUNT(parts)) != file.st_size) return false;
    header expected = header_of(cache, kernel, image);
    return memcmp(&found, &expected, sizeof found) == 0;
}

bool pm_cuda_cache_load(const pm_cuda_cache *cache, const pm_cuda_kernel *kernel,
                        pm_cuda_image *image) {
    pm_path path;
    if (!locate(cache, kernel, ".kernel", &path)) return false;
    int descriptor = open(path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return false;
    bool is_whole = read_image(cache, kernel, descriptor, image);
    close(descriptor);
    if (is_whole) return true;
    pm_log(cache->log, PM_LOG_INFO, "passing over %s, which is damaged", path.text);
    free(image->bytes);
    image->bytes = NULL;
    return false;
}

/* There is no fsync, as the checksum catches what a crash leaves. */
static bool write_image(int descriptor, header head, const pm_cuda_image *image) {
    size_t size = sizeof head + image->size;
    /* A write past `ulimit -f` would end the process with a signal. */
    struct rlimit limit;
    errno = EFBIG;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) return false;
    struct iovec parts[] = {{&head, sizeof head}, {image->bytes, image->size}};
    errno = ENOSPC; /* A short write sets none. */
    return writev(descriptor, parts, PM_COUNT(parts)) == (ssize_t)size;
}

void pm_cuda_cache_save(const pm_cuda_cache *cache, const pm_cuda_kernel *kernel,
                        const pm_cuda_image *image) {
    pm_path path, draft;
    if (!locate(cache, kernel, ".kernel", &path) || !locate(cache, kernel, ".XXXXXX", &draft))
        return;
    pm_path_make_folders(cache->folder);
    int descriptor = mkostemp(draft.text, O_CLOEXEC);
    bool is_written =
        descriptor >= 0 && write_image(descriptor, header_of(cache, kernel, image), image);
    if (descriptor >= 0 && close(descriptor) != 0) is_written = false;
    if (is_written && rename(draft.text, path.text) == 0) return;
    pm_log(cache->log, PM_LOG_INFO, "cannot save a kernel in %s: %s", cache->folder.text,
           strerror(errno));
    if (descriptor >= 0) unlink(draft.text);
}
