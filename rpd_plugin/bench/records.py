"""Benchmark records. Their serialization aliases are the keys of the JSON output."""

from pydantic import BaseModel, Field

from rpd_plugin.utils.precision import Precision, PrecisionPolicy


class Measurement(BaseModel, frozen=True):
    """The median time and the maximum memory of one implementation over its timed runs."""

    ms_per_image: float
    peak_bytes: int


class Comparison(BaseModel, frozen=True):
    """Two implementations of one workload, with the median and range of the per-run speedups."""

    speedup: float = Field(serialization_alias="ratio")
    min_speedup: float = Field(serialization_alias="ratio_low")
    max_speedup: float = Field(serialization_alias="ratio_high")
    baseline: Measurement
    candidate: Measurement = Field(serialization_alias="ours")


class BenchmarkRow(Comparison, frozen=True):
    """A comparison with its configuration. Only the PGD benchmarks set `matmul_utilization`."""

    workload: str = Field(serialization_alias="work")
    backbone: str
    image_size: int = Field(serialization_alias="pixels")
    precision_policy: PrecisionPolicy = Field(serialization_alias="precision")
    precision: Precision = Field(serialization_alias="path")
    matmul_utilization: float | None = Field(default=None, serialization_alias="share_of_peak")


class BenchmarkProvenance(BaseModel, frozen=True):
    """The environment in which the benchmarks ran."""

    device: str
    torch_version: str = Field(serialization_alias="torch")
    repeat_count: int = Field(serialization_alias="repeats")


class BenchmarkResults(BaseModel, frozen=True):
    """The output of `run_benchmarks`."""

    rows: list[BenchmarkRow]
    provenance: BenchmarkProvenance
