"""`rpd table`: print saved results."""

from rpd_plugin.cli import options
from rpd_plugin.cli.garbage_collection import reduce_garbage_collection
lazy from rpd_plugin.reporting.rendering import FORMATS, table


@reduce_garbage_collection()
def print_tables(
    result_paths: options.ResultsArgument,
    protocols: options.ProtocolFilter = None,
    datasets: options.DatasetFilter = None,
    backbones: options.BackboneFilter = None,
    output_format: options.ResultFormat = "markdown",
    reference: options.ReferenceDetector = None,
) -> None:
    """Print saved results as leaderboards, beside the published results."""
    text = table(
        *result_paths,
        format=options.parse_format(output_format, FORMATS),
        reference=reference,
        protocols=protocols or (),
        datasets=datasets or (),
        backbones=backbones or (),
    )
    print(text, end="")
