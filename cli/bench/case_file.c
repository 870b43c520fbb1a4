/* Reads a table of cases. docs/bench.md describes it. */
#include "base/report.h"
#include "base/text.h"
#include "base/text_file.h"
#include "cases.h"
#include "packmul.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* ---- Records and cells, as people type them and as spreadsheets save them ---- */

enum { SHEET_MOST_CELLS = 256, SHEET_LONGEST_RECORD = 8192 };

/* As a separator, it stands for any run of spaces with at most one tab. */
#define SHEET_BLANKS ' '

/* Cells lose their quotes and the spaces around them. Empty ones at the end are dropped. */
typedef struct sheet_row {
    char *cells[SHEET_MOST_CELLS];
    size_t count;
    bool has_wide_gap; /* several spaces between two cells, where an empty one could hide */
    char storage[2 * SHEET_LONGEST_RECORD];
} sheet_row;

static const char NO_BREAK_SPACE[] = "\xc2\xa0";

/* From an opening quote to just past the closing one, or NULL. Two quotes stand for one. */
static const char *skip_quoted(const char *text) {
    while (text && *text == '"') {
        text = strchr(text + 1, '"');
        if (text) text++;
    }
    return text;
}

static pm_status sheet_measure(const char *text, size_t *length, pm_error *error) {
    const char *at = text;
    /* The quotes in a comment need not pair up. */
    if (text[strspn(text, " \t")] == '#') at += strcspn(at, "\n");
    while (*at && *at != '\n') {
        bool opens = *at == '"' && (at == text || strchr(" \t,;", at[-1]));
        at = opens ? skip_quoted(at) : at + 1;
        if (!at) return REFUSE(error, PM_ERROR_BAD_FILE, "a quote is never closed");
    }
    *length = (size_t)(at - text);
    if (*length < SHEET_LONGEST_RECORD) return PM_OK;
    return REFUSE(error, PM_ERROR_BAD_FILE, "the line is too long");
}

static char *trim(char *cell) {
    size_t width = strlen(NO_BREAK_SPACE);
    while (*cell == ' ' || strncmp(cell, NO_BREAK_SPACE, width) == 0)
        cell += *cell == ' ' ? 1 : width;
    for (size_t length = strlen(cell); length; cell[length] = '\0') {
        if (strchr(" \t", cell[length - 1]))
            length--;
        else if (length >= width && strcmp(cell + length - width, NO_BREAK_SPACE) == 0)
            length -= width;
        else
            break;
    }
    return cell;
}

static bool separates(char character, char separator) {
    return character == separator || (separator == SHEET_BLANKS && character == '\t');
}

/* Copies a cell without its quotes, and returns where it ends. */
static const char *copy_cell(const char *at, const char *end, char separator, char *cell) {
    while (at < end && *at == ' ') at++;
    bool has_quotes = at < end && *at == '"', is_inside = false;
    for (; at < end && (is_inside || !separates(*at, separator)); at++) {
        if (has_quotes && *at == '"')
            is_inside = !is_inside;
        else
            *cell++ = *at;
    }
    *cell = '\0';
    return at;
}

static const char *skip_blanks(const char *at, const char *end, sheet_row *row) {
    const char *start = at;
    while (at < end && *at == ' ') at++;
    if (at < end && *at == '\t') return at + 1;
    row->has_wide_gap = row->has_wide_gap || (at < end && at - start > 1);
    return at;
}

/* False if the record has too many cells. */
static bool sheet_split(const char *record, size_t length, char separator, sheet_row *row) {
    const char *at = record, *end = record + length;
    char *room = row->storage;
    row->count = 0;
    row->has_wide_gap = false;
    while (separator == SHEET_BLANKS && at < end && separates(*at, separator)) at++;
    for (size_t index = 0; at < end; index++) {
        at = copy_cell(at, end, separator, room);
        at = separator == SHEET_BLANKS ? skip_blanks(at, end, row) : at + (at < end);
        char *cell = trim(room);
        room = cell + strlen(cell) + 1;
        if (index < SHEET_MOST_CELLS) row->cells[index] = cell;
        if (*cell && index >= SHEET_MOST_CELLS) return false;
        if (*cell) row->count = index + 1;
    }
    return true;
}

