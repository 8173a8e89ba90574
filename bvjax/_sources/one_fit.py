"""Criteria that come from one fit to all the rows."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array

from bvjax._base.pytree import static
from bvjax._core.data import Data, as_data
from bvjax._sources.source import Resampling, Sampler, Source


class LeaveOneOut(Source):
    """`KFold` with a fold for each row of `data`, at the cost of one fit.

    It is exact for least squares, and takes one Newton step for other GLMs.
    """

    data: Data

    def __init__(self, data: Data) -> None:
        if as_data(data, "data").groups is not None:
            raise ValueError(
                "Leaving out one row would keep the rest of its group. Use bv.KFold, or in "
                "bv.Tuned a number of folds."
            )
        self._set(data=data)

    def sampler(self, key: Array) -> Sampler:
        return _Rows(data := self.data.scrubbed(), data, "loo")

    def check_tunable(self, names: Sequence[str]) -> None:
        refuse_lasso(names)


class REML(Source):
    """For `risk` and `tune`: the negative log marginal likelihood of `data`, over its weight."""

    data: Data

    def __init__(self, data: Data) -> None:
        self._set(data=as_data(data, "data"))

    def sampler(self, key: Array) -> Sampler:
        return _Rows(data := self.data.scrubbed(), data, "reml")

    def check_tunable(self, names: Sequence[str]) -> None:
        refuse_lasso(names)


def refuse_lasso(tuned: Sequence[str]) -> None:
    if "l1" in tuned:
        raise ValueError("One fit cannot tune `l1`. Use folds: bv.KFold, or Tuned(..., by=5).")


class _Rows(Resampling):
    """Replicate i leaves out row i."""

    _criterion: Literal["loo", "reml"] = static()

    @property
    def criterion(self) -> Literal["loo", "reml"]:
        return self._criterion

    @property
    def partitions(self) -> tuple[int, int]:
        return 1, len(self.pooled)

    def draw(self, key: Array, index: Array) -> Data:
        return self.pooled.counted(jnp.arange(len(self.pooled)) != index)
