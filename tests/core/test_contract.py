import pytest

from fdhw.testing.contract import BackendContract, Subject
from tests.core.fakes import Arithmetic, FakeArithmetic, arithmetic_sample

SAMPLES = [arithmetic_sample(2), arithmetic_sample(2, seed=1), arithmetic_sample(5)]
SCRIPT = """
from tests.core.fakes import *
model = {}()
pending = model.enqueue(arithmetic_sample(1)[0])
"""


class TestInNumpy(BackendContract):
    @pytest.fixture(params=[Arithmetic, FakeArithmetic])
    def subject(self, request):
        return Subject(request.param, SAMPLES, script=SCRIPT.format(request.param.__name__))
