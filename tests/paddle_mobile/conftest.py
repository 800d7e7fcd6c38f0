import contextlib

import pytest

from fdhw import testing


@pytest.fixture(params=["stub", pytest.param("real", marks=pytest.mark.paddle_mobile)])
def computing(request):
    """A library that gives real numbers: the stub's evaluator, or the vendor's."""
    is_stub = request.param == "stub"
    with (
        testing.stub_paddle_mobile(evaluate=True, log=False)
        if is_stub
        else contextlib.nullcontext()
    ):
        yield
