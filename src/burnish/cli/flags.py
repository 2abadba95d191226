"""Derives a command's flags from a settings class."""

import inspect
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from cyclopts import App, Group, Parameter
from pydantic.fields import FieldInfo

from burnish.cli.helptext import ALL_FLAGS, example_of
from burnish.config.options import SECTIONS, flag, section_of
from burnish.config.settings import SETTLED, Settings

Command = Callable[..., Any]

_GROUPS = {name: Group(name, sort_key=order) for order, name in enumerate(SECTIONS)}


def with_flags(settings: type[Settings], action: Command) -> Command:
    """A command that passes `action` just the flags that were given. The settings class checks them."""

    def command(**given: Any) -> Any:
        return action(**{name: value for name, value in given.items() if value is not None})

    defaults = settings.defaults_for({})
    annotations = {
        name: _annotation(name, field, defaults.get(name, field.default))
        for name, field in settings.model_fields.items()
    }
    annotations |= dict.fromkeys(settings.refused, Annotated[str | None, Parameter(show=False)])
    return _signed(command, [], annotations)


def also_taking(settings: type[Settings], names: Iterable[str], title: str) -> Callable[[Command], Command]:
    """Gives a command the flags of those settings that it does not have, as its last parameter."""

    def extend(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        fields = {name: settings.model_fields[name] for name in names if name not in command.__annotations__}
        return _signed(
            command, own, {name: _annotation(name, each, None, title) for name, each in fields.items()}
        )

    return extend


def _signed(command: Command, own: list[inspect.Parameter], annotations: dict[str, Any]) -> Command:
    parameters = own + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def training_app(settings: type[Settings], action: Command) -> App:
    return App(
        name=settings.method,
        usage=f"burnish {settings.method} [OPTIONS]",  # Deriving it would read every flag once more.
        help_epilogue=f"{ALL_FLAGS} describes every flag. {example_of(settings.method)}",
        default_command=with_flags(settings, action),
    )


def _annotation(name: str, field: FieldInfo, default: Any, title: str | None = None) -> Any:
    kind = _typed_as(field.annotation)
    shows_default = not field.is_required() and bool(default)
    parameter = Parameter(
        name=flag(name),
        help=f"{field.description or ''}{' [required]' if field.is_required() else ''}",
        group=title or _GROUPS[section_of(field)],
        negative=None if kind is bool and (default or name in SETTLED) else "",
        show_default=(lambda _: default) if shows_default else False,
        metavar="" if kind is bool else "N" if kind in (int, float, list[float]) else "TEXT",
        consume_multiple=kind == list[float],
        json_list=False,
    )
    return Annotated[kind | None, parameter]


def _typed_as(annotation: Any) -> Any:
    """What is typed on a command line for a setting of this type."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return _typed_as(arguments[0])
    if origin is Literal or annotation in (bool, int, float, list[float]):
        return annotation
    return list[str] if origin in (list, dict) else str
