"""Reading checkpoints in the layouts that training code saves."""

import argparse
import collections
import copy
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from rpd_plugin import UsageError
from rpd_plugin.models.checkpoints import load_weights, read_checkpoint, select_state_dict

PATH = Path("model.pt")


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


MODEL = make_model(0)
STATE = MODEL.state_dict()


def add_prefix(prefix):
    return {prefix + key: tensor for key, tensor in STATE.items()}


def load_state():
    model = make_model(1)
    load_weights(model, select_state_dict(read_checkpoint(PATH), STATE, PATH), PATH)
    return model.state_dict()


def assert_loads_state():
    torch.testing.assert_close(load_state(), STATE, rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "content",
    [
        STATE,
        MODEL,
        add_prefix("module._orig_mod."),
        {key.replace("0.", "0._orig_mod."): tensor for key, tensor in STATE.items()},
        {"state_dict": add_prefix("model.clip.") | {"loss.weight": torch.ones(2)}},
        {"state_dict": STATE, "state_dict_ema": make_model(2).state_dict()},
        {"model": STATE, "best": copy.deepcopy(STATE)},
        STATE | {"epoch": 3, "best_loss": torch.tensor(0.1)},
        {
            "model_state_dict": STATE,
            "optimizer": {"state": {0: {"exp_avg": torch.ones(4, 3)}}, "param_groups": [{}]},
            "args": argparse.Namespace(output=Path("runs"), tags={"a"}, device=torch.device("cpu")),
            "accuracy": np.float64(0.9),
            "history": collections.defaultdict(list, loss=[np.ones(2), None, True]),
        },
    ],
)
def test_weights_are_found_in_training_checkpoint(content, protocol):
    torch.save(content, PATH, pickle_protocol=protocol)
    assert_loads_state()


def test_format_is_detected_from_content():
    safetensors.torch.save_file(add_prefix("module."), PATH)
    assert_loads_state()


def test_views_and_dtypes_equal_those_of_torch_load():
    storage = torch.arange(24.0).view(4, 6)
    tensors = {"view": storage[1:, 2::2].T, "empty": storage[:0], "row": storage[2].expand(3, 6)}
    tensors |= {str(dtype)[6:]: storage.to(dtype) for dtype in (torch.half, torch.bfloat16)}
    torch.save(tensors, PATH)
    torch.testing.assert_close(read_checkpoint(PATH), torch.load(PATH), rtol=0, atol=0)


def test_torchscript_archive_is_read_without_its_code():
    """`torch.jit.save` wrote each module as an object whose attributes include its weights."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.TypedStorage):
                return "storage", torch.FloatStorage, "0", "cpu", 2
            return None

    weight, data = torch.tensor([1.0, 2.0]), io.BytesIO()
    module = argparse.Namespace(training=False, visual=argparse.Namespace(proj=weight))
    Pickler(data, protocol=2).dump(module)
    with zipfile.ZipFile(PATH, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ViT/data/0", weight.numpy().tobytes())
        archive.writestr("ViT/data.pkl", data.getvalue().replace(b"argparse", b"__torch__.clip"))
        archive.writestr("ViT/constants.pkl", pickle.dumps(()))
    torch.testing.assert_close(read_checkpoint(PATH), {"visual.proj": weight})


class FileCreator:
    def __reduce__(self):
        return open, ("marker", "w")


def test_checkpoint_cannot_execute_code():
    torch.save({"model": STATE, "callback": FileCreator()}, PATH)
    assert_loads_state()
    torch.save({"callback": FileCreator()}, PATH, _use_new_zipfile_serialization=False)
    with pytest.raises(UsageError, match="got a plain pickle") as error:
        read_checkpoint(PATH)
    assert "weights_only" not in str(error.value)
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "an empty file"),
        (b"PK\x03\x04 and no more", "truncated"),
        (safetensors.torch.save(STATE)[:-8], "truncated"),
    ],
    ids=["html", "lfs", "empty", "zip", "safetensors"],
)
def test_invalid_file_is_named(content, message):
    PATH.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_checkpoint(PATH)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"model": STATE, "ema": make_model(2).state_dict()},
            "different weights under model., ema",
        ),
        (STATE | {"2.bias": None}, "missing: 2.bias"),
        (STATE | {"2.lora_A": torch.ones(2, 4)}, "unexpected: 2.lora_A"),
        (STATE | {"2.bias": torch.ones(5)}, r"2.bias \(expected \(2,\), got \(5,\)\)"),
        (STATE | {"2.bias": torch.full((2,), torch.nan)}, "not finite: 2.bias"),
    ],
)
def test_invalid_weights_are_named(content, message):
    torch.save(content, PATH)
    with pytest.raises(UsageError, match=message):
        load_state()