/* ---- Columns and cases ---- */

static size_t count_of(const char *record, size_t length, char character) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++) count += record[i] == character;
    return count;
}

/* Up to USED, these are the columns of a table without a header. */
typedef enum column {
    CLASS,
    TYPE,
    M,
    N,
    K,
    BATCH,
    EXPERTS,
    USED,
    ACTIVATIONS,
    FLOOR,
    TARGET,
    COLUMN_COUNT
} column;

static const char *const COLUMN_NAMES[COLUMN_COUNT] = {
    "class", "type", "m", "n", "k", "batch", "experts", "used", "activations", "floor", "target"};

static const char DIGITS[] = "0123456789";
static const size_t ABSENT = SIZE_MAX;

typedef struct header {
    size_t places[COLUMN_COUNT]; /* the index of each column's cell, or ABSENT */
    size_t count;                /* with the columns that are passed over */
    char separator;
    bool is_given;
    bool had_gaps; /* several tabs between two names */
} header;

typedef struct reader {
    const char *path;
    size_t line;
    header columns;
    sheet_row row;
    char separator; /* the row's */
    /* What is wrong with the first line that may be a title, should no header follow it. */
    pm_error title_fault;
    size_t title_line;
} reader;

#define BAD_TABLE(error, ...) REFUSE(error, PM_ERROR_BAD_FILE, __VA_ARGS__)

static column column_named(const char *name) {
    column found = CLASS;
    while (found < COLUMN_COUNT && strcasecmp(COLUMN_NAMES[found], name) != 0) found++;
    return found;
}

/* A comment may mention columns in passing, so there most of the words must be their names. */
static bool is_header(const sheet_row *row, bool is_comment) {
    size_t known = 0;
    for (size_t i = 0; i < row->count; i++) known += column_named(row->cells[i]) < COLUMN_COUNT;
    if (row->count > 1 && column_named(row->cells[0]) == CLASS &&
        column_named(row->cells[1]) == TYPE)
        return true;
    return is_comment ? known > 3 && 2 * known > row->count : known > 2;
}

static void warn_of_misspelling(const reader *self, const char *name) {
    suggestion search = {.typed = name};
    for (column each = BATCH; each < COLUMN_COUNT; each++)
        if (self->columns.places[each] == ABSENT) suggestion_offer(&search, COLUMN_NAMES[each]);
    if (search.nearest)
        report(PM_LOG_WARNING, "%s:%zu: passing over the column '%s'; did you mean '%s'?",
               self->path, self->line, name, search.nearest);
}

static bool has_tabs(char separator) { return separator == '\t' || separator == SHEET_BLANKS; }

/* Drops the empty cells from `first` on, and says whether there were any. */
static bool drop_empty_cells(sheet_row *row, size_t first) {
    size_t count = row->count;
    row->count = first;
    for (size_t i = first; i < count; i++)
        if (*row->cells[i]) row->cells[row->count++] = row->cells[i];
    return row->count < count;
}

static pm_status read_header(reader *self, char separator, pm_error *error) {
    sheet_row *row = &self->row;
    header *columns = &self->columns;
    size_t first_name = 0;
    while (!*row->cells[first_name]) first_name++;
    columns->had_gaps = has_tabs(separator) && drop_empty_cells(row, first_name);
    columns->count = row->count;
    columns->separator = separator;
    columns->is_given = true;
    self->title_line = 0;
    for (column each = CLASS; each < COLUMN_COUNT; each++) columns->places[each] = ABSENT;
    for (size_t i = 0; i < row->count; i++) {
        column found = column_named(row->cells[i]);
        if (found == COLUMN_COUNT) continue;
        if (columns->places[found] != ABSENT)
            return BAD_TABLE(error, "the header names %s twice", COLUMN_NAMES[found]);
        columns->places[found] = i;
    }
    for (column each = TYPE; each <= K; each++)
        if (columns->places[each] == ABSENT)
            return BAD_TABLE(error, "the header lacks the column %s", COLUMN_NAMES[each]);
    for (size_t i = 0; i < row->count; i++)
        if (*row->cells[i] && column_named(row->cells[i]) == COLUMN_COUNT)
            warn_of_misspelling(self, row->cells[i]);
    return PM_OK;
}

