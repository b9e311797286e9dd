"""Preprocessors, each of which turns one observation leaf into a flat vector of features."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from covey.core.errors import InputError, format_suggestion
from covey.core.pytree import Array, PyTree
from covey.envs.base.action_transform import is_bounded
from covey.envs.base.observation_summary import is_small_grid
from covey.envs.base.rescaling import Rescaling
from covey.envs.base.spaces import SpaceLeaf, get_discrete_range, is_image
from covey.learners.networks.cnn import CNNName, make_cnn
from covey.learners.networks.embedding import DEFAULT_EMBEDDING_SIZE, Embedding, make_compact_embedding
from covey.learners.networks.mlp import Network
from covey.learners.networks.settings import NetworkSettings
from covey.learners.networks.user_network import UserNetwork

PREPROCESSOR_NAMES = ("normalize", "scale", "one_hot", "embed", "cnn", "none")

_CNN_NAMES_BY_ARGUMENT: dict[str, CNNName] = {
    "": "auto",
    "auto": "auto",
    "nature": "nature",
    "impala": "impala",
}


class Preprocessor(NamedTuple):
    """Either a fixed `function` or a trainable `network`, from [*batch, *leaf.shape] to [*batch, size]."""

    size: int
    function: Callable[[Array], Array] | None = None
    network: Network | None = None
    is_normalized: bool = False  # whether the leaf is first normalized by running statistics


def make_default_preprocessor(leaf: SpaceLeaf, settings: NetworkSettings) -> Preprocessor:
    """Create the preprocessor of a leaf that the setting `preprocess` omits."""
    is_code_grid = leaf.name in settings.code_grids
    if is_image(leaf.space) and not (is_code_grid and is_small_grid(leaf) and settings.cnn == "auto"):
        return make_preprocessor(f"cnn:{settings.cnn}", leaf, is_code_grid)
    if isinstance(leaf.space, spaces.Box):
        return make_preprocessor("normalize" if settings.normalize_obs else "none", leaf)
    if isinstance(leaf.space, spaces.MultiBinary):
        return make_preprocessor("none", leaf)
    if settings.adaptive_inputs and (embedding := make_compact_embedding(leaf)):
        return Preprocessor(embedding.size, network=embedding)
    return make_preprocessor("one_hot", leaf)


def is_rescalable(spec: Any) -> bool:
    """Return whether a preprocessor's output is the same for a leaf and for its `Rescaling`."""
    return not isinstance(spec, str) or _parse_spec(spec)[0] in ("normalize", "cnn", "scale")


def reads_raw_values(spec: Any) -> bool:
    """Return whether a rescalable preprocessor must invert a leaf's `Rescaling`, and so runs in 64 bits."""
    if not isinstance(spec, str):
        return True
    name, argument = _parse_spec(spec)
    return name == "scale" and bool(argument)


def make_preprocessor(spec: Any, leaf: SpaceLeaf, is_code_grid: bool = False) -> Preprocessor:
    """Create the preprocessor of one leaf.

    Args:
        spec: A name with an optional argument, as in `embed:8`, or a user's function, or a user's `init` and
            `apply` pair.
        leaf: The observation leaf.
        is_code_grid: Whether the leaf is declared as an image, but holds integer codes.

    Raises:
        InputError: `spec` is invalid, or does not apply to the leaf's space.
    """
    if not isinstance(spec, str):
        return _make_user_preprocessor(spec, leaf)
    name, argument = _parse_spec(spec)
    leaf_size = math.prod(leaf.shape)
    match name:
        case "normalize" | "none" if not argument:
            return Preprocessor(leaf_size, _Affine(leaf), is_normalized=name == "normalize")
        case "scale" if argument and leaf.rescaling:
            multiply = functools.partial(jnp.multiply, _parse_scale_factor(argument))
            return Preprocessor(leaf_size, _VectorizedFunction(leaf, multiply))
        case "scale" if argument:
            return Preprocessor(leaf_size, _Affine(leaf, _parse_scale_factor(argument)))
        case "scale":
            return Preprocessor(leaf_size, _make_bounds_scaler(leaf))
        case "one_hot" if not argument:
            cardinalities, starts = _get_categories(leaf, name)
            return Preprocessor(int(cardinalities.sum()), _OneHot(leaf, cardinalities, starts))
        case "embed":
            cardinalities, starts = _get_categories(leaf, name)
            embedding = Embedding(leaf.shape, cardinalities, starts, _parse_embedding_size(argument))
            return Preprocessor(embedding.size, network=embedding)
        case "cnn" if argument in _CNN_NAMES_BY_ARGUMENT:
            if len(leaf.shape) < 2 or not isinstance(leaf.space, spaces.Box):
                raise InputError(
                    f"preprocess: cnn needs a Box with at least two axes, but {leaf.name} is {leaf.space}"
                )
            cnn = make_cnn(leaf, _CNN_NAMES_BY_ARGUMENT[argument])
            return Preprocessor(cnn.size, network=cnn, is_normalized=is_code_grid or not is_image(leaf.space))
    hint = format_suggestion(name, set(PREPROCESSOR_NAMES) - {name})
    if not hint:
        hint = f" The preprocessors are: {', '.join(PREPROCESSOR_NAMES)}, or your own file.py:name."
    raise InputError(f"preprocess: unknown preprocessor {spec!r}.{hint}")


