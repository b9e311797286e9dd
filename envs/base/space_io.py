"""Converting spaces to and from JSON, and parsing them from text.

Policy files and configs store the JSON form, so its keys and type names are part of the file format.
"""

import ast
import re
from collections.abc import Callable
from typing import Any, Literal, TypedDict

import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError


class _DictJson(TypedDict):
    type: Literal["Dict"]
    spaces: dict[str, _SpaceJson]


class _TupleJson(TypedDict):
    type: Literal["Tuple"]
    spaces: list[_SpaceJson]


class _MultiBinaryJson(TypedDict):
    type: Literal["MultiBinary"]
    shape: list[int]


class _BoxJson(TypedDict):
    type: Literal["Box"]
    shape: list[int]
    low: Any  # one number if all entries are equal, or else nested lists
    high: Any
    dtype: str


class _DiscreteJson(TypedDict):
    type: Literal["Discrete", "MultiDiscrete"]
    n: Any  # one integer for Discrete, and nested lists for MultiDiscrete
    start: Any
    dtype: str


type _SpaceJson = _DictJson | _TupleJson | _MultiBinaryJson | _BoxJson | _DiscreteJson


def space_to_json(space: Space) -> dict[str, Any]:
    """Return a supported space as JSON-serializable data."""
    return dict(_encode_space(space))


def space_from_json(data: Any) -> Space:
    """Invert `space_to_json`.

    Raises:
        ValueError: `data["type"]` is not a supported space type.
    """
    match data["type"]:
        case "Dict":
            return spaces.Dict({key: space_from_json(child) for key, child in data["spaces"].items()})
        case "Tuple":
            return spaces.Tuple(space_from_json(child) for child in data["spaces"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
        case "Box":
            low = np.full(data["shape"], data["low"], data["dtype"])
            high = np.full(data["shape"], data["high"], data["dtype"])
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
    raise ValueError(f"unknown space type {data['type']!r}")


def parse_space(value: Any, setting_name: str) -> Space:
    """Convert the value of a setting to a space, without executing any code.

    Args:
        value: A space, its JSON form, or text such as `Dict(x=Box(0, inf, (4,)), y=Discrete(2))`.
        setting_name: The name of the setting, for the error message.

    Raises:
        InputError: `value` does not describe a space.
    """
    try:
        space = space_from_json(value) if isinstance(value, dict) else value
        if isinstance(space, str):
            expression = ast.parse(_convert_repr_to_python(space.strip()), mode="eval")
            space = _evaluate_node(expression.body)
        if isinstance(space, Space):
            return space
        raise TypeError(f"its type is {type(space).__name__}")
    except Exception as error:
        raise InputError(
            f'{setting_name} must be a space, as in "Box(-1, 1, (3,))", not {value!r:.80}: {error}'
        ) from None


def _encode_space(space: Any) -> _SpaceJson:
    match space:
        case spaces.Dict():
            return {"type": "Dict", "spaces": {key: _encode_space(child) for key, child in space.items()}}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [_encode_space(child) for child in space]}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": list(space.shape)}
        case spaces.Box():
            return {
                "type": "Box",
                "shape": list(space.shape),
                "low": _encode_bound(space.low),
                "high": _encode_bound(space.high),
                "dtype": np.dtype(space.dtype).name,
            }
    is_single = isinstance(space, spaces.Discrete)
    return {
        "type": "Discrete" if is_single else "MultiDiscrete",
        "n": np.asarray(space.n if is_single else space.nvec).tolist(),
        "start": np.asarray(space.start).tolist(),
        "dtype": space.dtype.name,
    }


def _encode_bound(bound: np.ndarray) -> Any:
    """Return one number if all entries are equal, so that an image does not need one for each pixel."""
    distinct_values = np.unique(bound)
    return distinct_values.item() if len(distinct_values) == 1 else bound.tolist()


def _convert_repr_to_python(text: str) -> str:
    """Make a space's `repr` valid Python. It prints arrays without commas, and a Dict without braces."""
    text = re.sub(r"(?<=[\d.f\]])\s+(?=[-\d\[]|inf)", ", ", text)
    return text if "{" in text else re.sub(r"'(\w+)':", r"\1=", text)


def _evaluate_node(node: ast.expr) -> Any:
    """Evaluate an expression that contains only literals, `inf`, dtype names and space constructors."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments, keywords) if name in _CONSTRUCTORS:
            args = [_evaluate_node(argument) for argument in arguments]
            kwargs = {str(keyword.arg): _evaluate_node(keyword.value) for keyword in keywords}
            return _CONSTRUCTORS[name](*args, **kwargs)
        case ast.Name(name) | ast.Attribute(_, name):
            return np.inf if name == "inf" else np.dtype(name).type
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_node(operand)
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_evaluate_node, items))
        case ast.Dict(keys, values):
            # The key of a `**` entry is None, and the empty string makes `literal_eval` reject it.
            return {ast.literal_eval(key or ""): _evaluate_node(value) for key, value in zip(keys, values)}
    return ast.literal_eval(node)


def _make_tuple_space(*children: Any) -> Space:
    """Accept both `Tuple((a, b))` and `Tuple(a, b)`, which is how the space prints."""
    return spaces.Tuple(children[0] if isinstance(children[0], tuple) else children)


def _make_box_space(low: Any, high: Any, *args: Any, **kwargs: Any) -> Space:
    dtype = kwargs.get("dtype", args[1] if len(args) > 1 else np.float32)
    bound_dtype = dtype if np.dtype(dtype).kind == "f" else None  # Gymnasium checks an integer Box's bounds
    low, high = (np.array(bound, bound_dtype) if isinstance(bound, tuple) else bound for bound in (low, high))
    return spaces.Box(low, high, *args, **kwargs)


_CONSTRUCTORS: dict[str, Callable[..., Space]] = {
    "Box": _make_box_space,
    "Discrete": spaces.Discrete,
    "MultiDiscrete": spaces.MultiDiscrete,
    "MultiBinary": spaces.MultiBinary,
    "Dict": spaces.Dict,
    "Tuple": _make_tuple_space,
}
