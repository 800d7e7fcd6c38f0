import pytest

from fdhw import testing


@pytest.fixture
def tpu(request):
    """One block for all of a test's examples, so that any misuse or leak fails it at the end."""
    abi = getattr(request, "param", "0.5.1")
    with testing.stub_sophgo(devices=2, abi=abi, memory=2**24, log=False) as stub:
        yield stub