def _parse_spec(spec: str) -> tuple[str, str]:
    """Split `name:argument`, accepting the spellings `one-hot` and `normalise`."""
    if spec.startswith("one"):
        spec = spec.replace("-", "_", 1)
    name, _, argument = spec.partition(":")
    if name == "normalise":
        name = "normalize"
    return name, argument


def _parse_scale_factor(argument: str) -> float:
    with contextlib.suppress(ValueError):
        factor = float(argument)
        if math.isfinite(factor):
            return factor
    raise InputError(f"preprocess: the argument of scale must be a finite number, not {argument!r}")


def _parse_embedding_size(argument: str) -> int:
    if not argument:
        return DEFAULT_EMBEDDING_SIZE
    with contextlib.suppress(ValueError):
        size = int(argument)
        if size > 0:
            return size
    raise InputError(f"preprocess: the argument of embed must be a positive integer, not {argument!r}")


def _flatten_leaf(leaf: SpaceLeaf, values: Array) -> Array:
    """Reshape [*batch, *leaf.shape] to [*batch, entries]."""
    batch_shape = values.shape[: values.ndim - len(leaf.shape)]
    return values.reshape(*batch_shape, math.prod(leaf.shape))


@dataclass(frozen=True)
class _Affine:
    """Computes `(values - center) * factor` in float32. Without a factor, it only casts and flattens."""

    leaf: SpaceLeaf
    factor: np.ndarray | float | None = None
    center: np.ndarray | float = 0

    def __call__(self, values: Array) -> Array:
        values = values.astype(jnp.float32)
        if self.factor is not None:
            values = (values - self.center) * self.factor
        return _flatten_leaf(self.leaf, values)


@dataclass(frozen=True)
class _OneHot:
    """Concatenates the one-hot encodings of a leaf's entries."""

    leaf: SpaceLeaf
    cardinalities: np.ndarray  # [entries]
    starts: np.ndarray  # [entries] the lowest value of each

    def __call__(self, values: Array) -> Array:
        indices = _flatten_leaf(self.leaf, values) - self.starts
        repeated = jnp.repeat(
            indices, self.cardinalities, axis=-1, total_repeat_length=self.cardinalities.sum()
        )
        categories = np.concatenate([np.arange(cardinality) for cardinality in self.cardinalities])
        return (repeated == categories).astype(jnp.float32)


@dataclass(frozen=True)
class _VectorizedFunction:
    """Applies a user's function of one unbatched value to each row."""

    leaf: SpaceLeaf
    function: Callable[[Array], Array]

    def __call__(self, values: Array) -> Array:
        batch_shape = _flatten_leaf(self.leaf, values).shape[:-1]
        rows = values.reshape(-1, *self.leaf.shape)
        if rescaling := self.leaf.rescaling:
            with jax.enable_x64():
                outputs = jax.vmap(self.function)(rescaling.decode_traced(rows)).astype(jnp.float32)
        else:
            outputs = jax.vmap(self.function)(rows).astype(jnp.float32)
        return outputs.reshape(*batch_shape, math.prod(outputs.shape[1:]))


