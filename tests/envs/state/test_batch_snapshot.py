"""Restoring envs that keep state across episodes: the same steps, or a failure that names the state."""

import functools
import ipaddress
import os
import random
import tempfile
import threading
import time
import uuid
from contextlib import closing
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import stateful_envs
from covey.core import serialization
from covey.envs import EnvFactory
from covey.envs.instantiation import make_env_batch
from covey.envs.probing import run_random_rollout
from covey.envs.restore_probe import RestoreVerdict
from covey.envs.state.batch_snapshot import BatchSnapshotter
from covey.envs.state.snapshot import RestoreMethod
from covey.envs.vector.chunk_spec import ChunkSpec
from stateful_envs import (
    OPAQUE_WRAPPERS,
    PLAIN_WRAPPERS,
    ActionNoise,
    ClassCounter,
    GlobalCounter,
    LazyObjects,
    MemoryWrapper,
    SimulatorEnv,
    StateMethodsEnv,
    WalkEnv,
    make_stack,
    recover_env,
)


def assert_exact(recovery):
    assert recovery.failure is None
    assert recovery.verdict.failure is None
    assert recovery.has_same_steps


def open_snapshotter(env, chunk_index=0, **env_kwargs):
    env_factory = EnvFactory(env, env_kwargs)
    batch = make_env_batch(env_factory, ChunkSpec(chunk_index, size=1, seed=0))
    return BatchSnapshotter(batch, env_factory.load_constructor())


def take_snapshot_after_steps(env, step_count=20, **env_kwargs):
    snapshotter = open_snapshotter(env, **env_kwargs)
    with closing(snapshotter.batch):
        run_random_rollout(snapshotter.batch, step_count, seed=0)
        return serialization.loads(serialization.dumps(snapshotter.take_snapshot()))


def restore_new_env(env, snapshot, **env_kwargs):
    """Return the restored env and the failure."""
    snapshotter = open_snapshotter(env, **env_kwargs)
    with closing(snapshotter.batch):
        return snapshotter.batch.envs[0], snapshotter.restore_snapshot(snapshot, RestoreMethod.STATE)


@pytest.mark.parametrize("wrapper", PLAIN_WRAPPERS)
def test_restore_carries_plain_data(wrapper):
    assert_exact(recover_env(make_stack(WalkEnv, wrapper), restore_count=2))


@pytest.mark.parametrize(("base", "method"), [(SimulatorEnv, "replay"), (StateMethodsEnv, "state")])
def test_restore_carries_wrappers_outside_simulator_or_state_methods(base, method):
    recovery = recover_env(make_stack(base, ActionNoise, LazyObjects), restore_count=2)
    assert_exact(recovery)
    assert recovery.verdict.method == method


def test_restore_replays_first_episode_inside_stateful_wrapper():
    endless_env = functools.partial(SimulatorEnv, end_probability=0)
    assert_exact(recover_env(make_stack(endless_env, ActionNoise), step_count=20))


@pytest.mark.slow
def test_restore_replays_mujoco_inside_stateful_wrappers():
    hopper = functools.partial(gymnasium.make, "Hopper-v5")
    assert_exact(recover_env(make_stack(hopper, ActionNoise, LazyObjects), step_count=2100))


@pytest.mark.parametrize("changes_table", [False, True])
def test_restore_carries_transition_table_of_toy_text_env(changes_table):
    class GrowingReward(gymnasium.Wrapper):
        def reset(self, **kwargs):
            transitions = self.unwrapped.P[0][0]
            transitions[:] = [
                (p, state, reward + changes_table, end) for p, state, reward, end in transitions
            ]
            return super().reset(**kwargs)

    assert_exact(recover_env(make_stack(functools.partial(gymnasium.make, "FrozenLake-v1"), GrowingReward)))


@pytest.mark.slow
def test_restore_replays_longest_episode_after_short_ones():
    class LongEpisodeEnv(SimulatorEnv):
        step_count = 0

        def step(self, action):
            self.step_count += 1
            obs, reward, *_ = super().step(action)
            return obs, reward, self.step_count in (10, 2009), False, {}

    assert_exact(recover_env(LongEpisodeEnv, step_count=2009 + 9999, later_step_count=5))


