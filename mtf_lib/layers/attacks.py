"""Small changes to images that are meant to mislead a classifier."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.scan import scan
from mtf_lib.layers.losses import cross_entropy
from mtf_lib.system.settings import OneOf, Settings, Whole

# The steps of projected gradient descent add up to this many epsilons, so they can cross the box.
_PATH_LENGTH = 2.5
_TOP = 255.0


@dataclass(frozen=True)
class Attack(Settings):
    """Raises a classifier's loss, by changing each value of an image by at most epsilon.

    Attributes:
        kind: 'fgsm' takes one step along the gradient's signs (Goodfellow et al., 2014). 'pgd'
            takes `steps` smaller ones from a random start (Madry et al., 2017). 'random' keeps
            the worst of `steps` uniform draws.
        steps: Those of 'pgd', or the draws of 'random'.
    """

    kind: Annotated[str, OneOf("fgsm", "pgd", "random")] = "pgd"
    _: KW_ONLY
    steps: Annotated[int, Whole(most=100_000)] = 10

    def __call__(
        self,
        classify: Callable[[mtf.Tensor], mtf.Tensor],
        image: mtf.Tensor,
        label: mtf.Tensor,
        epsilon: mtf.Tensor | float,
        random: RandomStream,
    ) -> mtf.Tensor:
        """The changed images: floats from 0 to 255, with no gradient. `classify` gives logits."""
        image = mtf.to_float(image)
        lowest = mtf.maximum(image - epsilon, 0.0)
        highest = mtf.minimum(image + epsilon, _TOP)

        def within_bounds(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.stop_gradient(mtf.minimum(mtf.maximum(x, lowest), highest))

        def nats(x: mtf.Tensor) -> mtf.Tensor:
            logits = classify(x)
            return cross_entropy(logits, label, logits.shape[-1].size).objective

        def ascend(x: mtf.Tensor, distance: mtf.Tensor | float) -> mtf.Tensor:
            x = mtf.identity(x)
            (slope,) = mtf.gradients([mtf.reduce_sum(nats(x))], [x])
            return within_bounds(x + mtf.sign(slope) * distance)

        def drawn() -> mtf.Tensor:
            return within_bounds(
                image + (random.uniform("attack", image.shape.dims) * 2 - 1) * epsilon
            )

        def keep_worse(worst: tuple, _: object) -> tuple[tuple, tuple]:
            x = drawn()
            loss = mtf.stop_gradient(nats(x))
            is_worse = mtf.greater(loss, worst[1])
            return (ops.select(is_worse, x, worst[0]), ops.select(is_worse, loss, worst[1])), ()

        def small_step(x: mtf.Tensor, _: object) -> tuple[mtf.Tensor, tuple]:
            return ascend(x, epsilon * (_PATH_LENGTH / self.steps)), ()

        steps = mtf.Dimension("_attack_steps", self.steps)
        if self.kind == "fgsm":
            return ascend(image, epsilon)
        if self.kind == "pgd":
            changed, _ = scan(small_step, drawn(), (), steps)
        else:
            (changed, _), _ = scan(
                keep_worse, (image, mtf.zeros(image.mesh, label.shape) - 1), (), steps
            )
        return mtf.stop_gradient(changed)
