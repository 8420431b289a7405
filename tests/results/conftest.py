"""Fixtures that build results with known scores."""

from synthetic_results import make_results, template_results

__all__ = ["make_results", "template_results"]
