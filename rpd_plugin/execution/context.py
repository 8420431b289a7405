"""The data, models and cache of one experiment."""

import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from rpd_plugin.attacks.precomputed import read_precomputed_clean_images
from rpd_plugin.cache.keys import CacheKeyBuilder
from rpd_plugin.cache.store import CacheStore
from rpd_plugin.datasets.base import Dataset
from rpd_plugin.datasets.gallery import split_off_gallery
from rpd_plugin.datasets.splits import (
    ImageRef,
    exclude_fitted_images,
    split_dataset,
    split_pooled_dataset,
)
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import DetectorError, UsageError
from rpd_plugin.execution.gallery_encoding import load_gallery
from rpd_plugin.execution.sharding import Shard, create_shards
from rpd_plugin.execution.specs import AttackSpec, ExperimentSpec, ImageSetSpec, RuntimeConfig
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.models.prompts import ClassPrompts, make_class_prompts
from rpd_plugin.models.victim_loading import VictimModel, load_victim
from rpd_plugin.models.victim_probing import get_probe_image_count
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.devices import resolve_device
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.image_tensors import array_to_images
from rpd_plugin.utils.seeding import derive_seed


class ExperimentContext:
    """What all stages share. Constructing it splits the dataset and loads the models.

    Attributes:
        classes: The prompts of each class, or None for a retrieval task.
        splits: The images of each split, by name.
        shards: The same images, grouped into shards.
        models: The models in float32, which verify attacks.
        detector_models: The models that detectors read.
        label_notes: What `LabelCheckTask` has found.
    """

    def __init__(self, spec: ExperimentSpec, runtime: RuntimeConfig, dataset: Dataset) -> None:
        self.spec = spec
        self.data_dir = runtime.data_dir
        self.packs = runtime.packs
        self.dataset = dataset
        self.gallery_images: list[ImageRef] = []
        self.classes: ClassPrompts | None = None
        if spec.task == "retrieval":
            self.dataset, self.gallery_images = split_off_gallery(dataset, spec.gallery_size)
        else:
            prompts = spec.prompts and {name: spec.prompts[name] for name in dataset.classes}
            self.classes = make_class_prompts(prompts or dataset.classes, spec.templates)
        self.dataset_name = spec.dataset if isinstance(spec.dataset, str) else "custom"
        self._exclusion_notes: list[str] = []
        self.splits = self._split_dataset()
        self.device = resolve_device(runtime.device)
        self.backbone = get_shared_backbone(spec.backbone, self.device)
        self.shards = {
            name: create_shards(name, images, self.backbone.batch_size)
            for name, images in self.splits.items()
        }
        self._persistent_store = CacheStore(runtime.cache_dir)
        self.keys = CacheKeyBuilder(
            dataset_name=Path(self.dataset_name).name,
            backbone_name=spec.backbone,
            backbone_fingerprint=self.backbone.fingerprint,
            victim_fingerprint=None,
            device_type=self.device.type,
            threat_model=spec.threat_model,
            seed=spec.seed,
        )
        self.victim = self._load_victim()
        self.keys = replace(self.keys, victim_fingerprint=self.victim.fingerprint)
        self.models = ModelSet(self.backbone, self.victim.classifier)
        self.detector_models = self.models
        if spec.low_precision_detectors:
            self.detector_models = self.models.with_precision(self.backbone.low_precision)
        self.label_notes: list[str] = []
        self._models_by_detector: dict[DetectorSpec, ModelSet] = {}

    def get_store(self, *, is_reusable: bool = True) -> CacheStore:
        """Return the persistent store, or a temporary one if a key cannot cover all inputs.

        That is so for a plugin with no version, and for any entry if the victim is a module.
        """
        if is_reusable and self.victim.fingerprint is not None:
            return self._persistent_store
        return self._temporary_store

    def get_detector_models(self, spec: DetectorSpec) -> ModelSet:
        """Return `detector_models` with the auxiliary models of `spec`, loading them once."""
        if spec not in self._models_by_detector:
            try:
                names = spec.build(self.backbone).auxiliary_models
            except DetectorError:  # the fit stage reports it
                names = {}
            models = self.detector_models.with_auxiliary_models(names, self.classes, self.data_dir)
            self._models_by_detector[spec] = models
        return self._models_by_detector[spec]

    def list_shards(self, image_set: ImageSetSpec) -> list[Shard]:
        """Return the shards that hold images of `image_set`."""
        shards = self.shards[image_set.split]
        return [shard for shard in shards if len(self.select_rows(shard, image_set.attack))]

    def select_rows(self, shard: Shard, spec: AttackSpec | None) -> np.ndarray:
        """Return the rows of `shard` that are within the image limit of `spec`.

        Those are the first images of a split, except in the training split, where the attack's
        settings select the starting index, so that different attacks cover different images.
        """
        if spec is None or spec.image_limit is None:
            return np.arange(len(shard))
        start, image_count = 0, len(self.splits[shard.split])
        if shard.split == "train":
            start = derive_seed(spec.name, spec.attack.get_config()) % image_count
        return np.flatnonzero((shard.split_indices - start) % image_count < spec.image_limit)

    def list_notes(self) -> list[str]:
        """Return what a reader of the results must know about the dataset and the victim."""
        notes = [*filter(None, [self.dataset.note]), *self.victim.notes, *self.label_notes]
        notes += self._exclusion_notes
        if self.classes is None:
            notes.append(f"The gallery has {len(self.dataset.classes):,} images.")
        elif self.spec.templates or self.spec.prompts:
            prompt_count = sum(map(len, self.classes.values()))
            notes.append(f"The victim uses {prompt_count:,} custom prompts.")
        return notes

    def resize_for_threat_model(self, images: Tensor) -> Tensor:
        """Return `images` at the resolution at which the attacker changes them."""
        if self.spec.threat_model.is_quantized:
            return images
        return self.backbone.preprocess.resize(images)

    @cached_property
    def images_digest(self) -> str:
        """The digest of the ordered ids and labels of the images on which an AUROC depends."""
        return hash_values(
            [
                [(image.id, image.label) for image in self.splits[name]]
                for name in ("train", "val", "test")
            ]
        )

    @property
    def setup_digest(self) -> str:
        """The digest of the models, images and labels. Comparable runs have the same one."""
        return hash_values(
            self.backbone.fingerprint, self.victim.weights_digest, self.images_digest
        )

    @cached_property
    def _temporary_store(self) -> CacheStore:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="rpd-")
        return CacheStore(Path(self._temporary_directory.name))

    def _load_victim(self) -> VictimModel:
        """Return the spec's victim, or the search of `gallery_images` if there are any."""
        source, names = self.spec.victim, self.dataset.classes
        if self.gallery_images:
            store = self._persistent_store
            source = load_gallery(names, self.gallery_images, self.backbone, store, self.keys)
        victim = load_victim(
            source, self.backbone, self.classes or names, self.data_dir, self._load_probe_images()
        )
        reads_prompts = isinstance(victim.module, ZeroShotClassifier) and victim.fingerprint
        if (self.spec.templates or self.spec.prompts) and not reads_prompts:
            raise UsageError(
                f"prompts apply only to a zero-shot victim; got {victim.name}. Remove them."
            )
        return victim

    def _load_probe_images(self) -> Tensor:
        """Return the first test images, which do not depend on the sizes of the splits."""
        shard = self.shards["test"][0]
        images = shard.images[: get_probe_image_count(shard.image_size)]
        return array_to_images(replace(shard, images=images).load_pixels(), self.device)

    def _split_dataset(self) -> dict[str, list[ImageRef]]:
        """Return the four standard splits, and one for each of the spec's source files."""
        spec, dataset, name = self.spec, self.dataset, self.dataset_name
        if spec.split_sizes is None:
            splits = split_pooled_dataset(dataset, name, spec.seed, spec.min_calibration_size)
        else:
            splits = split_dataset(
                dataset,
                name,
                spec.split_sizes,
                min_calibration_size=spec.min_calibration_size,
                allow_smaller=spec.allow_smaller_splits,
            )
        fitted_ids = {image.id for key in ("train", "val", "calibration") for image in splits[key]}
        for file in spec.source_files:
            images = read_precomputed_clean_images(file, dataset)
            splits[file] = exclude_fitted_images(images, fitted_ids, file)
            if excluded_count := len(images) - len(splits[file]):
                self._exclusion_notes.append(
                    f"{excluded_count} images of {Path(file).name} were excluded, because they are "
                    "duplicates or the detectors were fitted or calibrated on them."
                )
        return splits
