"""Every way to save memory, and the Python API, through TPUEstimator."""

import pytest

from tests.api import test_runtime, test_trainer
from tests.core import test_eight_bit
from tests.jobs import test_pipelines
from tests.jobs.test_more_splits import WAYS, trained
from tests.meshes import assert_same
from tests.optim import test_muon


@pytest.mark.slow
@pytest.mark.parametrize("way", ["all", "recompute", "two axes"])
def test_it_trains_as_one_device_does(way):
    assert_same(trained("dense", **WAYS[way]), trained("dense"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["dense: GPipe", "dense: circular", "experts: all", "dropless: split", "t5: heads"]
)
def test_a_pipeline_trains_as_one_device_does(case):
    test_pipelines.test_it_trains_as_one_device_does(case)


@pytest.mark.slow
def test_muon_and_eight_bit_products_follow_their_formulas():
    test_muon.test_split_matrices_follow_the_formula()
    test_eight_bit.test_split_products_follow_the_formula("int8")
    test_eight_bit.test_split_products_follow_the_formula("fp8")


def test_a_runtime_follows_the_formula():
    test_runtime.test_a_program_with_upstreams_optimizer_follows_the_formula()


def test_a_trainer_follows_the_formula_in_microbatches(tmp_path):
    test_trainer.test_a_dataset_is_read_in_order_across_evaluations_and_a_resume(tmp_path)
