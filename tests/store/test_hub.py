"""These tests run pull, ls and rm against a hub on loopback."""

import json
import os
import shutil
from pathlib import Path

import pytest

from llmrun.store.catalogue import catalogue
from tests.support import safetensors_model, tiny, tiny_heads, tiny_vision
from tests.support.hub import SocksProxy, running, running_hub
from tests.support.processes import run_cli
from tests.support.sockets import closed_port

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tiny_path):
    with running_hub() as hub:
        hub.repos["me/tiny"] = {"t-Q4_K_M.gguf": tiny_path.read_bytes(), "t-Q8_0.gguf": tiny_path.read_bytes() + b"\0"}
        yield hub


@pytest.fixture
def cli(hub, tmp_path):
    def run(*args, status=0, online=True, **variables):
        endpoint = hub.url if online else f"http://{closed_port()}"
        env = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
        env |= {"HF_HOME": str(tmp_path / "hf"), "LLMRUN_HOME": str(tmp_path / "home")}
        result = run_cli(*args, env=env | variables)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result

    return run


def publish(hub, repo, folder, prefix=""):
    hub.repos.setdefault(repo, {}).update({prefix + file.name: file.read_bytes() for file in folder.iterdir()})


def stored_bytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file() and path.name != "CACHEDIR.TAG")


def test_pull_takes_all_shards_of_a_sensible_quant_and_then_needs_no_network(hub, cli, tmp_path):
    folder = tmp_path / "shards"
    folder.mkdir()
    tiny.write("llama", folder / "t-Q4_K_M.gguf", shards=3)
    hub.repos["me/split"] = {"t-Q2_K.gguf": b"2", "t-F16.gguf": b"16"}
    publish(hub, "me/split", folder, "Q4_K_M/")

    assert "100%" in cli("pull", "me/split").stderr
    assert [name for name, _ in hub.downloads] == [f"Q4_K_M/t-Q4_K_M-0000{shard}-of-00003.gguf" for shard in (1, 2, 3)]
    assert "me/split:Q4_K_M" in cli("ls", online=False).stdout
    assert cli("chat", "me/split", "-p", "hi", "-n", 5, "--seed", 1, online=False).stdout.strip()
    cli("rm", "me/split", online=False)
    assert (cli("ls").stdout, stored_bytes(tmp_path / "hf")) == ("", 0)


@pytest.mark.parametrize(("ranges", "lists_sizes"), [(True, True), (False, True), (True, False)])
def test_a_download_cut_at_half_resumes_in_the_next_run(hub, cli, tiny_path, ranges, lists_sizes):
    hub.lists_sizes = lists_sizes
    hub.ranges = ranges
    half = tiny_path.stat().st_size // 2
    hub.stop_at = half
    assert "what has arrived is kept" in cli("pull", "me/tiny", status=1).stderr
    assert cli("ls").stdout == ""
    hub.stop_at = None
    hub.downloads = []
    assert Path(cli("pull", "me/tiny").stdout.strip()).read_bytes() == tiny_path.read_bytes()
    assert hub.downloads == [("t-Q4_K_M.gguf", half if ranges else 0)]


def test_rm_frees_an_unfinished_download_of_that_quant_alone(hub, cli, tmp_path):
    hub.stop_at = 1000
    cli("pull", "me/tiny", status=1)
    cli("rm", "me/tiny:Q8_0", status=1)
    assert stored_bytes(tmp_path / "hf" / "hub") == 1000
    cli("rm", "me/tiny")
    assert stored_bytes(tmp_path / "hf" / "hub") == 0


def test_a_damaged_download_is_not_kept(hub, cli):
    hub.damage = True
    assert "damaged" in cli("pull", "me/tiny", status=1).stderr
    hub.damage = False
    cli("pull", "me/tiny")


def test_a_quant_by_name_and_what_is_missing(cli):
    assert cli("pull", "me/tiny:q8_0").stdout.strip().endswith("t-Q8_0.gguf")
    assert cli("pull", "me/tiny").stdout.strip().endswith("t-Q4_K_M.gguf")
    assert "It has: Q4_K_M, Q8_0" in cli("pull", "me/tiny:Q5_0", status=1).stderr
    assert "no such repository" in cli("pull", "me/other", status=1).stderr
    assert "Check the network" in cli("pull", "me/other", status=1, online=False).stderr


