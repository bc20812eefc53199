"""The faults that users of Mesh TensorFlow, T5 and GPT-Neo reported, and the tests of each.

Those that no other test covers are here.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf as mesh_tf
from mtf_lib.core import ops
from mtf_lib.decoding.choice import Sampling
from mtf_lib.jobs.sampling.requests import Generation, Request
from mtf_lib.system import progress
from tests.commands import ROOT, TINY_T5, mtf, train, train_arguments
from tests.exchange.runs import decoded, succeed
from tests.exchange.test_saved_model import BYTES, PROMPTS, export, served, text_of
from tests.meshes import make_sampler, tiny_t5

REPORTS = {
    "Work lands on one device": [
        "variables_are_created_split_and_updated_in_place",
        "placement_speed_and_phases_are_reported",
    ],
    "No training across hosts": ["two_hosts_match_one_and_each_resumes_the_other"],
    "Dropout fails in bfloat16": [
        "a_shipped_model_trains_in_bfloat16_with_dropout",
        "an_architecture_takes_a_bfloat16_step_with_dropout",
    ],
    "An example gives NaN": ["the_net_learns_the_same_under_four_layouts"],
    "The README's code fails": ["a_pages_commands_work", "a_pages_python_runs"],
    "A 2-D mesh has the wrong size": ["losses_and_samples_do_not_depend_on_the_mesh"],
    "Restoring exhausts the host": ["restoring_takes_little_more_than_the_weights"],
    "NaN on a larger mesh": [
        "a_layout_gives_what_one_device_does_or_is_refused",
        "a_non_finite_loss_names_its_step_and_keeps_the_last_good_checkpoint",
    ],
    "Saved parallelism does not fit": [
        "bad_input_gives_one_message_before_anything_compiles",
        "a_mesh_that_is_not_the_pod_is_refused",
    ],
    "No export for one device": ["a_run_from_eight_devices_is_served_on_one"],
    "Sampling takes no seed": [
        "samples_depend_on_the_seed_but_not_on_the_mesh_or_batch",
        "sampling_across_hosts_prints_each_result_once",
    ],
    "A wrong vocabulary is a shape error": ["a_wrong_vocabulary_is_named_before_compiling"],
    "No validation loss": ["evaluation_logging_and_the_best_checkpoint", "early_stopping"],
    "An exported model is slow": [
        "a_file_a_keyboard_and_a_predictor_decode_alike",
        "decoding_stops_once_every_text_has_ended",
    ],
    "A failed write ends the run": [
        "a_failed_write_is_retried",
        "a_partial_checkpoint_does_not_count_and_is_cleared_away",
    ],
    "The TPU lacks a custom operation": ["the_graph_builds_with_its_collectives"],
    "An upgrade breaks topologies": [
        "every_requirement_is_bounded",
        "cores_are_walked_by_neighbours_in_three_or_four_dimensions",
    ],
    "A checkpoint needs its own mesh": [
        "a_checkpoint_survives_any_pair_of_meshes",
        "a_resume_under_another_mesh_agrees",
    ],
    "Sampling keeps no cache": ["cached_decoding_equals_full_passes"],
    "Prediction is silent": ["placement_speed_and_phases_are_reported"],
    "A resume skips or repeats data": ["a_resume_with_another_batch_size_takes_the_next_row"],
    "No automatic layout for one device": ["any_number_of_devices_gets_a_layout"],
    "A release does not import": ["the_wheel_works_from_an_unrelated_folder"],
    "Lowering slows with the mesh": ["the_program_does_not_grow_with_the_mesh"],
    "Long prompts lose their end": ["the_end_of_a_long_prompt_can_be_cut_or_the_prompt_refused"],
    "A lost worker freezes the job": ["a_killed_or_hung_host_ends_the_other"],
}


def test_no_report_has_lost_its_tests():
    source = "".join(x.read_text() for x in ROOT.glob("tests/**/test_*.py"))
    present = set(re.findall(r"def test_(\w+)", source))
    assert not {k: set(x) - present for k, x in REPORTS.items() if set(x) - present}


def test_placement_speed_and_phases_are_reported(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    log = succeed(*train_arguments(tmp_path, text_file, "--mesh=batch:2,model:2")).err
    assert re.search(r"(?s)Mesh batch:2,model:2 \(4 x cpu\).*Compiling.*\d tokens/s", log)
    log = succeed("sample", f"--model_dir={tmp_path}", "--mesh=batch:1", "--prompt=1").err
    assert re.search(r"(?s)Restoring.*Compiling.*\nDecoding: 100%", log)
    assert "\r" not in log


def test_a_wrong_vocabulary_is_named_before_compiling(trained_run, text_file):
    wider = "--gin_param=LanguageModel.vocab_size=500"
    for argument in "--vocab=300", wider:
        result = mtf("eval", f"--model_dir={trained_run}", f"--data={text_file}", argument)
        assert (result.status, "Compiling" in result.err) == (2, False)
        assert "vocabulary" in result.err.splitlines()[-1]


@pytest.mark.slow
def test_decoding_stops_once_every_text_has_ended(monkeypatch, tmp_path):
    def sampled():
        model = tiny_t5(vocab_size=8, max_length=256)
        sampler, _ = make_sampler(model, Generation(200, Sampling()), "")
        taken = []
        monkeypatch.setattr(Request, "take", lambda x, row: (taken.append(row), take(x, row)))
        list(sampler(["abc", "f"], seed=0))
        return [int(row["count"]) for row in taken]

    def counting_turns(*arguments):
        token, turn, live, count, *rest = loop(*arguments)
        return [token, turn, live, mesh_tf.broadcast(turn, count.shape), *rest]

    loop, take = ops.loop, Request.take
    longest = max(sampled())
    monkeypatch.setattr(ops, "loop", counting_turns)
    monkeypatch.setenv("MTF_CACHE_DIR", str(tmp_path))  # The kept program counts no turns.
    assert sampled()[0] == longest < 200


@pytest.mark.slow
def test_a_run_from_eight_devices_is_served_on_one(tmp_path, pairs_file):
    eight = "--mesh=batch:2,model:4"
    run = train(tmp_path / "run", pairs_file, eight, *TINY_T5)
    export(run, tmp_path / "out")
    found = served(tmp_path / "out", [[*BYTES.encode(x), 1] for x in PROMPTS])
    assert list(map(text_of, found)) == decoded(run, PROMPTS, eight)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="It reads Linux's figures.")
def test_restoring_takes_little_more_than_the_weights():
    report = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/restore_memory.py"], text=True, stderr=subprocess.STDOUT
    )
    peaks, shares = np.float32(re.findall(r"peak (\d+) MB.*share is (\d+)", report)).T
    assert len(peaks) == 4
    assert (peaks < 1.5 * shares).all()
