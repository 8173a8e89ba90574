"""A source from any pure function."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from bvjax._base.arrays import NON_NEGATIVE, Numbers, as_column, as_outcomes, require
from bvjax._base.pytree import brief, evolve, static
from bvjax._core.data import Data, as_data
from bvjax._core.functions import as_pytree
from bvjax._core.layout import Layout
from bvjax._core.settings import Partitioned, WithOwnSettings, as_settings, joined
from bvjax._families.families import Gaussian
from bvjax._families.family import Family, as_family
from bvjax._kernels.bits import fold_in
from bvjax._sources.snapshot import Snapshot
from bvjax._sources.source import Sampler, Source


class Generator(WithOwnSettings, Source):
    """Training sets from any process, such as a time series or one with correlated errors.

    Args:
        draw: `draw(key, **settings)` is pure JAX, and gives a `Data`.
        test: the scored `Data`, whose outcomes give `total` and `bias2_plus_noise`.
        truth: the true means there, which give `bias2` and `explainable`.
        noise: the expected deviance from `truth`, as one value or one for each point. With it,
            `total` is computed and not sampled.
        family: the default loss, and that of `noise`.
        settings: can be swept and differentiated. `test`, `truth` and `noise` may each be a
            function of them; a fixed value says that no setting moves it.
    """

    named: ClassVar[tuple[str, ...]] = ("draw", "test", "truth", "noise", "family")

    draw: Callable[..., Data]
    test: Data | Callable[..., Data]
    truth: Numbers
    noise: Numbers
    family: Family = static()
    _settings: dict[str, Partitioned]

    def __init__(
        self,
        draw: Callable[..., Data],
        test: Data | Callable[..., Data],
        *,
        truth: Numbers = None,
        noise: Numbers = None,
        family: Family = Gaussian(),
        **settings: Any,
    ) -> None:
        if noise is not None and truth is None:
            raise ValueError("`noise` is the scatter around `truth`. Pass that too.")

        def held(value: Any, name: str) -> Any:
            if value is None or callable(value):
                return value and as_pytree(value, name)
            return as_data(value, name) if name == "test" else as_outcomes(value, name)

        self._set(
            draw=as_pytree(draw, "draw"),
            test=held(test, "test") or as_data(test, "test"),
            truth=held(truth, "truth"),
            noise=held(noise, "noise"),
            family=as_family(family, "family", takes_classes=True),
            _settings=as_settings(settings),
        )

    @property
    def loss(self) -> Family:
        return self.family

    def sampler(self, key: Array) -> Sampler:
        def draw(arguments: tuple[Array, dict[str, Partitioned]]) -> Data:
            return as_data(self.draw(arguments[0], **joined(arguments[1])), "draw(key)")

        test, truth, noise = (
            own(**self.settings) if callable(own) else own
            for own in (self.test, self.truth, self.noise)
        )
        drawn = Snapshot.of(draw, (key, self._settings))
        Layout.of_data(example := drawn.example).accept_data(test, "test")
        if example.y.shape[1:] != test.y.shape[1:]:
            raise ValueError(
                f"`draw` gave outcomes of shape {example.y.shape}, but those of `test` have shape "
                f"{test.y.shape}. Give both as labels or numbers, or both as rows."
            )
        test = scored = test.scrubbed()
        if truth is not None:
            scored = evolve(test, y=as_outcomes(truth, "truth", len(test)))
        if noise is not None:
            require(noise := as_column(noise, "noise", len(test)), "noise", NON_NEGATIVE)
        outcomes = None if truth is None else test
        return _Draws(scored, None, drawn, self._settings, outcomes, noise, self.family)

    def __repr__(self) -> str:
        return f"Generator({brief(self.draw)}{self._shown_settings()})"


class _Draws(Sampler):
    drawn: Snapshot
    settings: dict[str, Partitioned]
    outcomes: Data | None  # beside a `test` that holds the truth
    known_noise: Array | None
    family: Family = static()

    @property
    def knows_truth(self) -> bool:
        return self.outcomes is not None

    def draw(self, key: Array, index: Array) -> Data:
        data = self.drawn((fold_in(key, index), self.settings))
        return jax.tree.map(jnp.asarray, data).for_scoring_on(self.test)

    def noise(self, loss: Family) -> Array | None:
        return self.known_noise if loss == self.family else None

    def observed(self, loss: Family) -> Data | None:
        return self.outcomes if self.noise(loss) is None else None

    def check(self, loss: Family) -> None:
        super().check(loss)
        if (observed := self.observed(loss)) is not None:
            loss.require_outcomes(observed.y, "test.y", observed.weight)
