"""The protocol that times a detector, from pixels in memory to scores in memory."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from rpd_plugin.detectors.base import get_required_layers
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.detectors.lifecycle import score_batch
from rpd_plugin.errors import DetectorError
from rpd_plugin.execution.sharding import ProcessedShard
from rpd_plugin.execution.specs import FitSpec
from rpd_plugin.execution.tasks import Plan, plan_scoring
from rpd_plugin.protocols.base import EvaluationProtocol, RowFields, get_error_fields
from rpd_plugin.registry import register
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import LatencyRow
from rpd_plugin.results.stored_model import Metric
from rpd_plugin.utils.image_tensors import array_to_images
from rpd_plugin.utils.precision import Precision


@register("latency")
class LatencyProtocol(EvaluationProtocol):
    """Times each detector at batch size 1 and at the full batch size. No timing is cached."""

    table_layout = "latency"
    requires_attacks = False
    target_fpr = None
    supports_workers = False

    def plan_tasks(self) -> Plan:
        fits = map(self.components.make_fit_spec, self.components.detectors)
        return plan_scoring(self.pipeline, {fit: [] for fit in fits})

    def load_rows(self, results: Results) -> Iterator[LatencyRow]:
        context = self.context
        shard = ProcessedShard.from_clean(max(context.shards["test"], key=len))
        batch_sizes = sorted({1, min(len(shard), self.pipeline.features.get_batch_size(shard))})
        low_precision = context.backbone.select_precision(self.config.precision)
        for fit in map(self.components.make_fit_spec, self.components.detectors):
            for precision in dict.fromkeys([Precision.FLOAT32, low_precision]):
                for batch_size in batch_sizes:
                    try:
                        fields = self._measure_latency(fit, precision, shard.pixels[:batch_size])
                    except DetectorError as error:
                        fields = get_error_fields(error)
                    yield LatencyRow(
                        **self._get_common_fields(fit) | fields,
                        precision=precision,
                        batch_size=batch_size,
                        device=context.device.type,
                    )

    @torch.no_grad()
    def _measure_latency(self, fit: FitSpec, precision: Precision, pixels: np.ndarray) -> RowFields:
        """Return the median and quartiles of the time for each image, and its encoder passes."""
        backbone, fitted = self.context.backbone, self.pipeline.fits.load(fit)
        models = self.context.get_detector_models(fitted.spec).with_precision(precision)
        detector, label = fitted.detector, fit.detector.label
        layers = get_required_layers(detector)
        warmup_count = 3 if backbone.device.type == "cuda" else 1
        milliseconds = []
        for _ in range(warmup_count + (20 if len(pixels) == 1 else 5)):
            start_time, passes_before = time.perf_counter(), models.count_passes()
            batch = Batch(array_to_images(pixels, backbone.device), models, layers=layers)
            with wrap_detector_errors(label):
                detector.views(batch)
            Batch.encode_together([batch])
            score_batch(label, detector, batch).cpu()
            milliseconds.append((time.perf_counter() - start_time) * 1000 / len(pixels))
        return {
            "ms_per_image": Metric(*np.percentile(milliseconds[warmup_count:], [50, 25, 75])),
            "encoder_passes": (models.count_passes() - passes_before) // len(pixels),
        }
