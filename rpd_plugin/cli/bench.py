"""`rpd bench`: measure speed against unmodified open_clip."""

from typing import Annotated

from rpd_plugin.cli import options
from rpd_plugin.cli.options import make_flag, make_option, omit_unset, parse_format
lazy from rpd_plugin.bench.runner import run_benchmarks
lazy from rpd_plugin.bench.table import build_bench_table
lazy from rpd_plugin.reporting.rendering import format_json
lazy from rpd_plugin.reporting.tables import render_tables
lazy from rpd_plugin.results.io import make_json_document

_FORMATS = ("markdown", "json", "latex")

BenchmarkNames = Annotated[
    list[str] | None,
    make_option(
        "--part",
        "NAME",
        "A benchmark: attack (the default), step, scoring, protocol, worst_case, scan or "
        "growth. Repeatable.",
    ),
]
ImageSizes = Annotated[
    list[int] | None,
    make_option("--pixels", "N", "The image size in pixels. Default: 32 and 224. Repeatable."),
]
Precisions = Annotated[
    list[str] | None,
    make_option(
        "--precision", "NAME", "A precision, as for `rpd run`. Default: auto and low. Repeatable."
    ),
]
RepeatCount = Annotated[
    int, make_option("--repeats", "N", "The number of timed runs of each implementation.")
]
RandomWeights = Annotated[
    bool,
    make_flag(
        "--random-weights", "Use untrained models, which need no download.", options.DATA_PANEL
    ),
]
BenchFormat = Annotated[
    str, make_option("--format", "NAME", "markdown, json or latex.", options.OUTPUT_PANEL)
]


def measure_speed(
    benchmark_names: BenchmarkNames = None,
    image_sizes: ImageSizes = None,
    precisions: Precisions = None,
    repeat_count: RepeatCount = 3,
    backbones: options.Backbones = None,
    random_weights: RandomWeights = False,
    device: options.Device = None,
    output_format: BenchFormat = "markdown",
) -> None:
    """Measure speed on a CPU or GPU against unmodified open_clip."""
    output_format = parse_format(output_format, _FORMATS)
    results = run_benchmarks(
        repeat_count=repeat_count,
        random_weights=random_weights,
        device=device,
        **omit_unset(
            benchmark_names=benchmark_names,
            backbones=backbones,
            image_sizes=image_sizes,
            precisions=precisions,
        ),
    )
    if output_format == "json":
        content = results.model_dump(mode="json", by_alias=True)
        print(format_json(make_json_document(content["rows"], content["provenance"])), end="")
    else:
        print(render_tables([build_bench_table(results)], output_format), end="")
