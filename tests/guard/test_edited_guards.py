"""An edited guard either works or gives a `UsageError`."""

import copy
import hashlib
import json
import shutil
from contextlib import suppress
from functools import reduce
from itertools import cycle
from operator import getitem

import pytest
from golden_rows import SMALL_BACKBONE, STORED
from support import CPU, make_smooth_images, save_images

from rpd_plugin import UsageError, load_guard, registry
from rpd_plugin.guard.scan import scan_files
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.reporting.guard_summary import format_calibration_summary

DELETED = object()
REPLACEMENTS = [DELETED, None, "x", -1, [], {}, {"x": 1}, 10**400, ["x", "y"]]


def iterate_paths(node, path=()):
    """Yield the keys that lead to each value below `node`."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield (*path, key)
        yield from iterate_paths(node[key], (*path, key))


def edit_manifest(manifest, path, value):
    manifest = copy.deepcopy(manifest)
    parent = reduce(getitem, path[:-1], manifest)
    if value is DELETED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return manifest


@pytest.mark.parametrize("name", ["format-1/view_and_texture", "format-2/readout-with-probe"])
def test_no_edited_field_causes_a_traceback(name, tmp_path):
    directory = shutil.copytree(STORED / name, tmp_path / "guard")
    manifest = json.loads((directory / "guard.json").read_text())
    files = save_images(tmp_path, make_smooth_images(1))
    registry.load_plugin(STORED / "readout_plugin.py")
    backbone = get_shared_backbone(SMALL_BACKBONE, CPU)
    replacements = cycle(REPLACEMENTS)
    for path in iterate_paths(manifest):
        for value in REPLACEMENTS if len(path) == 1 else [next(replacements)]:
            (directory / "guard.json").write_text(json.dumps(edit_manifest(manifest, path, value)))
            with suppress(UsageError):
                guard = load_guard(directory, backbone=backbone.name, device="cpu")
                format_calibration_summary(guard)
                list(scan_files(guard, files, explain=True))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("threshold",), True, "threshold: .* got True"),
        (("calibration", "false_alarm_rate"), 0, "false_alarm_rate: .* greater than 0; got 0"),
        (("probe", "image_size", 0), 10**6, "probe.image_size.0: .* 1024"),
        (("state", "dict", 0, 1), 2.0, "probe score mismatch"),
        (("state", "dict", 0, 1), {"tensor": "absent"}, "saved state is malformed .*absent"),
    ],
)
def test_message_names_the_edit(path, value, message, tmp_path):
    file = (
        shutil.copytree(STORED / "format-2/readout-with-probe", tmp_path / "guard") / "guard.json"
    )
    file.write_text(json.dumps(edit_manifest(json.loads(file.read_text()), path, value)))
    with pytest.raises(UsageError, match=message):
        load_guard("guard", backbone=SMALL_BACKBONE, plugins=[STORED / "readout_plugin.py"])


def test_arrays_of_another_format_give_a_message(guard_directory, tmp_path):
    directory = shutil.copytree(guard_directory, tmp_path / "guard")
    (directory / "state.safetensors").write_bytes(b"text")
    manifest = json.loads((directory / "guard.json").read_text())
    manifest["arrays_sha256"] = hashlib.sha256(b"text").hexdigest()
    (directory / "guard.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match="cannot be read"):
        load_guard(directory)
