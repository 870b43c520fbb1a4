/* Keeps an output from replacing what must not be lost: a slip of tab completion should not cost a
 * download. */
#ifndef CLI_OVERWRITE_H
#define CLI_OVERWRITE_H

#include "options.h"

/* Refuses an option that `writes` over a model, over what another option `reads`, or to the same
 * file as another. Files count as the same by any path or link. Returns an exit status. */
int overwrite_check(const option_spec *options, size_t count);

#endif
