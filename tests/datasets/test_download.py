"""Download and conversion of the official archives, from a loopback server."""

import hashlib
import http.server
import io
import pickle
import tarfile
import threading
import zipfile
from functools import partial

import numpy as np
import pooch
import pytest
from PIL import Image

from rpd_plugin import UsageError
from rpd_plugin.datasets.cifar10 import Cifar10
from rpd_plugin.datasets.loading import load_dataset
from rpd_plugin.datasets.stl10 import Stl10
from rpd_plugin.datasets.tiny_imagenet import TinyImageNet


def make_tar_archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"root/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_cifar10_archive(image):
    batch = pickle.dumps({"data": image.transpose(2, 0, 1).reshape(1, -1), "labels": [1]}, 4)
    metadata = pickle.dumps({"label_names": ["cat", "dog"]})
    return make_tar_archive({"data_batch_1": batch, "test_batch": batch, "batches.meta": metadata})


def make_stl10_archive(image):
    files = {"class_names.txt": b"cat\ndog\n"}
    for split_name in ("train", "test"):
        files[f"{split_name}_X.bin"] = image.transpose(2, 1, 0).tobytes()
        files[f"{split_name}_y.bin"] = bytes([2])
    return make_tar_archive(files)


def make_tiny_imagenet_archive(image):
    png = io.BytesIO()
    Image.fromarray(image).save(png, "PNG")
    files = {
        "wnids.txt": "n2\nn1\n",
        "words.txt": "n1\tcat, puss\nn2\tdog, hound\n",
        "train/n2/images/a.JPEG": png.getvalue(),
        "val/images/b.JPEG": png.getvalue(),
        "val/val_annotations.txt": "b.JPEG\tn2\t0\n",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(f"tiny-imagenet-200/{name}", content)
    return buffer.getvalue()


@pytest.fixture
def serve_archive(tmp_path, monkeypatch):
    """Yield a function that makes a dataset expect `archive` and receive `response_body`."""
    root = tmp_path / "server"
    root.mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=root)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def serve(dataset_class, archive, response_body):
        (root / "archive").write_bytes(response_body)
        monkeypatch.setattr(dataset_class, "url", f"http://127.0.0.1:{server.server_port}/archive")
        monkeypatch.setattr(dataset_class, "md5", hashlib.md5(archive).hexdigest())

    yield serve
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("dataset_class", "side", "make_archive"),
    [
        (Cifar10, 32, make_cifar10_archive),
        (Stl10, 96, make_stl10_archive),
        (TinyImageNet, 64, make_tiny_imagenet_archive),
    ],
)
def test_archive_is_downloaded_and_converted(
    serve_archive, tmp_path, dataset_class, side, make_archive
):
    image = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    archive = make_archive(image)
    serve_archive(dataset_class, archive, archive)
    expected_log_level = pooch.get_logger().level
    dataset = load_dataset(dataset_class.directory_name, tmp_path / "data")
    for part in (dataset.train, dataset.test):
        np.testing.assert_array_equal(part.images, [image])
        assert dataset.classes[part.labels[0]] == "dog"
    assert pooch.get_logger().level == expected_log_level


@pytest.mark.parametrize("fault", ["truncated", "error_page"])
def test_corrupt_download_leaves_no_file(serve_archive, tmp_path, fault):
    archive = make_cifar10_archive(np.zeros((32, 32, 3), np.uint8))
    response_body = archive[:100] if fault == "truncated" else b"<html>Busy</html>"
    serve_archive(Cifar10, archive, response_body)
    with pytest.raises(UsageError, match=r"checksum is wrong.*Try again"):
        load_dataset("cifar10", tmp_path / "data")
    assert not list((tmp_path / "data").iterdir())
