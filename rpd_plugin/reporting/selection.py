"""Loading and filtering of the results that a table or a report displays."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from rpd_plugin import _bundled
from rpd_plugin.errors import UsageError, make_unknown_name_error
from rpd_plugin.results.io import Results, load_results
from rpd_plugin.results.version_labels import label_older_versions

Names = str | Sequence[str]


def select_results(
    sources: Iterable[Results | str | Path],
    reference: str | None = None,
    protocols: Names = (),
    datasets: Names = (),
    backbones: Names = (),
) -> list[Results]:
    """Load `sources` and filter their rows. An empty filter selects everything.

    Where they hold several versions of one detector, the older ones get distinct labels.

    Raises:
        UsageError: If a filter name or the detector label `reference` matches no row.
    """
    results = [result for source in sources for result in _load_source(source)]
    for field, names in (("protocol", protocols), ("dataset", datasets), ("backbone", backbones)):
        if selected_names := [names] if isinstance(names, str) else names:
            _require_field_values(results, field, selected_names, f"{field} in these results:")
            results = [
                replace(result, rows=rows)
                for result in results
                if (rows := [row for row in result.rows if row[field] in selected_names])
            ]
    results = label_older_versions(results)
    if reference is not None:
        _require_field_values(results, "detector_label", [reference], "reference detector")
    return results


def _load_source(source: Results | str | Path) -> list[Results]:
    """Load a file or a directory. A nonexistent path "leaderboards" means the bundled results."""
    if isinstance(source, Results):
        return [source]
    if not isinstance(source, str | PathLike):
        raise UsageError(
            f"each of results must be a Results object or a path; got a {type(source).__name__}."
        )
    path = Path(source)
    if path == Path("leaderboards") and not path.exists():
        path = _bundled.ROOT / path
    if not (files := sorted(path.glob("*.json")) if path.is_dir() else [path]):
        raise UsageError(f"there are no result files in {path}.")
    return list(map(load_results, files))


def _require_field_values(
    results: Sequence[Results], field: str, names: Sequence[str], description: str
) -> None:
    """Raise `UsageError` unless each of `names` is the value of `field` in some row."""
    known_names = {row[field] for result in results for row in result.rows}
    for name in names:
        if name not in known_names:
            raise make_unknown_name_error(description, name, known_names)
