"""A plugin's helper modules are private to it, current, and covered by its cache digest."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from support import CPU, write_plugin

from rpd_plugin import UsageError, registry
from rpd_plugin.detectors.serialization import decode_state, encode_state
from rpd_plugin.detectors.spec import DetectorSpec

PLUGIN_TEMPLATE = """
import importlib, sys
from pathlib import Path
{header}

@register("{name}")
class Mine(Detector):
    version = 1

    def get_value(self):
        {body}
"""
ADD_PARENT = "sys.path.insert(0, str(Path(__file__).parents[1]))\n"
ADD_LIBRARY = "sys.path.append(str(Path(__file__).parents[1] / 'library'))\n"


def write_module(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(source)


def load_spec(header, body="return utils.VALUE", name="mine"):
    Path(name).mkdir(exist_ok=True)
    source = PLUGIN_TEMPLATE.format(header=header, body=body, name=name)
    registry.load_plugin(write_plugin(Path(name), source))
    return DetectorSpec.from_options(name, {})


@pytest.fixture(autouse=True)
def host_module(monkeypatch):
    """The host has a `utils` of its own. No test may change it, or `sys.path`."""
    module, search_path = ModuleType("utils"), list(sys.path)
    module.VALUE = "host"
    attributes = dict(vars(module))
    monkeypatch.setitem(sys.modules, "utils", module)
    yield
    assert sys.modules["utils"] is module and vars(module) == attributes
    monkeypatch.undo()
    assert sys.path == search_path


@pytest.mark.parametrize(
    ("helper_file", "header", "body"),
    [
        ("mine/utils.py", "import utils", "return utils.VALUE"),
        ("mine/utils.py", "from utils import *", "return VALUE"),
        ("mine/utils.py", "lazy import utils", "return utils.VALUE"),
        ("mine/utils.py", "lazy from utils import VALUE", "return VALUE"),
        ("mine/utils.py", "", "import utils; return utils.VALUE"),
        ("mine/utils/__init__.py", "import utils", "return utils.VALUE"),
        ("mine/utils/a/b.py", "import utils.a.b", "return utils.a.b.VALUE"),
        ("mine/utils/a/b.py", "import utils.a.b as b", "return b.VALUE"),
        ("mine/utils/a/b.py", "lazy import utils.a.b", "return utils.a.b.VALUE"),
        ("mine/utils/a/b.py", "lazy import utils.a.b as b", "return b.VALUE"),
        ("mine/utils/a/b.py", "lazy from utils.a import b", "return b.VALUE"),
        ("utils.py", ADD_PARENT + "import utils", "return utils.VALUE"),
        ("library/utils.py", ADD_LIBRARY + "lazy import utils", "return utils.VALUE"),
    ],
)
def test_edited_helper_runs_under_a_new_digest(helper_file, header, body):
    digests, identities = [], set()
    for value in (1, 2, 1):
        write_module(helper_file, f"VALUE = {value}")
        spec = load_spec(header, body)
        assert spec.cls().get_value() == value
        digests.append(spec.cache_digest)
        identities.add(spec.identity)
    assert digests[0] == digests[2] != digests[1] and len(identities) == 1


@pytest.mark.parametrize(
    "package_source",
    [
        "from . import inner",
        "lazy from . import inner",
        "import utils.inner",
        "__all__ = ['inner']",
    ],
)
def test_package_imports_its_submodule(package_source):
    write_module("mine/utils/__init__.py", package_source)
    write_module("mine/utils/inner.py", "lazy from .leaf import VALUE")
    digests = set()
    for value in (1, 2):
        write_module("mine/utils/leaf.py", f"VALUE = {value}")
        spec = load_spec("from utils import *", "return inner.VALUE")
        assert spec.cls().get_value() == value
        digests.add(spec.cache_digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    "body",
    [
        "return importlib.import_module('util' + 's').VALUE",
        ADD_LIBRARY.strip() + "; import extra; sys.path.pop(); return extra.VALUE",
    ],
)
def test_import_that_no_digest_can_follow_is_never_cached(body):
    digests = set()
    for value in (1, 2):
        for file in ("mine/utils.py", "library/extra.py"):
            write_module(file, f"VALUE = {value}")
        spec = load_spec("", body)
        assert spec.cls().get_value() == value
        digests.add(spec.cache_digest)
    assert len(digests) == 2


def test_helper_in_an_ancestor_on_the_search_path_is_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 2):
        write_module("utils.py", f"VALUE = {value}")
        assert load_spec("import utils").cls().get_value() == value


def test_lazy_function_keeps_the_name_of_its_module():
    write_module("mine/utils/__init__.py", "lazy from .double import double")
    write_module("mine/utils/double.py", "def double(value): return 2 * value")
    assert load_spec("import utils", "return utils.double(utils.double(1))").cls().get_value() == 4


def test_lazy_import_runs_the_source_that_was_hashed():
    write_module("mine/utils.py", "VALUE = 1")
    spec = load_spec("lazy import utils")
    write_module("mine/utils.py", "VALUE = 2")
    assert spec.cls().get_value() == 1


def test_exchanging_two_helpers_changes_the_digest():
    digests = set()
    for names in ("ab", "ba"):
        for value, name in enumerate(names):
            write_module(f"mine/{name}.py", f"VALUE = {value}")
        digests.add(load_spec("import a, b").cache_digest)
    assert len(digests) == 2


def test_ordinary_module_with_an_outdated_helper_is_never_cached(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_module("lab_helper.py", "VALUE = 1")
    source = PLUGIN_TEMPLATE.format(header="import lab_helper", body="pass", name="mine")
    write_plugin(tmp_path, source, "lab_detector")
    module = importlib.import_module("lab_detector")
    write_module("lab_helper.py", "VALUE = 22")
    importlib.reload(module)
    outdated = DetectorSpec.from_options("mine", {})
    importlib.reload(sys.modules["lab_helper"])
    importlib.reload(module)
    del sys.modules["lab_helper"], sys.modules["lab_detector"]
    assert DetectorSpec.from_options("mine", {}).cache_digest != outdated.cache_digest


def test_libraries_are_never_replaced_by_files_beside_the_plugin():
    for name in ("json", "torch", "rpd_plugin"):
        write_module(f"mine/{name}.py", "raise RuntimeError")
    modules = (
        load_spec("import json, rpd_plugin", "return json, torch, rpd_plugin").cls().get_value()
    )
    assert modules == tuple(sys.modules[name] for name in ("json", "torch", "rpd_plugin"))


@pytest.mark.parametrize(
    ("library_directory", "file"), [("mine/lab", "lab/__init__.py"), ("elsewhere", "lab.py")]
)
def test_bare_directory_does_not_hide_an_editable_install(monkeypatch, library_directory, file):
    Path("mine/lab").mkdir(parents=True)
    write_module(Path(library_directory, file), "")
    monkeypatch.syspath_prepend(Path(library_directory).resolve())
    assert load_spec("import lab", "return lab").cls().get_value() is sys.modules.pop("lab")


def test_each_plugin_has_its_own_helper_and_module_classes():
    specs = []
    for value, name in enumerate(("first", "second")):
        source = f"import torch\nclass Head(torch.nn.Module):\n    VALUE = {value}"
        write_module(f"{name}/utils.py", source)
        specs.append(load_spec("lazy import utils", "return utils.Head()", name))
    heads = [spec.cls().get_value() for spec in specs]
    assert [head.VALUE for head in heads] == [0, 1]
    state = encode_state(heads[0], {})
    assert state.metadata["state"]["module"][:2] == ["utils", "Head"]  # as released guards have
    assert decode_state(state, {}, CPU, specs[0].find_module_class).VALUE == 0

    write_module("first/utils.py", source.replace("= 1", "= 2"))
    reloaded = load_spec("lazy import utils", "pass", "first")
    assert decode_state(state, {}, CPU, reloaded.find_module_class).VALUE == 2
    assert reloaded.find_module_class("torch.nn.modules.linear", "Linear") is torch.nn.Linear


def test_two_plugins_share_a_helper_that_registers_a_component(tmp_path):
    write_plugin(tmp_path, "@register('common')\nclass Common(Detector): pass", "common")
    for name in ("first", "second"):
        assert registry.load_plugin(write_plugin(tmp_path, "import common", name)) == []
    assert registry.get_entry("detector", "common").source.file == tmp_path / "common.py"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n1 / 0", r"ZeroDivisionError.*mine.py:6 in <module> > mine/utils.py:2 in <module>\)"),
        ("\n\ndef f(:", r"SyntaxError.*utils.py, line 3.*mine/mine.py:6"),
        ("raise SystemExit(3)", r"SystemExit: 3.*utils.py:1 "),
        ("import utils.absent", r"No module named 'utils.absent'.*utils.py:1 "),
    ],
)
def test_load_error_names_file_and_line(source, message):
    write_module("mine/utils.py", source)
    with pytest.raises(UsageError, match=message):
        load_spec("sys.path.append('unused'); import utils")
