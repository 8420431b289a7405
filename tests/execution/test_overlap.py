"""Cache writes and image decoding run beside the compute, with the same guarantees."""

import os
import threading

import numpy as np
import pytest
from support import make_smooth_images, save_images, to_uint8_arrays

from rpd_plugin import Dataset, LabelledImages
from rpd_plugin.cache import write_queue
from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheEntry, CacheStore, LockUnavailableError
from rpd_plugin.cache.write_queue import WriteQueue
from rpd_plugin.errors import StorageError
from rpd_plugin.execution.sharding import Shard

KEY, OTHER_KEY = (CacheKey("data", "model", "pixels", digit * 32) for digit in "01")
ENTRY = CacheEntry({"values": np.arange(3)})


def test_queued_entry_is_readable_and_stays_locked_until_it_is_written(tmp_path, monkeypatch):
    may_write = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: may_write.wait(60))
    store, other_process = CacheStore(tmp_path), CacheStore(tmp_path)
    with WriteQueue() as queue, store.use_queue(queue):
        for value in range(2):  # the second lock is the one that the queue still holds
            with store.lock(KEY):
                store.save(KEY, CacheEntry(metadata={"value": value}))
        assert KEY in store and store.load(KEY).metadata == {"value": 1}
        assert KEY not in other_process
        with pytest.raises(LockUnavailableError), other_process.lock(KEY, wait=False):
            pass
        may_write.set()
    with other_process.lock(KEY, wait=False):
        assert other_process.load(KEY).metadata == {"value": 1}


def test_queued_entry_is_written_after_an_interrupt(tmp_path):
    store = CacheStore(tmp_path)
    with pytest.raises(KeyboardInterrupt), WriteQueue() as queue, store.use_queue(queue):
        store.save(KEY, ENTRY)
        raise KeyboardInterrupt
    assert CacheStore(tmp_path).load(KEY).arrays["values"].tolist() == [0, 1, 2]


def test_failed_write_raises_and_releases_its_lock(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("disk failure")

    monkeypatch.setattr(os, "fsync", fail)
    store = CacheStore(tmp_path)
    with (
        pytest.raises(StorageError, match="disk failure"),
        WriteQueue() as queue,
        store.use_queue(queue),
        store.lock(KEY),
    ):
        store.save(KEY, ENTRY)
    with store.lock(KEY, wait=False):
        assert KEY not in store


def test_save_blocks_when_the_queue_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(write_queue, "MAX_PENDING_BYTES", 0)
    store = CacheStore(tmp_path)
    with WriteQueue() as queue, store.use_queue(queue):
        store.save(KEY, ENTRY)
        assert KEY in CacheStore(tmp_path)


def test_waiting_for_a_lock_releases_those_that_the_queue_holds(tmp_path, monkeypatch):
    may_write, store, other_store = threading.Event(), CacheStore(tmp_path), CacheStore(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: may_write.wait(60))

    def lock_in_reverse_order():
        with other_store.lock(OTHER_KEY):
            may_write.set()
            with other_store.lock(KEY):
                pass

    thread = threading.Thread(target=lock_in_reverse_order, daemon=True)
    with WriteQueue() as queue, store.use_queue(queue):
        with store.lock(KEY):
            store.save(KEY, ENTRY)
        thread.start()
        may_write.wait(60)
        with store.lock(OTHER_KEY):
            assert KEY in other_store
    thread.join()


def test_files_are_decoded_in_threads_and_give_the_rows_of_arrays(
    run, classifier, tmp_path, monkeypatch
):
    images = make_smooth_images(130)
    labels = classifier(images).argmax(dim=1).numpy()

    def run_on(sources, name):
        train, test = (
            LabelledImages(sources[rows], labels[rows]) for rows in (slice(60, None), slice(60))
        )
        dataset = Dataset(list(classifier.classes), train, test)
        settings = {"attacks": "fgsm", "detectors": "padding", "test": 60}
        return run(datasets=[dataset], cache_dir=tmp_path / name, **settings).rows

    expected_rows = run_on(to_uint8_arrays(images), "arrays")
    is_main_thread, load_image = [], Shard.load_image

    def record_and_load(self, row):
        is_main_thread.append(threading.current_thread() is threading.main_thread())
        return load_image(self, row)

    monkeypatch.setattr(Shard, "load_image", record_and_load)
    assert run_on(save_images(tmp_path / "images", images), "files") == expected_rows
    assert is_main_thread.count(False) >= 2 * 60 > 10 * is_main_thread.count(True)