def test_restore_carries_pandas_tables_and_times():
    class Portfolio(MemoryWrapper):
        def create_memory(self):
            dates = pd.date_range("2020", periods=3, name="date")
            self.prices = pd.DataFrame({"price": [1.0, np.nan, 3.0], "ticker": ["a", None, "c"]}, dates)
            self.holdings = self.same_holdings = self.prices.assign(shares=0)
            self.now = pd.Timestamp("2020", tz="Europe/Paris")

        def update_memory(self, reward):
            self.holdings.iloc[0, 2] += 1
            self.row = self.holdings.iloc[0]
            self.trades = pd.DataFrame(columns=["shares"])
            self.period = pd.Timedelta(days=1)
            self.now += self.period
            return stateful_envs.ONSET_STEP + self.same_holdings.shares.sum() + self.now.day_of_year

    recovery = recover_env(make_stack(WalkEnv, Portfolio), step_count=20, later_step_count=10)
    assert_exact(recovery)
    assert recovery.verdict.method == "state"


def test_restore_ignores_temporary_log_file():
    class LoggingEnv(WalkEnv):
        def __init__(self):
            self.log_file = tempfile.NamedTemporaryFile("w")  # noqa: SIM115

        def step(self, action):
            self.log_file.write(f"{action}\n")
            return super().step(action)

        def close(self):
            self.log_file.close()

    assert_exact(recover_env(LoggingEnv))


def test_restore_replays_env_that_creates_native_object_in_step():
    class LazyLock(MemoryWrapper):
        step_count = 0
        lock = None

        def update_memory(self, reward):
            self.lock = self.lock or threading.Lock()
            self.step_count += 1
            return self.step_count

    env = make_stack(WalkEnv, LazyLock)
    original = open_snapshotter(env)
    restored = open_snapshotter(env)
    with closing(original.batch), closing(restored.batch):
        for step_count in (1, 300):
            run_random_rollout(original.batch, step_count, seed=0)
            snapshot = serialization.loads(serialization.dumps(original.take_snapshot()))
        assert restored.restore_snapshot(snapshot, RestoreMethod.REPLAY) is None
        assert restored.batch.envs[0].step_count == 301


def test_snapshot_omits_large_file_that_is_mapped_in_step():
    class MappingEnv(WalkEnv):
        table = None

        def step(self, action):
            if self.table is None:
                self.table = np.load("table.npy", mmap_mode="r")
            self.row = self.table[action]
            return super().step(action)

    np.lib.format.open_memmap("table.npy", "w+", np.uint8, (2**14, 2**13)).flush()
    recovery = recover_env(MappingEnv)
    assert_exact(recovery)
    assert len(recovery.snapshot) < 50_000


def test_snapshot_omits_table_that_each_reset_loads():
    class ReloadingEnv(WalkEnv):
        def reset(self, **kwargs):
            self.table = np.random.default_rng(0).random(2**17)
            return super().reset(**kwargs)

    recovery = recover_env(ReloadingEnv, step_count=40)
    assert_exact(recovery)
    assert len(recovery.snapshot) < 50_000


def test_restore_carries_sub_envs_of_vector_env():
    sub_env = make_stack(StateMethodsEnv, stateful_envs.NestedContainers)
    assert_exact(recover_env(lambda num_envs: gymnasium.vector.SyncVectorEnv([sub_env] * num_envs)))


def test_restore_carries_statistics_of_sparse_rewards():
    class SparseReward(gymnasium.RewardWrapper):
        def reward(self, reward):
            return float(reward > 4)

    class RewardNormalizer(gymnasium.wrappers.NormalizeReward):
        def step(self, action):
            return super().step(action)

    assert_exact(recover_env(make_stack(WalkEnv, SparseReward, RewardNormalizer)))


@pytest.mark.parametrize("base", [WalkEnv, StateMethodsEnv])
@pytest.mark.parametrize(("wrapper", "label"), OPAQUE_WRAPPERS.items())
def test_restore_names_opaque_state_before_it_has_an_effect(base, wrapper, label, monkeypatch):
    monkeypatch.setattr(stateful_envs, "ONSET_STEP", 10**6)
    recovery = recover_env(make_stack(base, wrapper), step_count=20, later_step_count=5)
    assert label in recovery.failure.reason
    assert not recovery.failure.requires_reset
    assert label in recovery.verdict.failure.reason


@pytest.mark.parametrize("seed", range(24))
def test_restore_of_random_stack_is_exact_or_says_why_not(seed):
    rng = random.Random(seed)
    base = rng.choice([WalkEnv, SimulatorEnv, StateMethodsEnv])
    wrappers = rng.sample([*PLAIN_WRAPPERS, *OPAQUE_WRAPPERS], rng.randint(1, 4))
    step_count = rng.choice([1, rng.randint(2, 30), rng.randint(200, 300)])

    recovery = recover_env(make_stack(base, *wrappers), step_count, later_step_count=130, restore_count=2)

    replays_shared_state = base is SimulatorEnv and {ClassCounter, GlobalCounter} & set(wrappers)
    if OPAQUE_WRAPPERS.keys() & set(wrappers) or replays_shared_state:
        assert recovery.has_same_steps or recovery.failure is not None
    else:
        assert_exact(recovery)


