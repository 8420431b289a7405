"""`rpd cache`: listing, filters and pruning."""

from support import TINY_VIT, list_cache_entries


def test_prune_deletes_only_selected_cache_entries(rpd, run, tmp_path):
    run(attacks=["mifgsm"], detectors=["msp"])
    cache_directory = tmp_path / "cache"
    cache_entries = list_cache_entries(cache_directory, "*")
    user_files = [next(iter(cache_entries)).with_name("notes.rpd"), cache_directory / "thesis.txt"]
    for file in user_files:
        file.write_text("user data")
    assert f"| {len(cache_entries)} " in rpd("cache")[1]

    rpd("cache", "--prune", "--dataset", "cifar10")
    rpd("cache", "--prune", "--older-than", 1)
    assert list_cache_entries(cache_directory, "*") == cache_entries

    rpd("cache", "--prune", "--dataset", "toy", "--backbone", TINY_VIT)
    remaining_files = [path for path in cache_directory.rglob("*") if path.is_file()]
    assert sorted(remaining_files) == sorted(user_files)