def test_a_tag_finds_the_model_among_drafters_and_keeps_its_meaning_offline(hub, cli, tiny_path, tmp_path):
    names = ("MTP/t-Q4_K_XL-MTP.gguf", "dspark-t-Q4_K_XL.gguf", "UD-Q4_K_XL/t-UD-Q4_K_XL.gguf", "t-Q8_0.gguf")
    hub.repos["me/mixed"] = {name: tiny_path.read_bytes() + name.encode() for name in names}
    path = cli("pull", "me/mixed:Q4_K_XL").stdout
    assert [each.name for each in (tmp_path / "hf").glob("**/snapshots/**/*.gguf")] == ["t-UD-Q4_K_XL.gguf"]
    tags = ("", ":latest", ":q4_k_xl", ":UD-Q4_K_XL")
    assert cli("pull", *(f"me/mixed{tag}" for tag in tags), online=False).stdout == path * len(tags)
    cli("rm", "me/mixed:Q4_K_XL", online=False)
    assert stored_bytes(tmp_path / "hf") == 0


def test_without_symlinks_a_download_is_moved_and_not_copied(hub, cli, tmp_path):
    hub.stop_at = 1000
    cli("pull", "me/tiny", status=1, HF_HUB_DISABLE_SYMLINKS="1")
    (partial,) = tmp_path.glob("hf/hub/*/blobs/*")
    with partial.open("rb") as held:  # so that no other file can get its inode
        hub.stop_at = None
        path = Path(cli("pull", "me/tiny", HF_HUB_DISABLE_SYMLINKS="1").stdout.strip())
        assert os.path.samestat(path.lstat(), os.fstat(held.fileno()))
    assert stored_bytes(tmp_path / "hf") == path.stat().st_size
    cli("rm", "me/tiny")
    assert stored_bytes(tmp_path / "hf") == 0


@pytest.mark.parametrize(("no_proxy", "hosts"), [("127.0.0.1", set()), ("example.invalid", {"127.0.0.1"})])
def test_pull_goes_through_a_socks_proxy_unless_the_hub_is_in_no_proxy(hub, cli, tiny_path, no_proxy, hosts):
    with running(SocksProxy(hub)) as proxy:
        result = cli("pull", "me/tiny", http_proxy=f"socks5h://{proxy.address}", no_proxy=no_proxy)
    assert Path(result.stdout.strip()).read_bytes() == tiny_path.read_bytes()
    assert set(proxy.hosts) == hosts


def test_a_proxy_of_another_kind_is_named_without_its_password(cli):
    error = cli("pull", "me/tiny", status=1, all_proxy=f"socks4://me:secret@{closed_port()}").stderr
    assert "all_proxy" in error.lower() and "socks5h://" in error and "secret" not in error


def test_another_programs_download_is_used_offline_and_never_deleted(cli, tmp_path, tiny_path):
    path = Path(cli("pull", "me/tiny").stdout.strip())
    shutil.rmtree(tmp_path / "home")
    assert cli("pull", "me/tiny", online=False).stdout.strip() == str(path)
    assert "not llmrun's to delete" in cli("rm", "me/tiny", status=1).stderr
    assert "Nothing was deleted" in cli("rm", tiny_path, status=1).stderr
    assert path.exists() and tiny_path.exists()


def test_safetensors_are_fetched_once_for_two_quants_and_go_with_the_last(hub, cli, tmp_path):
    safetensors_model.write(tmp_path / "source")
    publish(hub, "me/llama", tmp_path / "source")
    hub.repos["me/llama"]["consolidated.safetensors"] = b"a second copy"
    cli("pull", "me/llama", "me/llama:F16")
    assert sorted(name for name, _ in hub.downloads) == ["config.json", "model.safetensors", "tokenizer.json"]
    cli("rm", "me/llama:Q8_0")
    assert stored_bytes(tmp_path / "hf") > 0
    cli("rm", "me/llama:F16")
    assert stored_bytes(tmp_path / "hf") == stored_bytes(tmp_path / "home") == 0


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, cli):
    hub.repos["me/t5"] = {"config.json": b'{"architectures": ["T5Model"]}', "model.safetensors": b"x"}
    error = cli("pull", "me/t5", status=1).stderr
    assert all(part in error for part in ("T5Model", "t5 GGUF", "convert_hf_to_gguf.py"))
    assert hub.downloads == [("config.json", 0)]


