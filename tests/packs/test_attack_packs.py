"""Runs that export and import attack packs, compared with runs that attack."""

import hashlib
import json
import lzma
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import TINY_RESNET, TINY_VIT, WIDE_VIT, list_cache_entries

import rpd_plugin
from rpd_plugin import UsageError
from rpd_plugin.attacks.benign_transforms import GaussianBlur
from rpd_plugin.attacks.fgsm import FGSM
from rpd_plugin.attacks.pgd import PGD
from rpd_plugin.execution import attack_stage
from rpd_plugin.packs import archive
from rpd_plugin.protocols import leaderboard_defaults
from rpd_plugin.protocols.dry_run import estimate_run_cost
from rpd_plugin.protocols.request import make_request
from rpd_plugin.utils.image_tensors import compute_image_id

WEAK_FGSM = {"name": "fgsm", "label": "weak", "eps": "2/255"}
SETTINGS = {
    "detectors": ["pixel_statistic", "linear_probe"],
    "train_attacks": [{"name": "pgd", "steps": 3}],
    "attacks": [
        WEAK_FGSM,
        {"name": "pgd", "label": "targeted", "steps": 3, "targeted": True},
        {"name": "pgd_l2", "steps": 3},
        {"name": "patch", "steps": 3},
        {"name": "transfer", "steps": 2, "surrogate": TINY_RESNET, "limit": 6},
    ],
    "harmless": ["jpeg", "blur", "brightness"],
}
SMALL_SETTINGS = {"detectors": "random", "attacks": [WEAK_FGSM]}


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    """The result of a run with `SETTINGS`, and its pack."""
    directory = tmp_path_factory.mktemp("exported")
    file = directory / "all.rpdpack"
    return run(**SETTINGS, export_pack=file, cache_dir=directory / "cache"), file


@pytest.fixture
def pack(exported):
    return exported[1]


def read_members(file):
    with zipfile.ZipFile(file) as source:
        members = {name: source.read(name) for name in source.namelist()}
    return json.loads(members.pop("manifest.json")), members


def write_members(manifest, members):
    with zipfile.ZipFile("edited.rpdpack", "w") as target:
        for name, content in {"manifest.json": json.dumps(manifest), **members}.items():
            target.writestr(name, content)
    return "edited.rpdpack"


def find_entry(manifest, attack):
    return next(entry for entry in manifest["entries"] if entry["identity"]["attack"] == attack)


def read_values(block, members):
    values = np.frombuffer(lzma.decompress(members[f"{block['digest']}.xz"]), np.uint8)
    return values.reshape(-1, block["height"], block["width"], 3).copy()


def read_clean_images(dataset):
    images = np.concatenate([np.load(file)["images"] for file in dataset.glob("*.npz")])
    return {compute_image_id(image): image for image in images}


def count_by_source(results):
    records = results.provenance["attack_packs"]["attacks"]
    return {
        (each["attack_label"], each["split"]): (sum(each["imported"].values()), each["local"])
        for each in records
    }


def test_import_reproduces_rows_without_attack_or_surrogate(run, exported, monkeypatch):
    original, pack = exported
    for owner, name in (
        (PGD, "perturb"),
        (FGSM, "perturb"),
        (attack_stage, "load_auxiliary_model"),
    ):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    imported = run(**SETTINGS, packs=pack, export_pack="again.rpdpack", out="imported.json")
    assert 0 < original.rows[0]["attack_success"] < 1  # so there are failed attempts
    assert imported.rows == original.rows  # whose score ids are digests of the scores
    assert Path("again.rpdpack").read_bytes() == pack.read_bytes()

    provenance = rpd_plugin.load_results("imported.json").provenance
    digest = hashlib.sha256(pack.read_bytes()).hexdigest()[:32]
    assert provenance["attack_packs"]["files"] == {digest: "all.rpdpack"}
    assert digest in provenance["notes"][-1] and "attack_packs" not in original.provenance
    counts = count_by_source(imported)
    assert counts["weak", "test"] == (round(12 * original.rows[0]["clean_accuracy"]), 0)
    assert counts["blur", "train"] == (16, 0)
    # One pass for each clean image, and one for each import.
    import_count = sum(count for count, _ in counts.values())
    assert provenance["encoder_passes"] == 16 + 8 + 12 + 39 + import_count


