"""``fdhw.Predictor``, alone and on a real Dask cluster."""

import multiprocessing
import os
import pickle
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fdhw
from fdhw import testing
from tests.embedding import toy
from tests.embedding.toy import is_running, note_load, rows, wait_until
from tests.support import DIGITS, digits_test_set


def predictor(source=b"toy", **options):
    return fdhw.Predictor(source, backend=toy.Toy, **options)


def copy_of(original):
    return pickle.loads(pickle.dumps(original))


def test_passes_other_columns_through_and_takes_read_only_blocks():
    block = {"id": np.array(["a", "b"], object), "x": rows(2), "label": [3, 4]}
    block["x"].flags.writeable = False
    with predictor() as predict:
        result = predict(block)
    assert list(result) == ["id", "label", "y"] and list(block) == ["id", "x", "label"]
    assert result["id"] is block["id"] and result["label"] is block["label"]
    assert np.array_equal(result["y"], 2 * rows(2))


def test_copies_and_threads_share_one_load(tmp_path):
    with predictor(on_load=partial(note_load, tmp_path)) as predict:
        assert not list(tmp_path.iterdir())
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: copy_of(predict)({"x": rows(1)}), range(8)))
        assert copy_of(predict).model.runs == 8
    assert [path.read_text() for path in tmp_path.iterdir()] == ["load "]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loads_once_in_each_worker_process(tmp_path, method):
    with predictor(on_load=partial(note_load, tmp_path)) as predict:
        predict({"x": rows(1)})
        with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as workers:
            results = list(workers.map(predict, [{"x": rows(n)} for n in range(1, 9)]))
    assert all(np.array_equal(got["y"], 2 * rows(n + 1)) for n, got in enumerate(results))
    loads = [path.read_text() for path in tmp_path.iterdir()]
    assert len(loads) in (2, 3) and set(loads) == {"load "}


def test_a_function_picks_the_device_where_the_model_is_loaded(monkeypatch):
    with predictor(device=lambda: int(os.environ["MY_CARD"])) as original:
        predict = copy_of(original)
        monkeypatch.setenv("MY_CARD", "3")
        assert predict.model.metadata["device"] == 3


def test_a_path_is_found_from_another_folder_or_only_on_the_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here").write_bytes(b"here")
    with predictor("here") as here, predictor("there") as there:
        Path("worker").mkdir()
        monkeypatch.chdir("worker")
        with pytest.raises(fdhw.ModelError, match="there"):
            there({"x": rows(1)})
        Path("there").write_bytes(b"there")
        assert [each.model.metadata["source"] for each in (here, there)] == [b"here", b"there"]


def test_closing_or_dropping_it_frees_the_model():
    with predictor() as predict:
        other, model = copy_of(predict), predict.model
    assert model.closed
    with pytest.raises(fdhw.ClosedError):
        predict({"x": rows(1)})
    with other:
        assert other({"x": rows(1)})["y"].shape == (1, 3)
    dropped = weakref.ref(predictor().model)
    assert dropped() is None


def test_an_empty_block_needs_no_launch():
    block = {"image": np.zeros((0, 1, 8, 8), np.float32), "id": np.arange(0)}
    with (
        testing.stub_sophgo(),
        fdhw.Predictor(DIGITS / "digits.bmodel", any_batch=True) as predict,
    ):
        assert predict(block)["probs_Softmax"].shape == (0, 10)
        with pytest.raises(fdhw.InputError, match="shape"):
            predict({"image": np.zeros((0, 3), np.float32)})


def test_refuses_bad_blocks_and_options():
    with predictor() as predict:
        for block, words in (
            (rows(1), "dict of arrays"),
            ({"image": rows(1)}, "'x' is missing.*'image'"),
            ({"x": rows(1), "y": rows(1)}, "'y' would be overwritten"),
            ({"x": rows(1).astype("float64")}, "float64"),
        ):
            with pytest.raises(fdhw.InputError, match=words):
                predict(block)
    with pytest.raises(fdhw.InputError, match="'factor' cannot be sent"):
        predictor(factor=threading.Lock())


@pytest.mark.simulator
@pytest.mark.slow
def test_dask_scores_the_digits_although_a_worker_is_killed(tmp_path):
    import dask
    import psutil
    from distributed import Client

    from examples import dask_digits

    # The simulator is slow, so this takes ten digits from each of six blocks.
    blocks = [{key: block[key][:10] for key in block} for block in dask_digits.read_blocks()[::2]]
    finished, helpers = [], []
    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        dask_digits.local_cluster(2) as cluster,
        Client(cluster) as client,
    ):
        first = list(client.run(os.getpid).values())
        for nanny in cluster.workers.values():
            nanny.close_gracefully()  # which only keeps it from starting a replacement
        listening = {
            link.laddr.ip
            for pid in (os.getpid(), *first)
            for link in psutil.Process(pid).net_connections()
            if link.status == psutil.CONN_LISTEN
        }
        assert listening == {"127.0.0.1"}
        names = client.run(lambda dask_worker: dask_worker.name).values()
        assert sorted(names) == [0, 1]  # which the docs use as device numbers

        def kill_one_half_way():
            finished.append(None)
            if len(finished) == len(blocks) // 2:
                victim = max(map(psutil.Process, first), key=lambda each: len(each.children()))
                helpers.extend(child.pid for child in victim.children())
                victim.kill()

        table = dask_digits.score(client, blocks, kill_one_half_way)
        wait_until(lambda: len(client.nthreads()) == 1)
        assert helpers and not any(map(is_running, helpers))
    digits, ids = digits_test_set(), np.concatenate([block["id"] for block in blocks])
    assert np.array_equal(table["id"], ids) and np.array_equal(table["label"], digits["label"][ids])
    np.testing.assert_allclose(table["probs_Softmax"], digits["probs"][ids], atol=1e-5)
