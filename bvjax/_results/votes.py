"""The terms of 0-1 loss, from each class's share of the replicates' votes (James, 2003)."""

from typing import cast

from jax import Array

from bvjax._base.namespace import xp
from bvjax._families.scales import Votes
from bvjax._results.terms import Statistics, Term


class VoteStatistics(Statistics):
    """Bias belongs to the class that is predicted most often, and variance is the rest."""

    def terms(self) -> dict[str, Term]:
        scoring, centroid = self.scoring, self.estimates.centroid
        assert centroid is not None
        votes = self._votes.by_point(centroid.value)
        # The winner is a step function of the votes. So take a finite difference, with each
        # group's error scaled to about one standard error.
        size = max(centroid.errors.shape[-2], 1) ** 0.5
        shifted = votes[..., None, :, :] + size * self._votes.by_point(centroid.errors)

        def term(usual: Array, tried: Array) -> Term:
            means = (scoring.share[..., None, :] * tried).sum(axis=-1)
            return Term(usual, (means - means.mean(axis=-1, keepdims=True)) / size)

        def misses(target: Array, usual: Array, tried: Array) -> Term:
            pairs = (target, usual), (target[..., None, :, :], tried)
            return term(*(1 - (own * chosen).sum(axis=-1) for own, chosen in pairs))

        winners = [self._winner(own) for own in (votes, shifted)]
        agreement = (
            (own * won).sum(axis=-1) for own, won in zip((votes, shifted), winners, strict=True)
        )
        terms = {"disagreement": term(*(1 - own for own in agreement))}
        if (target := scoring.truth if scoring.y is None else scoring.y) is not None:
            total, rest = misses(target, votes, shifted), misses(target, *winners)
            terms |= {"total": total, "bias2_plus_noise": rest, "variance": total - rest}
        if (truth := scoring.truth) is not None:
            noise = Term(1 - truth.max(axis=-1), 0 * terms["total"].errors)
            bias2, explainable = (
                misses(truth, *own) - noise for own in (winners, (votes, shifted))
            )
            terms |= {"bias2": bias2, "explainable": explainable, "variance": explainable - bias2}
            terms |= {"noise": noise} if scoring.y is None else {}
        return terms

    @property
    def _votes(self) -> Votes:
        return cast("Votes", self.scoring.loss)

    def _winner(self, votes: Array) -> Array:
        # Rounding must not break a tie.
        slack = 0.25 / xp.maximum(self.survivors, 1).astype(votes.dtype)
        slack = slack.reshape(*slack.shape, *[1] * (votes.ndim - slack.ndim))
        is_near = votes >= votes.max(axis=-1, keepdims=True) - slack
        return self._votes.from_means(is_near.astype(votes.dtype))
