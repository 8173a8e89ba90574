"""From the spread of predictions to the terms of the decomposition and their standard errors.

Everything here allows leading axes, such as a sweep's settings.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from bvjax._base.arrays import SAFE, as_count, to_host
from bvjax._base.namespace import xp
from bvjax._base.pytree import Pytree, evolve, static
from bvjax._base.status import Status
from bvjax._core.estimates import Estimate, Estimates
from bvjax._core.groups import by_unit
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._families.scales import Scale
from bvjax._kernels.sums import matvec, norm

_MOST_REPEATS = 10_000


class Term(Pytree):
    """A term at each point, with each group of replicates' share of the error in its mean."""

    pointwise: Float[Array, " points"]
    errors: Float[Array, " groups"]

    def __add__(self, other: Term) -> Term:
        return Term(self.pointwise + other.pointwise, self.errors + other.errors)

    def __sub__(self, other: Term) -> Term:
        return Term(self.pointwise - other.pointwise, self.errors - other.errors)

    def __mul__(self, factor: Array | float) -> Term:
        return Term(self.pointwise * factor, self.errors * factor)


class Repeats(NamedTuple):
    """What each replicate stands for: sets of outcomes on its design, and fits to each."""

    seeds: int = 1
    draws: int = 1

    def checked(self) -> Repeats:
        return Repeats(
            *(as_count(own, name, 1, _MOST_REPEATS) for name, own in self._asdict().items())
        )

    @property
    def names(self) -> list[str]:
        return [name for name, own in self._asdict().items() if own > 1]


class Scoring(Pytree):
    """The points that predictions are scored on, and what is known at each.

    Where a prediction is a vector, so are `truth` and `y`, and `Estimates` are by the output.
    """

    loss: Family = static()
    weight: Float[Array, " points"]
    truth: Float[Array, " points"] | None = None
    noise: Float[Array, " points"] | None = None
    y: Float[Array, " points"] | None = None
    groups: Int[Array, " points"] | None = None
    is_sample: bool = static(default=False)
    ddof: int = static(default=1)
    seeds: int = static(default=1)
    draws: int = static(default=1)

    @property
    def share(self) -> Array:
        return self.weight / self.weight.sum(axis=-1, keepdims=True)

    @property
    def output_share(self) -> Array:
        return xp.repeat(self.share, self.loss.width, axis=-1) if self.loss.width else self.share

    def summed(self, outputs: Array) -> Array:
        """Over each point's outputs."""
        return self.loss.by_point(outputs).sum(axis=-1) if isinstance(self.loss, Scale) else outputs

    def repeated(self, learners: int) -> Scoring:
        return jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (learners, *leaf.shape)), self)

    def safe(self, values: Array) -> Array:
        """`values`, made harmless where need be at the points that have no weight."""
        if self.loss.width:  # vectors are made finite before
            return values
        is_harmful = (self.weight == 0) & ~self.loss.outcomes.holds_without_overflow(values)
        return xp.where(is_harmful, SAFE, values)

    def mean(self, term: Term) -> Array:
        return (self.share * term.pointwise).sum(axis=-1)

    def standard_error(self, term: Term, least: Array | float = 0.0) -> Array:
        """The error from the replicates, at `least` that, and from any sampling of the points."""
        error = xp.maximum(norm(term.errors), least)
        if not self.is_sample:
            return error
        deviations = self.share * (term.pointwise - self.mean(term)[..., None])
        units = (by_unit(self.groups, self.weight) > 0).sum(axis=-1)
        return xp.hypot(
            error, norm(by_unit(self.groups, deviations)) * xp.sqrt(units / (units - 1))
        )


class Sample(Pytree):
    """What the fit to the real data says of how another sample would differ."""

    relative_error: Array  # of the variance
    train_error: Array
    train_error_se: Array
    has_too_many_parameters: Array


