"""What the rules and the bound should give, by NumPy and SciPy in float64."""

import numpy as np
from scipy.stats import trim_mean

VOTES = ["median", "trimmed_mean"]


def vote(rule, gradients, fraction=0.25):
    table = np.array(gradients, np.float64)
    return np.median(table, axis=0) if rule == "median" else trim_mean(table, fraction)


def norm(gradient):
    return np.linalg.norm(np.asarray(gradient, np.float64))


def clipped(gradient, bound):
    return np.asarray(gradient, np.float64) * min(1, bound / norm(gradient))


def named(gradients):
    return {f"p{number:02}": gradient for number, gradient in enumerate(gradients)}
