"""Plain `jax.vmap`, in chunks that fit."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.peers import dense

xp, tensor = jnp, jnp.asarray


def newton(x, y, weight=1.0, start=None, ridge=None):
    """A Poisson fit; `x` has its constant column."""

    def advance(state):
        step = dense.newton_step(jnp, x, y, weight, state[0], ridge)
        return state[0] + step, jnp.abs(step).max()

    if start is None:
        start = jnp.zeros(x.shape[1]).at[0].set(jnp.log(y.mean()))
    tolerance = dense.tolerance(jnp, x)
    return jax.lax.while_loop(lambda state: state[1] >= tolerance, advance, (start, jnp.inf))[0]


@functools.partial(jax.jit, static_argnames="chunk")
def poisson_fits(x, outcomes, chunk):
    if x.ndim == 2:
        return jax.lax.map(lambda y: newton(x, y), outcomes, batch_size=chunk)
    return jax.lax.map(lambda own: newton(*own), (x, outcomes), batch_size=chunk)


@functools.partial(jax.jit, static_argnames=["replicates", "chunk"])
def poisson_study(x, mean, replicates, chunk):
    def replicate(key):
        y = jax.random.poisson(key, mean).astype(float)
        return dense.poisson_terms(jnp, x, y, 1.0, newton(x, y), x)

    return _sums(replicate, replicates, chunk)


@functools.partial(jax.jit, static_argnames=["replicates", "chunk"])
def bootstrap(x, y, weight, test, start, replicates, chunk, ridge=None):
    def replicate(key):
        own = weight * jnp.bincount(jax.random.randint(key, y.shape, 0, len(y)), length=len(y))
        return dense.poisson_terms(jnp, x, y, own, newton(x, y, own, start, ridge), test)

    return _sums(replicate, replicates, chunk)


@functools.partial(jax.jit, static_argnames=["rows", "degree", "replicates", "chunk"])
def polynomial_sweep(rows, test, degree, replicates, chunk):
    def replicate(key):
        x_key, noise_key = jax.random.split(key)
        x = jax.random.uniform(x_key, (rows,), minval=-1)
        return dense.polynomial_terms(jnp, x, jax.random.normal(noise_key, (rows,)), test, degree)

    return _sums(replicate, replicates, chunk)


def cholesky_solve(values, root):
    return jax.scipy.linalg.cho_solve((root, True), values)


@functools.partial(jax.jit, static_argnames=["rows", "replicates", "chunk"])
def ridge_study(coef, rows, test, penalty, replicates, chunk):
    def replicate(key):
        draws = jax.random.normal(key, (rows, len(coef) + 1))
        x, noise = draws[:, 1:], draws[:, 0]
        return dense.ridge_terms(jnp, x, x @ coef + noise, test, penalty, cholesky_solve)

    return _sums(replicate, replicates, chunk)


@functools.partial(jax.jit, static_argnums=0)
def draws(name, key, mean, dispersion):
    if name == "Poisson":
        return jax.random.poisson(key, mean)
    if name == "Gamma":
        return mean * dispersion * jax.random.gamma(key, 1 / dispersion, mean.shape)
    count_key, size_key = jax.random.split(key)  # Tweedie, of power 1.5
    claims = jax.random.poisson(count_key, 2 * jnp.sqrt(mean) / dispersion)
    sizes = jax.random.gamma(size_key, jnp.maximum(claims, 1))
    return jnp.where(claims > 0, dispersion / 2 * jnp.sqrt(mean) * sizes, 0)


def _sums(replicate, replicates, chunk):
    def add(sums, keys):
        return jax.tree.map(lambda a, b: a + b.sum(axis=0), sums, jax.vmap(replicate)(keys)), None

    keys = jax.random.split(jax.random.key(0), (replicates // chunk, chunk))
    return jax.lax.scan(
        add, jax.tree.map(jnp.zeros_like, jax.eval_shape(replicate, keys[0, 0])), keys
    )[0]
