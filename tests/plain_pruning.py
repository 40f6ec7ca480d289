"""SparseGPT as its paper states it, in float64."""

import numpy as np
from helpers import wide


def error(x, w, result):
    return np.square(wide(x) @ (wide(w) - wide(result))).sum()


def lowest(scores, count, axis=None):
    ranks = scores.argsort(axis, kind="stable").argsort(axis, kind="stable")
    return ranks.reshape(scores.shape) < count


def plain_sparsegpt(w, x, pattern, amount):
    """One row at a time, with the whole inverse."""
    w, hessian = wide(w), wide(x).T @ wide(x)
    hessian += 0.01 * hessian.diagonal().mean() * np.eye(len(w))
    u, drop = np.linalg.cholesky(np.linalg.inv(hessian)).T, np.zeros(w.shape, bool)
    kept, size = map(int, pattern.split(":")) if ":" in pattern else (0, 128)
    for i in range(len(w)):
        ahead = slice(i, i + size)
        if i % (ahead.stop - i) == 0:
            costs = np.square(w[ahead] / u.diagonal()[ahead, None])
            if kept:
                drop[ahead] = lowest(costs, len(costs) - kept, 0)
            else:
                h, n = (1, 1) if pattern == "unstructured" else pattern
                costs = costs.reshape(-1, h, w.shape[1] // n, n).sum((1, 3))
                drop[ahead] = lowest(costs, round(amount * costs.size)).repeat(h, 0).repeat(n, 1)
        w[i:] -= np.outer(u[i, i:], drop[i] * w[i] / u[i, i])
    return np.where(drop, 0, w)
