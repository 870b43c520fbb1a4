"""Quantizes a matrix, multiplies by it on the best device, and compares with NumPy."""

import numpy as np

import packmul

random = np.random.default_rng(0)
weight = packmul.quantize(random.standard_normal((512, 256)), "q4_0")
x = random.standard_normal((8, 256))

y = packmul.matmul(x, weight)

expected = x @ packmul.dequantize(weight).T
print(weight)
print(f"relative error: {np.linalg.norm(y - expected) / np.linalg.norm(expected):.1e}")
