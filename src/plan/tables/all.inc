#include "plan/tables/vulkan-nvidia-23xx.inc"
