"""Each signal of `view_and_texture`, against a formula or a case whose answer is known."""

import numpy as np
import pytest
import torch
from sklearn.covariance import ShrunkCovariance
from support import LinearClassifier, PerturbedSplit, make_smooth_images

from rpd_plugin import Batch, UsageError
from rpd_plugin.detectors.lifecycle import fit_detector
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.metrics.detection import compute_auroc
from rpd_plugin.models.model_set import ModelSet


def fit_view_and_texture(models, perturbation=None, **options):
    train, val = (PerturbedSplit(models, seed, perturbation) for seed in (1, 2))
    spec = DetectorSpec.from_options("view_and_texture", {"steps": 10} | options)
    return fit_detector(spec, models.backbone, train, val, 0)


def make_second_view(batch):
    flipped = batch.resized.images.numpy()[..., ::-1]
    return Batch(torch.tensor(np.pad(flipped, [(0, 0), (0, 0), (32, 32), (32, 32)])), batch.models)


def test_label_and_drift_signals_match_their_formulas(models):
    batch = Batch(make_smooth_images(6, seed=3), models)
    clean = PerturbedSplit(models, 1).clean_batch
    label, drift, _ = fit_view_and_texture(models).compute_signals(batch).T
    for logits, view_logits, actual in zip(
        batch.logits, make_second_view(batch).logits, label, strict=True
    ):
        prediction = int(logits.argmax())
        runner_up = max(
            set(range(len(logits))) - {prediction}, key=lambda index: view_logits[index]
        )
        expected = (logits[prediction] - logits[runner_up]) / 2 - (
            view_logits[prediction] - view_logits[runner_up]
        )
        assert actual.item() == pytest.approx(expected.item(), abs=1e-3)
    clean_drifts = (clean.embedding - make_second_view(clean).embedding).double()
    drifts = (batch.embedding - make_second_view(batch).embedding).double()
    squared_distances = ShrunkCovariance(shrinkage=0.3).fit(clean_drifts).mahalanobis(drifts)
    np.testing.assert_allclose(drift, np.log(squared_distances), atol=5e-3)


def test_score_sums_softplus_of_signals_standardized_on_validation(models):
    detector = fit_view_and_texture(models)
    batch = Batch(make_smooth_images(6, seed=3), models)
    clean_signals = detector.compute_signals(PerturbedSplit(models, 2).clean_batch).numpy()
    z_scores = (
        detector.compute_signals(batch).numpy() - clean_signals.mean(axis=0)
    ) / clean_signals.std(axis=0)
    initial_pass_count = models.backbone.passes
    scores = detector.score(Batch(batch.images, models))
    assert models.backbone.passes - initial_pass_count == 2 * len(batch)
    np.testing.assert_allclose(scores, np.logaddexp(0, z_scores).sum(axis=1), rtol=1e-3)
    subjects = np.array(["label", "embedding", "pixels"])[z_scores.argmax(axis=1)]
    assert [line.split()[1] for line in detector.explain(batch)] == list(subjects)


def test_texture_separates_pattern_from_noise_at_unseen_magnitude(models):
    def sample_signs(*shape, seed):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).sign()

    def sample_chroma_pattern(shape, seed):
        return (
            sample_signs(shape[0], 1, *shape[2:], seed=seed)
            * torch.tensor([1, -1, 1])[:, None, None]
        )

    detector = fit_view_and_texture(
        models,
        lambda shape, seed: sample_chroma_pattern(shape, seed) / 255,
        signals="texture",
        steps=150,
    )
    clean = make_smooth_images(40, side=48, seed=3)
    noisy, patterned = (
        detector.score(Batch(clean + perturbation * 8 / 255, models)).numpy()
        for perturbation in (
            sample_signs(*clean.shape, seed=4),
            sample_chroma_pattern(clean.shape, 5),
        )
    )
    assert compute_auroc(noisy, patterned) > 0.99


@pytest.mark.parametrize("size", [(1, 1), (2, 500), (700, 900)])
def test_score_is_finite_for_any_image_size(models, size):
    assert (
        fit_view_and_texture(models).score(Batch(torch.rand(1, 3, *size), models)).isfinite().all()
    )


def test_label_signal_supports_victim_with_fixed_input_size(models):
    victim = LinearClassifier(torch.randn(3, 16, 16, generator=torch.manual_seed(0)), 0)
    fixed_size_models = ModelSet(models.backbone, victim)
    scores = fit_view_and_texture(fixed_size_models, signals="label").score(
        Batch(make_smooth_images(6, seed=3), fixed_size_models)
    )
    assert len(scores.unique()) == 6


@pytest.mark.parametrize("options", [{"signals": []}, {"signals": ["color"]}, {"steps": 0.5}])
def test_invalid_option_is_named_in_error(run, options):
    with pytest.raises(UsageError, match=f"{next(iter(options))} must be"):
        run(detectors=[{"name": "view_and_texture", **options}])
