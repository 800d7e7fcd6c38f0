"""The test bmodels, with what the vendor's own runner gave for them."""

from types import SimpleNamespace

import numpy as np

import fdhw
from tests.support import DATA, DIGITS

MODELS = DATA / "sophgo"
DIGITS_MODEL = DIGITS / "digits.bmodel"


def path(name):
    return MODELS / f"{name}.bmodel"


def names_for(chip):
    files = sorted(MODELS.glob("*.bmodel"))
    return [file.stem for file in files if fdhw.inspect(file).chip == chip]


def cases(name):
    """Return each recorded case: ``net``, ``inputs``, ``outputs``, ``floats`` and ``ort``."""
    networks = fdhw.inspect(path(name)).networks
    with np.load(MODELS / f"{name}.npz") as file:
        arrays = dict(file)

    def under(prefix, infos=None):
        found = {
            key[len(prefix) :]: array for key, array in arrays.items() if key.startswith(prefix)
        }
        return {info.name: found[info.name].view(info.dtype) for info in infos} if infos else found

    result = []
    for case in sorted({key.split("/")[0] for key in arrays}):
        net = str(arrays[f"{case}/net"])
        result.append(
            SimpleNamespace(
                net=net,
                inputs=under(f"{case}/in/", networks[net].inputs),
                outputs=under(f"{case}/out/", networks[net].outputs),
                floats=under(f"{case}/float_in/"),
                ort=under(f"{case}/ort/"),
            )
        )
    return result


def bits(arrays):
    """Return what two sets of arrays must share to be bit-identical."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def check_every_case(name):
    for case in cases(name):
        with fdhw.load(path(name), simulator=True, network=case.net) as model:
            assert bits(model.infer(case.inputs)) == bits(case.outputs)
            resident = {name: model.device.upload(array) for name, array in case.inputs.items()}
            assert bits(model.enqueue(resident)) == bits(case.outputs)


def tensor(name, shape, dtype="float32", quantization=None):
    return fdhw.TensorInfo(name, shape, dtype, quantization)


def called(tpu, *parts):
    """Return the logged calls that have any of ``parts`` in their name."""
    return [call.name for call in tpu.calls if any(part in call.name for part in parts)]
