"""Objects that remember how they were made, so that a run can save that with its settings."""

from typing import Any


class RemembersArguments:
    """Keeps the arguments of its constructor in `constructed_with`, as (args, kwargs)."""

    constructed_with: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Makes the instance, and records its arguments so that they can be saved as settings."""
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        instance = super().__new__(cls)
        # A subclass may be a frozen dataclass.
        object.__setattr__(instance, "constructed_with", (args, kwargs))
        return instance
