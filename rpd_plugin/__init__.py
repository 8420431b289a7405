"""A benchmark for detectors of adversarial images on CLIP, and the detectors to deploy.

Exports are imported on first use, so that `rpd --help` and `rpd list` do not wait for torch.
"""

lazy from rpd_plugin.attacks.base import Attack, Edit
lazy from rpd_plugin.attacks.runner import run_attack
lazy from rpd_plugin.attacks.target import Target
lazy from rpd_plugin.datasets.base import Dataset, LabelledImages
lazy from rpd_plugin.detectors.base import Detector, Split
lazy from rpd_plugin.detectors.batch import Batch
lazy from rpd_plugin.errors import UsageError
lazy from rpd_plugin.guard.fitting import fit
lazy from rpd_plugin.guard.loading import load_guard
lazy from rpd_plugin.integrations.robustbench import load_robustbench
lazy from rpd_plugin.models.zero_shot import load_classifier
lazy from rpd_plugin.protocols.conformance import check
lazy from rpd_plugin.protocols.runner import run
lazy from rpd_plugin.registry import register
lazy from rpd_plugin.reporting.html_report import report
lazy from rpd_plugin.reporting.rendering import table
lazy from rpd_plugin.results.io import load_results

__version__ = "0.1.0"
__all__ = [
    "Attack",
    "Batch",
    "Dataset",
    "Detector",
    "Edit",
    "LabelledImages",
    "Split",
    "Target",
    "UsageError",
    "check",
    "fit",
    "load_classifier",
    "load_guard",
    "load_results",
    "load_robustbench",
    "register",
    "report",
    "run",
    "run_attack",
    "table",
]
