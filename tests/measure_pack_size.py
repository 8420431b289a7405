"""Prints the bytes per image of each attack in a pack, and projects the size of a full pack.

Usage: python tests/measure_pack_size.py PACK

The projection is for 400/100/100 images that are all attacked. It counts only the test images for
the attacks that `worst_case` does not train on.
"""

import bz2
import sys
import zipfile
import zlib
from collections import Counter
from compression import zstd
from pathlib import Path

from rpd_plugin.packs.archive import read_pack
from rpd_plugin.packs.encoding import compress_array
from rpd_plugin.protocols.config_loading import load_protocol_config

COMPRESSORS = {
    "none": lambda values: values.tobytes(),
    "deflate": lambda values: zlib.compress(values.tobytes(), 9),
    "bzip2": lambda values: bz2.compress(values.tobytes()),
    "zstd": lambda values: zstd.compress(values.tobytes(), 19),
    "xz": compress_array,
}


def print_sizes(file):
    pack, totals = read_pack(file), Counter()
    config = load_protocol_config("worst_case", {})
    test_only_names = {attack.name for attack in config.attacks if attack.test_only}
    with zipfile.ZipFile(file) as archive:
        manifest_bytes = archive.getinfo("manifest.json").compress_size
    attempt_count = sum(len(block.attempts) for entry in pack.entries for block in entry.blocks)
    for entry in pack.entries:
        arrays, identity = list(map(pack.read_block, entry.blocks)), entry.identity
        sizes = {
            name: sum(len(compress(values)) for values in arrays) / sum(map(len, arrays))
            for name, compress in COMPRESSORS.items()
        }
        print(f"{identity.attack} {identity.settings}: {sizes['xz']:,.0f} bytes per image")
        image_count = 100 if identity.attack in test_only_names else 600
        for name, size in sizes.items():
            totals[name] += image_count * (size + manifest_bytes / attempt_count)
    for name, total in totals.items():
        print(f"projected size with {name}: {total / 1e6:.1f} MB")


if __name__ == "__main__":
    print_sizes(Path(sys.argv[1]))
