"""The notes under a table: the experimental setup, errors and warnings."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rpd_plugin.reporting.formatting import format_precision, format_summary
from rpd_plugin.results.aggregation import summarize_metric
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.schema import AttackRow, DetectionRow, ResultRow
from rpd_plugin.results.score_diagnostics import diagnose_scores
from rpd_plugin.utils.number_parsing import format_eps

RANK_NOTE = (
    "A rank is one plus the number of ranked detectors that are better in a paired bootstrap "
    "comparison; = marks a shared rank."
)

_THREAT_MODELS = {
    "realistic": "8-bit images, attacked at their native resolution",
    "published": "floating-point images, attacked at the encoder's input resolution",
}


def format_setup_note(board: Leaderboard[Any]) -> str:
    """Return the note on the task or its clean accuracy, the split sizes and the threat model."""
    row = board.first_row
    per_seed = board.frame.drop_duplicates("seed").assign(status="ok")
    clean_accuracy = summarize_metric(per_seed, "clean_accuracy", "protocol")[row.protocol]
    task_note = ""
    if row.is_retrieval:
        task_note = "An attack succeeds if it changes the top result of the image search. "
    elif clean_accuracy.value_count:
        task_note = f"Clean accuracy {format_summary(clean_accuracy)}%. "
    return (
        f"{task_note}Images: {row.train_count} training, "
        f"{row.validation_count} validation, {row.test_count} test. "
        f"Threat model {row.threat_model}: {_THREAT_MODELS[row.threat_model]}."
    )


def format_common_notes(board: Leaderboard[Any]) -> list[str]:
    """Return the setup note, the explanation of the notation, and the dataset and sweep notes."""
    notation = "Rates and AUROC are in percent; parentheses are 95% confidence intervals."
    if (seed_count := board.frame["seed"].nunique()) > 1:
        notation += (
            f" ± is the standard deviation over {seed_count} seeds. Intervals and comparisons "
            "include the variance between seeds."
        )
    return [
        format_setup_note(board),
        notation,
        *format_dataset_notes(board),
        *format_sweep_notes(board),
    ]


def format_sweep_notes(board: Leaderboard[Any]) -> list[str]:
    """Return a note for each swept detector, with the options that its fits selected."""
    notes = []
    for label, rows in board.group_rows("detector_label").items():
        fits = {(row.seed, row.train_digest): row for row in rows if row.sweep}.values()
        if counts := Counter(map(_format_selected_options, fits)):
            selections = "; ".join(
                f"{options} in {count} of {len(fits)} fits" if len(counts) > 1 else options
                for options, count in counts.most_common()
            )
            notes.append(f"Options of {label}, selected by validation AUROC: {selections}.")
    return notes


def _format_selected_options(row: ResultRow) -> str:
    """Format the options of `row` in which the candidates of its sweep differ."""
    candidates = [candidate["options"] for candidate in row.sweep or ()]
    names = dict.fromkeys(name for options in candidates for name in options)
    swept_names = [
        name
        for name in names
        if any(each.get(name) != row.options.get(name) for each in candidates)
    ]
    return ", ".join(f"{name}={row.options.get(name)!r}" for name in swept_names or names)


def format_dataset_notes(board: Leaderboard[Any]) -> list[str]:
    """Return the distinct notes in the provenance of the runs."""
    return sorted({note for provenance in board.provenances for note in provenance.notes})


def format_threshold_notes(board: Leaderboard[Any]) -> list[str]:
    """Return the notes on which images set the thresholds, for a table that depends on them."""
    rows = [row for row in board.rows if row.status == "ok"]
    notes = []
    if counts := sorted({row.calibration_count for row in rows if not row.is_from_format_1}):
        notes.append(
            f"Thresholds are set for 5% FPR on {' or '.join(map(str, counts))} clean calibration "
            "images, on which no detector was fitted."
        )
    if labels := dict.fromkeys(row.detector_label for row in rows if row.is_from_format_1):
        subject = f"The thresholds of {', '.join(labels)} instead" if counts else "These thresholds"
        notes.append(
            f"{subject} come from release 0.1.0, which set them on validation images and not on a "
            "calibration split. Their FPR on clean images can exceed the 5% target, so TPR, FPR "
            "and undetected success at them are not comparable with those of later releases."
        )
    return notes


def format_attacks_note(board: Leaderboard[Any]) -> str:
    """Return the note that lists each attack with its budget and step count."""
    descriptions, targeted_note = [], ""
    for index in board.frame.drop_duplicates("attack_label").index:
        row = board.rows[index]
        settings = row.attack_settings or {}
        details = []
        if settings.get("targeted"):
            details.append("targeted")
            outcome = "top result" if row.is_retrieval else "prediction"
            targeted_note = f" A targeted attack succeeds only if the {outcome} is its target."
        if settings.get("eps"):
            symbol = "L∞ ε" if row.norm == "linf" else "ε"
            details.append(f"{symbol} {format_eps(settings['eps'])}")
        details += [f"{settings[key]} {key}" for key in ("steps", "iterations") if key in settings]
        suffix = f" ({', '.join(details)})" if details else ""
        descriptions.append(row.attack_label + suffix)
    return f"Attacks: {', '.join(descriptions)}.{targeted_note}"


def format_error_notes(board: Leaderboard[Any]) -> list[str]:
    """Return a note for each distinct error, undefined attack and warning about an attack."""
    frame = board.frame
    errors = frame[frame["status"] == "error"]
    notes = [f"Error: {reason}" for reason in errors["reason"].unique()]
    undefined = frame[frame["status"] == "undefined"]
    if not undefined.empty:
        reasons = undefined.groupby("attack_label", sort=False)["reason"].first()
        notes += [f"{label} is undefined: {reason}." for label, reason in reasons.items()]
    rows = [row for row in board.rows if isinstance(row, AttackRow)]
    warnings = dict.fromkeys(
        f"Warning from {row.attack_label}: {warning}"
        for row in rows
        for warning in row.attack_warnings or ()
    )
    return [*notes, *warnings, *_format_version_warnings(rows)]


def format_ranking_warnings(
    board: Leaderboard[DetectionRow], complete_labels: Collection[str]
) -> list[str]:
    """Return the warnings of a ranking in which the detectors `complete_labels` have all rows."""
    notes = [
        f"{label} has no rank, because it lacks some attacks or seeds."
        for label in board.ok_frame["detector_label"].unique()
        if complete_labels and label not in complete_labels
    ]
    return [
        *notes,
        *_format_precision_warnings(board),
        *format_error_notes(board),
        *_format_score_warnings(board),
    ]


def _format_precision_warnings(board: Leaderboard[DetectionRow]) -> list[str]:
    """Warn of attacks that ran in several precisions, as runs on different hardware can."""
    return _format_mixed_attacks(
        "attacked in different precisions, so their adversarial images differ slightly",
        [
            (row.attack_label, format_precision(row.precision))
            for row in board.rows
            if row.precision
        ],
    )


def _format_version_warnings(rows: Sequence[AttackRow]) -> list[str]:
    """Warn of attacks that ran in several versions, as runs from different releases can."""

    def format_version(row: AttackRow) -> str:
        if row.attack_version is not None:
            return f"version {row.attack_version}"
        return "release 0.1.0" if row.is_from_format_1 else "unversioned"

    return _format_mixed_attacks(
        "used different versions of an attack, so their adversarial images differ",
        [(row.attack_label, format_version(row)) for row in rows if row.status == "ok"],
    )


def _format_mixed_attacks(description: str, variants: Iterable[tuple[str, str]]) -> list[str]:
    """Return a note on the attacks that have several distinct (attack label, variant) pairs."""
    variants_by_attack = defaultdict(list)
    for label, variant in dict.fromkeys(variants):
        variants_by_attack[label].append(variant)
    mixed_attacks = ", ".join(
        f"{label} ({', '.join(names)})"
        for label, names in variants_by_attack.items()
        if len(names) > 1
    )
    return [f"These runs {description}: {mixed_attacks}."] if mixed_attacks else []


def _format_score_warnings(board: Leaderboard[DetectionRow]) -> list[str]:
    """Warn of detectors whose scores are inverted or saturated."""
    notes = []
    for label, diagnosis in diagnose_scores(board).items():
        if diagnosis.is_inverted:
            notes.append(
                f"{label} scores adversarial images below clean ones. Is its sign flipped?"
            )
        if diagnosis.is_saturated:
            notes.append(
                f"{label} gives {diagnosis.tied_count} of {diagnosis.score_count} images the same "
                "score. Is it saturated?"
            )
    return notes
