"""Describe a factory's keyword parameters as plain data, so that the host need not import the factory."""

from __future__ import annotations

import inspect
import typing
from typing import Any

import annotated_types

from repro_loader.history.events import Parameters
from repro_loader.history.values.fields import SCALARS


def describe_parameters(factory: Any) -> Parameters:
    parameters = [each for each in inspect.signature(factory).parameters.values() if each.kind != each.VAR_POSITIONAL]
    if parameters and (parameters[0].default is parameters[0].empty or parameters[0].name == "env"):
        parameters = parameters[parameters[0].kind == parameters[0].POSITIONAL_OR_KEYWORD :]
    namespace = getattr(inspect.unwrap(getattr(factory, "func", factory)), "__globals__", {})
    shapes = {each.name: _shape(each.annotation, namespace) for each in parameters}
    names = ["**" if each.kind == each.VAR_KEYWORD else each.name for each in parameters]
    return Parameters(names, {name: shape for name, shape in shapes.items() if shape is not None})


def _shape(annotation: Any, namespace: dict[str, Any]) -> dict[str, Any] | None:
    # One at a time, since another parameter's type may be imported for type checkers only.
    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    try:
        annotation = typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except NameError:
        return None
    annotated = typing.get_origin(annotation) is typing.Annotated
    kind, *marks = typing.get_args(annotation) if annotated else (annotation,)
    if kind is bool:
        return {"choices": [False, True]}
    if typing.get_origin(kind) is typing.Literal:
        choices = [each for each in typing.get_args(kind) if type(each) in SCALARS and type(each) is not bytes]
        return {"choices": choices} if choices else None
    if kind is not int:
        return None
    bounds: dict[str, Any] = {}
    for group in marks:
        for mark in group if isinstance(group, annotated_types.GroupedMetadata) else [group]:
            bounds |= {name: getattr(mark, name) for name in ("ge", "le", "multiple_of") if hasattr(mark, name)}
            if hasattr(mark, "gt"):
                bounds["ge"] = mark.gt + 1
            if hasattr(mark, "lt"):
                bounds["le"] = mark.lt - 1
    return bounds
