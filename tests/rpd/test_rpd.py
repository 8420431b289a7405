"""The response profile, against a naive NumPy implementation of its formulas."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from support import PerturbedSplit, make_smooth_images

from rpd_plugin import UsageError
from rpd_plugin.detectors.lifecycle import fit_detector
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.metrics.detection import compute_auroc
from rpd_plugin.rpd import head as head_module
from rpd_plugin.rpd.detector import VIEWS
from rpd_plugin.rpd.features import GROUPS, ResponseProfile, get_feature_names
from rpd_plugin.rpd.graph import PromptGraph
from rpd_plugin.rpd.head import ClassifierHead, compute_paired_loss, train_head
from rpd_plugin.rpd.prompts import read_prompts


def compute_reference_features(prompts, sizes, clean, raw, views):
    count = len(prompts)
    category_indices = np.split(np.arange(count), np.cumsum(sizes)[:-1])
    adjacency = np.zeros((count, count))
    for i in range(count):
        others = sorted((j for j in range(count) if j != i), key=lambda j: -prompts[i] @ prompts[j])
        for j in others[:8]:
            adjacency[i, j] = adjacency[j, i] = max(prompts[i] @ prompts[j], 0)
    degrees = np.diag(adjacency.sum(axis=1))

    def compute_masses(s):
        return np.array(
            [sum(max(0, s[i] / np.linalg.norm(s)) for i in indices) for indices in category_indices]
        )

    def compute_entropy(s):
        return -sum(p * math.log(p) for p in compute_masses(s) / compute_masses(s).sum() if p > 0)

    z = raw / np.linalg.norm(raw)
    s = prompts @ z
    unit = s / np.linalg.norm(s)
    mass_fractions = sorted(compute_masses(s) / compute_masses(s).sum())
    features = list(compute_masses(s))
    for summary in (np.mean, np.std, np.max):
        features += [summary(unit[indices]) for indices in category_indices]
    features += [
        compute_entropy(s),
        mass_fractions[-1] - mass_fractions[-2],
        s @ (degrees - adjacency) @ s,
    ]
    roughness = [
        sum(adjacency[i, j] * (s[i] - s[j]) ** 2 for j in range(count)) for i in range(count)
    ]
    features += [
        max(roughness),
        np.mean(roughness),
        np.var(roughness),
        np.mean(sorted(roughness)[-8:]),
    ]
    diffused = s
    for _ in range(3):
        diffused = 0.85 * diffused + 0.15 * np.linalg.inv(degrees) @ adjacency @ diffused
    cosine = diffused @ s / np.linalg.norm(diffused) / np.linalg.norm(s)
    features += [np.linalg.norm(diffused - s), cosine, compute_entropy(diffused)]
    for k in np.argsort(-compute_masses(s))[:2]:
        responses = clean @ prompts[category_indices[k]].T
        sample = np.atleast_2d(np.cov(responses.T, bias=True))
        covariance = 0.8 * sample + 0.2 * np.diag(np.diag(sample)) + 1e-3 * np.eye(len(sample))
        offset = s[category_indices[k]] - responses.mean(axis=0)
        features.append(offset @ np.linalg.inv(covariance) @ offset)
    features.append(np.mean([z @ view for view in views]))
    features.append(np.mean([np.linalg.norm(s - prompts @ view) for view in views]))
    return [*features, np.linalg.norm(raw)]


def sample_embeddings(count, seed):
    """Return unit vectors with a common mean direction, as CLIP gives."""
    noise = torch.randn(count, 24, generator=torch.Generator().manual_seed(seed))
    return F.normalize(noise + 0.7, dim=1)


@pytest.mark.parametrize("sizes", [[10] * 7, [3, 1, 9]])
def test_every_feature_matches_its_formula(sizes):
    prompts = sample_embeddings(sum(sizes), 0)
    clean = sample_embeddings(40, 1)
    raw = 9 * sample_embeddings(5, 2)
    views = [sample_embeddings(5, seed) for seed in (3, 4, 5)]
    actual = ResponseProfile.fit(prompts, sizes, 8, clean)(raw, views, GROUPS)
    assert actual.shape == (5, 4 * len(sizes) + 15)
    for row in range(5):
        arrays = [
            tensor.double().numpy() for tensor in (clean, raw[row], torch.stack(views)[:, row])
        ]
        expected = compute_reference_features(prompts.double().numpy(), sizes, *arrays)
        np.testing.assert_allclose(actual[row], expected, rtol=2e-4, atol=1e-6)


@given(st.integers(0, 1000), st.floats(-1, 1))
def test_constant_response_has_zero_roughness(seed, level):
    graph = PromptGraph.from_embeddings(sample_embeddings(20, seed), 8)
    constant = torch.full((1, 20), level)
    assert graph.compute_roughness(constant).abs().max() < 1e-6
    torch.testing.assert_close(graph.diffuse_responses(constant), constant, atol=1e-5, rtol=0)


def test_views_match_their_definitions():
    images = make_smooth_images(1, 12)
    shifted, blurred, low_contrast = (view(images)[0].numpy() for view in VIEWS)
    pixels = images[0].numpy()
    kernel = np.exp(-np.add.outer([1, 0, 1], [1, 0, 1]) / (2 * 0.7**2))
    means = pixels.mean(axis=(1, 2), keepdims=True)
    np.testing.assert_array_equal(shifted, np.roll(pixels, (1, 1), axis=(1, 2)))
    expected = ndimage.convolve(pixels, kernel[None] / kernel.sum(), mode="constant")
    np.testing.assert_allclose(blurred, expected, atol=1e-6)
    np.testing.assert_allclose(low_contrast, means + 0.99 * (pixels - means), atol=1e-6)


def test_paired_loss_matches_its_formula():
    attacked = 0.5
    clean = 0.25
    entropy = (math.log1p(math.exp(-attacked)) + math.log1p(math.exp(clean))) / 2
    loss = compute_paired_loss(torch.tensor([[attacked], [clean]]))
    assert loss.item() == pytest.approx(entropy + 1e-3 * (1 - attacked + clean))


def test_head_approaches_optimal_auc_with_few_pairs():
    torch.manual_seed(0)
    clean, attacked = torch.randn(2, 2200, 6) * 50
    attacked[:, 0] += 100  # two standard deviations: the best AUC is Φ(√2) = 0.921
    head = ClassifierHead(clean[:100])
    pairs = torch.stack([attacked[:100], clean[:100]])
    train_head(head, pairs, clean[:0], (clean[100:200], attacked[100:200]))
    with torch.no_grad():
        assert compute_auroc(head(clean[200:]), head(attacked[200:])) > 0.89


def test_training_stops_six_epochs_after_the_last_auc_gain_above_1e_4(monkeypatch):
    aucs = iter([0.8, 0.9, *[0.90009] * 28])
    biases = []

    def get_auc(*_):
        biases.append(head.network[-1].bias.item())
        return next(aucs)

    monkeypatch.setattr(head_module, "compute_auroc", get_auc)
    pairs = torch.randn(2, 10, 3, generator=torch.Generator().manual_seed(0))
    head = ClassifierHead(pairs[1])
    train_head(head, pairs, pairs[0, :0], tuple(pairs))
    assert len(set(biases)) == 8
    assert head.network[-1].bias.item() == biases[1]


def test_pairs_per_batch_sets_the_batch_size(models, monkeypatch):
    shapes = set()

    def record_shape(logits):
        shapes.add(tuple(logits.shape))
        return logits.sum()

    monkeypatch.setattr(head_module, "compute_paired_loss", record_shape)
    monkeypatch.setattr(head_module, "MAX_EPOCHS", 1)
    spec = DetectorSpec.from_options("rpd_one_view", {"pairs_per_batch": 20})
    fit_detector(spec, models.backbone, PerturbedSplit(models, 1), PerturbedSplit(models, 2), 0)
    assert shapes == {(2, 20), (2, 10)}  # of 30 pairs
    with pytest.raises(UsageError, match="pairs_per_batch must be a positive integer; got 0"):
        spec.cls(pairs_per_batch=0).validate()


@pytest.mark.parametrize("name", ["default", "reworded", "meaningless"])
def test_bundled_prompts_have_7_categories_of_10(name):
    prompts = read_prompts(name)
    assert [len(set(texts)) for texts in prompts.values()] == [10] * 7
    assert len(get_feature_names(list(prompts), GROUPS)) == 43


def test_prompt_file_is_parsed_and_validated(tmp_path):
    file = tmp_path / "my prompts.yaml"
    file.write_bytes("\ufeffTemplate: 'un {}'\r\n\r\ncafé: [thé, lait]\r\nmer: [port]\r\n".encode())
    assert read_prompts(str(file)) == {"café": ["un thé", "un lait"], "mer": ["un port"]}
    file.write_text("answers: [yes, no]\nother: [a]")
    with pytest.raises(UsageError, match="Quote it"):
        read_prompts(str(file))
