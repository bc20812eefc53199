"""Residual connections, leading blocks and the closing norm."""

from dataclasses import replace

import numpy as np
import pytest

from mtf_lib import UserError, parts
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.layers.context import Output
from tests.layers import reference
from tests.layers.stacks import X, examples, on_packed_rows, run, variables
from tests.meshes import on_rows

DENSE = parts.FeedForward(4)
GATED = parts.FeedForward(2, gated=True, activation="swish")
SUBLAYERS = [("alone", DENSE), ("both", [DENSE, GATED])]
PRE = parts.Block(SUBLAYERS)
POST = parts.Block(SUBLAYERS, parts.LayerNorm(), residual=parts.PostNorm())
SANDWICH = parts.Block(SUBLAYERS, residual=parts.Sandwich())


def test_each_residual_connection_follows_its_formula():
    stack = parts.Stack([SANDWICH, POST], 3, first_blocks=[PRE])
    found, weights = run(on_packed_rows(stack), "width:2,model:2", "d_model:width,d_ff:model")
    for example in examples():
        x = np.float64(X[example])
        expected = reference.through(x, [PRE, SANDWICH, POST], weights, final_norm=False)
        np.testing.assert_allclose(found["y"][example], expected, atol=5e-5)


@pytest.mark.parametrize("residual", [parts.PostNorm(), parts.Sandwich()])
def test_dropout_falls_on_what_is_added_to_the_stream(residual):
    """With a norm that doubles, and a sublayer that gives ones."""
    sublayers = [("ones", lambda x, context, state: Output(x * 0 + 1))]
    block = parts.Block(sublayers, lambda x: x * 2, dropout_rate=0.5, residual=residual)
    found, _ = run(on_rows(lambda x, context: block(x, context)))
    stream = 2 * X if residual == parts.PostNorm() else X
    assert set(np.round(found["y"] - stream, 4).ravel()) == {0, 4}


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"loop": True, "recompute": True}, DEFAULT_LAYOUT),
        ({"loop": True}, f"{DEFAULT_LAYOUT},stored.d_model:batch"),
    ],
)
def test_leading_blocks_are_the_same_beside_a_loop(settings, layout):
    attention = ("attention", parts.SelfAttention(2, 2, relative=parts.RelativePositions(4, 6)))
    leading = parts.Block([attention, ("dense", DENSE)], residual=parts.PostNorm())
    block = parts.Block([attention], dropout_rate=0.2, residual=parts.Sandwich())
    stack = parts.Stack(block, 3, first_blocks=[leading])
    whole, weights = run(on_packed_rows(stack, training=True), gradients=True)
    fn = on_packed_rows(replace(stack, **settings), training=True)
    split, split_weights = run(fn, "batch:2,model:2", layout, gradients=True)
    assert split_weights.keys() == weights.keys()
    for name, expected in whole.items():
        np.testing.assert_allclose(split[name], expected, atol=5e-5, rtol=1e-4, err_msg=name)


def test_leading_blocks_count_as_layers_and_stand_outside_the_loop():
    leading = parts.Block([("gated", GATED)])
    stack = parts.Stack([PRE, SANDWICH], 6, first_blocks=leading, loop=True)
    assert stack.layers == [leading, PRE, SANDWICH, PRE, SANDWICH, PRE]
    assert stack.sublayers == [GATED, DENSE, DENSE, GATED, DENSE, DENSE, GATED]
    stacked_in = {
        name.split("/")[0]: x.stack and x.stack.name.split("/")[0]
        for name, x in variables(stack).items()
    }
    assert stacked_in == {
        "block_0": None,
        "block_1": "block_1..3..2",
        "block_2": "block_2..4..2",
        "block_3": "block_1..3..2",
        "block_4": "block_2..4..2",
        "block_5": None,
        "final_norm": None,
    }


@pytest.mark.parametrize(
    ("stack", "has_one"),
    [
        (parts.Stack(PRE, 1), True),
        (parts.Stack(SANDWICH, 1), True),
        (parts.Stack(POST, 1), False),
        (parts.Stack([POST, PRE], 2), True),
        (parts.Stack(POST, 1, final_norm=True), True),
        (parts.Stack(PRE, 1, final_norm=False), False),
        (parts.UniversalStack(POST, 2), False),
    ],
)
def test_a_stack_closes_with_a_norm_unless_its_last_block_does(stack, has_one):
    assert ("final_norm/scale" in variables(stack)) == has_one


def test_a_function_can_be_a_residual_connection():
    def deep_norm(x, branches, norm):
        return norm(x * 2 + branches[0](x), "deep_norm")

    stack = parts.Stack(parts.Block([("dense", DENSE)], residual=deep_norm), 1)
    assert "block_0/dense/deep_norm/scale" in variables(stack)


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        ("post", "Block.residual takes an object"),
        (parts.PostNorm, "Block.residual needs parentheses"),
        (parts.RMSNorm(), r"Block.residual must take \(x, branches, norm\)"),
        (lambda x, branches, norm: x, "must call each branch once, but called 'alone' 0 times"),
        (lambda x, branches, norm: None, "Block.residual must return a tensor of .* not NoneType"),
    ],
)
def test_a_bad_residual_connection_is_named(residual, message):
    with pytest.raises(UserError, match=message):
        variables(parts.Stack(replace(PRE, residual=residual), 1))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (parts.Stack, {"first_blocks": [PRE] * 3}, "has 3 blocks, .* but that is only 2"),
        (parts.Stack, {"first_blocks": [DENSE]}, "Stack.first_blocks takes an object of the kind"),
        (parts.Stack, {"final_norm": "False"}, "Stack.final_norm must be True or False"),
        (parts.UniversalStack, {"first_blocks": [PRE]}, "takes no first_blocks"),
    ],
)
def test_a_bad_setting_of_a_stack_is_named(kind, settings, message):
    with pytest.raises(UserError, match=message):
        kind(PRE, 2, **settings)