@functools.cache
def sample_level_bonus(level):
    return random.SystemRandom().random()


class CachedFunctionEnv(WalkEnv):
    def step(self, action):
        sample_level_bonus(0)
        return super().step(action)


class CachedMethodEnv(WalkEnv):
    sample_level_bonus = functools.cache(lambda self, level: random.SystemRandom().random())

    def step(self, action):
        self.sample_level_bonus(0)
        return super().step(action)


@pytest.mark.parametrize("env", [CachedFunctionEnv, CachedMethodEnv])
def test_restore_names_cache_that_grew_after_construction(env):
    snapshot = take_snapshot_after_steps(env)
    sample_level_bonus.cache_clear()  # as in a new process
    CachedMethodEnv.sample_level_bonus.cache_clear()

    _, failure = restore_new_env(env, snapshot)

    assert "sample_level_bonus" in failure.reason


def test_restore_accepts_cache_that_the_constructor_filled():
    class LoadingEnv(WalkEnv):
        def __init__(self):
            super().__init__()
            sample_level_bonus(0)

    sample_level_bonus.cache_clear()
    snapshot = take_snapshot_after_steps(LoadingEnv)
    sample_level_bonus.cache_clear()

    _, failure = restore_new_env(LoadingEnv, snapshot)

    assert failure is None


@pytest.mark.parametrize("is_saving_process_used", [False, True])
def test_restore_ignores_caches_that_other_code_filled_in_shared_objects(is_saving_process_used):
    class SharedObjectsEnv(WalkEnv):
        def step(self, action):
            return super().step(self.action_space.sample())

    def start_process(is_used):
        SharedObjectsEnv.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
        SharedObjectsEnv.links = scipy.sparse.csr_array(([1.0], [0], [0, 1]))
        SharedObjectsEnv.network = ipaddress.ip_network("192.0.2.0/24")
        if is_used:
            assert repr(SharedObjectsEnv.observation_space)
            assert SharedObjectsEnv.observation_space.sample().any()
            assert SharedObjectsEnv.links.has_sorted_indices
            assert SharedObjectsEnv.network.broadcast_address  # a cached property

    start_process(is_saving_process_used)
    snapshot = take_snapshot_after_steps(SharedObjectsEnv)
    start_process(not is_saving_process_used)

    _, failure = restore_new_env(SharedObjectsEnv, snapshot)

    assert failure is None


def test_restore_beside_other_chunks_names_shared_state_and_leaves_it():
    env = make_stack(WalkEnv, ClassCounter)
    stateful_envs.reset_shared_state()
    snapshot = take_snapshot_after_steps(env)
    stateful_envs.reset_shared_state()
    other = open_snapshotter(env, chunk_index=1)
    with closing(other.batch):
        run_random_rollout(other.batch, 3, seed=0)
        _, failure = restore_new_env(env, snapshot)
    assert "share ClassCounter.step_count" in failure.reason
    assert ClassCounter.step_count == 3


def test_restore_keeps_values_that_identify_a_copy(tmp_path):
    class IdentifiedEnv(WalkEnv):
        def __init__(self):
            self.name = str(uuid.uuid4())
            self.start_time = time.time()
            self.start_time_ns = time.time_ns()
            self.run_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self.start_time_ns}"
            self.process_id = os.getpid()
            self.log_path = tmp_path / self.name

    env, failure = restore_new_env(IdentifiedEnv, take_snapshot_after_steps(IdentifiedEnv))
    assert failure is None
    assert env.log_path.name == env.name


def test_restore_names_constant_that_was_loaded_differently():
    class LoadingEnv(WalkEnv):
        def __init__(self):
            self.table = np.fromfile("table.bin")

    np.zeros(1000).tofile("table.bin")
    snapshot = take_snapshot_after_steps(LoadingEnv)
    np.ones(1000).tofile("table.bin")
    env, failure = restore_new_env(LoadingEnv, snapshot)
    assert failure.reason == "a snapshot could not restore LoadingEnv.table"
    assert env.table[0] == 1


def test_restore_names_iterated_set_whose_order_differs():
    class ShrinkingSet(MemoryWrapper):
        def update_memory(self, reward):
            self.remaining = set(range(100))
            for member in set(range(100)) - {7, 64}:
                self.remaining.discard(member)
            return next(iter(self.remaining))

    env = make_stack(WalkEnv, ShrinkingSet)
    _, failure = restore_new_env(env, take_snapshot_after_steps(env))
    assert "the iteration order of ShrinkingSet.remaining" in failure.reason