def test_pack_holds_differences_and_no_scaled_clean_image(pack, dataset):
    (manifest, members), clean_images = read_members(pack), read_clean_images(dataset)
    (block,) = find_entry(manifest, "fgsm")["blocks"]
    assert set(np.unique(read_values(block, members).view(np.int8))) == {-2, 2}
    block = find_entry(manifest, "brightness")["blocks"][0]
    clean = np.stack([clean_images[attempt[0]] for attempt in block["attempts"]])
    assert abs(np.corrcoef(clean.ravel(), read_values(block, members).ravel())[0, 1]) < 0.1


def test_missing_images_and_attacks_are_attacked_locally(run, pack):
    settings = SETTINGS | {
        "test": 20,
        "attacks": [WEAK_FGSM, "mifgsm", {"name": "pgd", "steps": 4}],
    }
    mixed, local = run(**settings, packs=[pack]), run(**settings, cache_dir="other")
    for actual, expected in zip(mixed.rows, local.rows, strict=True):
        for field in ("attack_success", "n_adversarial", "median_margin", "auc"):
            assert actual[field] == pytest.approx(expected[field], abs=1e-4)
    counts = count_by_source(mixed)
    imported_count, local_count = counts["weak", "test"]
    assert 0 < imported_count <= 12 and 0 < local_count <= 8
    assert counts["mifgsm", "test"] == (0, imported_count + local_count)
    assert counts["blur", "test"] == (12, 8)
    reasons = {each.get("reason") for each in mixed.provenance["attack_packs"]["attacks"]}
    assert "`steps` is 3 in the pack and 4 in the run" in reasons


def test_several_packs_are_combined(run, pack):
    run(detectors="random", attacks="mifgsm", export_pack="second.rpdpack")
    results = run(detectors="random", attacks=[WEAK_FGSM, "mifgsm"], packs=[pack, "second.rpdpack"])
    assert [local for _, local in count_by_source(results).values()] == [0, 0]
    assert len(results.provenance["attack_packs"]["files"]) == 2


def test_imported_and_local_outcomes_have_separate_cache_entries(run, monkeypatch):
    with monkeypatch.context() as patch:  # a machine on which the attack has other outputs
        patch.setattr(FGSM, "perturb", lambda self, target: target.images)
        run(**SMALL_SETTINGS, export_pack="other.rpdpack", cache_dir="other")
    rates = [
        run(**SMALL_SETTINGS, packs=packs).rows[0]["attack_success"]
        for packs in ([], "other.rpdpack", [], "other.rpdpack")
    ]
    assert rates[0] == rates[2] > 0 and rates[1] == rates[3] == 0


def test_export_from_a_warm_cache_recomputes_deleted_pixels(run):
    run(**SMALL_SETTINGS, export_pack="first.rpdpack")
    for file in list_cache_entries("cache", "pixels"):
        file.unlink()
    run(**SMALL_SETTINGS, export_pack="second.rpdpack")
    assert Path("second.rpdpack").read_bytes() == Path("first.rpdpack").read_bytes()


def test_export_keeps_an_existing_file(run):
    Path("mine.rpdpack").write_text("mine")
    run(**SMALL_SETTINGS, export_pack="mine.rpdpack")
    assert Path("mine.old-1.rpdpack").read_text() == "mine"


