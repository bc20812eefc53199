"""Shell-style patterns, by which users name variables."""

import fnmatch
from collections.abc import Collection, Sequence

from mtf_lib.system.checks import as_list
from mtf_lib.system.errors import UserError, suggest


def named_by(pattern: str, names: Collection[str]) -> list[str]:
    """The `names` that match a shell-style pattern or lie in a scope that does, maybe twice."""
    return fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern.rstrip('/')}/*")


def matching(setting: str, patterns: object, names: Sequence[str]) -> set[str]:
    """The variable `names` that any of the shell-style `patterns` matches, directly or by scope.

    Raises if a pattern matches nothing. `setting` names the option that they came from.
    """
    all_matched: set[str] = set()
    for pattern in as_list(setting, patterns):
        matched = named_by(pattern, names)
        if not matched:
            scopes = ", ".join(sorted({name.split("/")[0] for name in names}))
            raise UserError(
                f"{setting} '{pattern}' matches no variable.{suggest(pattern, names)} Names "
                f"begin with: {scopes}."
            )
        all_matched.update(matched)
    return all_matched
