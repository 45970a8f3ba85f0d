"""A dry load gives the sizes of a real one, on models whose loading is unusual."""

import contextlib
from dataclasses import replace

import pytest

from llmrun import ModelParams
from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import load_options
from llmrun.config.units import GIB, MIB
from llmrun.native.context import Context
from llmrun.native.devices import local_devices
from llmrun.native.dry_run import DryModel
from llmrun.native.graph import block_of
from llmrun.native.load_log import LoadLog
from llmrun.native.model import NativeModel
from llmrun.store.gguf_header import read_header
from llmrun.types.devices import CPU, find
from llmrun.types.layout import Layout
from tests.support import unusual
from tests.support.plans import KINDS

ON_CPU = Layout((), (), 0, ())
OPTIONS = load_options(None, {"threads": 1, "ubatch_size": 32, "parallel": 4, "spec": "off"})


def dry_model(path):
    return DryModel(read_header(path), ModelParams(), ON_CPU, find(CPU, local_devices()))


def assert_dry_equals_real(path, options=OPTIONS):
    """Returns what the host holds."""
    with dry_model(path) as dry:
        params = context_params_of(options, 1024, dry.model)
        (planned,) = dry.footprint(params).devices
    with (
        contextlib.closing(NativeModel(path, ModelParams(), ON_CPU)) as model,
        contextlib.closing(Context(model, params)) as context,
    ):
        (real,) = LoadLog(model.log + context.log, ON_CPU, find(CPU, local_devices()), params).devices()
    for kind in KINDS:  # the log rounds each buffer to 0.01 MiB
        assert getattr(planned, kind) == pytest.approx(getattr(real, kind), rel=0.03, abs=0.02 * MIB), kind
    return planned


@pytest.mark.parametrize("write", [unusual.write_deepseek4, unusual.write_inkling2, unusual.write_minimax_m3])
def test_the_sizes_are_the_real_ones(tmp_path, write):
    assert assert_dry_equals_real(write(tmp_path / "m.gguf")).kv_bytes


def test_the_sizes_of_deepseek41_are_the_real_ones(tmp_path):
    """A dry load sizes only the graph for a prompt. In a ubatch of two tokens a sequence, this model takes 11% more."""
    path = unusual.write_deepseek41(tmp_path / "m.gguf")
    assert assert_dry_equals_real(path, replace(OPTIONS, ubatch_size=128)).kv_bytes


def test_a_model_whose_sequences_share_no_cells_is_known_and_its_work_is_for_one_token(tmp_path):
    with dry_model(unusual.write_deepseek4(tmp_path / "m.gguf")) as dry:
        assert (dry.model.shares_cells, dry.model.recurrent, dry.model.window) == (False, True, 16)
        params = context_params_of(OPTIONS, 1024, dry.model)
        one, four = (dry.footprint(replace(params, parallel=1, sequences=count)).graph.work for count in (1, 4))
    for block, work in one.items():
        assert (four[block].attention_macs, four[block].expert_macs) == (work.attention_macs, work.expert_macs)
        assert four[block].macs == pytest.approx(work.macs, rel=0.02)  # four tokens rotate a fifth, spare key


def test_a_table_that_stays_on_the_disk_is_not_counted(tmp_path):
    planned = assert_dry_equals_real(unusual.write_gemma4(tmp_path / "m.gguf", table_bytes=5 * GIB))
    assert planned.weights_bytes < 100 * MIB


def test_a_table_too_small_for_that_is_counted(tmp_path):
    with dry_model(unusual.write_gemma4(tmp_path / "m.gguf", table_bytes=4 * GIB)) as dry:
        (planned,) = dry.footprint(context_params_of(OPTIONS, 1024, dry.model)).devices
    assert planned.weights_bytes > 4 * GIB


def test_a_tensors_block_is_told_by_its_name():
    names = ["blk.12.attn_q.weight", "cache_k_l12", "conv_states_all-12", "output.weight"]
    assert [block_of(name) for name in names] == [12, 12, 12, None]
