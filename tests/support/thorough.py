"""A pytest plugin that keeps `scripts/test` within a quarter of an hour. `--thorough` runs what it leaves out.

Left out are further cases of tests that load a model for each, the longest random searches, and some slow tests of rare
paths. The cases that stay are nearest to Gemma, Qwen3.5 and gpt-oss: a sliding window, a hybrid memory and experts.
"""

import re

import pytest

_RARER_KINDS = r".*\[(llama|recurrent|hybrid-sliding)(-lookup|-model)?\]"

# By file, patterns for the whole names of tests, less `test_`.
LEFT_OUT = {
    "chat/test_call_schemas.py": ["a_model_that_strays_from_a_real_format_.*"],
    "chat/test_printed_calls.py": ["random_calls_in_every_template"],
    "cli/test_chat.py": [r"a_wrong_call_exits_with_2\[\['-ts', '(0,0|nan|1,x|1,1,1,1,).*", "piped_text_.*"],
    "cli/test_service.py": [r"sigterm_drains_.*\[15-0\.2-.*"],
    "cluster/test_paired_worker.py": ["several_models_share_the_cap_.*"],
    "engine/test_prefix_cache.py": [r"a_recurrent_models_few_sequences_.*\[8-8-7-1-.*"],
    "planning/test_block_split.py": ["the_search_finds_what_brute_force_does"],
    "runtime/test_architectures.py": [
        _RARER_KINDS,
        r"speculation_changes_no_reply\[(moe-model|sliding-lookup)\]",
        r"a_random_mix_.*\[moe\]",
    ],
    "runtime/test_controls.py": [r"emptying_gives_the_kv_back_to_the_system\[worker\]"],
    "runtime/test_disk_cache.py": [_RARER_KINDS],
    "runtime/test_failover.py": ["a_few_faults_under_load", "what_a_plan_chose_for_the_cpu_.*"],
    "runtime/test_few_sequences.py": [_RARER_KINDS],
    "runtime/test_heads.py": [
        r"a_head_is_found_and_planned_.*\[(mtp-beside|dflash|eagle3)\]",
        "a_head_drafts_on_after_.*",
    ],
    "runtime/test_lifecycle_faults.py": [r"a_reply_that_loses_a_worker_ends_on_the_old_weights\[False\]"],
    "runtime/test_loading.py": [r"other_shapes_give_the_same_reply\[\{'(batch_size|flash_attention)'.*"],
    "runtime/test_pipeline.py": [_RARER_KINDS, "after_a_stray_ticket_.*"],
    "runtime/test_planning.py": [
        _RARER_KINDS,
        r"planned_bytes_are_the_real_ones_for_a_real_model\[\{'gpu_layers'.*",
        "remote_kv_has_no_copy_on_the_host",
    ],
    "runtime/test_split.py": [r"an_override_against_the_split_gives_the_same_text\[(attn|blk.*0).*"],
    "runtime/test_vision.py": [
        r"a_reply_about_an_image_outlives_a_killed_worker\[gemma.\]",
        r"a_crowd_with_drafts_and_preemption_.*\[gemma3\]",
        r"replies_are_llama_servers\[.*-512\]",
    ],
    "server/test_descriptors.py": ["each_model_of_a_full_server_.*"],
    "server/test_openapi.py": ["schemathesis_provokes_no_server_error"],
    "server/test_vision.py": ["the_command_answers"],
    "store/test_hub.py": [
        r"a_download_cut_at_half_resumes_in_the_next_run\[(False-True|True-False)\]",
        "a_projector_is_planned_.*",
    ],
}


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Also run what tests/support/thorough.py leaves out.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    # Files with slow tests come first, so that none of them is left to run alone at the end.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
    if config.getoption("thorough"):
        return
    left_out = {item for item in items if _is_left_out(item)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _is_left_out(item):
    patterns = LEFT_OUT.get(f"{item.path.parent.name}/{item.path.name}", ())
    return any(re.fullmatch(f"test_{pattern}", item.name) for pattern in patterns)
