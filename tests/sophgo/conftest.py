import pytest

import fdhw
from fdhw import testing


@pytest.fixture(scope="module")
def simulated():
    """An open simulator. Closing the last device takes a second, so a module shares one."""
    with fdhw.sophgo.Device(simulator="bm1684x") as device:
        yield device


@pytest.fixture
def tpu():
    with testing.stub_sophgo(devices=2) as stub:
        yield stub
