"""Whatever goes wrong, a run ends in the same rows or in one clear message."""

import errno
import json
import multiprocessing
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import TINY_VIT, list_cache_entries

import rpd_plugin
from rpd_plugin import UsageError
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import Provenance
from rpd_plugin.utils.batching import map_batches

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests send POSIX signals")

SETTINGS = {
    "train": 50,
    "val": 8,
    "test": 30,
    "attacks": ["mifgsm"],
    "detectors": ["padding", "msp"],
}


@pytest.fixture(scope="module")
def expected_rows(run, tmp_path_factory):
    return run(**SETTINGS, cache_dir=tmp_path_factory.mktemp("cache")).rows


def run_until_killed(dataset, cache, fatal_event_index):
    """Dies at its `fatal`th opening, locking, renaming or removing of a file in the cache."""
    event_count = 0

    def count(event, arguments):
        nonlocal event_count
        if event in ("open", "os.rename", "os.remove") and str(cache) in str(arguments[0]):
            event_count += 1
            if event_count == fatal_event_index:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    rpd_plugin.run(
        "cross_attack",
        datasets=dataset,
        backbones=TINY_VIT,
        device="cpu",
        cache_dir=cache,
        **SETTINGS,
    )
    (cache / "events").write_text(str(event_count))


@pytest.fixture(scope="module")
def start_child(dataset):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rpd_plugin.protocols.runner"])

    def start_child(cache, fatal_event_index=None):
        process = context.Process(target=run_until_killed, args=(dataset, cache, fatal_event_index))
        process.start()
        return process

    return start_child


def test_run_resumes_after_sigkill_at_random_events(run, start_child, expected_rows, tmp_path):
    start_child(tmp_path / "whole").join()
    events = int((tmp_path / "whole" / "events").read_text())
    finished_counts = set()
    for event_index in random.Random(0).sample(range(1, events - 1), 8):
        cache = tmp_path / str(event_index)
        (process := start_child(cache, event_index)).join()
        assert process.exitcode == -signal.SIGKILL
        finished = (
            list_cache_entries(cache, "attack")
            | list_cache_entries(cache, "fit")
            | list_cache_entries(cache, "scores")
        )
        assert run(**SETTINGS, cache_dir=cache).rows == expected_rows
        assert finished.items() <= list_cache_entries(cache, "*").items()
        finished_counts.add(len(finished))
    assert len(finished_counts) > 3


def test_two_runs_share_one_cache(run, start_child, expected_rows, tmp_path):
    processes = [start_child(tmp_path / "cache") for _ in range(2)]
    for process in processes:
        process.join()
    after = run(**SETTINGS)
    assert [process.exitcode for process in processes] == [0, 0]
    assert after.rows == expected_rows and after.provenance["encoder_passes"] == 0


@pytest.mark.parametrize("kind", ["attack", "pixels", "features", "fit", "scores"])
@pytest.mark.parametrize("damage", ["truncated", "corrupted"])
def test_damaged_entry_is_recomputed(run, expected_rows, tmp_path, kind, damage):
    run(**SETTINGS)
    attacks = list_cache_entries(tmp_path / "cache", "attack")
    damaged_file = max(
        list_cache_entries(tmp_path / "cache", kind), key=lambda file: file.stat().st_size
    )
    content = damaged_file.read_bytes()
    damaged_file.write_bytes(
        content[:50] if damage == "truncated" else content[:-9] + b"x" + content[-8:]
    )
    assert run(**SETTINGS).rows == expected_rows
    assert {
        file
        for file, _ in attacks.items() - list_cache_entries(tmp_path / "cache", "attack").items()
    } <= {damaged_file}


def test_full_disk_keeps_finished_entries(run, expected_rows, tmp_path, monkeypatch):
    remaining_writes = iter(range(5))

    def fsync(descriptor):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patched,
        pytest.raises(UsageError, match=r"No space left.*work is kept"),
    ):
        patched.setattr(os, "fsync", fsync)
        run(**SETTINGS)
    assert {file.suffix for file in tmp_path.rglob("*.*")} == {".rpd"}
    assert run(**SETTINGS).rows == expected_rows


def test_read_only_cache_serves_existing_entries(run, expected_rows, tmp_path, monkeypatch):
    def raise_read_only(*arguments, **options):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    run(**SETTINGS)
    monkeypatch.setattr(Path, "mkdir", raise_read_only)
    assert run(**SETTINGS).rows == expected_rows
    with pytest.raises(UsageError, match=r"Read-only file system.*another"):
        run(**SETTINGS, seeds=1)


def test_concurrently_saved_results_are_all_kept():
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda n: Results([], Provenance.from_dict({"n": n})).save("a.json"), range(40)
            )
        )
    documents = [json.loads(path.read_bytes()) for path in Path().glob("a*.json")]
    assert sorted(document["provenance"]["n"] for document in documents) == list(range(40))


def test_batch_is_halved_on_out_of_memory():
    def process_rows(rows):
        if rows.stop - rows.start > 3:
            raise torch.cuda.OutOfMemoryError
        return list(range(10))[rows]

    assert map_batches(process_rows, 10, 10) == [[0, 1], [2, 3, 4], [5, 6], [7, 8, 9]]
