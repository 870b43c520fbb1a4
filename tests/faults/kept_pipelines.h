/* lavapipe takes a tenth of a second for a pipeline, even from its cache. So each is kept for as
 * long as its device, and the many contexts of a sweep share it. */
#ifndef PM_TESTS_FAULTS_KEPT_PIPELINES_H
#define PM_TESTS_FAULTS_KEPT_PIPELINES_H

#include "driver.h"

/* The size of its code tells one shader from another. */
VkResult kept_pipeline_for(VkDevice device, VkComputePipelineCreateInfo info, size_t code_size,
                           VkPipeline *pipeline);
void kept_pipelines_destroy(VkDevice device);

#endif