class _RawInputNetwork:
    """Applies a user's network in 64 bits to the raw values of a rescaled leaf."""

    def __init__(self, network: UserNetwork, rescaling: Rescaling) -> None:
        self._network = network
        self._rescaling = rescaling
        self.size = network.size

    def init(self, key: jax.Array) -> PyTree:
        return self._network.init(key)

    def apply(self, params: PyTree, inputs: PyTree) -> jax.Array:
        # JAX would otherwise trace the backward pass later, when 64-bit types are disabled again.
        apply = jax.custom_vjp(self._apply_to_raw_values)
        apply.defvjp(lambda *arguments: (apply(*arguments), arguments), self._compute_cotangents)
        return apply(params, inputs)

    def _compute_cotangents(self, arguments: PyTree, cotangent: jax.Array) -> tuple[PyTree, None]:
        params, inputs = arguments
        with jax.enable_x64():
            _, pullback = jax.vjp(lambda params: self._apply_to_raw_values(params, inputs), params)
            return pullback(cotangent)[0], None

    def _apply_to_raw_values(self, params: PyTree, inputs: PyTree) -> jax.Array:
        with jax.enable_x64():
            params = jax.tree.map(lambda leaf: leaf.astype(jnp.float64), params)
            return self._network.apply(params, self._rescaling.decode_traced(inputs))


def _make_user_preprocessor(definition: Any, leaf: SpaceLeaf) -> Preprocessor:
    example_input = np.zeros((1, *leaf.shape), leaf.dtype)
    role = f"preprocessor of {leaf.name}"
    is_network = hasattr(definition, "init") or not callable(definition) or isinstance(definition, type)
    if is_network:
        network = UserNetwork(definition, example_input, role)
        if leaf.rescaling:
            return Preprocessor(network.size, network=_RawInputNetwork(network, leaf.rescaling))
        return Preprocessor(network.size, network=network)
    function = _VectorizedFunction(leaf, definition)
    try:
        return Preprocessor(jax.eval_shape(function, example_input).shape[1], function)
    except Exception as error:
        raise InputError(
            f"the {role} raised {type(error).__name__} when it was first traced. It must map one unbatched "
            "value to one array, using jax.numpy."
        ) from error


def _make_bounds_scaler(leaf: SpaceLeaf) -> _Affine:
    """Create the affine map from the leaf's bounds to [−1, 1]."""
    stored_space = leaf.space
    if leaf.rescaling:
        with np.errstate(over="ignore"):
            bounds = [np.asarray(leaf.rescaling.encode(bound)) for bound in (leaf.space.low, leaf.space.high)]
        stored_space = spaces.Box(bounds[0], bounds[1], dtype=np.float64)
    if not is_bounded(stored_space):
        raise InputError(
            f"preprocess: scale needs finite bounds, but {leaf.name} has none. Give a factor: scale:0.01"
        )
    low = stored_space.low.astype(float)
    high = stored_space.high.astype(float)
    factor = 2 / np.where(high > low, high - low, 1)
    center = (low + high) / 2
    return _Affine(leaf, factor.astype(np.float32), center.astype(np.float32))


def _get_categories(leaf: SpaceLeaf, preprocessor_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the cardinality and the lowest value of each entry of a leaf, as two [entries] arrays."""
    space = leaf.space
    if not isinstance(space, spaces.Box):
        cardinalities, starts = get_discrete_range(space)
    elif space.low.dtype.kind != "f" and np.abs([space.low, space.high], dtype=float).max() < 2**24:
        cardinalities = space.high.astype(int) - space.low + 1
        starts = space.low
    else:
        raise InputError(
            f"preprocess: {preprocessor_name} needs a discrete space or a bounded integer Box, but "
            f"{leaf.name} is {space}"
        )
    return np.ravel(cardinalities).astype(np.int32), np.ravel(starts).astype(np.int32)