/* NULL if the row has no such cell, or it holds "-". */
static char *cell_of(const reader *self, column wanted) {
    size_t place = self->columns.places[wanted];
    if (place >= self->row.count || strcmp(self->row.cells[place], "-") == 0) return NULL;
    return self->row.cells[place];
}

/* Makes sure that each cell is in the column that it was meant for. */
static pm_status align_cells(reader *self, pm_error *error) {
    sheet_row *row = &self->row;
    const header *columns = &self->columns;
    size_t filled = 0;
    for (size_t i = 0; i < row->count; i++) filled += *row->cells[i] != '\0';
    /* Several tabs may only align the cells. That is certain if no column is left without one. */
    if (has_tabs(self->separator) && filled == columns->count) drop_empty_cells(row, 0);
    if (row->count > columns->count && row->cells[columns->count][0] != '#')
        return BAD_TABLE(error, "the row has %zu cells, but there are %zu columns%s", row->count,
                         columns->count, columns->is_given ? "" : " unless a header names more");
    bool is_short = columns->is_given && row->count < columns->count && row->count != K + 1;
    if (is_short && (row->has_wide_gap || columns->had_gaps))
        return BAD_TABLE(error,
                         "the row has %zu cells for %zu columns, and blanks do not show which are "
                         "empty: write - for no value",
                         row->count, columns->count);
    for (column each = CLASS; each < COLUMN_COUNT; each++) {
        const char *cell = cell_of(self, each);
        if (cell && !*cell)
            return BAD_TABLE(error, "the cell for %s is empty: write - for no value",
                             COLUMN_NAMES[each]);
    }
    for (column each = TYPE; each <= K; each++)
        if (!cell_of(self, each))
            return BAD_TABLE(error, "a case needs type, m, n and k, and this one lacks %s",
                             COLUMN_NAMES[each]);
    return PM_OK;
}

/* Spreadsheets may give a whole number one or two decimals. Three could be a group of thousands. */
static pm_status read_size(const reader *self, column which, uint64_t *size, pm_error *error) {
    char *text = cell_of(self, which);
    if (!text) return PM_OK;
    char *rest = text + strspn(text, DIGITS);
    if ((*rest == '.' || *rest == ',') && (!strcmp(rest + 1, "0") || !strcmp(rest + 1, "00")))
        *rest = '\0';
    if (parse_size(text, size)) return PM_OK;
    return BAD_TABLE(error, "%s is '%s', not a whole number below 2^31 in digits alone",
                     COLUMN_NAMES[which], text);
}

static pm_status read_time(const reader *self, column which, double *time, pm_error *error) {
    const char *text = cell_of(self, which);
    *time = NAN;
    if (!text) return PM_OK;
    char number[64], *end;
    snprintf(number, sizeof number, "%s", text);
    char *mark = number + strspn(number, DIGITS);
    /* Where semicolons separate the cells, it is the point that groups thousands. */
    bool may_group = *mark == ',' || (*mark == '.' && self->separator == ';');
    if (may_group && number[0] != '0' && mark - number <= 3 && strspn(mark + 1, DIGITS) == 3)
        return BAD_TABLE(error,
                         "%s is '%s', which may or may not group thousands: write it without a "
                         "separator, or with another number of decimals",
                         COLUMN_NAMES[which], text);
    if (*mark == ',') *mark = '.';
    *time = strtod(number, &end);
    if (!*end && *time > 0 && isfinite(*time)) return PM_OK;
    return BAD_TABLE(error, "%s is '%s', not a number above 0", COLUMN_NAMES[which], text);
}

