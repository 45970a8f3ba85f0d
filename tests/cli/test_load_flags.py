import pytest
import typer

from llmrun.cli import load_flags


@pytest.fixture
def keywords_of(monkeypatch):
    """Returns a function from a command line to the keywords that it sets."""
    monkeypatch.setattr(load_flags, "show_log", lambda verbose: None)
    received = {}
    app = typer.Typer()

    @app.command()
    @load_flags.with_load_flags
    def command(keywords: dict) -> None:
        received.update(keywords)

    def parse(line):
        app(line.split(), standalone_mode=False)
        return {name: value for name, value in received.items() if value is not None}

    return parse


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("-t 0 -np -1 -ngl auto", {}),
        ("-c 0 --draft-tokens 0 --idle-unload 0", {"context": 0, "draft_tokens": 0, "idle_unload": 0}),
        ("-fa 1 -ngl all --local", {"flash_attention": "on", "gpu_layers": -1, "local": True}),
        ("--rpc a:1,b:2 --rpc c:3", {"rpc": ["a:1", "b:2", "c:3"]}),
        ("-dev none", {"devices": []}),
        ("-ts 3/1.5 -mg 1", {"tensor_split": [3, 1.5], "main_gpu": 1}),
        ("--layers CPU=2,a:1=3 --memory CPU=6G", {"layers": [("CPU", 2), ("a:1", 3)], "memory": [("CPU", "6G")]}),
        ("-ot x{1,2}=CPU,y=CUDA0", {"tensor_overrides": [("x{1,2}", "CPU"), ("y", "CUDA0")]}),
        ("-ncmoe 0", {"cpu_experts": 0}),
        ("-ncmoe 4 -cmoe", {"cpu_experts": True}),
        ("--presets p.toml --models-dir a,b -v", {"presets": "p.toml", "models_dir": ["a,b"]}),
    ],
)
def test_llama_servers_spellings_become_keywords(keywords_of, line, expected):
    assert keywords_of(line) == expected
