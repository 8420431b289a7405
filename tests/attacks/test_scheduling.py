"""Attacks keep their batches full and do not synchronize a GPU inside a step."""

import pytest
import torch
from device_simulation import count_synchronizations, simulate_gpu
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, LinearClassifier, make_smooth_images
from torch.utils._python_dispatch import TorchDispatchMode

from rpd_plugin import Detector
from rpd_plugin.attacks import scheduling
from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.adaptive.defended_model import DefendedModel, GradientSource
from rpd_plugin.attacks.adaptive.objectives import make_joint_objective
from rpd_plugin.attacks.adaptive.optimizers import run_gradient_search
from rpd_plugin.attacks.factory import make_attack
from rpd_plugin.attacks.target import Target
from rpd_plugin.models.model_set import compute_attack_logits
from rpd_plugin.utils.image_tensors import compute_image_ids
from rpd_plugin.utils.seeding import PerImageGenerator
from rpd_plugin.utils.threat_model import ThreatModel


def make_target(model, images, **fields):
    """Return a target with the model's own labels, and the size of each call of its `logits`."""
    batch_sizes = []

    def compute_logits(batch):
        batch_sizes.append((len(batch), batch.requires_grad))
        return compute_attack_logits(model, batch)

    noise = PerImageGenerator.from_ids(compute_image_ids(images), 0, "", CPU)
    return Target(images, model(images).argmax(dim=1), compute_logits, noise, **fields), batch_sizes


def make_linear_target(image_count, **fields):
    """Return `make_target` for images whose margins differ widely."""
    weights = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0))
    images = make_smooth_images(image_count)
    model = LinearClassifier(3 * weights, -3 * (weights * images.mean(dim=0)).sum().item() + 0.1)
    return make_target(model, images, **fields)


def run_reference_cw(target, attack):
    """Return the attack's output for one image, with `torch.optim.Adam` and a plain loop."""
    clean = target.images
    latent = torch.atanh((2 * clean - 1) * (1 - 1e-6)).requires_grad_()
    optimizer = torch.optim.Adam([latent], attack.learning_rate)
    best_image, best_distance, reference_distance, stalled_steps = None, torch.inf, torch.inf, 0
    for _ in range(attack.steps):
        image = (latent.tanh() + 1) / 2
        candidate = target.quantize_if_required(image)
        margin_loss = target.compute_margin_loss(candidate, attack.confidence)
        optimizer.zero_grad()
        ((image - clean).square().sum() + attack.weight * margin_loss.relu()).backward()
        optimizer.step()
        if margin_loss < 0 and (distance := (candidate - clean).square().sum()) < best_distance:
            best_image, best_distance = candidate, distance
        if best_distance < 0.98 * reference_distance:
            reference_distance, stalled_steps = best_distance, 0
        elif best_image is not None and (stalled_steps := stalled_steps + 1) == attack.patience:
            break
    return ((latent.tanh() + 1) / 2 if best_image is None else best_image).detach()


def test_counter_sees_each_kind_of_synchronization():
    values = torch.arange(3.0)
    with count_synchronizations() as counts:
        (values * 2)[torch.tensor([0, 1])].sum()
        assert not counts
        bool(values.sum()), values.nonzero(), values[values > 0], values.tolist(), values.cpu()
    assert counts == dict.fromkeys(["_local_scalar_dense", "nonzero", "index", "tolist", "cpu"], 1)


@pytest.mark.parametrize(
    "name", ["pgd", "mifgsm", "pgd_l2", "flow", "low_frequency", "patch", "fgsm", "noise"]
)
def test_fixed_length_attack_never_synchronizes(classifier, name):
    target, _ = make_target(classifier, make_smooth_images(4))
    attack = make_attack(name, {} if name in ("fgsm", "noise") else {"steps": 3})
    with count_synchronizations() as counts:
        attack.perturb(target)
    assert not counts


def test_cw_stops_early_on_a_gpu_with_one_synchronization_in_five_steps(classifier, monkeypatch):
    simulate_gpu(monkeypatch, classifier.backbone, 256)
    target, calls = make_target(classifier, make_smooth_images(4))
    with count_synchronizations() as counts:
        make_attack("cw", {"confidence": 0, "patience": 5}).perturb(target)
    assert len(calls) < 100
    assert counts == {"_local_scalar_dense": len(calls) / 5}


