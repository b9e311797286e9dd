"""Encoding the leaves of a pytree, and selecting a codec for each leaf."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree, flatten_with_paths, map_with_paths, match_path_rules
from covey.distributed.compression.codecs import Codec, Message, parse_codec
from covey.envs.base.spaces import SpaceLayout, is_image
from covey.learners.running_statistics import LeafStatistics


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EncodedArray:
    """An encoded leaf, with everything that is needed to decode it."""

    codec: Codec = field(metadata={"static": True})
    params: PyTree
    message: Message

    @classmethod
    def from_array(cls, array: Array, codec: Codec, params: PyTree = None, rng: Any = None) -> EncodedArray:
        """Encode `array`. Only a stochastic codec needs the NumPy generator `rng`."""
        return cls(codec, params, codec.encode(np.asarray(array), params, rng))

    def decode(self) -> np.ndarray:
        return self.codec.decode([self.message], self.params)


class CodecConfig(NamedTuple):
    """The codecs of a run, by leaf path. A leaf without a codec is sent uncompressed."""

    observation: dict[str, Codec]
    weights: dict[str, Codec]
    gradients: dict[str, Codec]


NO_COMPRESSION = CodecConfig({}, {}, {})


def is_encoded(node: Any) -> bool:
    return isinstance(node, EncodedArray)


def encode_tree(
    tree: PyTree,
    codecs: Mapping[str, Codec],
    params: Mapping[str, PyTree],
    rng: np.random.Generator | None = None,
) -> PyTree:
    """Replace each leaf that has a codec by an `EncodedArray`.

    Args:
        tree: A pytree of arrays.
        codecs: The codecs, by leaf path.
        params: The parameters of each codec, by leaf path.
        rng: The generator for stochastic codecs, which consume it in leaf order.
    """

    def encode_leaf(path: str, leaf: Array) -> Array | EncodedArray:
        if path not in codecs:
            return leaf
        return EncodedArray.from_array(leaf, codecs[path], params[path], rng)

    return map_with_paths(encode_leaf, tree)


def decode_tree(tree: PyTree) -> PyTree:
    """Decode each `EncodedArray` in `tree`."""
    return jax.tree.map(lambda leaf: leaf.decode() if is_encoded(leaf) else leaf, tree, is_leaf=is_encoded)


def get_encoded_leaves(tree: PyTree) -> dict[str, EncodedArray]:
    """Return each `EncodedArray` in `tree`, by path."""
    return {path: leaf for path, leaf in flatten_with_paths(tree, is_encoded).items() if is_encoded(leaf)}


def select_codecs(
    rules: Mapping[str, str], observation_layout: SpaceLayout, weights: PyTree, gradients: PyTree
) -> CodecConfig:
    """Resolve the setting `compress` into a codec for each leaf. Images default to lz4.

    Args:
        rules: Codec specifications by path pattern, under `observation`, `weights` or `gradients`.
        observation_layout: The layout of the observation space.
        weights: The policy's weights. Only their shapes and dtypes are used.
        gradients: The gradients that workers send. Only their structure is used.

    Raises:
        InputError: A rule matches no leaf, or its codec is invalid or not allowed for a leaf.
    """
    trees = {
        "observation": observation_layout.unflatten(observation_layout.make_zeros()),
        "weights": _keep_compressible_weights(weights),
        "gradients": gradients,
    }
    specs = {leaf.name: "lz4" for leaf in observation_layout.leaves if is_image(leaf.space)}
    for path, matching_specs in match_path_rules(flatten_with_paths(trees), rules, "compress").items():
        specs[path] = matching_specs[-1]
    codecs = {path: parse_codec(spec) for path, spec in specs.items()}

    codecs_by_root: dict[str, dict[str, Codec]] = {root: {} for root in trees}
    for path, codec in codecs.items():
        root, _, relative_path = path.partition("/")
        if root == "observation" and not codec.is_lossless:
            raise InputError(
                f"compress: {path} cannot use the lossy codec {specs[path]!r}, because the learner must see "
                "the same observations as the policy. Use lz4 or identity"
            )
        if root == "weights" and codec.uses_error_feedback:
            raise InputError(
                f"compress: top_k applies only to gradients, because it would set most of {path} to zero"
            )
        codecs_by_root[root][relative_path] = codec
    return CodecConfig(codecs_by_root["observation"], codecs_by_root["weights"], codecs_by_root["gradients"])


def _keep_compressible_weights(weights: PyTree) -> PyTree:
    """Keep only float32 arrays. Running statistics and scalars are small, and sensitive to rounding."""

    def is_statistics(node: Any) -> bool:
        return isinstance(node, LeafStatistics)

    def keep_if_compressible(node: Any) -> Any:
        is_compressible = not is_statistics(node) and node.ndim > 0 and node.dtype == np.float32
        return node if is_compressible else None

    return jax.tree.map(keep_if_compressible, weights, is_leaf=is_statistics)