class Statistics(Pytree):
    """All that a run found about one learner: enough to score any segment of the points.

    `reference` holds the deviances of the fit to the real data that the replicates resampled.
    """

    scoring: Scoring
    estimates: Estimates
    reference: Estimate | None = None
    sample: Sample | None = None

    @property
    def survivors(self) -> Array:
        return self.estimates.status_counts[..., Status.OK]

    def terms(self) -> dict[str, Term]:
        """The terms that can be known, by name."""
        scoring, estimates = self.scoring, self.estimates
        plug_in = self._term(estimates.variance, by_output=True)
        # Over R replicates the centroid is itself off by variance / R, which would count as bias².
        freedom = xp.maximum(self.survivors - scoring.ddof, 0)[..., None]
        correction = plug_in * (scoring.ddof / freedom if scoring.ddof else 0)
        terms = {"variance": plug_in + correction}
        within = {name: self._term(own, by_output=True) for name, own in estimates.within.items()}
        whole = terms["variance"] = sum(within.values(), terms["variance"])
        # Likewise, the centroid over S seeds holds 1 / S of their variance.
        if "seeds" in within:
            by_seed = within["seeds"] * (scoring.seeds / (scoring.seeds - 1))
            terms |= {"variance_seed": by_seed, "variance_data": whole - by_seed}
        if "draws" in within:
            by_outcome = within["draws"] * (scoring.draws / (scoring.draws - 1))
            by_outcome = by_outcome + within["seeds"] if "seeds" in within else by_outcome
            terms |= {"variance_outcome": by_outcome, "variance_design": whole - by_outcome}

        if scoring.truth is not None:
            bias2 = self._distance_to_centroid(scoring.truth) - correction
            terms |= {"bias2": bias2, "explainable": bias2 + terms["variance"]}
            if scoring.noise is not None:
                noise = Term(scoring.safe(scoring.noise), xp.zeros_like(bias2.errors))
                terms |= {"noise": noise, "bias2_plus_noise": bias2 + noise}
        elif self.reference is not None:
            # Scoring the resampled fits instead would count the variance twice.
            total = self._term(self.reference)
            # Its errors have fewer groups than the replicates'; pad in front to match.
            unused = xp.zeros_like(plug_in.errors[..., total.errors.shape[-1] :])
            total = Term(total.pointwise, xp.concatenate([unused, total.errors], axis=-1))
            return terms | {"total": total, "bias2_plus_noise": total - terms["variance"]}
        if scoring.y is not None and "bias2_plus_noise" not in terms:
            terms["bias2_plus_noise"] = self._distance_to_centroid(scoring.y) - correction
        if "bias2_plus_noise" in terms:
            terms["total"] = terms["bias2_plus_noise"] + terms["variance"]
        return terms

    def spread(self, variance: Array) -> Array | None:
        """The standard deviation of the predictions, as a share of the centroid."""
        estimates, loss, powers = self.estimates, self.scoring.loss, self.estimates.powers
        if estimates.centroid is None or not (powers or loss == Gaussian()):
            return None
        centroid, square = estimates.centroid.value, variance
        if powers:
            count = self.survivors[..., None]
            square = (powers["second"] - powers["first"] ** 2) * count / (count - self.scoring.ddof)
            for own in estimates.within.values():  # to first order
                square += own.value * loss.variance_function(centroid)
        is_usual = (square > 0) & (centroid != 0)
        ratio = xp.sqrt(xp.where(is_usual, square, 1)) / abs(xp.where(is_usual, centroid, 1))
        return xp.where(is_usual, ratio, xp.where(square > 0, np.inf, 0)).astype(centroid.dtype)

    def within(self, weight: Array) -> Statistics:
        """The same statistics under other weights. The training error has no segments."""
        estimates = evolve(self.estimates, train_error=None)
        if (sample := self.sample) is not None:
            # A segment's fit may rest on its own share of the training rows alone.
            share = weight.sum(axis=-1) / self.scoring.weight.sum(axis=-1)
            sample = evolve(sample, relative_error=sample.relative_error / share**0.5)
        return evolve(
            self, scoring=evolve(self.scoring, weight=weight), estimates=estimates, sample=sample
        )

    def at_first(self, points: int) -> Statistics:
        """Concrete statistics without the later points, which must have no weight."""

        def cut[T](part: T) -> T:
            return jax.tree.map(lambda leaf: leaf[..., :points], to_host(part))

        def with_cut(tree: PyTree, *names: str) -> Any:
            return evolve(tree, **{name: cut(getattr(tree, name)) for name in names})

        estimates = with_cut(self.estimates, "centroid", "variance", "within", "drift", "powers")
        own = vars(self).keys() & {"scoring", "reference", "held_out"}
        return with_cut(evolve(self, estimates=estimates), *own)

    def replicates_total(self) -> Term:
        """The replicates' own mean deviance from the outcomes."""
        scatter = self._term(self.estimates.variance, by_output=True)
        return scatter + self._distance_to_centroid(self.scoring.y)

    def _term(self, estimate: Estimate | None, *, by_output: bool = False) -> Term:
        assert estimate is not None
        if by_output:
            estimate = Estimate(*map(self.scoring.summed, (estimate.value, estimate.errors)))
        return Term(estimate.value, matvec(estimate.errors, self.scoring.share))

    def _distance_to_centroid(self, target: Array | None) -> Term:
        assert target is not None and self.estimates.centroid is not None
        target, centroid = self.scoring.safe(target), self.estimates.centroid
        loss, outputs = self.scoring.loss, target.reshape(centroid.value.shape)
        slope = 2 * (loss.as_mean(centroid.value) - outputs)  # in the natural parameter
        errors = matvec(centroid.errors, self.scoring.output_share * slope)
        if isinstance(loss, Scale):
            return Term(loss.deviance_from(target, loss.by_point(centroid.value)), errors)
        return Term(loss.unit_deviance(target, centroid.value), errors)


class Validation(Statistics):
    """Statistics from folds: each row's held-out deviance, and nothing of where it comes from."""

    held_out: Estimate | None = None

    def terms(self) -> dict[str, Term]:
        return {"total": self._term(self.held_out)}