def test_pull_fetches_a_head_with_its_model_or_later_and_rm_removes_it(hub, cli, tmp_path):
    model = tiny_heads.write("eagle3", tmp_path / "repo")
    head = tiny_heads.head_path("eagle3", model)
    publish(hub, "me/headed", tmp_path / "repo")
    assert json.loads(cli("plan", "me/headed", "--json", "-c", 256).stdout)["drafter"] == "EAGLE-3 head"

    snapshot = Path(cli("pull", "me/headed").stdout.strip()).parent
    assert (snapshot / head.name).read_bytes() == head.read_bytes()
    assert "EAGLE-3 head" in cli("plan", "me/headed", "-c", 256, online=False).stdout

    (record,) = (tmp_path / "home" / "data" / "models").glob("*.json")
    stored = json.loads(record.read_text())
    record.write_text(json.dumps(stored | {"inputs": stored["files"]}))  # as an earlier release has left it
    (snapshot / head.name).unlink()
    cli("pull", "me/headed", online=False)
    cli("pull", "me/headed")
    assert (snapshot / head.name).exists()
    cli("rm", "me/headed", online=False)
    assert stored_bytes(tmp_path / "hf") == 0


def test_a_projector_is_planned_pulled_and_removed_with_its_model(hub, cli, tmp_path):
    publish(hub, "me/sees", tiny_vision.write("gemma3", tmp_path / "sees").parent)
    assert "with the projector mmproj-F32.gguf" in cli("plan", "me/sees", "--local").stdout
    cli("chat", "me/sees", "--no-mmproj", "-p", "hi", "-n", 1, "--local")
    assert not list((tmp_path / "hf").rglob("mmproj*"))

    cli("pull", "me/sees")
    tiny_vision.picture(1).save(tmp_path / "a.png")
    cli("chat", "me/sees", "--image", tmp_path / "a.png", "-p", "hi", "-n", 1, "--local", online=False)
    assert [line.split()[0] for line in cli("ls").stdout.splitlines()[1:]] == ["me/sees:F32"]
    cli("rm", "me/sees")
    assert stored_bytes(tmp_path / "hf") == 0


def test_a_published_gguf_is_taken_in_place_of_a_conversion(hub, cli, tiny_path, tmp_path):
    entry = catalogue().entries["smollm2:360m"]
    safetensors_model.write(folder := tmp_path / "safetensors")
    publish(hub, entry.repo, folder)
    hub.repos[entry.published] = {"m-q8_0.gguf": tiny_path.read_bytes(), "m-q4_k_m.gguf": tiny_path.read_bytes() + b"4"}
    assert "header of Q8_0" in cli("plan", "smollm2:360m").stdout
    cli("pull", "smollm2:360m", "smollm2:360m:q4_k_m")
    assert {name for name, _ in hub.downloads} == set(hub.repos[entry.published])
    assert Path(cli("pull", entry.repo, online=False).stdout.strip()).read_bytes() == tiny_path.read_bytes()
    assert [line.split()[0] for line in cli("ls").stdout.splitlines()[1:]] == [f"{entry.repo}:Q4_K_M", "smollm2:360m"]
    cli("rm", "smollm2:360m", "smollm2:360m:q4_k_m")
    assert stored_bytes(tmp_path / "hf") == 0

    assert "Converting" in cli("pull", "smollm2:360m:f16").stderr  # a quant that is not published
    hub.stop_at = 1000
    assert "what has arrived is kept" in cli("pull", "smollm2:360m", status=1).stderr
    hub.stop_at = None
    cli("rm", "smollm2:360m")
    hub.repos[entry.published] = {"m-q4_0.gguf": b"0123456789"}
    hub.damage = True  # The safetensors are in the cache by now.
    assert "instead" in cli("pull", "smollm2:360m:q4_0").stderr
    del hub.repos[entry.published]
    assert "Converting" in cli("pull", "smollm2:360m").stderr
