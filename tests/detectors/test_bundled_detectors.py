"""The bundled detectors, against reference implementations and the interface's requirements."""

import inspect
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage, special
from sklearn.covariance import ShrunkCovariance
from sklearn.neighbors import KernelDensity, NearestNeighbors
from support import PerturbedSplit, make_smooth_images

from rpd_plugin import Batch, registry
from rpd_plugin.detectors.lifecycle import (
    deserialize_detector,
    fit_detector,
    score_batch,
    serialize_detector,
)
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.transforms import Median
from rpd_plugin.utils.gradients import compute_gradient

BUNDLED_DETECTOR_NAMES = [entry.name for entry in registry.list_entries("detector")]


def fit_bundled_detector(name, models):
    options = {"steps": 20} if name == "view_and_texture" else {}
    return fit_detector(
        DetectorSpec.from_options(name, options),
        models.backbone,
        PerturbedSplit(models, 1),
        PerturbedSplit(models, 2),
        0,
    )


@pytest.mark.parametrize("name", BUNDLED_DETECTOR_NAMES)
def test_scores_are_batch_independent_serializable_and_differentiable(name, models):
    detector = fit_bundled_detector(name, models)
    images = make_smooth_images(4, seed=3)

    def score(images, detector=detector):
        return score_batch(name, detector, Batch(images, models))

    single_image_scores = torch.cat([score(image[None]) for image in images])
    torch.testing.assert_close(score(images), single_image_scores, rtol=2e-3, atol=1e-4)
    state = serialize_detector(detector)
    assert '"module"' not in json.dumps(state.metadata)  # no class names
    loaded = deserialize_detector(DetectorSpec.from_options(name, {}), models.backbone, state)
    assert torch.equal(score(images, loaded), score(images))
    if not detector.control:
        gradient = compute_gradient(score, images)
        assert gradient.isfinite().all() and gradient.flatten(1).any(dim=1).all()


@pytest.fixture
def embedded_batch(models):
    """Return a batch, its embeddings, and those of the clean training images."""
    batch = Batch(make_smooth_images(6, seed=3), models)
    return (
        batch,
        batch.embedding.double().numpy(),
        PerturbedSplit(models, 1).clean_batch.embedding.double().numpy(),
    )


def test_knn_and_lid_match_scikit_learn_neighbors(models, embedded_batch):
    batch, embeddings, references = embedded_batch
    distances, _ = NearestNeighbors(n_neighbors=5).fit(references).kneighbors(embeddings)
    knn, lid = (
        fit_bundled_detector(f"geodetect_{name}", models).compute_statistic(batch, 5)
        for name in ("knn", "lid")
    )
    np.testing.assert_allclose(knn, distances.mean(axis=1), rtol=1e-3)
    np.testing.assert_allclose(
        lid, -1 / np.log(distances / distances[:, -1:]).mean(axis=1), rtol=1e-2
    )


def test_kde_matches_scikit_learn(models, embedded_batch):
    batch, embeddings, references = embedded_batch
    density = KernelDensity(bandwidth=0.2).fit(references).score_samples(embeddings)
    constant = embeddings.shape[1] / 2 * np.log(2 * np.pi * 0.2**2)
    actual = fit_bundled_detector("geodetect_kde", models).compute_statistic(batch, 0.2)
    np.testing.assert_allclose(actual, -density - constant, atol=1e-3)


def test_mahalanobis_matches_scikit_learn(models, embedded_batch):
    batch, embeddings, references = embedded_batch
    squared_distances = ShrunkCovariance(shrinkage=0.3).fit(references).mahalanobis(embeddings)
    actual = fit_bundled_detector("geodetect_mahalanobis", models).compute_statistic(batch, 0.3)
    np.testing.assert_allclose(actual, np.sqrt(squared_distances), rtol=1e-3)


def test_msp_is_the_log_odds_of_the_top_class(models, embedded_batch):
    detector = fit_bundled_detector("msp", models)
    batch = embedded_batch[0]
    detector.sign_and_temperature = (1, 10.0)
    max_probabilities = special.softmax(batch.logits.double().numpy() / 10, axis=1).max(axis=1)
    np.testing.assert_allclose(detector.score(batch), special.logit(max_probabilities), atol=1e-5)


def test_padding_matches_numpy_reference(models, embedded_batch):
    batch, embeddings, _ = embedded_batch
    padded = np.pad(batch.resized.images.numpy(), [(0, 0), (0, 0), (32, 32), (32, 32)])
    padded_embeddings = Batch(torch.tensor(padded), models).embedding.numpy()
    actual = fit_bundled_detector("padding", models).score(batch)
    np.testing.assert_allclose(actual, 1 - (padded_embeddings * embeddings).sum(axis=1), atol=1e-5)


def test_feature_squeezing_matches_scipy_reference(models, embedded_batch):
    batch = embedded_batch[0]
    pixels = batch.images.numpy()
    squeezed = [np.round(pixels * 31) / 31, ndimage.median_filter(pixels, size=(1, 1, 2, 2))]
    np.testing.assert_array_equal(Median(2)(batch.images), squeezed[1])
    original_probabilities, *squeezed_probabilities = (
        models.victim(torch.tensor(x)).softmax(dim=1) for x in (pixels, *squeezed)
    )
    expected = np.max(
        [
            (probabilities - original_probabilities).abs().sum(dim=1).numpy()
            for probabilities in squeezed_probabilities
        ],
        axis=0,
    )
    np.testing.assert_allclose(
        fit_bundled_detector("feature_squeezing", models).score(batch), expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["rpd", "linear_probe", "layer_mahalanobis", "pixel_statistic"])
def test_trained_detectors_separate_noisy_from_clean_images(name, models):
    detector = fit_bundled_detector(name, models)
    held_out = PerturbedSplit(models, 3)
    clean_scores = detector.score(held_out.clean_batch)
    noisy_scores = detector.score(held_out.attacked_batch)
    assert (noisy_scores > clean_scores).float().mean() > 0.6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inverse_regularization", [0.01, 1.0])
def test_logistic_regression_reaches_the_optimum_of_its_balanced_loss(inverse_regularization):
    module = inspect.getmodule(registry.get_entry("detector", "layer_mahalanobis").cls)
    features = (
        torch.randn(40, 3, generator=torch.manual_seed(0)) + (torch.arange(40) >= 30)[:, None]
    )
    weights, bias = module.fit_logistic_regression(
        features[:30], features[30:], inverse_regularization
    )
    logits = features @ weights.requires_grad_() + bias
    loss = 20 * (F.softplus(logits[:30]).mean() + F.softplus(-logits[30:]).mean())
    (loss_gradient,) = torch.autograd.grad(inverse_regularization * loss, weights)
    penalty_gradient = weights * features.var(dim=0)
    torch.testing.assert_close(-loss_gradient, penalty_gradient.detach(), rtol=0.02, atol=1e-3)
