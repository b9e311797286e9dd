"""Conversion of a policy to an ONNX model, by tracing the same functions that `policy(obs)` runs."""

import jax
import numpy as np
import onnx

from covey.core.pytree import Array, PyTree, flatten_with_paths, to_host, tree_index, tree_where
from covey.envs.base.action_mask import ActionMask
from covey.envs.base.spaces import SpaceLeaf
from covey.inference.policy import Policy
from covey.onnx_export.graph_builder import GraphBuilder, Tensor, to_onnx_dtype
from covey.onnx_export.jaxpr_converter import convert_function


def build_model(policy: Policy) -> onnx.ModelProto:
    """Build the ONNX model of the greedy `policy`, with a dynamic batch size."""
    graph = GraphBuilder()
    mask = policy.algorithm.mask
    layout = policy.observation_layout
    weights = to_host(policy.weights)
    initial_carry = to_host(policy.initial_carry(1))
    _, carry_shapes = jax.eval_shape(
        policy.select_actions, weights, layout.make_zeros(1), None, initial_carry
    )
    is_recurrent = carry_shapes is not None
    carry_leaves_by_name = flatten_with_paths({"carry": initial_carry}) if is_recurrent else {}

    def act_on_single_row_batch(
        input_leaves: list[Array], carry_leaves: list[Array], episode_start: Array | None
    ) -> PyTree:
        """Return the action, the next carry and whether no action is legal. Every array is [1, ...]."""
        remaining_inputs = iter(input_leaves)
        obs_leaves = [
            leaf.make_placeholder(1) if leaf in policy.unused_leaves else next(remaining_inputs)
            for leaf in layout.leaves
        ]
        carry = None
        if episode_start is not None:
            input_carry = jax.tree.unflatten(jax.tree.structure(initial_carry), carry_leaves)
            carry = tree_where(episode_start, initial_carry, input_carry)
        action, next_carry = policy.select_actions(weights, obs_leaves, None, carry)
        has_no_legal_action = mask.has_no_legal_action(layout.unflatten(obs_leaves)) if mask else None
        return action, next_carry, has_no_legal_action

    def act_on_row(*row: PyTree) -> PyTree:
        # Networks may use the batch size as a Python integer, so the policy is traced with a batch of one,
        # and `vmap` adds the symbolic batch axis.
        return tree_index(act_on_single_row_batch(*tree_index(row, None)), 0)

    obs_inputs = []
    for leaf in layout.leaves:
        if leaf not in policy.unused_leaves:
            tensor = graph.add_input(_get_input_name(leaf, mask), leaf.shape, leaf.raw_dtype)
            if leaf.rescaling:
                with jax.enable_x64():
                    tensor = convert_function(graph, leaf.encode, tensor)
            obs_inputs.append(graph.cast(tensor, leaf.dtype))
    carry_inputs = [
        graph.add_input(name, leaf.shape[1:], leaf.dtype) for name, leaf in carry_leaves_by_name.items()
    ]
    episode_start_input = graph.add_input("episode_start", (), bool) if is_recurrent else None

    action, next_carry, has_no_legal_action = convert_function(
        graph, jax.vmap(act_on_row), obs_inputs, carry_inputs, episode_start_input
    )
    # NumPy transforms actions in float64. In float32, one could fall just outside a float64 space.
    with jax.enable_x64():
        env_actions = convert_function(
            graph, policy.action_transform.transform_leaves, jax.tree.leaves(action)
        )

    for leaf, tensor in zip(policy.action_transform.layout.leaves, env_actions):
        if has_no_legal_action is not None:
            tensor = _add_legal_action_check(graph, has_no_legal_action, tensor)
        graph.add_output(leaf.name, tensor)
    for name, tensor in zip(carry_leaves_by_name, jax.tree.leaves(next_carry)):
        graph.add_output(f"next_{name}", tensor)
    return graph.build_model()


def _get_input_name(leaf: SpaceLeaf, mask: ActionMask | None) -> str:
    """Return the leaf's name without the level of nesting that a mask from `info` adds."""
    if mask and mask.info_key:
        return leaf.name.removeprefix("observation/")
    return leaf.name


def _add_legal_action_check(graph: GraphBuilder, has_no_legal_action: Tensor, action: Tensor) -> Tensor:
    """Return `action`, made to depend on a node that fails if any row has no legal action.

    ONNX has no assertions, but an out-of-bounds index fails the call, and the error names the node.
    """
    flags = graph.add_node("Cast", has_no_legal_action, to=to_onnx_dtype(np.int64))
    index = graph.add_node("ReduceMax", flags)
    zero = graph.add_node(
        "Gather", np.zeros(1, np.int64), index, name=f"a row has no legal action ({action.name})"
    )
    shape = graph.add_node("Add", graph.add_node("Shape", action), zero)
    return Tensor(graph.add_node("Reshape", action, shape), action.shape, action.dtype)
