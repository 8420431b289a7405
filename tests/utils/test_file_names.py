"""File names derived from labels."""

import re

from rpd_plugin.utils.atomic_io import sanitize_file_name


def test_plain_name_is_unchanged():
    assert sanitize_file_name("view_and_texture-2") == "view_and_texture-2"


def test_distinct_labels_get_distinct_safe_names():
    labels = ["ours+", "ours++", "ours_", "ours/", "", "..", "a" + "x" * 70, "b" + "x" * 70]
    names = [sanitize_file_name(label) for label in labels]
    assert len(set(names)) == len(labels)
    assert all(re.fullmatch(r"[\w-]{1,60}", name) for name in names)
    assert names[0].startswith("ours")
    assert list(map(sanitize_file_name, names)) == names  # `rpd cache` accepts the names it lists
