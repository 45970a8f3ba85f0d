"""llmrun finds other programs' models, in folders that imitate those programs' layouts."""

import json
import shutil

import pytest

from llmrun.store.library import Library
from tests.support import sketch
from tests.support.processes import run_cli


@pytest.fixture
def files(tmp_path, tiny_path, monkeypatch):
    """Returns the models' files, by the name that llmrun should give each."""
    for variable, value in {"HOME": "", "LLMRUN_HOME": "own", "HF_HUB_CACHE": "hub", "OLLAMA_MODELS": "o"}.items():
        monkeypatch.setenv(variable, str(tmp_path / value))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def put(name, content=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            shutil.copy(tiny_path, path)
        else:
            path.write_text(content)
        return path

    def in_ollama(name, digest):
        layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}]
        put(f"o/manifests/{name}", json.dumps({"config": {"digest": "sha256:c0"}, "layers": layers}))
        return put(f"o/blobs/sha256-{digest}")

    put("o/blobs/sha256-c0", '{"file_type": "Q4_0"}')
    put("o/manifests/registry.ollama.ai/library/broken/latest", "{")
    in_ollama("registry.ollama.ai/library/deleted/latest", "dd").unlink()
    put(".lmstudio/settings.json", json.dumps({"downloadsFolder": str(tmp_path / "moved")}))
    put(".lmstudio/models/maker/Fox-GGUF/mmproj-Fox-F16.gguf")
    put(".lmstudio/models/maker/Fox-GGUF/Fox-Q8_0-00001-of-00002.gguf")  # the other shard is still downloading
    link = put("hub/models--maker--Owl-GGUF/snapshots/abc/Owl-Q5_K_M.gguf")
    blob = tmp_path / "hub/models--maker--Owl-GGUF/blob"
    link.rename(blob)
    link.symlink_to(blob)
    put(".lmstudio/models/maker/Fox-GGUF/MTP/Fox-Q4_0-MTP.gguf")
    put("mine/MTP/twin-Q4_0-MTP.gguf")
    put("mine/dspark-twin-Q8_0.gguf")
    # A head whose model is not there can be told only by its header.
    sketch.write(put("hub/models--maker--Emu-GGUF/snapshots/abc/Emu-DSpark-Q8_0.gguf"), "dflash")
    put("mine/more/twin.gguf")
    (tmp_path / "mine/more/loop").symlink_to(tmp_path / "mine")
    return {
        "maker/Fox-GGUF:Q4_K_M": put(".lmstudio/models/maker/Fox-GGUF/Fox-Q4_K_M.gguf"),
        "maker/Elk-GGUF:Q6_K": put("moved/maker/Elk-GGUF/Elk.Q6_K.gguf"),
        "maker/Owl-GGUF:Q5_K_M": link,
        "maker/Ape-GGUF:UD-Q4_K_XL": put("moved/maker/Ape-GGUF/Ape-MTP-UD-Q4_K_XL.gguf"),
        "gemma3:1b": in_ollama("registry.ollama.ai/library/gemma3/1b", "ee"),
        "ollama/gpt-oss:120b": sketch.write(in_ollama("registry.ollama.ai/library/gpt-oss/120b", "ff"), "gptoss"),
        "small-draft": put("mine/small-draft.gguf"),
        "llama3.2:latest": in_ollama("registry.ollama.ai/library/llama3.2/latest", "aa"),
        "ollama/smollm2:360m": in_ollama("registry.ollama.ai/library/smollm2/360m", "bb"),
        "hf.co/maker/Yak-GGUF:Q2_K": in_ollama("hf.co/maker/Yak-GGUF/Q2_K", "cc"),
        "twin": put("mine/twin.gguf"),
        "mine/more/twin": tmp_path / "mine/more/twin.gguf",
    }


def test_ls_shows_each_by_a_name_that_leads_to_its_file(files, tmp_path):
    _, *lines = run_cli("ls", "--models-dir", tmp_path / "mine").stdout.splitlines()
    assert {line.split()[0]: line.split()[-1] for line in lines} == {name: str(path) for name, path in files.items()}
    (marked,) = (line for line in lines if "Ollama's patches" in line)
    assert marked.startswith("ollama/gpt-oss:120b") and "gptoss" in marked and "ggml-org/gpt-oss-120b-GGUF" in marked
    assert {name: Library(None, tmp_path / "mine").resolve(name).model for name in files} == files


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("maker/fox-gguf", "maker/Fox-GGUF:Q4_K_M"),
        ("maker/Owl-GGUF:q5_k_m", "maker/Owl-GGUF:Q5_K_M"),
        ("maker/Ape-GGUF:Q4_K_XL", "maker/Ape-GGUF:UD-Q4_K_XL"),
        ("llama3.2", "llama3.2:latest"),
    ],
)
def test_what_another_program_has_is_not_downloaded_again(files, asked, found):
    assert run_cli("pull", asked).stdout == f"{files[found]}\n"


def test_another_quant_and_the_catalogues_names_keep_their_meaning(files):
    for name in ("maker/Fox-GGUF:Q8_0", "smollm2:360m", "gpt-oss:120b"):
        assert Library().resolve(name).model == name


@pytest.mark.slow
def test_an_ollama_blob_runs_in_place(files):
    result = run_cli("chat", "llama3.2", "-p", "Hi", "-n", 2)
    assert (result.returncode, "Loading llama3.2" in result.stderr) == (0, True), result.stderr


@pytest.mark.slow
def test_rm_touches_none_of_them(files, tmp_path):
    for name in ("maker/Fox-GGUF:Q4_K_M", "maker/Owl-GGUF:Q5_K_M", "llama3.2:latest", "ollama/smollm2:360m", "twin"):
        path = files[name]
        result = run_cli("rm", name, "--models-dir", tmp_path / "mine")
        assert (result.returncode, "not llmrun's to delete" in result.stderr, path.exists()) == (1, True, True)
