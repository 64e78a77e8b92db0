"""Named components that other packages can add to, and functions that are named as `module:function`.

Standard library only.
"""

import pkgutil
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from gpl.errors import ConfigError, summarize_error
from gpl.utils.validation import match_choice


class Registry[T]:
    """The components of one kind: those registered in this process, and those of installed packages.

    An entry point is imported only when its name is requested, so a broken plugin affects only its own users.

    Args:
        kind: What a component is, such as "plan head", for error messages.
        entry_point_group: The group under which a package declares `name = "module:component"`.
    """

    def __init__(self, kind: str, entry_point_group: str) -> None:
        self.kind = kind
        self.entry_point_group = entry_point_group
        self._components: dict[str, T] = {}

    @cached_property
    def _entry_points(self) -> dict[str, EntryPoint]:
        return {entry_point.name: entry_point for entry_point in entry_points(group=self.entry_point_group)}

    @property
    def names(self) -> list[str]:
        """The registered names in order, then those of the entry points."""
        return list(dict.fromkeys([*self._components, *self._entry_points]))

    def __contains__(self, name: object) -> bool:
        return name in self._components or name in self._entry_points

    def register(self, name: str) -> Callable[[Any], Any]:
        """Return a decorator that adds a component under `name`, and returns it unchanged.

        Raises:
            ConfigError: From the decorator, if a component of another module already has that name.
        """

        def add_component(component: T) -> T:
            previous = self._components.get(name, component)
            previous_module = getattr(previous, "__module__", None)
            if previous_module != getattr(component, "__module__", None):  # A notebook's cell may run twice.
                raise ConfigError(f"The {self.kind} {name!r} is already registered by {previous_module}.")
            self._components[name] = component
            return component

        return add_component

    def find_name(self, name: str) -> str | None:
        """Return the registered spelling of `name`, or None unless exactly one matches. No component is imported."""
        if name in self:
            return name
        normalized_name = _normalize_name(name)
        matches = [candidate for candidate in self.names if _normalize_name(candidate) == normalized_name]
        return matches[0] if len(matches) == 1 else None

    def resolve_name(self, name: str) -> str:
        """Return the registered spelling of `name`, without importing its component.

        Raises:
            ConfigError: If there is no such component.
        """
        return self.find_name(name) or match_choice(name, self.names, self.kind)

    def get(self, name: str) -> T:
        """Return the component of this name, in any letter case and with `_` or `-`.

        Raises:
            ConfigError: If there is no such component, or its entry point cannot be imported.
        """
        name = self.resolve_name(name)
        if name not in self._components:
            entry_point = self._entry_points[name]
            try:
                self._components[name] = entry_point.load()
            except (ImportError, AttributeError) as error:
                cause = summarize_error(error)
                raise ConfigError(f"Cannot import the {self.kind} {name!r} ({entry_point.value}): {cause}") from error
        return self._components[name]


def _normalize_name(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


def import_function(name: str, kind: str) -> Callable[..., Any]:
    """Import a function.

    Args:
        name: Its name, as `module:function`.
        kind: Its purpose, such as "judge", for error messages.

    Raises:
        ConfigError: If it cannot be imported or is not callable.
    """
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import the {kind}: {summarize_error(error)}. Is it on PYTHONPATH?") from error
    if not callable(function):
        raise ConfigError(f"The {kind} {name} is not a function. Write it as module:function.")
    return function
