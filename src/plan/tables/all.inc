#include "plan/tables/cuda-nvidia-sm90.inc"
#include "plan/tables/vulkan-nvidia-23xx.inc"
