/* The weights that packmul.torch saves. Each is its format's own arrays as NAME.data, NAME.scales
 * and NAME.offsets, described by NAME.format and NAME.shape. */
#ifndef PM_FILES_STATE_DICT_H
#define PM_FILES_STATE_DICT_H

#include "files/model.h"

/* Makes each into one tensor, which is a weight or has the reason why not. It needs the index of
 * names, and keeps it. */
pm_status pm_state_dict_combine(pm_file *file, pm_error *error);

#endif
