/* The core's enumerations, as macros that C, GLSL and Metal can all read. */
#ifndef PM_GPU_NUMBERING_H
#define PM_GPU_NUMBERING_H

/* pm_dtype */
#define TYPE_F32 0U
#define TYPE_F16 1U
#define TYPE_BF16 2U
#define TYPE_ABSENT 3U

/* pm_epilogue */
#define EPILOGUE_NONE 0U
#define EPILOGUE_ADD 1U
#define EPILOGUE_GLU 2U

/* pm_glu */
#define GLU_SWIGLU 0U
#define GLU_GEGLU 1U
#define GLU_GEGLU_ERF 2U
#define GLU_REGLU 4U
#define GLU_SWIGLU_OAI 5U

/* pm_job_permutation() */
#define PERMUTATION_FORWARD 1U
#define PERMUTATION_BACK 2U

/* pm_input_rounding */
#define ROUNDING_PER_TOKEN 1U

#endif
