"""Zero-copy both ways, through DLPack and ``__cuda_array_interface__``."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import fdhw
from fdhw import cuda, testing
from fdhw.cuda.memory import MOST_EXPORTED_BLOCKS
from tests.cuda import peers
from tests.cuda.peers import Producer, managed
from tests.cuda.raw import H2D, Raw, live

DATA = np.arange(1, 25, dtype=np.float32).reshape(4, 6)
PROTOCOLS = ["versioned", "legacy", "interface"]


@pytest.fixture(
    params=["stub", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("plain", "torch", "cupy"))]
)
def library(request):
    with testing.stub_cuda() if request.param == "stub" else nullcontext():
        yield getattr(peers, request.param, peers.plain)


@pytest.fixture(params=[False, True], ids=["default stream", "own stream"])
def pair(library, request):
    with cuda.Device() as device, library(device, request.param) as peer:
        yield device, peer


def pending_on_a_stream(device):
    stream = cuda.Stream(device)
    with stream.current():
        return device.upload(DATA), stream


@pytest.mark.parametrize("way", ["take", "take_by_interface"])
def test_a_peer_shares_our_array(pair, way):
    device, peer = pair
    array, _stream = pending_on_a_stream(device)
    theirs = getattr(peer, way)(array[1:])
    assert peer.address(theirs) == array[1:].ptr
    np.testing.assert_array_equal(peer.numpy(theirs), DATA[1:])
    peer.zero(theirs)
    np.testing.assert_array_equal(array.numpy(), DATA * [[1], [0], [0], [0]])


@pytest.mark.parametrize("way", ["take", "take_by_interface"])
def test_an_export_outlives_the_array_and_its_device(pair, way):
    _, peer = pair
    with cuda.Device() as device, device.upload(DATA) as array:
        theirs = getattr(peer, way)(array)
    del array
    np.testing.assert_array_equal(peer.numpy(theirs), DATA)


def test_memory_is_reused_only_after_the_peers_pending_work(pair):
    device, peer = pair
    addresses = []
    for _ in range(MOST_EXPORTED_BLOCKS):
        theirs = peer.take(device.upload(DATA))
        addresses.append(peer.address(theirs))
        peer.zero(theirs)
        del theirs
    array, _stream = pending_on_a_stream(device)
    assert array.ptr in addresses and len(set(addresses)) == len(addresses)
    np.testing.assert_array_equal(array.numpy(), DATA)


def test_a_shared_buffer_is_written_by_both_in_turn(pair):
    device, peer = pair
    array, stream = pending_on_a_stream(device)
    theirs = peer.take(array)
    for value in range(3):
        peer.zero(theirs)
        with stream.current():
            array[0].fill(value)
        assert peer.numpy(theirs).sum(1).tolist() == [6 * value, 0, 0, 0]


def test_we_share_a_peers_array(pair):
    device, peer = pair
    theirs = peer.upload(DATA)
    array = cuda.asarray(theirs)
    assert (array.ptr, array.shape, array.dtype) == (peer.address(theirs), DATA.shape, DATA.dtype)
    np.testing.assert_array_equal(array.numpy(), DATA)
    np.testing.assert_array_equal(device.upload(theirs).numpy(), DATA)
    array.fill(7)
    array.device.synchronize()
    assert set(peer.numpy(theirs).flat) == {7}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_real_peers_stream_and_strided_arrays(name):
    with cuda.Device() as device, getattr(peers, name)(device, True) as peer:
        with cuda.Stream(device, peer.stream) as stream, stream.current():
            theirs = peer.upload(DATA).T[::2]
            np.testing.assert_array_equal(device.upload(theirs).numpy(), DATA.T[::2])
        with pytest.raises(fdhw.InputError, match="not C-contiguous"):
            cuda.asarray(theirs)


@pytest.fixture
def produce(device):
    """Make a producer of a view of ``DATA``, whose upload is still pending on its own stream."""
    with Raw(device.library) as raw:

        def make(view=DATA, **options):
            memory, stream = raw.device(DATA.nbytes), raw.stream()
            raw.MemcpyAsync(memory, DATA, DATA.nbytes, H2D, stream)
            ptr = raw.number(memory) + view.ctypes.data - DATA.ctypes.data
            shape, strides = view.shape, view.strides
            return Producer(raw, ptr, shape, view.dtype, strides=strides, stream=stream, **options)

        yield make


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_producer_lives_until_our_work_on_it_is_over(runtime, device, produce, protocol):
    producer, stream = produce(), cuda.Stream(device)
    reference, array = (
        weakref.ref(producer),
        cuda.asarray(producer.through(protocol), device=device),
    )
    assert producer.asked == ([] if protocol == "interface" else [device.stream.handle])
    copy = stream.empty(DATA.shape, DATA.dtype)
    del producer
    stream.copy(copy, array)
    del array
    assert runtime is None or reference() is not None  # a GPU may have finished already
    device.synchronize()
    assert reference() is None
    np.testing.assert_array_equal(copy.numpy(), DATA)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_producer_that_was_never_used_goes_at_once(produce, protocol):
    producer = produce()
    reference, array = weakref.ref(producer), cuda.asarray(producer.through(protocol))
    del producer
    assert reference() is not None
    del array
    assert reference() is None


STRIDED = [DATA.T, DATA[::-1, ::2], DATA[:, 1], np.broadcast_to(DATA[1], (3, 6)), DATA[1:, :5]]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("view", STRIDED)
def test_a_strided_array_is_copied_or_refused(device, produce, protocol, view):
    theirs = produce(view).through(protocol)
    np.testing.assert_array_equal(device.upload(theirs).numpy(), view)
    with pytest.raises(fdhw.InputError, match="not C-contiguous"):
        cuda.asarray(theirs)
    with pytest.raises(fdhw.InputError, match="not C-contiguous"):
        device.stream.copy(theirs, view)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("view", [DATA[::2][1:], DATA[2, 3, ...], DATA[:0, ::2], DATA[:, None]])
def test_strides_that_do_not_matter_are_borrowed(produce, protocol, view):
    np.testing.assert_array_equal(cuda.asarray(produce(view).through(protocol)).numpy(), view)


@pytest.mark.parametrize("protocol", ["versioned", "interface"])
def test_read_only_is_kept(device, produce, protocol):
    theirs = produce(read_only=True).through(protocol)
    array = cuda.asarray(theirs, device=device)
    for write in (
        lambda: array[1:].fill(0),
        lambda: array.copy_from(DATA),
        lambda: array.copy_from(device.upload(DATA)),
        lambda: device.stream.copy(array, DATA),
        lambda: device.stream.copy(theirs, DATA),
    ):
        with pytest.raises(fdhw.InputError, match="read-only"):
            write()
    capsule = array.__dlpack__(max_version=(1, 0))
    assert managed(capsule).flags == array.__cuda_array_interface__["data"][1] == 1
    with pytest.raises(BufferError, match="read-only"):
        array.__dlpack__()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"typestr": ">f4"}, "byte order"),
        ({"typestr": "|V2"}, "not a dtype"),
        ({"mask": 1}, "mask"),
        ({"stream": 0}, "ambiguous"),
        ({"stream": 24}, "not the handle"),
        ({"shape": (4, -6)}, "at least 0"),
        ({"shape": (2**33, 6)}, "not memory"),
        ({"strides": (4,)}, "do not fit"),
        ({"data": (DATA.ctypes.data, False)}, "not memory"),
        ({"data": None}, "could not be read"),
    ],
)
def test_a_bad_interface_is_refused(produce, change, reason):
    with pytest.raises(fdhw.InputError, match=reason):
        cuda.asarray(SimpleNamespace(__cuda_array_interface__=produce().interface | change))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda m: setattr(m.version, "major", 2), "version 2"),
        (lambda m: setattr(m.dl_tensor.dtype, "lanes", 4), "lanes"),
        (lambda m: setattr(m.dl_tensor.dtype, "code", 99), "DLPack data type"),
        (lambda m: setattr(m.dl_tensor, "ndim", -1), "rank"),
        (lambda m: setattr(m.dl_tensor.device, "device_type", 1), "not on cuda:0"),
    ],
)
def test_a_bad_capsule_is_refused_and_still_deleted(device, produce, spoil, reason):
    producer = produce()
    capsules, reference = [producer.capsule(1, max_version=(1, 0))], weakref.ref(producer)
    spoil(managed(capsules[0]))
    del producer
    theirs = SimpleNamespace(
        __dlpack__=lambda **_: capsules.pop(), __dlpack_device__=lambda: (2, 0)
    )
    try:
        cuda.asarray(theirs, device=device)
    except fdhw.InputError as error:
        assert reason in str(error)
    else:
        pytest.fail("it was accepted")
    assert reference() is None


def test_what_is_not_on_a_gpu_is_refused(device):
    for wrong in DATA, [1], None:
        with pytest.raises(fdhw.InputError, match="cannot be borrowed"):
            cuda.asarray(wrong)
    array = device.upload(DATA)
    assert cuda.asarray(array) is array


def test_cuda_core_reads_our_capsule(device):
    utils = pytest.importorskip("cuda.core.utils")
    array = device.upload(DATA)[1:]
    view = utils.StridedMemoryView.from_dlpack(array, stream_ptr=1)
    assert (view.ptr, view.shape, view.dtype, view.device_id) == (array.ptr, (3, 6), DATA.dtype, 0)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float8_e4m3fn", "uint64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_our_own_capsules_come_back(device, dtype, shape):
    array = device.empty(shape, dtype)
    twin = SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)
    cuda.asarray(twin, device=device).fill(1)
    assert array.numpy().tobytes() == np.ones(shape, array.dtype).tobytes()
    assert hasattr(array, "__cuda_array_interface__") == ("float" not in dtype)


def test_the_options_of_an_export(device):
    array, raw = device.upload(DATA), Raw(device.library)
    capsule = array.__dlpack__(max_version=(1, 0), copy=True, stream=-1)
    assert managed(capsule).flags == 2 and raw.number(managed(capsule).dl_tensor.data) != array.ptr
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), DATA)
    for options in {"dl_device": (2, 1)}, {"dl_device": (1, 0), "copy": False}:
        with pytest.raises(BufferError):
            array.__dlpack__(**options)


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_closed_device_keeps_only_what_is_exported(stub_cuda, version):
    with cuda.Device() as device:
        device.upload(np.ones(2**20)).numpy()
        capsule = device.upload(DATA).__dlpack__(max_version=version)
    assert stub_cuda.allocations == live(stub_cuda) and len(live(stub_cuda)) == 1
    with pytest.raises(ZeroDivisionError):
        [capsule, (capsule := None), 1 / 0]  # dropped while the exception is on its way
    assert stub_cuda.allocations == stub_cuda.handles == []
