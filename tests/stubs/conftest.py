import pytest

from tests.cuda.nvidia import compile_c, nvidias_file
from tests.stubs.under_the_command import PROGRAMS


@pytest.fixture(scope="session")
def compile_program(tmp_path_factory):
    def compile_program(name, *flags):
        program = tmp_path_factory.mktemp("program") / name
        compiled = compile_c(PROGRAMS / f"{name}.c", "-o", program, *flags)
        assert compiled.returncode == 0, compiled.stderr
        return program

    return compile_program


@pytest.fixture(scope="session")
def to_nvidias_cudart():
    """Flags that link to the real library, with the kind of RPATH that outranks LD_LIBRARY_PATH."""
    path = nvidias_file()
    return path, f"-Wl,--disable-new-dtags,-rpath,{path.parent},-z,now", "-pthread"


@pytest.fixture(scope="session")
def cuda_program(compile_program, to_nvidias_cudart):
    return compile_program("runtime", *to_nvidias_cudart)