static pm_status read_case(reader *self, bench_case *item, pm_error *error) {
    PASS_ON(align_cells(self, error));
    uint64_t *sizes[] = {&item->m, &item->n, &item->k, &item->batch, &item->experts, &item->used};
    for (column each = M; each <= USED; each++)
        PASS_ON(read_size(self, each, sizes[each - M], error));
    PASS_ON(read_time(self, FLOOR, &item->floor, error));
    PASS_ON(read_time(self, TARGET, &item->target, error));
    const char *kind = cell_of(self, ACTIVATIONS), *name = cell_of(self, CLASS);
    if (kind) item->x_kind = strcasecmp(kind, ACTIVATIONS_NAMES[ACTIVATIONS_OUTLIERS]) == 0;
    if (kind && strcasecmp(kind, ACTIVATIONS_NAMES[item->x_kind]) != 0)
        return BAD_TABLE(error, "activations is '%s', not gaussian or outliers", kind);
    if (name && strlen(name) >= sizeof item->class_name)
        return BAD_TABLE(error, "the class '%s' is longer than %zu bytes", name,
                         sizeof item->class_name - 1);
    snprintf(item->class_name, sizeof item->class_name, "%s", name ? name : "");
    return case_complete(item, cell_of(self, TYPE), error);
}

/* A row may have blanks between its cells whatever the header has. */
static char choose_separator(const header *columns, const char *record, size_t length) {
    if (columns->is_given)
        return count_of(record, length, columns->separator) ? columns->separator : SHEET_BLANKS;
    if (count_of(record, length, ';') >= K) return ';';
    return count_of(record, length, ',') >= K ? ',' : SHEET_BLANKS;
}

/* A case has at least three numbers: m, n and k. */
static bool may_be_title(const sheet_row *row) {
    size_t numbers = 0;
    for (size_t i = 0; i < row->count; i++)
        numbers += *row->cells[i] && !row->cells[i][strspn(row->cells[i], DIGITS)];
    return numbers < 3;
}

static pm_status read_record(reader *self, const char *record, size_t length, bench_case *item,
                             bool *is_case, pm_error *error) {
    size_t indent = strspn(record, " \t");
    bool is_comment = record[indent + (record[indent] == '"')] == '#';
    /* What follows a '#' may be a header. A spreadsheet may have put the '#' inside quotes. */
    size_t skipped = record[indent] == '#' ? indent + 1 + strspn(record + indent + 1, " \t") : 0;
    for (const char *separator = "\t;, "; *separator; separator++) {
        sheet_row *row = &self->row;
        if (!sheet_split(record + skipped, length - skipped, *separator, row)) continue;
        if (is_comment && row->count) row->cells[0] += strspn(row->cells[0], "# ");
        if (is_header(row, is_comment)) return read_header(self, *separator, error);
    }
    if (is_comment || strspn(record, " \t,;\"") >= length) return PM_OK;
    self->separator = choose_separator(&self->columns, record, length);
    if (!sheet_split(record, length, self->separator, &self->row))
        return BAD_TABLE(error, "the row has over %d cells", SHEET_MOST_CELLS);
    pm_status status = read_case(self, item, error);
    *is_case = status == PM_OK;
    if (*is_case || self->columns.is_given || !may_be_title(&self->row)) return status;
    if (!self->title_line) self->title_fault = *error;
    if (!self->title_line) self->title_line = self->line;
    return PM_OK;
}

static int refuse_title(const reader *self) {
    return FAIL("%s:%zu: %s", self->path, self->title_line, self->title_fault.message);
}

static int read_cases(reader *self, const char *text, const case_request *request,
                      case_list *list) {
    for (bool has_cases = false; *text;) {
        pm_error error;
        size_t length = 0;
        bool is_case = false;
        bench_case item = {.x_kind = (activations)request->x_kind};
        if (sheet_measure(text, &length, &error) != PM_OK ||
            read_record(self, text, length, &item, &is_case, &error) != PM_OK)
            return FAIL("%s:%zu: %s", self->path, self->line, error.message);
        has_cases = has_cases || is_case;
        if (has_cases && self->title_line) return refuse_title(self);
        if (is_case) TRY(cases_append(list, request, &item));
        self->line += 1 + count_of(text, length, '\n');
        text += length + (text[length] == '\n');
    }
    return self->title_line ? refuse_title(self) : STATUS_OK;
}

int cases_from_file(case_list *list, const case_request *request, const char *path) {
    char *text;
    TRY(text_file_read(path, "a table of cases", &text));
    reader self = {.path = path, .line = 1, .columns.count = USED + 1};
    for (column each = CLASS; each < COLUMN_COUNT; each++)
        self.columns.places[each] = each <= USED ? (size_t)each : ABSENT;
    int status = read_cases(&self, text, request, list);
    free(text);
    return status;
}
