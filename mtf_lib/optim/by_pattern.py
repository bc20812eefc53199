"""An optimizer that hands each weight to another, chosen by the weight's name."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.patterns import matching, named_by
from mtf_lib.core.stacking import CannotLoop
from mtf_lib.optim.base import Clock, IsOptimizer, Optimizer, Slots
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError

Rule = tuple[str, Optimizer] | tuple[str, Optimizer, float]


@dataclass(frozen=True)
class ByPattern:
    """Each weight goes to the optimizer of the first rule whose pattern names it.

    Attributes:
        rules: Such as `[("embedding", AdamW(), 0.1), ("*", Adafactor())]`. Patterns are those of
            `--freeze`. A number after the optimizer multiplies its learning rate.
    """

    goes_by_name: ClassVar[bool] = True

    rules: Sequence[Rule]

    def __post_init__(self) -> None:
        is_list = isinstance(self.rules, list | tuple) and self.rules
        for rule in self.rules if is_list else [self.rules]:
            has_parts = isinstance(rule, list | tuple) and len(rule) in (2, 3)
            if not (has_parts and isinstance(rule[0], str)):
                raise UserError(
                    "ByPattern.rules is a list of pairs such as ('embedding', @AdamW()), and "
                    f"cannot use {rule!r}."
                )
            pattern, optimizer, *factors = rule
            IsOptimizer().check(f"In ByPattern.rules, '{pattern}'", optimizer)
            for factor in factors:
                check_number(f"In ByPattern.rules, the factor of '{pattern}'", factor)

    def _rule_number(self, name: str) -> int:
        """The index of the first rule whose pattern matches the weight `name`. Raises if none."""
        for number, (pattern, *_) in enumerate(self.rules):
            if named_by(pattern, [name]):
                return number
        raise UserError(
            f"No pattern of ByPattern.rules names '{name}'. To catch the rest, end with '*'."
        )

    def check_patterns(self, names: Collection[str]) -> None:
        """Raises if a rule matches none of the weights' `names`, or is shadowed by earlier rules.

        The catch-all '*' may be left with no weights.
        """
        patterns = [rule[0] for rule in self.rules]
        matching("ByPattern.rules", patterns, list(names))
        for number, pattern in enumerate(patterns):
            is_reached = any(self._rule_number(x) == number for x in named_by(pattern, names))
            if not is_reached and pattern != "*":
                raise UserError(
                    f"ByPattern.rules '{pattern}' has no effect: earlier rules take all its "
                    "weights. Put it before them."
                )

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """The update to subtract from `weight`, from the optimizer of its first matching rule.

        The rule's factor, if any, scales the learning rate. A weight that stacks several layers
        must have the same rule for all of them.
        """
        by_rule = {self._rule_number(x.name): x.name for x in slots.variable.members}
        if len(by_rule) > 1:
            first, second, *_ = by_rule.values()
            raise CannotLoop(
                f"ByPattern.rules gives '{first}' and '{second}' different optimizers, and a loop "
                "treats its layers alike. Set Stack.loop = False, and use no pipeline."
            )
        (number,) = by_rule
        _, optimizer, *factors = self.rules[number]
        for factor in factors:
            clock = replace(clock, learning_rate=clock.learning_rate * factor)
        return optimizer.change(weight, gradient, slots, clock)
