#include "files/sniff.h"

#include "core/error.h"
#include "core/numbers.h"
#include "files/shown.h"

#include <strings.h>

enum { SAMPLE_SIZE = 256, QUOTED_SIZE = 80 };

static const char OLD_GGML[] = "a model in the GGML format that came before GGUF: convert it";
static const char WEB_PAGE[] = "an HTML page, probably an error or a login page in place of the "
                               "download";
static const char UTF16[] = "UTF-16 text: save it as UTF-8";

static const struct {
    const char *start, *meaning;
} SIGNATURES[] = {
    {"version https://git-lfs", "a Git LFS pointer: run 'git lfs pull' to download the real file"},
    {"# xet version", "a Xet pointer: download the real file"},
    {"/annex/objects/", "a git-annex pointer: run 'git annex get' to download the real file"},
    {"<!doctype", WEB_PAGE},
    {"<html", WEB_PAGE},
    {"<head", WEB_PAGE},
    {"<!--", WEB_PAGE},
    {"<?xml", "an XML page, probably an error in place of the download"},
    {"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint: convert it to safetensors"},
    {"\x80\x02", "a pickle, such as an old PyTorch checkpoint: convert it to safetensors"},
    {"\x1f\x8b", "compressed with gzip: unpack it"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it"},
    {"\x93NUMPY", "a NumPy array"},
    {"lmgg", OLD_GGML},
    {"fmgg", OLD_GGML},
    {"tjgg", OLD_GGML},
    {"\xff\xfe", UTF16},
    {"\xfe\xff", UTF16},
    {"GGUF", "a GGUF file"},
};

/* The first bytes, after a byte order mark and white space. */
static size_t take_sample(const pm_mapping *mapping, char sample[SAMPLE_SIZE + 1]) {
    size_t size = pm_min(mapping->size, SAMPLE_SIZE);
    memcpy(sample, mapping->bytes, size);
    sample[size] = '\0';
    size_t skipped = strncmp(sample, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    skipped += strspn(sample + skipped, " \t\r\n");
    memmove(sample, sample + skipped, size - skipped + 1);
    return size - skipped;
}

pm_content pm_sniff(const pm_mapping *mapping) {
    const unsigned char *bytes = mapping->bytes;
    if (memcmp(bytes, "GGUF", pm_min(mapping->size, 4)) == 0) return PM_CONTENT_GGUF;
    /* No magic number: a 64-bit length, whose upper half is 0, and then a JSON object. */
    if (mapping->size > 8 && memcmp(bytes + 4, "\0\0\0\0", 4) == 0 && bytes[8] &&
        strchr("{ \t\r\n", bytes[8]))
        return PM_CONTENT_SAFETENSORS;
    char sample[SAMPLE_SIZE + 1];
    take_sample(mapping, sample);
    return sample[0] == '{' ? PM_CONTENT_JSON : PM_CONTENT_OTHER;
}

static const char *recognize(const char *sample, size_t size) {
    static const char zeros[SAMPLE_SIZE];
    for (size_t i = 0; i < PM_COUNT(SIGNATURES); i++) {
        const char *start = SIGNATURES[i].start;
        if (strncasecmp(sample, start, strlen(start)) == 0) return SIGNATURES[i].meaning;
    }
    if (size >= 16 && memcmp(sample, zeros, size) == 0)
        return "all zeros at its start, as an incomplete download can be";
    return NULL;
}

void pm_report_content(const pm_mapping *mapping, const char *wanted, pm_error *error) {
    char sample[SAMPLE_SIZE + 1];
    size_t size = take_sample(mapping, sample);
    const char *meaning = recognize(sample, size);
    pm_shown path = pm_show(mapping->path);
    if (meaning) {
        pm_set_error(error, PM_ERROR_BAD_FILE, "'%s' is not %s. It is %s", path.text, wanted,
                     meaning);
        return;
    }
    /* A server's refusal is often a line of text, which says it best itself. */
    bool is_text = strlen(sample) == size;
    size_t quoted = is_text ? pm_min(strcspn(sample, "\r\n"), QUOTED_SIZE) : pm_min(size, 8);
    pm_set_error(error, PM_ERROR_BAD_FILE, "'%s' is not %s. Its %zu bytes start with '%s'",
                 path.text, wanted, mapping->size, pm_show_bytes(sample, quoted).text);
}
