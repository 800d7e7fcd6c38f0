import ast
import sys

import pytest

import fdhw
from tests.support import DIGITS, ROOT, run_python

LAYERS = {"cuda": 1, "formats": 1, "paddle_mobile": 1, "sophgo": 1, "backends": 2, "cli": 3}
DRIVERS = {"cuda", "paddle_mobile", "sophgo"}
HEAVY = {"cv2", "cuda", "google", "hypothesis", "ml_dtypes", "onnx", "pytest", "torch"}
HEAVY |= {"onnxruntime", "tensorrt", "tensorrt_lean", "tensorrt_rtx"}


def loaded_by(code):
    process = run_python(f"""
        import sys, numpy
        before = set(sys.modules)
        {code}
        print(*set(sys.modules) - before)
    """)
    return set(process.stdout.split())


def packages(modules):
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names


def test_importing_fdhw_loads_numpy_and_little_else():
    modules = loaded_by("import fdhw")
    assert packages(modules) <= {"fdhw", "numpy"}
    later = tuple(f"fdhw.{name}" for name in ("_native", "testing", *LAYERS) if name != "backends")
    assert not [name for name in modules if name.startswith(later)]
    assert not modules & {"asyncio", "importlib.metadata", "multiprocessing", "subprocess"}


def test_looking_at_a_bmodel_loads_no_other_vendor():
    modules = loaded_by(f"import fdhw; fdhw.inspect({str(DIGITS / 'digits.bmodel')!r})")
    assert not packages(modules) & HEAVY


def test_every_exported_name_exists_and_loads_nothing_heavy():
    assert not packages(loaded_by("from fdhw import *")) & HEAVY
    exported = [getattr(fdhw, name).__name__.rpartition(".")[2] for name in fdhw.__all__]
    assert exported == fdhw.__all__
    with pytest.raises(AttributeError):
        fdhw.no_such_name  # noqa: B018


def product_files():
    for path in sorted((ROOT / "fdhw").rglob("*.py")):
        parts = path.relative_to(ROOT / "fdhw").with_suffix("").parts
        if parts[0] not in ("__init__", "__main__", "_native", "testing"):
            yield parts, ast.walk(ast.parse(path.read_text()))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_imports_point_one_way_and_no_driver_imports_another():
    wrong = []
    for parts, nodes in product_files():
        for name in (name for node in nodes for name in imported(node)):
            package, target, *_ = *name.split("."), ""
            upwards = LAYERS.get(target, 0) > LAYERS.get(parts[0], 0) or target == "testing"
            sideways = target != parts[0] and {target, parts[0]} <= DRIVERS
            if (package == "fdhw" and (upwards or sideways)) or (
                package == "cffi" and parts[0] == "backends"
            ):
                wrong.append(f"{'.'.join(parts)} imports {name}")
    assert not wrong
