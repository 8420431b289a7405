"""Migrations of the result files that earlier releases saved. The tables here are frozen."""

from typing import Any

from rpd_plugin.utils.hashing import compute_component_digest, hash_values

# Format 1 identified a bundled detector by its source code. Each of these is now version 1.
_FORMAT_1_SOURCE_DIGESTS = {
    "feature_squeezing": "9cf1be0edc67d6a53ca3bb7a26b1e08d",
    "geodetect_kde": "72f8fddbd143fcda073032d456af7c12",
    "geodetect_knn": "2de96d570910b241241fd0142ac2cb12",
    "geodetect_lid": "74c7e35bc1b381c73d9c1604e3b606b3",
    "geodetect_mahalanobis": "0b1537ddc59c845b5883e409e423eaf7",
    "layer_mahalanobis": "3ccb55eba6703a7d50e96940f6667d52",
    "linear_probe": "bb77864805d888adb07b8503946f1c70",
    "logit_energy": "4d2094ae592a910ca99fa6732c794230",
    "msp": "8efcb99946b10985955ea59587fa9231",
    "noise_drift": "2b30eb184fa6ee2493ec6c379ff9443f",
    "padding": "bc81f77879d60d633d2fcf54a9c6c9f3",
    "pixel_statistic": "7e4bfacda22ce7d0c4e6b24e20c58f78",
    "random": "2802f846c79fbb2a1125cb076513df5f",
    "rpd": "ca28564e3926c94198fa441e34c4d0c4",
    "rpd_one_view": "2bd48ffbfb3aa500387fe0123e79c32d",
    "undefended": "9e8de41fbb8f55c8b7dd82da9cab3f90",
    "view_and_texture": "b96e3687a5ae2c361559e1da146ce426",
}

# The format-1 `setup` digests of the bundled leaderboards, and the current digest of each.
_FORMAT_1_SETUP_DIGESTS = {
    "ee94067502af": "46c3fde596e0",  # cifar10, RN50:openai, 100/50/100 images
    "e9522f4bc437": "92bee86b2500",  # cifar10, RN50:openai, 400/100/100 images
    "bb98c400ac35": "b3b03b3c9002",  # cifar10, ViT-B-16:openai, 400/100/100 images
    "ec10c5f8c9ea": "5373eaf58088",  # cifar10, ViT-B-32:openai, 50/25/100 images
    "aee8ab17197e": "6012a5470d72",  # cifar10, ViT-B-32:openai, 100/50/100 images
    "59b73d04bcb2": "65d274cea422",  # cifar10, ViT-B-32:openai, 400/100/50 images
    "b7d57af8c4cf": "d0019c48911d",  # cifar10, ViT-B-32:openai, 400/100/100 images
    "116e2520c52e": "4b70268a2a3a",  # stl10, ViT-B-32:openai, 50/25/100 images
    "4e1fe5674339": "6e75b7198228",  # stl10, ViT-B-32:openai, 100/50/100 images
    "99dc14078551": "115aa63e0f8a",  # stl10, ViT-B-32:openai, 400/100/100 images
    "e47ec388f4f1": "8c0e4dfd8e70",  # tiny_imagenet, ViT-B-32:openai, 100/50/100 images
    "f21fb4042017": "1db378266a26",  # tiny_imagenet, ViT-B-32:openai, 400/100/100 images
}

# Format 1 selected the table layout by protocol kind.
_FORMAT_1_TABLE_LAYOUTS = {
    "standard": "auroc",
    "cross_attack": "auroc",
    "paper_table1": "paper_table",
    "worst_case": "worst_case",
    "equal_strength": "precision_comparison",
    "ablation": "ablation",
    "adaptive_attack": "adaptive",
    "latency": "latency",
}


def migrate_result(content: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed JSON of a result file of any released format, in the current format."""
    if content["format_version"] == 1:
        table_layout = _FORMAT_1_TABLE_LAYOUTS[content["provenance"]["settings"]["kind"]]
        rows = [_migrate_format_1_row(row, table_layout) for row in content["rows"]]
        content = content | {"rows": rows}
    return content


def _migrate_format_1_row(row: dict[str, Any], table_layout: str) -> dict[str, Any]:
    """Return `row` with a table layout, a detector version and the current digests."""
    row = row | {
        "table_layout": table_layout,
        "setup": _FORMAT_1_SETUP_DIGESTS.get(row["setup"], row["setup"]),
    }
    name, options = row["detector"], row["options"]
    released_digest = hash_values(
        name, _FORMAT_1_SOURCE_DIGESTS.get(name), hash_values(options, [])
    )
    if row["detector_digest"] != released_digest[:12]:  # a plugin, or an option that names a file
        return row | {"detector_version": None}
    identity = compute_component_digest(name, 1, options)
    return row | {"detector_version": 1, "detector_digest": identity[:12]}
