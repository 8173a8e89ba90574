import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import close

import bvjax as bv

X, Y = np.arange(10.0), np.arange(10.0) ** 2


@pytest.mark.parametrize("column", [list, np.array, pd.Series, pl.Series, jnp.array])
def test_any_column_will_do(column):
    data = bv.Data(column([1, 2]), column([3, 4]), weight=column([5, 6]), groups=column([7, 7]))
    close([data.x, data.y, data.weight], [[1, 2], [3, 4], [5, 6]])
    assert data.y.dtype == np.float64


def test_large_integers_become_floats_before_narrowing(float32):
    close(bv.Data([0, 1], [1, 2], weight=np.array([6_100_000_000, 1])).weight[0], 6.1e9, 1e-7)


def test_timestamps_are_refused_in_float32(float32):
    with pytest.raises(ValueError, match=r"Column 1 of `x` varies too little"):
        bv.Data(np.column_stack([X, 1.7e9 + X]), Y)
    with pytest.raises(ValueError, match="`y` varies too little"):
        bv.Data(X, 1e9 + X)
    with pytest.raises(ValueError, match="`predictions` varies too little"):
        bv.decompose_predictions(1e9 + X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[:9]}, r"`x` has 10 rows, but `y` has shape \(9,\)"),
        ({"y": Y[:, None]}, r"shape \(10, 1\)"),
        ({"y": np.where(X == 3, np.nan, Y)}, r"`y` must be finite.* row 3 \(nan\)"),
        ({"x": np.column_stack([X, np.where(X > 4, np.inf, X)])}, r"`x`.* rows 5 .* and 2 more"),
        ({"x": list("abcdefghij")}, "`x` must be an array of numbers"),
        ({"weight": X - 1}, r"`weight` must be .* at least 0.* row 0 \(-1\)"),
        ({"y": np.ma.masked_equal(Y, 9)}, r"`y` must be finite.* row 3"),
        ({"weight": 0 * X}, "0 in every row"),
        ({"weight": X[:3]}, r"`weight` has shape \(3,\)"),
        ({"offset": X * np.nan}, "`offset` must be finite"),
        ({"groups": ["a"] * 9 + [None]}, "`groups` is missing in row 9"),
        ({"x": [], "y": []}, "no rows"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bv.Data(**{"x": X, "y": Y} | arguments)


def test_split_parts_the_rows_at_random(key):
    data = bv.Data(X, Y, weight=X + 1, offset=-X)
    train, test = data.split(key)
    assert (len(train), len(test)) == (8, 2)
    close(np.sort(np.r_[train.x, test.x]), X)
    close([test.y, test.weight, test.offset], [test.x**2, test.x + 1, -test.x])
    close(jax.jit(lambda key: data.split(key)[1].x)(key), test.x)
    assert len({tuple(data.split(jax.random.key(i))[1].x.tolist()) for i in range(9)}) > 5


def test_split_keeps_groups_together(key):
    train, test = bv.Data(X, Y, groups=list("aabbbcddde")).split(key, test=0.4)
    assert len(train) + len(test) == 10
    assert len(set(test.groups.tolist())) == 2
    assert not set(train.groups.tolist()) & set(test.groups.tolist())


@pytest.mark.parametrize("share", [0, 1, 0.01, 20])
def test_split_refuses_an_empty_side(share, key):
    with pytest.raises(ValueError, match="empty"):
        bv.Data(X, Y).split(key, test=share)


def test_standard_errors_count_every_group_after_a_split(key):
    y = np.random.default_rng(0).normal(size=200)
    train, test = bv.Data(y, y, groups=np.arange(200)).split(key)
    errors = [
        bv.decompose(bv.Polynomial(0), bv.Bootstrap(train, rows), key=key, replicates=2).se.total
        for rows in (test, bv.Data(test.x, test.y))
    ]
    np.testing.assert_allclose(*errors)
