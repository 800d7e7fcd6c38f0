import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fdhw
from fdhw import ShapeFit, ShapeRange


def test_the_first_shape_sets_the_bounds():
    shapes = ShapeRange((-1, 3, 0, None))
    assert shapes.min == shapes.opt == shapes.max == (-1, 3, -1, -1)
    assert not shapes.bounded
    assert shapes.update([2, 3, np.int64(5), 7]) is ShapeFit.GROWN
    assert shapes.min == shapes.opt == shapes.max == (2, 3, 5, 7)
    assert shapes.update((2, 3, 5, 7)) is ShapeFit.FITS


def test_a_static_shape_fits_from_the_start():
    assert ShapeRange((2, 3)).update((2, 3)) is ShapeFit.FITS
    assert ShapeRange(()).update(()) is ShapeFit.FITS


def test_a_given_opt_stays_and_an_unset_one_follows_max():
    fixed = ShapeRange((-1,), min=(2,), opt=(3,), max=(4,))
    unset = ShapeRange((-1,), min=(2,), max=(4,))
    for shapes in fixed, unset:
        assert shapes.update((9,)) is shapes.update((0,)) is ShapeFit.GROWN
        assert (shapes.min, shapes.max) == ((0,), (9,))
    assert (fixed.opt, unset.opt) == ((3,), (9,))


@pytest.mark.parametrize("shape", [(9,), (9, 3, 1), (9, 4), (-2, 3)])
def test_an_illegal_shape_changes_nothing(shape):
    shapes = ShapeRange((-1, 3), min=(1, 3), max=(2, 3))
    before = pickle.loads(pickle.dumps(shapes))
    assert shapes.update(shape) is ShapeFit.ILLEGAL
    assert shapes == before != ShapeRange((-1, 3))


@pytest.mark.parametrize(
    "bounds",
    [
        {"min": (1, 3)},
        {"min": (3, 3), "max": (2, 3)},
        {"min": (1, 3), "opt": (5, 3), "max": (2, 3)},
        {"min": (1, 2), "max": (2, 3)},
        {"min": (1,), "max": (2,)},
    ],
)
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(fdhw.InputError):
        ShapeRange((-1, 3), **bounds)


@pytest.mark.parametrize("shape", [None, "13", (1.5, 3), 7])
def test_what_is_no_shape_is_refused(shape):
    with pytest.raises(fdhw.InputError):
        ShapeRange((-1, 3)).update(shape)


@given(st.lists(st.tuples(st.integers(0, 9), st.just(3), st.integers(0, 2**40)), min_size=1))
def test_the_range_is_the_least_that_covers_every_shape(seen):
    shapes = ShapeRange((-1, 3, -1))
    for shape in seen:
        expected = ShapeFit.FITS if shape in shapes else ShapeFit.GROWN
        assert shapes.update(shape) is expected
    assert shapes.min == tuple(np.min(seen, axis=0))
    assert shapes.max == tuple(np.max(seen, axis=0))
