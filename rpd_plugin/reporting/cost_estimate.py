"""The output of `--dry-run`."""

from tqdm import tqdm

from rpd_plugin.protocols.dry_run import RunCostEstimate
from rpd_plugin.reporting.rendering import format_json
from rpd_plugin.reporting.tables import Table, render_tables


def format_cost_estimate(estimate: RunCostEstimate, output_format: str) -> str:
    """Return the output of `--dry-run`: JSON, or a table with one row per kind of task."""
    if output_format == "json":
        return format_json(vars(estimate))
    header = ["Stage", "Tasks", "Already cached", "Encoder passes remaining"]
    rows = [
        [
            kind,
            f"{task_count:,}",
            f"{task_count - estimate.to_do.get(kind, 0):,}",
            f"{estimate.passes.get(kind, 0):,.0f}",
        ]
        for kind, task_count in estimate.tasks.items()
    ]
    notes = [
        f"Disk: about {tqdm.format_sizeof(estimate.disk, 'B')} more, of "
        f"{tqdm.format_sizeof(estimate.free, 'B')} free.",
        f"Time: about {tqdm.format_interval(estimate.seconds)} on one device of this type, "
        "extrapolated from a short measurement. Workers, if any, divide it. The estimate "
        "is rough for attacks that stop early.",
    ]
    return render_tables([Table("Dry run", header, rows, notes)], output_format)
