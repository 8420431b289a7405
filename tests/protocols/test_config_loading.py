"""Protocol files, as people type them."""

import pytest

from rpd_plugin import UsageError
from rpd_plugin.protocols.config import list_bundled_protocols
from rpd_plugin.protocols.config_loading import load_protocol_config


def load_yaml_text(tmp_path, text, **given):
    (tmp_path / "my protocol.yaml").write_bytes(text.encode())
    return load_protocol_config(tmp_path / "my protocol.yaml", given)


@pytest.mark.parametrize("name", list_bundled_protocols())
def test_bundled_protocols_are_valid(name):
    assert load_protocol_config(name, {}).name == name


def test_case_line_endings_and_scalars_are_normalized(tmp_path):
    clean = load_yaml_text(
        tmp_path, "kind: standard\ndetectors: [msp]\nthreat_model: published\nseeds: [3]"
    )
    untidy_text = "\ufeffKind: Standard\r\n\r\nDetectors: msp\r\nThreat-Model: PUBLISHED\r\n"
    untidy_text += "seeds: 3\r\neps:\r\n"
    assert load_yaml_text(tmp_path, untidy_text) == clean


def test_caller_overrides_file_and_file_overrides_kind(tmp_path):
    settings = load_yaml_text(tmp_path, "kind: adaptive_attack\nsteps: 7\ntest: 9\nval: 5", val=6)
    assert (settings.steps, settings.test, settings.val, settings.queries) == (7, 9, 6, 50)


def test_paths_are_relative_to_file(tmp_path, monkeypatch):
    (tmp_path / "pictures").mkdir()
    monkeypatch.chdir(tmp_path.parent)
    assert load_yaml_text(tmp_path, "kind: standard\ndatasets: pictures").datasets == [
        str(tmp_path / "pictures")
    ]


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: standard\ndetecters: [msp]", "Did you mean 'detectors'"),
        ("kind: standrad", "Did you mean 'standard'"),
        ("detectors: [msp]", "must say `kind:`"),
        ("kind: standard\nsize: quick\nsize: paper", "line 3: 'size' appears twice"),
        ("kind: standard\nattacks:\n\t- pgd", "spaces, not tabs"),
        ("kind:\xa0standard\ntest: 9", "no-break spaces"),
        ("kind: standard\ntest: 2", "greater than or equal to 4"),
        ("kind: standard\nvictim: !!python/object/apply:os.getcwd []", "constructor"),
        ("kind: paper_table1\ntest: 100", "whole datasets only"),
        ("kind: " + "[" * 500 + "]" * 500, "20 levels"),
        (ALIAS_BOMB, "100,000 values"),
        ("#" * 2**21, "1 MiB"),
        ("", "key: value"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load_yaml_text(tmp_path, text)
