"""The templates in kerchunk's JSON. Only arithmetic and other templates may stand in them."""

import ast
import functools
import operator
import re
from collections.abc import Mapping
from typing import Any

from shardwise.errors import MetadataError

LONGEST = 4096  # characters of a template, and of what it gives
_FIELD = re.compile(r"\{\{(.*?)\}\}", re.DOTALL)
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def render(template: object, names: Mapping[str, Any]) -> str:
    """Fills in each `{{ expression }}`."""
    if "{" not in (text := str(template)):
        return text
    try:
        if len(text) > LONGEST or "{%" in text:
            raise ValueError("it is too long, or has a statement")
        filled = _FIELD.sub(lambda field: str(_value(_parse(field[1]), names)), text)
        if len(filled) > LONGEST:
            raise ValueError("it gives too much")
    except (ArithmeticError, RecursionError, SyntaxError, ValueError) as error:
        raise MetadataError(f"the template {text!r:.120} cannot be filled in: {error}") from None
    return filled


@functools.lru_cache(256)
def _parse(expression: str) -> ast.expr:
    return ast.parse(expression.strip(), mode="eval").body


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int() | str()):
            return node.value
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.Name(id=name):
            raise ValueError(f"{name} is not defined")
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_number(operand, names)
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            return _ARITHMETIC[type(sign)](_number(left, names), _number(right, names))
        case ast.Call(func=ast.Name() as inner, args=[], keywords=keywords):
            given = {str(it.arg): _value(it.value, names) for it in keywords}
            return render(_value(inner, names), given)
    raise ValueError("it has more than names, whole numbers, + - * // % and calls of templates")


def _number(node: ast.expr, names: Mapping[str, Any]) -> int:
    if not isinstance(value := _value(node, names), int) or abs(value) > 2**64:
        raise ValueError(f"{value!r:.40} is no whole number of up to 64 bits")
    return value
