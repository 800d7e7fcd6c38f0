"""Random programs of torch's and fdhw's operations on several streams, against numpy.

A program waits only where torch's own rules ask: when it takes a tensor to another stream. On the
stub, a wait that fdhw leaves out is reported as a race even if the numbers are right.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fdhw import cuda
from fdhw.cuda import memory, uploads
from fdhw.testing import process
from tests.cuda.doublers import only

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.gpu

SHAPE, SLOTS = (2, 3), 3


@dataclass
class Slot:
    """One run of memory: what it should hold, and how each library sees it, if it does."""

    expected: np.ndarray
    array: object = None
    tensor: object = None
    stream: object = None  # where the tensor was last used


class Program:
    """Each method with no underscore is a step. It takes two slots' places and a free choice."""

    def __init__(self, models, streams):
        self._models, self._streams, self._device = models, streams, models[0].device
        self._own_streams = [self._device.stream, cuda.Stream(self._device)]
        self._turn, self._claims = 0, []
        self._slots = [None] * SLOTS
        for place in range(SLOTS):
            (self.new_tensor, self.new_array)[place % 2](place, 0, 0)

    def _fresh(self):
        self._turn += 1
        return np.arange(6, dtype=np.float32).reshape(SHAPE) + 10 * self._turn

    def _here(self, place):
        """Bring a slot to the current stream, as any torch program must."""
        slot, stream = self._slots[place], torch.cuda.current_stream()
        if slot.tensor is not None and slot.stream != stream:
            stream.wait_stream(slot.stream)
            slot.tensor.record_stream(stream)
            slot.stream = stream
        return slot

    def _tensor(self, place):
        if self._here(place).tensor is None:
            self.share(place, 0, 0)
        return self._slots[place].tensor

    def _argument(self, place, choice):
        slot = self._here(place)
        forms = [form for form in (slot.array, slot.tensor) if form is not None]
        return forms[choice % len(forms)]

    def _array(self, place):
        if (slot := self._here(place)).array is None:
            slot.array = cuda.asarray(slot.tensor, device=self._device)
        return slot.array

    def _on_own_stream(self, choice):
        return self._own_streams[choice % 2].current()

    def switch_stream(self, a, b, choice):
        torch.cuda.set_stream(self._streams[a])

    def wait(self, a, b, choice):
        [*self._models, *self._streams, *self._own_streams, self._device][choice].synchronize()

    def new_tensor(self, a, b, choice):
        values = self._fresh()
        tensor = torch.from_numpy(values).cuda() + 0
        self._slots[a] = Slot(values, None, tensor, torch.cuda.current_stream())

    def new_array(self, a, b, choice):
        with self._on_own_stream(choice):
            self._slots[a] = Slot(values := self._fresh(), self._device.upload(values))

    def share(self, a, b, choice):
        slot = self._here(a)
        if slot.array is not None and slot.tensor is None:
            by_interface = choice % 4 == 3
            slot.tensor = (
                torch.as_tensor(slot.array, device="cuda")
                if by_interface
                else torch.from_dlpack(slot.array)
            )
            slot.stream = torch.cuda.current_stream()

    def forget_array(self, a, b, choice):
        self._tensor(a)
        self._slots[a].array = None

    def torch_writes(self, a, b, choice):
        self._tensor(a).add_(self._tensor(b))
        self._slots[a].expected = self._slots[a].expected + self._slots[b].expected

    def torch_reads(self, a, b, choice):
        self._claims.append((self._tensor(a) + 0, self._slots[a].expected))

    def fill(self, a, b, choice):
        array = self._array(a)
        with self._on_own_stream(choice):
            array.fill(choice)
        self._slots[a].expected = np.full(SHAPE, choice, np.float32)

    def copy(self, a, b, choice):
        self._own_streams[choice // 4].copy(
            self._argument(a, choice), self._argument(b, choice // 2)
        )
        self._slots[a].expected = self._slots[b].expected

    def download(self, a, b, choice):
        array = self._array(a)
        with self._on_own_stream(choice):
            self._claims.append((array.numpy(), self._slots[a].expected))

    def infer(self, a, b, choice):
        result = only(self._models[choice // 4].infer(self._argument(b, choice)))
        self._claims.append((result, 2 * self._slots[b].expected))

    def enqueue(self, a, b, choice):
        result = only(self._models[choice // 4].enqueue(self._argument(b, choice)))
        self._slots[a] = Slot(2 * self._slots[b].expected, result)

    def enqueue_from_host(self, a, b, choice):
        values = self._fresh()
        self._models[choice // 4].enqueue(values, out=[self._argument(a, choice)])
        self._slots[a].expected = 2 * values
        values[...] = -1

    def run_into(self, a, b, choice):
        model = self._models[choice // 4]
        run = model.infer if choice == 7 else model.enqueue
        run(self._argument(b, choice), out=[self._argument(a, choice // 2)])
        self._slots[a].expected = 2 * self._slots[b].expected

    def _check(self):
        for place in range(SLOTS):
            (self.torch_reads if self._slots[place].array is None else self.download)(place, 0, 0)
        torch.cuda.synchronize()
        for found, expected in self._claims:
            assert found.tolist() == expected.tolist()


PLACES = st.sampled_from(range(SLOTS))
NAMES = [name for name in vars(Program) if not name.startswith("_")]
STEPS = st.tuples(
    st.sampled_from([*NAMES, "switch_stream"]), PLACES, PLACES, st.sampled_from(range(8))
)


@pytest.fixture(scope="module")
def models(load):
    with load(SHAPE) as model, model.clone() as twin, pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "MOST_EXPORTED_BLOCKS", 3)  # so that short programs reuse them
        patch.setattr(uploads, "OVERLAPPED_FROM", 1)
        yield model, twin


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(STEPS, min_size=20, max_size=60))
def test_any_mix_of_torch_and_fdhw_is_right(models, steps):
    streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    try:
        program = Program(models, streams)
        for name, *arguments in steps:
            getattr(program, name)(*arguments)
        program._check()
    finally:
        torch.cuda.set_stream(streams[0])
        torch.cuda.synchronize()
        races = process.take_violations() if process.kind() else []
    assert not races
