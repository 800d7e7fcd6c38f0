"""Strided kernels race exactly where they share a byte."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from fdhw import testing
from tests.cuda.raw import Raw

SPANS = st.tuples(
    st.integers(0, 24),
    st.integers(1, 4),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 40)), max_size=3),
)


def touched(offset, run, axes):
    steps = [[i * stride for i in range(count)] for count, stride in axes]
    return {offset + sum(each) for each in itertools.product(range(run), *steps)}


@settings(max_examples=400)
@given(SPANS, SPANS)
def test_a_race_is_a_shared_byte(first, second):
    try:
        with testing.stub_cuda(log=False) as gpu, Raw(gpu.library) as raw:
            base = raw.number(raw.device(1024))
            for offset, run, axes in (first, second):
                gpu.launch(raw.number(raw.stream()), list, writes=[(base + offset, run, axes)])
    except testing.StubViolation as error:
        assert "race" in str(error) and touched(*first) & touched(*second)
    else:
        assert not touched(*first) & touched(*second)