def test_restore_carries_jax_arrays_and_keys():
    class JaxMemory(MemoryWrapper):
        def update_memory(self, reward):
            self.key = jax.random.key(3)
            self.total = jax.device_put(np.float32([reward] * 400))
            return 0

    env = make_stack(WalkEnv, JaxMemory)
    restored_env, failure = restore_new_env(env, take_snapshot_after_steps(env, step_count=2))
    assert failure is None
    assert restored_env.key == jax.random.key(3)
    assert isinstance(restored_env.total, jax.Array)


def test_restore_keeps_rotated_credential():
    class ServiceEnv(WalkEnv):
        def __init__(self, api_key):
            self.api_key = api_key

        def step(self, action):
            self.last_request = [f"Key {self.api_key}", int(action)]
            self.headers = {"key": self.api_key}
            return super().step(action)

    snapshot = take_snapshot_after_steps(ServiceEnv, api_key="first-secret")
    env, _ = restore_new_env(ServiceEnv, snapshot, api_key="second-secret")
    assert "first-secret" not in str(stateful_envs.read_stored_nodes(snapshot))
    assert env.api_key == "second-secret"


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("write_count", [0, 1])
def test_snapshot_of_large_table_stores_only_changed_blocks(write_count, is_argument):
    class TableEnv(WalkEnv):
        def __init__(self, table=None):
            self.table = np.random.default_rng(0).random(2**20) if table is None else table

        def step(self, action):
            indices = self.np_random.integers(len(self.table), size=write_count)
            self.table[indices] += 1
            return super().step(action)

    env_kwargs = {"table": TableEnv().table} if is_argument else {}
    snapshot = take_snapshot_after_steps(TableEnv, **env_kwargs)
    env, failure = restore_new_env(TableEnv, snapshot, **env_kwargs)
    assert failure is None
    assert (env.table >= 1).sum() == 20 * write_count
    assert len(serialization.dumps(snapshot)) < 30_000 + 20 * 4096 * write_count


@pytest.mark.parametrize(
    "node",
    [
        ["object", "tempfile:_TemporaryFileCloser", None, {"name": "victim", "delete": True}],
        ["object", "subprocess:Popen", None, {}],
        ["object", "this:s", None, {}],
        ["opaque", "builtins:builtin_function_or_method", "constant remove()", {}],
        ["opaque", "builtins:type", "constant subprocess:Popen", {}],
        ["function", "os:makedirs", None, {}],
        ["array", "numpy:ndarray", ["|O", [1], "C", True, {"\0bytes": "QUFBQUFBQUE="}], {}],
        [
            "record",
            "builtins:dict",
            None,
            {"call": {"method": [{"value": ["PosixPath", ["victim"]]}, "unlink"]}},
        ],
    ],
)
def test_restore_of_crafted_snapshot_creates_no_foreign_object(node, capsys):
    Path("victim").touch()
    snapshot = take_snapshot_after_steps(WalkEnv)
    nodes = stateful_envs.read_stored_nodes(snapshot)
    nodes["payload"] = [node, list(node[3]), [], 0]
    attributes = {"payload": {"ref": "payload"}, "step": 1, "marker": 1}
    nodes["env 0"] = [["object", "stateful_envs:WalkEnv", None, attributes], list(attributes), [], 0]
    stateful_envs.write_stored_nodes(snapshot, nodes)

    env, _ = restore_new_env(WalkEnv, snapshot)

    assert list(vars(env)) == ["marker"]
    assert Path("victim").exists()
    assert capsys.readouterr().out == ""  # importing `this` would print


def test_restore_by_state_replays_env_that_creates_native_object_after_the_probe():
    class LateLock(MemoryWrapper):
        step_count = 0
        lock = None

        def update_memory(self, reward):
            self.step_count += 1
            if self.step_count > 500:
                self.lock = self.lock or threading.Lock()
            return self.step_count

    env = make_stack(WalkEnv, LateLock, ActionNoise)
    original = open_snapshotter(env)
    restored = open_snapshotter(env)
    with closing(original.batch), closing(restored.batch):
        for step_count in (510, 100):
            run_random_rollout(original.batch, step_count, seed=0)
            snapshot = serialization.loads(serialization.dumps(original.take_snapshot()))
        assert RestoreVerdict(RestoreMethod.STATE).restore(restored, snapshot) is None
