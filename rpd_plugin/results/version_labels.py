"""Labels that distinguish the versions of one detector, such as "rpd" and "rpd (version 1)"."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import ResultRow


def label_older_versions(results: Sequence[Results]) -> list[Results]:
    """Return `results` with the version in each label of which some row has a newer version."""
    latest_versions: defaultdict[tuple[str, str], int] = defaultdict(int)
    for row in (row for result in results for row in result.rows):
        key = row.detector, row.detector_label
        latest_versions[key] = max(latest_versions[key], row.detector_version or 0)

    def relabel_row(row: ResultRow) -> ResultRow:
        label, version = row.detector_label, row.detector_version
        if version is None or version == latest_versions[row.detector, label]:
            return row
        return row.model_copy(update={"detector_label": f"{label} (version {version})"})

    return [replace(result, rows=list(map(relabel_row, result.rows))) for result in results]


def remove_version_suffix(label: str) -> str:
    """Return `label` as it was before `label_older_versions`."""
    return re.sub(r" \(version \d+\)$", "", label)