def test_cw_refills_its_batch_on_a_gpu(classifier, monkeypatch):
    simulate_gpu(monkeypatch, classifier.backbone, 256)
    attack = make_attack("cw", {"patience": 5, "learning_rate": 0.0005})
    target, calls = make_linear_target(1024, batch_size=256)
    attack.perturb(target)
    sizes = [size for size, _ in calls]
    assert set(sizes) <= {16, 32, 64, 128, 256}
    assert sizes.count(256) * 256 > 0.9 * sum(sizes)
    calls.clear()
    for indices in torch.arange(1024).split(256):
        attack.perturb(target.select(indices))
    assert len(sizes) < 0.8 * len(calls)


@pytest.mark.parametrize("is_gpu", [False, True])
@pytest.mark.parametrize("batch_size", [3, None])
@pytest.mark.parametrize("threat_model", ThreatModel)
def test_cw_matches_the_reference_in_any_batch(monkeypatch, is_gpu, batch_size, threat_model):
    monkeypatch.setattr(scheduling, "is_asynchronous", lambda device: is_gpu)
    attack = make_attack(
        "cw", {"steps": 13, "patience": 3, "learning_rate": 0.001, "confidence": 4}
    )
    target, _ = make_linear_target(10, batch_size=batch_size, threat_model=threat_model)
    expected = torch.cat(
        [run_reference_cw(target.select(index), attack) for index in torch.arange(10).split(1)]
    )
    is_confident = target.compute_margin_loss(expected, attack.confidence) < 0
    assert is_confident.any() and not is_confident.all()
    torch.testing.assert_close(attack.perturb(target), expected)


def test_cw_makes_no_backward_pass_after_a_confident_iterate_on_a_cpu():
    target, calls = make_linear_target(1)
    make_attack("cw", {"patience": 20}).perturb(target)
    assert [has_gradient for _, has_gradient in calls[-20:]] == [False] * 20


@given(st.lists(st.integers(1, 12), min_size=1, max_size=40), st.integers(1, 40), st.booleans())
def test_every_image_gets_its_steps_within_the_batch_size(step_counts, batch_size, is_gpu):
    remaining_steps = torch.tensor(step_counts)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(scheduling, "is_asynchronous", lambda device: is_gpu)
        for indices, step_count in scheduling.iterate_active_batches(
            lambda: remaining_steps <= 0, max(step_counts), batch_size
        ):
            assert len(indices.unique()) == len(indices) <= batch_size
            active_count = min(batch_size, (remaining_steps > 0).sum())
            assert (remaining_steps[indices] > 0).sum() == active_count > 0
            remaining_steps[indices] -= step_count
    assert remaining_steps.max() <= 0
    assert is_gpu or not remaining_steps.any()


def test_autoattack_respects_the_batch_size_and_does_not_depend_on_it():
    attack = make_attack("autoattack", {"iterations": 3, "queries": 3, "eps": "1/255"})
    target, calls = make_linear_target(8, batch_size=3)
    images = attack.perturb(target)
    assert max(size for size, _ in calls) == 3
    assert 0 < (images != target.images).flatten(1).any(dim=1).sum() < 8
    torch.testing.assert_close(images, attack.perturb(make_linear_target(8)[0]))


@pytest.mark.parametrize(("stop_early", "expected"), [(False, 0), (True, 1)])
def test_adaptive_step_synchronizes_only_to_poll_for_evasions(models, stop_early, expected):
    detector = Detector()
    detector.backbone = models.backbone
    images = make_smooth_images(4)
    labels = models.victim(images).argmax(dim=1)

    def count_for_steps(step_count):
        model = DefendedModel(
            detector,
            lambda batch: batch.logits[:, 0],
            models,
            None,
            torch.arange(3.0),
            -1e9,
            images,
        )
        state = AttackState(model, list("abcd"), images, labels, ThreatModel.REALISTIC, 0)
        objective = make_joint_objective(state, GradientSource.SCORE)
        with count_synchronizations() as counts:
            run_gradient_search(
                state, state.all_indices, 0.1, objective, [0.01] * step_count, stop_early=stop_early
            )
        return counts.total()

    assert count_for_steps(3) - count_for_steps(2) == expected


def test_random_draw_takes_the_same_operators_for_any_batch_size():
    def list_operators(image_count):
        operators = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                operators.append(operator)
                return operator(*args, **kwargs or {})

        with Recorder():
            PerImageGenerator.from_ids(["a"] * image_count, 0, "", CPU).normal(3, 4, 4)
        return operators

    assert list_operators(256) == list_operators(2) != []