def test_benign_transform_that_rounds_differently_is_corrected(run, exported, monkeypatch):
    blur = GaussianBlur.perturb
    monkeypatch.setattr(GaussianBlur, "perturb", lambda *arguments: blur(*arguments) + 0.6 / 255)
    assert run(**SETTINGS, packs=exported[1]).rows == exported[0].rows
    monkeypatch.setattr(GaussianBlur, "perturb", lambda *arguments: blur(*arguments) + 4 / 255)
    with pytest.raises(UsageError, match=r"output of blur .* is restored with the id"):
        run(**SETTINGS, packs=exported[1], cache_dir="other")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbones": [WIDE_VIT]}, "weights, preprocessing, classes or prompts differ"),
        ({"templates": ["a sketch of a {}"]}, "weights, preprocessing, classes or prompts differ"),
        ({"seeds": 1}, "the seed is 0 in the pack and 1 in the run"),
        ({"attacks": [WEAK_FGSM | {"eps": "3/255"}]}, r"`eps` is 0.0078\d+ in the pack and 0.011"),
        ({"attacks": [WEAK_FGSM | {"targeted": True}]}, "`targeted` is None in the pack and True"),
        ({"attacks": ["flow"]}, "the pack lacks this attack"),
        ({"precision": "low"}, "the precision is exact in the pack and low in the run"),
        ({"threat_model": "published"}, "8-bit images; got the published threat model"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mismatched_pack_is_refused_with_the_difference(run, pack, settings, message):
    with pytest.raises(UsageError, match=message):
        run(**SMALL_SETTINGS | settings, packs=pack)


def test_other_attack_version_is_refused(run, pack, monkeypatch):
    version = FGSM.version
    monkeypatch.setattr(FGSM, "version", version + 1)
    with pytest.raises(UsageError, match=f"version is {version} in the pack and {version + 1}"):
        run(**SMALL_SETTINGS, packs=pack)


@pytest.mark.parametrize(
    ("change", "updates_id", "message"),
    [
        (lambda values: values * 2, True, "exceeds the linf budget"),
        (lambda values: -values, True, "has the margin"),
        (lambda values: -values, False, "is restored with the id"),
        (lambda values: values[:, :8], False, "does not hold an array of shape"),
    ],
)
def test_edited_perturbations_are_refused(run, pack, dataset, change, updates_id, message):
    (manifest, members), clean_images = read_members(pack), read_clean_images(dataset)
    (block,) = find_entry(manifest, "fgsm")["blocks"]
    values = change(read_values(block, members))
    content = lzma.compress(values.tobytes())
    block["digest"] = hashlib.sha256(content).hexdigest()[:32]
    for attempt, difference in zip(block["attempts"], values, strict=True):
        if updates_id:
            attempt[2] = compute_image_id(clean_images[attempt[0]] + difference)
    file = write_members(manifest, members | {f"{block['digest']}.xz": content})
    with pytest.raises(UsageError, match=message):
        run(**SMALL_SETTINGS, packs=file)


def test_edited_records_do_not_change_the_success_rate(run, exported):
    original, pack = exported
    manifest, members = read_members(pack)
    entry = find_entry(manifest, "fgsm")
    attempts = entry["blocks"][0]["attempts"]
    for attempt in attempts:
        attempt[3] = True
    (row,) = run(**SMALL_SETTINGS, packs=write_members(manifest, members)).rows
    assert row["attack_success"] == original.rows[0]["attack_success"]
    assert "success=False here and success=True in the attack pack" in row["attack_warnings"][0]

    entry["skipped"].append(attempts[0][:2])  # declares a correctly classified image misclassified
    attempts[0][0] = "0" * 16
    results = run(**SMALL_SETTINGS, packs=write_members(manifest, members))
    assert results.rows[0]["attack_success"] == original.rows[0]["attack_success"]
    assert count_by_source(results)["weak", "test"] == (len(attempts) - 1, 1)


def test_damaged_file_is_refused_or_has_the_same_content(pack):
    content, expected = pack.read_bytes(), archive.read_pack(pack).entries
    file, refused_count = Path("damaged.rpdpack"), 0
    for index in np.random.default_rng(0).integers(len(content), size=100):
        file.write_bytes(content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :])
        try:
            assert archive.read_pack(file).entries == expected  # as for a changed ZIP date
        except UsageError:
            refused_count += 1
    assert refused_count > 80
    for truncated in (b"", content[: len(content) // 2]):
        file.write_bytes(truncated)
        with pytest.raises(UsageError, match="is not a valid attack pack"):
            archive.read_pack(file)


def test_later_format_and_oversized_block_are_refused(pack):
    manifest, members = read_members(pack)
    with pytest.raises(UsageError, match="format_version 2, from a later release"):
        archive.read_pack(Path(write_members(manifest | {"format_version": 2}, members)))
    manifest["entries"][0]["blocks"][0]["height"] = 10**9
    with pytest.raises(UsageError, match="expected at most 16777216 pixels"):
        archive.read_pack(Path(write_members(manifest, members)))


@pytest.mark.parametrize("limit", ["MAX_PACK_BYTES", "MAX_MANIFEST_BYTES"])
def test_oversized_pack_is_neither_read_nor_written(run, pack, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 500)
    for option in ({"packs": pack}, {"export_pack": "large.rpdpack"}):
        with pytest.raises(UsageError, match="at most 500 bytes"):
            run(**SMALL_SETTINGS, **option)
    assert not Path("large.rpdpack").exists()


@pytest.mark.parametrize(
    ("protocol", "options", "message"),
    [
        ("cross_attack", {"packs": "absent.rpdpack"}, "there is no attack pack"),
        ("cross_attack", {"packs": False}, "packs must be a list of files"),
        ("cross_attack", {"export_pack": "."}, "must be a file"),
        ("cross_attack", {"export_pack": "a", "threat_model": "published"}, "8-bit images"),
        ("equal_strength", {"export_pack": "a"}, "measures this machine's attacks"),
    ],
)
def test_invalid_pack_options_are_refused(run, protocol, options, message):
    with pytest.raises(UsageError, match=message):
        run(protocol, **options)


def test_dry_run_counts_only_verification_passes(dataset, pack):
    overrides = {"datasets": dataset, "backbones": TINY_VIT, "train": 16, "val": 8, "test": 12}
    passes = [
        estimate_run_cost(
            make_request("cross_attack", overrides | SMALL_SETTINGS, packs=packs, device="cpu")
        ).passes["attack and encode"]
        for packs in ([], [pack])
    ]
    assert passes[0] - passes[1] == 12  # the one step of FGSM on each test image


def test_fit_exports_and_imports(dataset, monkeypatch):
    settings = {"backbone": TINY_VIT, "train_attacks": ["fgsm"], "train": 8, "val": 4, "test": 4}
    original = rpd_plugin.fit("linear_probe", dataset, **settings, export_pack="fit.rpdpack")
    monkeypatch.setattr(FGSM, "perturb", lambda *_: pytest.fail("fgsm ran"))
    imported = rpd_plugin.fit(
        "linear_probe", dataset, **settings, packs="fit.rpdpack", cache_dir="other"
    )
    assert (imported.threshold, imported.expectations) == (
        original.threshold,
        original.expectations,
    )
    assert re.search(
        r"imported from fit.rpdpack \(\w{32}\).* 0 were", imported.training_record.note
    )


def test_workers_import_and_export(run, pack):
    run(**SMALL_SETTINGS, export_pack="expected.rpdpack", cache_dir="other")
    results = run(**SMALL_SETTINGS, packs=pack, export_pack="actual.rpdpack", devices="cpu")
    assert count_by_source(results)["weak", "test"][1] == 0
    assert Path("actual.rpdpack").read_bytes() == Path("expected.rpdpack").read_bytes()


def test_leaderboard_size_uses_the_committed_pack_and_counts(rpd, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(leaderboard_defaults, "LEADERBOARD_DIRECTORY", tmp_path / "boards")
    shutil.copytree(dataset, "data/cifar10")

    def run_leaderboard(*options, out="mine.json"):
        status, _, stderr = rpd(
            *("run", "cross_attack", "--size=leaderboard", "--dataset=cifar10", "--attack=fgsm"),
            *("--backbone", TINY_VIT, "--device=cpu", "--calibration=19", "--out", out, *options),
        )
        assert status == 0, stderr
        results = rpd_plugin.load_results(out)
        counts = tuple(results.rows[0][key] for key in ("n_train", "n_val", "n_test"))
        return counts, "attack_packs" in results.provenance

    run_leaderboard(
        *("--detector=msp", "--train=8", "--val=4", "--test=6"),
        "--export-pack=boards/packs/main.rpdpack",
        out="boards/cross_attack-cifar10-tiny.json",
    )
    Path("boards/packs/main.old-1.rpdpack").write_text("a backup, which is not read")
    assert run_leaderboard("--detector=logit_energy") == ((8, 4, 6), True)
    assert rpd("table", "boards", "mine.json")[0] == 0
    assert run_leaderboard("--detector=msp", "--no-pack") == ((8, 4, 6), False)
    assert run_leaderboard("--detector=msp", "--test=5") == ((8, 4, 5), True)
    assert run_leaderboard("--detector=msp", "--seed=1") == ((8, 4, 6), False)
    assert rpd("run", "cross_attack", "--pack=a", "--no-pack")[0] == 2


def test_committed_counts_of_the_main_leaderboard_are_the_default():
    file = leaderboard_defaults.LEADERBOARD_DIRECTORY / "worst_case-cifar10-ViT-B-32.json"
    row = json.loads(file.read_bytes())["rows"][0]
    config = make_request("worst_case", {"size": "leaderboard", "datasets": "cifar10"}).config
    assert (config.train, config.val, config.test) == (row["n_train"], row["n_val"], row["n_test"])
