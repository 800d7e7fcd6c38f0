import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_children():
    """These tests start many processes, and OpenBLAS's idle threads would spin in each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield
