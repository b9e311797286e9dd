"""The search tree, the wave that grows it, and the planner's choice of action."""

import functools

import numpy as np
import pytest

from covey.distributed.swarm.epoch import Edges, EpochSamples, SwarmEpochRunner, Walkers
from covey.distributed.swarm.search import EpochResults, SearchSettings, WaveSearch, select_action
from covey.distributed.swarm.search_tree import ROOT_NODE, SearchTree
from covey.distributed.swarm.selection import Selection
from covey.distributed.swarm.simulator import SimulatorPool, make_simulator
from covey.distributed.workers.stateless_pool import StatelessTaskPool
from covey.envs import EnvFactory
from covey.envs.base.action_transform import ActionTransform
from search_envs import CorridorEnv


def make_edges(returns, step_count=1, done=False, clone_sources=None):
    """Return [K, N] edges of one step each. By default, no walker clones."""
    returns = np.array(returns, float, ndmin=2)
    if clone_sources is None:
        clone_sources = np.arange(returns.shape[1])
    return Edges(
        duration=np.ones(returns.shape, int),
        episode_return=returns,
        step_count=np.broadcast_to(step_count, returns.shape),
        done=np.broadcast_to(done, returns.shape),
        is_alive_in_region=np.ones(returns.shape, bool),
        clone_sources=np.broadcast_to(clone_sources, returns.shape),
    )


def select_after_one_epoch(actions, returns, by_vote=True, alive=True, done=False, clone_sources=None):
    """Return the planner's action after a lookahead of one epoch. The arguments hold before cloning."""
    edges = make_edges(returns, done=done, clone_sources=clone_sources)
    (sources,) = edges.clone_sources
    walkers = Walkers(
        state=(),
        obs=(),
        episode_return=edges.episode_return[0, sources],
        step_count=None,
        terminated=None,
        truncated=None,
        alive=np.broadcast_to(alive, len(actions))[sources],
    )
    samples = EpochSamples(action=[np.array([actions])], repeat=None, uniform_samples=None)
    (action_leaf,) = select_action([EpochResults(samples, walkers, edges)], by_vote)
    (action,) = action_leaf.tolist()
    return action


@pytest.mark.parametrize("seed", range(5))
def test_tree_paths_match_one_list_per_walker(seed):
    """With only two actions, a tree that identified nodes by their content would merge distinct paths."""
    rng = np.random.default_rng(seed)
    tree = SearchTree()
    nodes = np.full(6, ROOT_NODE)
    expected_paths = [[]] * 6

    for _ in range(40):
        actions = rng.integers(2, size=(rng.integers(1, 4), 6))
        is_cloning = rng.random(actions.shape) < 0.3
        clone_sources = np.where(is_cloning, rng.integers(6, size=actions.shape), np.arange(6))
        edges = make_edges(np.zeros(actions.shape), clone_sources=clone_sources)
        nodes = tree.add_epochs(nodes, [actions], edges)
        for epoch_actions, epoch_sources in zip(actions, clone_sources):
            expected_paths = [[*expected_paths[source], epoch_actions[source]] for source in epoch_sources]
        if rng.random() < 0.3:
            tree.prune(nodes)
        assert [tree.get_path(node).action[0].tolist() for node in nodes] == expected_paths


@pytest.mark.parametrize(
    ("path_ends", "expected_return"),  # each path end is (returns, step_count, done)
    [
        ([(-1, 1, False), (-9, 9, False)], -9),  # with only costs, the longest unfinished path wins
        ([(-1, 1, False), (-90, 90, True), (-80, 80, True), (-99, 99, True), (-5, 5, False)], -80),
        ([(12, 12, True), (300, 300, False)], 300),
        ([(70, 10, False), (60, 50, False)], 70),  # a positive maximum beats a longer path
        ([(120, 90, False), (20, 91, True), (100, 200, True)], 100),
        ([(120, 90, False), (20, 91, True), (110, 500, False)], 110),
    ],
)
def test_tree_best_path_is_ranked_by_score_length_and_completion(path_ends, expected_return):
    tree = SearchTree()
    root_nodes = np.array([ROOT_NODE])

    for returns, step_count, done in path_ends:
        tree.add_epochs(root_nodes, [np.array([[returns]])], make_edges([returns], step_count, done))
        tree.prune(root_nodes)

    assert tree.best.episode_return == expected_return
    assert tree.get_path(tree.best.node).action[0].tolist() == [expected_return]


@pytest.mark.slow
def test_wave_tree_size_is_bounded_by_surviving_paths():
    settings = SearchSettings(steps=10**9, walkers=64, repeat=(1,))
    epoch_runner = SwarmEpochRunner(Selection())
    env_factory = EnvFactory(CorridorEnv, {"max_steps": 10**9})
    make_handler = functools.partial(make_simulator, env_factory, is_jax=False, epoch_runner=epoch_runner)

    with StatelessTaskPool(make_handler, worker_count=0) as task_pool:
        simulator_pool = SimulatorPool(task_pool, epoch_runner, is_jax=False)
        search = WaveSearch(simulator_pool, settings, ActionTransform(CorridorEnv.action_space))
        for _ in range(1500):
            search.advance()
            assert len(search.tree) < 12_000

    assert search.env_steps == 96_000
    assert search.best.step_count >= 1400


def test_vote_selects_most_common_first_action():
    assert select_after_one_epoch([0, 2, 2, 1], returns=[9, 0, 0, 0]) == 2


def test_vote_counts_clones_for_their_ancestor():
    assert select_after_one_epoch([0, 2, 2, 1], returns=[0, 0, 0, 0], clone_sources=[3, 3, 0, 3]) == 1


def test_vote_with_tie_selects_action_of_best_walker():
    assert select_after_one_epoch([0, 0, 1, 1], returns=[1, 2, 3, 0]) == 1


def test_vote_on_continuous_actions_returns_mean():
    assert select_after_one_epoch([[0.0], [1.0], [0.5], [1.0]], returns=[0, 0, 0, 0]) == [0.625]


def test_select_action_without_vote_follows_best_walker():
    assert select_after_one_epoch([0, 2, 2, 1], returns=[0, 0, 0, 9], by_vote=False) == 1


@pytest.mark.parametrize(("returns", "expected_action"), [([-3, -9, -9], 0), ([3, 9, 9], 1)])
def test_select_action_follows_finished_episode_unless_survivor_scores_higher(returns, expected_action):
    done = np.array([True, False, False])

    action = select_after_one_epoch([0, 1, 1], returns, alive=~done, done=done, clone_sources=[1, 1, 2])

    assert action == expected_action


def test_select_action_without_survivors_follows_best_walker():
    assert select_after_one_epoch([0, 1, 1], returns=[3, 2, 2], alive=False) == 0
