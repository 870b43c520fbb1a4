/* The arithmetic of pm_glu, in the subset of C, GLSL and Metal that their kernels all read.
 *
 * Each activation is g times a distribution function that is symmetric about 0. The kernels compute
 * its tail beyond |g|, because there exp() cannot overflow and nothing cancels. */
#ifndef PM_BACKENDS_GLU_H
#define PM_BACKENDS_GLU_H

/* GELU's tanh form is g * sigmoid(GELU_LOGIT(g)). */
#define GELU_LOGIT(g) (1.59576912f * (g) * (1.0f + 0.044715f * (g) * (g)))

/* The normal distribution's tail beyond g is exp(-g * g / 2) * NORMAL_TAIL(NORMAL_NODE(g)). The
 * polynomial interpolates at Chebyshev's nodes for g up to 15, where f32 ends, and its relative
 * error in f32 is below 5e-7. */
#define NORMAL_NODE(g) (1.0f / (1.0f + 0.3125f * (g)))
/* clang-format off */
#define NORMAL_TAIL(t) \
    ((t) * (0.124657333f + (t) * (0.124981888f + (t) * (0.109181352f + (t) * (0.106998831f + \
     (t) * (-0.00746011827f + (t) * (0.143435165f + (t) * (-0.137515068f + (t) * 0.0357207283f))))))))
/* clang-format on */

#if defined(GL_core_profile) || defined(__METAL_VERSION__)
#ifdef GL_core_profile
#define fabs abs
#endif

/* `kind` is a GLU_ value. Comparisons apply the limit, so that a NaN stays one. */
SHARED_FUNCTION float apply_glu(uint kind, bool is_limited, float limit, float alpha, float value,
                                float gate) {
    if (is_limited) {
        gate = gate > limit ? limit : gate;
        value = value > limit ? limit : value < -limit ? -limit : value;
    }
    if (kind == GLU_REGLU) return value * (gate < 0.0f ? 0.0f : gate);
    if (kind == GLU_GEGLU_ERF) {
        float node = NORMAL_NODE(fabs(gate)), tail = exp(-0.5f * gate * gate) * NORMAL_TAIL(node);
        return value * (gate * (gate < 0.0f ? tail : 1.0f - tail));
    }
    if (kind == GLU_SWIGLU_OAI) value += 1.0f;
    float logit = kind == GLU_SWIGLU ? gate : kind == GLU_GEGLU ? GELU_LOGIT(gate) : alpha * gate;
    float decay = exp(-fabs(logit));
    return value * (gate * (gate >= 0.0f ? 1.0f : decay) / (1.0f + decay));
}
#endif

#endif
