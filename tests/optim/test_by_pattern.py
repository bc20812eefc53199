from dataclasses import dataclass, replace

import numpy as np
import pytest

import mtf_lib
from mtf_lib import UserError, mtf, parts
from mtf_lib.core.layout import Placement
from mtf_lib.core.variable import Role
from mtf_lib.jobs.training.step import training_step
from tests.meshes import tiny_model


@dataclass(frozen=True)
class Fixed:
    """Subtracts `size` times the rate, whatever the gradient."""

    size: float

    def change(self, weight, gradient, slots, clock):
        return clock.learning_rate * self.size


class Names(mtf_lib.Model):
    """Its variables have names that say nothing, or the wrong thing, about what they are."""

    inputs = {"x": ("features:2", "float32")}  # noqa: RUF012

    def loss(self, batch, training):
        dims, one = [mtf.Dimension("a", 2), mtf.Dimension("b", 2)], mtf_lib.Constant(1)
        uses = {"optimizer/w": "matrix", "gain": "vector", "no_bias": "matrix"}
        weights = [mtf_lib.weight(batch["x"].mesh, k, dims, one, use=x) for k, x in uses.items()]
        return batch["x"] * mtf.reduce_sum(mtf.add_n(weights)) * 0


def after_a_step(optimizer, folder):
    update = parts.Update(optimizer, parts.Schedule("constant", 0.5))
    with mtf_lib.Trainer(Names(), folder, "batch:1", update=update) as trainer:
        trainer.train({"x": np.ones((1, 2))}, steps=1)
        return {name: x[0, 0] for name, x in trainer.variables().items()}


def test_the_first_rule_that_names_a_weight_applies(tmp_path):
    rules = [("optimizer", Fixed(1)), ("g*", Fixed(1), 0.25), ("*", Fixed(4))]
    expected = {"optimizer/w": 0.5, "gain": 0.875, "no_bias": -1}
    assert after_a_step(parts.ByPattern(rules), tmp_path) == expected


def test_no_role_is_read_from_a_name(tmp_path):
    expected = {"optimizer/w": 0.75, "gain": 1, "no_bias": 0.75}
    assert after_a_step(parts.AdamW(weight_decay=0.5), tmp_path) == expected


def test_variables_describe_themselves():
    experts = parts.MixtureOfExperts(2, parts.Experts(8))
    model = tiny_model(parts.SelfAttention(2, 4, use_bias=True), experts, layers=1)
    variables = training_step(model, parts.Update(parts.SGD()), Placement(), 2, 8).variables
    block = {k.removeprefix("decoder/block_0/"): x for k, x in variables.items()}
    assert block["attention/output"].inputs == ("heads", "d_kv")
    assert block["feed_forward/experts/output"].inputs == ("expert_hidden",)
    assert (block["attention/query"].is_matrix, block["attention/query_bias"].is_matrix) == (1, 0)
    assert not block["feed_forward/router/scores"].prunable
    assert variables["decoder/positions"].use == "position_table"
    assert variables["optimizer/embedding/velocity"].role is Role.OPTIMIZER


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["embedding"], "No pattern of ByPattern.rules names 'decoder/"),
        (["embeding", "*"], "'embeding' matches no variable. Did you mean 'embedding'"),
        (["*", "embedding"], "'embedding' has no effect"),
        (["*/block_0", "*"], "a loop treats its layers alike"),
    ],
)
def test_rules_that_cannot_be_meant_are_refused(patterns, message):
    model = tiny_model()
    model = replace(model, decoder=replace(model.decoder, loop=True))
    update = parts.Update(parts.ByPattern([(pattern, parts.SGD()) for pattern in patterns]))
    with pytest.raises(UserError, match=message):
        training_step(model, update, Placement(), 2, 8)


@pytest.mark.parametrize("rules", [[], ("*", parts.SGD()), [("*", parts.SGD)], [("*", 1, 2, 3)]])
def test_rules_of_another_form_are_refused(rules):
    with pytest.raises(UserError, match=r"ByPattern\.rules"):
        parts.ByPattern(rules)
