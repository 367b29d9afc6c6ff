"""Interchangeable components by name. The options of a component are the keyword-only arguments of its constructor."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from ifsgen.config import ComponentConfig, validate_range, validate_type
from ifsgen.errors import IfsgenError


@dataclass(frozen=True)
class Range:
    """The closed interval of an option's valid values, as in `steps: Annotated[int, Range(1, 100)]`."""

    low: float
    high: float


class Registry[T]:
    """The constructors of one kind of component. A run stores a component's name and options, never its code.

    Args:
        setting: The config key with which users choose the component, such as `loss`.
        kind: The component's name in error messages, such as `objective`.
        built_in: The constructors that ifsgen provides, by name.
        reserved: Names that are resolved to one of the others, and so cannot be registered.

    Attributes:
        added: The constructors that users registered, by name.
    """

    def __init__(
        self, setting: str, kind: str, built_in: Mapping[str, Callable[..., T]], reserved: Iterable[str] = ("auto",)
    ) -> None:
        self.setting = setting
        self.kind = kind
        self.built_in = dict(built_in)
        self.reserved = tuple(reserved)
        self.added: dict[str, Callable[..., T]] = {}

    def add(self, name: str, constructor: Callable[..., T]) -> None:
        """Register a user's `constructor`, replacing any that was added under the same `name`."""
        if name in self.built_in or name in self.reserved:
            raise IfsgenError(f"{name!r} is a built-in {self.kind}; register yours under another name.")
        self.added[name] = constructor

    def __getitem__(self, name: str) -> Callable[..., T]:
        constructors = self.built_in | self.added
        if name not in constructors:
            valid_names = ", ".join([*self.reserved, *constructors])
            raise IfsgenError(
                f"no {self.kind} is registered as {name!r}; choose among {valid_names}, or "
                "register it first with ifsgen.register (on the command line, imports=[your_module])."
            )
        return constructors[name]

    def create(self, component: ComponentConfig, *arguments: Any) -> T:
        """Call the constructor of `component` with the positional `arguments` and the component's resolved options."""
        return self[component.name](*arguments, **self.resolve_options(component).options)

    def get_option_defaults(self, name: str) -> dict[str, Any]:
        """Return the default of each option of the component `name`, or `inspect.Parameter.empty` if it has none."""
        parameters = inspect.signature(self[name]).parameters.values()
        return {
            parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY
        }

    def resolve_options(
        self, component: ComponentConfig, suggested: Mapping[str, Any] | None = None
    ) -> ComponentConfig:
        """Return `component` with a validated value for every option.

        Args:
            component: The name and the options that the user gave. These take precedence.
            suggested: Values that take precedence over the constructor's defaults. Keys that are no option of this
                component are ignored.

        Raises:
            IfsgenError: If an option is unknown, has no value, or has the wrong type or range.
        """
        defaults = self.get_option_defaults(component.name)
        selection = f"{self.setting}={component.name}"
        self.reject_unknown_options(component.options, defaults, selection)
        applicable_suggestions = {key: value for key, value in (suggested or {}).items() if key in defaults}

        constructor = self[component.name]
        annotated_function = constructor.__init__ if isinstance(constructor, type) else constructor  # type: ignore[misc]
        type_hints = get_type_hints(annotated_function, include_extras=True)

        options = {}
        for key, value in (defaults | applicable_suggestions | component.options).items():
            setting = f"{self.setting}.{key}"
            if value is inspect.Parameter.empty:
                raise IfsgenError(f"{selection} needs {setting}; give it a value.")
            options[key] = _validate_option(setting, value, type_hints.get(key, Any))
        return ComponentConfig(name=component.name, **options)

    def reject_unknown_options(self, given: Iterable[str], known: Iterable[str], subject: str) -> None:
        """Raise `IfsgenError` if any of the `given` option names is not `known`. The message names the `subject`."""
        known_options = list(known)
        unknown_options = sorted(set(given) - set(known_options))
        if not unknown_options:
            return
        close_matches = difflib.get_close_matches(unknown_options[0], known_options, 1)
        if close_matches:
            remedy = f"did you mean {close_matches[0]}?"
        else:
            remedy = f"remove it (its options: {', '.join(known_options) or 'none'})."
        raise IfsgenError(f"{self.setting}.{unknown_options[0]} does nothing for {subject}; {remedy}")


def _validate_option(setting: str, value: Any, type_hint: Any) -> Any:
    """Return `value` converted to `type_hint`, after checking it against any `Range` in the annotation."""
    value = validate_type(type_hint, value, setting)
    for annotation in get_args(type_hint):
        if isinstance(annotation, Range):
            validate_range(setting, value, annotation.low, annotation.high)
    return value
