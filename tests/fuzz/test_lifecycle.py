"""Open, use, close and drop everything in any order, beside a model of what should be open."""

import gc
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import fdhw
from fdhw import ClosedError, testing
from tests.fuzz.models import mix, mixer, mixer_inputs, same

MODELS = [mixer(), mixer(dynamic=True)]
CHOICE = st.integers(0, 63)
INDEX = st.integers(0, 1)


@dataclass(eq=False)
class Fate:
    """Something is closed exactly if it, or what it came from, has been closed."""

    origin: "Fate | None" = None
    ended: bool = False

    @property
    def closed(self):
        return self.ended or (self.origin is not None and self.origin.closed)


@dataclass(eq=False)
class Item:
    kind: str
    value: object
    fate: Fate
    index: int  # of its device
    content: np.ndarray | None = None
    views: Fate | None = None  # what its views come from


def needs(*kinds):
    return precondition(lambda self: all(self.of(kind) for kind in kinds))


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.items, self.kept, self.tpu, self.step = [], [], None, 0

    @initialize(abi=st.sampled_from(["0.5.0", "0.5.1"]), tidy=st.booleans())
    def start(self, abi, tidy):
        self.tidy = tidy
        self.tpu = testing.stub_sophgo(devices=2, abi=abi, log=False).__enter__()
        self.tpu.compute = mix
        self.open_device(0)
        self.load(0, 0, 0)

    def teardown(self):
        if self.tpu is None:
            return
        try:
            while self.items:
                if self.tidy:
                    self.items[0].value.close()
                del self.items[0]
            if self.tpu.handles:
                gc.collect()
            left = self.tpu.allocations + self.tpu.handles
        finally:
            self.tpu.__exit__(None, None, None)
        assert not left
        assert all(same(*pair) for pair in self.kept)

    def of(self, kind):
        return [item for item in self.items if kind in (item.kind, "any")]

    def pick(self, kind, choice):
        """Choose an item; one that is still open, most of the time."""
        items = self.of(kind)
        if choice % 4:
            items = [item for item in items if not item.fate.closed] or items
        return items[choice // 4 % len(items)]

    def attempt(self, action, *items):
        """Return ``action``'s result, or ``None`` once it has rightly refused a closed item."""
        if not any(item.fate.closed for item in items):
            return action()
        with pytest.raises(ClosedError):
            action()
        return None

    def add(self, kind, value, origin, index, content=None, *, is_view=False):
        if value is not None:
            fate = Fate(origin)
            views = origin if is_view else Fate(fate)
            self.items.append(Item(kind, value, fate, index, content, views))

    def inputs(self, batch):
        self.step += 1
        return mixer_inputs(batch, self.step)

    @rule(index=INDEX)
    def open_device(self, index):
        self.add("device", fdhw.sophgo.Device(index), None, index)

    @rule(model=INDEX, index=INDEX, choice=CHOICE)
    def load(self, model, index, choice):
        if choice % 2 and self.of("device"):
            on = self.pick("device", choice)
            loaded = self.attempt(
                lambda: fdhw.load(MODELS[model], device=on.value, any_batch=True), on
            )
            self.add("model", loaded, on.fate, on.index)
        else:
            self.add("model", fdhw.load(MODELS[model], device=index, any_batch=True), None, index)

    @needs("model")
    @rule(choice=CHOICE, index=INDEX)
    def clone(self, choice, index):
        model = self.pick("model", choice)
        twin = self.attempt(lambda: model.value.clone(device=index), model)
        self.add("model", twin, model.fate.origin if index == model.index else None, index)

    @needs("model")
    @rule(choice=CHOICE, batch=st.integers(1, 6))
    def infer(self, choice, batch):
        model, inputs = self.pick("model", choice), self.inputs(batch)
        if results := self.attempt(lambda: model.value.infer(inputs), model):
            self.kept.append((results, mix(inputs)))

    @needs("model")
    @rule(choice=CHOICE, batch=st.integers(1, 6), source=CHOICE)
    def enqueue(self, choice, batch, source):
        model = self.pick("model", choice)
        array = self.pick("array", source) if self.of("array") else None
        chained = array is not None and array.index == model.index
        inputs = self.inputs(len(array.content) if chained else batch)
        sent = dict(inputs)
        if chained:
            inputs["x"], sent["x"] = array.content, array.value
        if results := self.attempt(lambda: model.value.enqueue(sent), model, *[array] * chained):
            self.add("array", results["y"], model.fate, model.index, mix(inputs)["y"])

    @needs("device")
    @rule(choice=CHOICE, batch=st.integers(1, 6))
    def upload(self, choice, batch):
        device, x = self.pick("device", choice), self.inputs(batch)["x"]
        array = self.attempt(lambda: device.value.upload(x), device)
        self.add("array", array, device.fate, device.index, x)

    @needs("array")
    @rule(choice=CHOICE)
    def view(self, choice):
        array = self.pick("array", choice)
        view = self.attempt(lambda: array.value[-1:], array)
        self.add("array", view, array.views, array.index, array.content[-1:], is_view=True)

    @needs("array")
    @rule(choice=CHOICE)
    def read(self, choice):
        array = self.pick("array", choice)
        if (content := self.attempt(array.value.numpy, array)) is not None:
            self.kept.append(({"a": content}, {"a": array.content}))

    @needs("device")
    @rule(choice=CHOICE)
    def make_buffer(self, choice):
        device = self.pick("device", choice)
        buffer = self.attempt(lambda: device.value.buffer("float32"), device)
        self.add("buffer", buffer, device.fate, device.index)

    @needs("buffer")
    @rule(choice=CHOICE, batch=st.integers(1, 6))
    def resize(self, choice, batch):
        buffer, x = self.pick("buffer", choice), self.inputs(batch)["x"]
        grows = x.size > buffer.value.capacity
        self.attempt(lambda: buffer.value.resize(x.shape), buffer)
        if grows and not buffer.fate.closed:
            buffer.views.ended, buffer.views = True, Fate(buffer.fate)
            view = buffer.value.view(x.shape)
            view.copy_from(x)
            self.add("array", view, buffer.views, buffer.index, x, is_view=True)

    @needs("any")
    @rule(choice=CHOICE)
    def close(self, choice):
        item = self.pick("any", choice)
        item.value.close()
        item.fate.ended = True

    @needs("any")
    @rule(choice=CHOICE, in_cycle=st.booleans(), elsewhere=st.booleans())
    def drop(self, choice, in_cycle, elsewhere):
        last = [self.pick("any", choice)]
        self.items.remove(last[0])
        if in_cycle:
            last[0] = [last[0]]
            last[0].append(last[0])

        def let_go():
            last.clear()
            gc.collect(0)  # a cycle that was made just now is young

        if elsewhere:
            thread = threading.Thread(target=let_go)
            thread.start()
            thread.join()
        else:
            let_go()

    @invariant()
    def only_what_was_closed_is_closed(self):
        assert [item.value.closed for item in self.items] == [i.fate.closed for i in self.items]
        assert not self.tpu.violations
        assert not self.kept or same(*self.kept[-1])


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(
    max_examples=settings.default.max_examples // 2, stateful_step_count=40
)
