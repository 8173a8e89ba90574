"""Batched PyTorch, on the same kind of device as JAX and in the same precision."""

import jax
import numpy as np
import torch

from benchmarks.peers import dense

if jax.default_backend() != "cpu":
    if not torch.cuda.is_available():
        raise ModuleNotFoundError(name="PyTorch for this device")
    torch.set_default_device("cuda")
torch.set_default_dtype(torch.float64 if jax.config.jax_enable_x64 else torch.float32)
xp, cholesky_solve = torch, torch.cholesky_solve


def tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.get_default_dtype())


def newton(x, y, weight=1.0, start=None, ridge=None):
    """A batch of Poisson fits; `x` has its constant column."""
    coef = start
    if start is None:
        coef = torch.zeros(len(y), x.shape[-1])
        coef[:, 0] = y.mean(-1).log()
    for _ in range(50):
        step = dense.newton_step(torch, x, y, weight, coef, ridge)
        coef = coef + step
        if step.abs().max() < dense.tolerance(torch, x):
            break
    return coef


def poisson_fits(x, outcomes, chunk):
    parts = (slice(first, first + chunk) for first in range(0, len(outcomes), chunk))
    return torch.cat([newton(x if x.ndim == 2 else x[own], outcomes[own]) for own in parts]).cpu()


def poisson_study(x, mean, replicates, chunk):
    def batch():
        y = torch.poisson(mean.expand(chunk, -1))
        return dense.poisson_terms(torch, x, y, 1.0, newton(x, y), x)

    return _sums(batch, replicates // chunk)


def bootstrap(x, y, weight, test, start, replicates, chunk, ridge=None):
    def batch():
        picks = torch.randint(len(y), (chunk, len(y)))
        own = weight * torch.zeros(picks.shape).scatter_add_(1, picks, torch.ones(picks.shape))
        return dense.poisson_terms(torch, x, y, own, newton(x, y, own, start, ridge), test)

    return _sums(batch, replicates // chunk)


def polynomial_sweep(rows, test, degree, replicates, chunk):
    def batch():
        x = 2 * torch.rand(chunk, rows) - 1
        return dense.polynomial_terms(torch, x, torch.randn(chunk, rows), test, degree)

    return _sums(batch, replicates // chunk)


def ridge_study(coef, rows, test, penalty, replicates, chunk):
    def batch():
        y = (x := torch.randn(chunk, rows, len(coef))) @ coef + torch.randn(chunk, rows)
        return dense.ridge_terms(torch, x, y, test, penalty, cholesky_solve)

    return _sums(batch, replicates // chunk)


def _sums(batch, chunks):
    sums = [0, 0, 0]
    for _ in range(chunks):
        sums = [old + new.sum(0) for old, new in zip(sums, batch(), strict=True)]
    return [each.cpu() for each in sums]
