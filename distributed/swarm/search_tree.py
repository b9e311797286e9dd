"""The search tree, which holds the paths to the current walkers and the best path found so far."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.core.pytree import tree_concatenate, tree_index
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.swarm.epoch import Edges

ROOT_NODE = -1
_MIN_PRUNING_SIZE = 4096  # a tree with no more nodes than this is not worth pruning


class ActionPath(NamedTuple):
    """A sequence of E edges, each of which repeats one action."""

    action: list[np.ndarray]  # [E, ...] leaves, in the policy's representation
    duration: np.ndarray  # [E] env steps

    def expand_repeats(self) -> list[np.ndarray]:
        """Return the action leaves with one row per env step."""
        return [leaf.repeat(self.duration, axis=0) for leaf in self.action]


class PathEnd(NamedTuple):
    """The last node of a path from the root."""

    node: int = ROOT_NODE
    episode_return: float = 0.0
    step_count: int = 0
    is_episode_complete: bool = False

    def to_stored(self) -> tuple[int, float, int, bool]:
        """Return the tuple that a snapshot holds."""
        return self.node, self.episode_return, self.step_count, self.is_episode_complete

    @classmethod
    def from_stored(cls, stored: tuple[int, float, int, bool]) -> PathEnd:
        """Invert `to_stored`."""
        node, episode_return, step_count, is_episode_complete = stored
        return cls(
            node=node,
            episode_return=episode_return,
            step_count=step_count,
            is_episode_complete=is_episode_complete,
        )


type _StoredNodeBlock = tuple[np.ndarray, np.ndarray, list[np.ndarray], np.ndarray]


class _NodeBlock(NamedTuple):
    """E nodes of the tree."""

    ids: np.ndarray  # [E] ascending, so a parent precedes its children
    parent_ids: np.ndarray  # [E]
    edges: ActionPath  # from each node's parent

    def to_stored(self) -> _StoredNodeBlock:
        return self.ids, self.parent_ids, self.edges.action, self.edges.duration

    @classmethod
    def from_stored(cls, stored: _StoredNodeBlock) -> _NodeBlock:
        ids, parent_ids, action, duration = stored
        return cls(ids, parent_ids, ActionPath(action, duration))


@storage_keys(
    blocks="_blocks",
    next_id="_grown",
    size="_size",
    size_after_pruning="_size_kept",
    best_finished="_finished",
    best_unfinished="_open",
)
@dataclass(frozen=True)
class _TreeSnapshot:
    blocks: list[_StoredNodeBlock]
    next_id: int
    size: int
    size_after_pruning: int
    best_finished: tuple[int, float, int, bool]
    best_unfinished: tuple[int, float, int, bool]


class SearchTree:
    """A tree with one node per walker move.

    `best` and its path stay valid if a KeyboardInterrupt occurs in any method.
    """

    def __init__(self) -> None:
        self._blocks: list[_NodeBlock] = []
        self._next_id = 0
        self._size = 0
        self._size_after_pruning = 0
        self._best_finished = PathEnd()
        self._best_unfinished = PathEnd()

    def __len__(self) -> int:
        return self._size

    @property
    def best(self) -> PathEnd:
        """The best path. An unfinished path beats an episode only with a higher return in no fewer steps."""
        finished = self._best_finished
        unfinished = self._best_unfinished
        is_unfinished_better = (
            unfinished.episode_return > finished.episode_return
            and unfinished.step_count >= finished.step_count
        )
        return finished if finished.is_episode_complete and not is_unfinished_better else unfinished

    @property
    def needs_pruning(self) -> bool:
        """Whether the tree has doubled since the last pruning, which keeps the amortized cost constant."""
        return self._size > max(2 * self._size_after_pruning, _MIN_PRUNING_SIZE)

    def add_epochs(self, walker_nodes: np.ndarray, action: list[np.ndarray], edges: Edges) -> np.ndarray:
        """Add a node for each move of K epochs.

        Args:
            walker_nodes: [N] the walkers' nodes before the first epoch.
            action: [K, N, ...] leaves of the actions that the walkers took.
            edges: [K, N] the outcomes of those actions.

        Returns:
            [N] the walkers' nodes after the last epoch.
        """
        ids = self._next_id + np.arange(edges.duration.size).reshape(edges.duration.shape)
        nodes_after_cloning = ids[:, :1] + edges.clone_sources
        parent_ids = np.concatenate([walker_nodes[None], nodes_after_cloning[:-1]])
        flat_action = [leaf.reshape(ids.size, *leaf.shape[2:]) for leaf in action]
        flat_edges = ActionPath(flat_action, edges.duration.ravel())
        self._blocks.append(_NodeBlock(ids.ravel(), parent_ids.ravel(), flat_edges))
        self._next_id += ids.size
        self._size += ids.size
        self._update_best(ids, edges)
        return nodes_after_cloning[-1]

    def prune(self, walker_nodes: np.ndarray) -> None:
        """Delete all nodes except the ancestors of `walker_nodes` and of the best paths' ends."""
        best_nodes = [self._best_finished.node, self._best_unfinished.node]
        kept_nodes = self._find_ancestors(np.append(walker_nodes, best_nodes))
        self._blocks = [kept_nodes]
        self._size = len(kept_nodes.ids)
        self._size_after_pruning = self._size

    def get_path(self, node: int) -> ActionPath:
        """Return the edges from the root to `node`."""
        return self._find_ancestors(np.array([node])).edges

    def snapshot(self) -> dict[str, Any]:
        """Return the tree as plain data."""
        snapshot = _TreeSnapshot(
            blocks=[block.to_stored() for block in self._blocks],
            next_id=self._next_id,
            size=self._size,
            size_after_pruning=self._size_after_pruning,
            best_finished=self._best_finished.to_stored(),
            best_unfinished=self._best_unfinished.to_stored(),
        )
        return to_record(snapshot)

    def restore(self, record: dict[str, Any]) -> None:
        """Replace the tree by the one from which `snapshot` returned `record`."""
        snapshot = from_record(_TreeSnapshot, record)
        self._blocks = [_NodeBlock.from_stored(block) for block in snapshot.blocks]
        self._next_id = snapshot.next_id
        self._size = snapshot.size
        self._size_after_pruning = snapshot.size_after_pruning
        self._best_finished = PathEnd.from_stored(snapshot.best_finished)
        self._best_unfinished = PathEnd.from_stored(snapshot.best_unfinished)

    def _find_ancestors(self, node_ids: np.ndarray) -> _NodeBlock:
        """Return these nodes and their ancestors except the root, by pointer jumping in log(depth) steps."""
        nodes = tree_concatenate(self._blocks)
        ids = np.append(ROOT_NODE, nodes.ids)
        jump_targets = ids.searchsorted(np.append(ROOT_NODE, nodes.parent_ids))
        is_marked = np.zeros(len(ids), bool)
        is_marked[ids.searchsorted(node_ids)] = True
        while True:
            reached = jump_targets[is_marked]
            if is_marked[reached].all():
                return tree_index(nodes, is_marked[1:])
            is_marked[reached] = True
            jump_targets = jump_targets[jump_targets]

    def _update_best(self, ids: np.ndarray, edges: Edges) -> None:
        def find_maximum(mask: np.ndarray, values: np.ndarray) -> PathEnd:
            index = np.where(mask, values, -np.inf).argmax()
            columns = (ids, edges.episode_return, edges.step_count, edges.done)
            return PathEnd(*(column.flat[index].item() for column in columns))

        is_valid = edges.is_alive_in_region & (edges.duration > 0)
        is_finished = is_valid & edges.done
        if is_finished.any():
            candidate = find_maximum(is_finished, edges.episode_return)
            if (
                not self._best_finished.is_episode_complete
                or candidate.episode_return > self._best_finished.episode_return
            ):
                self._best_finished = candidate

        is_unfinished = is_valid & ~edges.done
        if is_unfinished.any():
            highest = find_maximum(is_unfinished, edges.episode_return)
            longest = find_maximum(is_unfinished, edges.step_count)
            self._best_unfinished = max(self._best_unfinished, highest, longest, key=self._rank_unfinished)

    def _rank_unfinished(self, path_end: PathEnd) -> tuple[float, ...]:
        """Return the sort key of an unfinished path."""
        is_long_enough = path_end.step_count >= self._best_finished.step_count
        if path_end.episode_return > 0:
            return is_long_enough, path_end.episode_return
        # With only negative rewards, shorter paths have higher returns, so rank by `step_count`.
        return is_long_enough, 0, path_end.step_count, path_end.episode_return
