"""A user's program, with JAX's random hash written out as in `bits.py`.

On a CPU that hash is a loop of ten kernels, which makes a study's first call a quarter longer.
The bits are the same.
"""

import functools
import math
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from bvjax._kernels.backend import is_cpu
from bvjax._kernels.bits import Stream


def with_unrolled_hashes(jaxpr: Jaxpr) -> Jaxpr:
    if not is_cpu() or not jax.threefry_partitionable.value:
        return jaxpr
    return jaxpr.replace(eqns=list(map(_unrolled, jaxpr.eqns)))


def _unrolled(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name == "jit":
        inner = with_unrolled_hashes(equation.params["jaxpr"])
        return equation.replace(params=equation.params | {"jaxpr": inner})
    if equation.primitive.name != "random_bits":
        return equation
    key, bits = cast(
        "list[jax.core.ShapedArray]", [equation.invars[0].aval, equation.outvars[0].aval]
    )
    if str(key.dtype) != "key<fry>" or key.shape or bits.dtype.itemsize < 4:
        return equation
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(_bits, bits.shape, bits.dtype)))(key).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _bits(shape: tuple[int, ...], dtype: np.dtype, key: Array) -> Array:
    high, low = Stream(jax.random.key_data(key), 0).bits(math.prod(shape))
    return (high ^ low if dtype == np.uint32 else high.astype(dtype) << 32 | low).reshape(shape)
