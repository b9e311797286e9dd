"""Each copy of an env has its own arguments, working directory and seed."""

import functools
import os
import pickle
import threading
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

from covey.envs import EnvFactory
from covey.envs.factory import EnvOptions
from covey.envs.instantiation import make_env_batch, make_standalone_env
from covey.envs.probing import probe_env, run_random_rollout
from covey.envs.seed_check import find_ignored_seeds
from covey.envs.vector.chunk_spec import ChunkSpec
from guessing_envs import ConsumingEnv, GuessEnv, make_seeded_env
from toy_envs import CounterEnv


class ArgumentEnv(GuessEnv):
    def __init__(self, argument=None, seed=None):
        super().__init__()
        self.argument = argument
        self.constructor_seed = seed


class Client:
    def __init__(self):
        self.lock = threading.Lock()


def collect_seeds(env_factory, chunk_spec):
    with closing(make_env_batch(env_factory, chunk_spec)) as batch:
        return [env.constructor_seed for env in batch.envs]


def test_make_env_gives_each_copy_its_own_arguments():
    options = {"prize": 3.0}
    factories = [
        EnvFactory(ConsumingEnv, {"options": options}),
        EnvFactory(functools.partial(ConsumingEnv, options)),
    ]

    prizes = [factory.make_env().prize for factory in factories * 2]

    assert prizes == [3.0] * 4
    assert options == {"prize": 3.0}


GLOBAL_OPTIONS = {"prize": 3.0}


def make_probed_envs(make_env):
    env_factory = EnvFactory(make_env)
    env_factory = probe_env(env_factory).apply_mask_name(env_factory)
    return [env_factory.make_env() for _ in range(2)]


def test_make_env_copies_captured_argument_that_the_env_modifies():
    options = {"prize": 3.0}

    envs = make_probed_envs(lambda: ConsumingEnv(options))
    envs += make_probed_envs(lambda: ConsumingEnv(GLOBAL_OPTIONS))

    assert [env.prize for env in envs] == [3.0] * 4
    assert options == GLOBAL_OPTIONS == {"prize": 3.0}


def test_make_env_shares_captured_argument_that_the_env_only_reads():
    options = {"prize": 3.0}

    envs = make_probed_envs(lambda: ArgumentEnv(options))

    assert all(env.argument is options for env in envs)


def test_make_env_shares_variable_that_the_factory_modifies():
    levels = [3, 2, 1]

    envs = make_probed_envs(lambda: ArgumentEnv(levels.pop()))

    assert [env.argument for env in envs] == [2, 3]


def test_make_env_shares_only_uncopyable_parts_of_an_argument():
    argument = {"client": Client(), "history": []}

    received = EnvFactory(ArgumentEnv, {"argument": argument}).make_env().argument

    assert received["client"] is argument["client"]
    assert received["history"] is not argument["history"]


def test_make_env_shares_large_read_only_array():
    table = np.zeros(2**18)
    table.flags.writeable = False

    assert EnvFactory(ArgumentEnv, {"argument": table}).make_env().argument is table


@pytest.mark.parametrize("order", "CF")
def test_make_env_maps_large_writable_array_copy_on_write(order):
    table = np.arange(2.0**21).reshape(2**10, -1).copy(order)
    env_factory = EnvFactory(ArgumentEnv, {"argument": table})
    first = env_factory.make_env().argument
    first[0, 1] = -1
    initial_rss = psutil.Process().memory_info().rss

    others = [env_factory.make_env().argument for _ in range(32)]

    assert psutil.Process().memory_info().rss - initial_rss < 4 * table.nbytes
    assert table[0, 1] == 1
    assert others[0].strides == table.strides
    np.testing.assert_array_equal(others[0], table)


@pytest.mark.parametrize("method_name", ["__init__", "reset"])
def test_env_that_changes_directory_keeps_it_and_leaves_the_callers(method_name, tmp_path):
    class ScratchEnv(GuessEnv):
        def __init__(self, env_index):
            super().__init__()
            self.directory = Path(f"scratch-{env_index}").absolute()
            self.directory.mkdir(exist_ok=True)
            if method_name == "__init__":
                os.chdir(self.directory)

        def reset(self, **kwargs):
            if method_name == "reset":
                os.chdir(self.directory)
            return super().reset(**kwargs)

        def step(self, action):
            assert Path.cwd() == self.directory
            return super().step(action)

    env_factory = EnvFactory(ScratchEnv)
    env_factory = probe_env(env_factory).apply_mask_name(env_factory)
    with closing(make_env_batch(env_factory, ChunkSpec(0, 2, seed=0))) as batch:
        run_random_rollout(batch, 3, seed=0)

    assert Path.cwd() == tmp_path
    assert sorted(path.name for path in tmp_path.iterdir()) == ["scratch-0", "scratch-1"]


def test_env_file_that_changes_directory_on_import_is_constructed_there(tmp_path):
    Path("project").mkdir()
    Path("project/prize.txt").write_text("4")
    Path("project/env.py").write_text(
        "import os\nfrom guessing_envs import GuessEnv\nos.chdir(os.path.dirname(__file__))\n"
        "make_env = lambda: GuessEnv(os.path.getsize('prize.txt'))\n"
    )

    assert EnvFactory("project/env.py:make_env").make_env().prize == 1
    assert Path.cwd() == tmp_path


def test_unpickled_factory_finds_relative_file_from_another_directory(monkeypatch):
    Path("env.py").write_text("from guessing_envs import GuessEnv")
    Path("worker").mkdir()
    pickled_factory = pickle.dumps(EnvFactory("env.py:GuessEnv", {"prize": 2}))
    monkeypatch.chdir("worker")

    assert pickle.loads(pickled_factory).make_env().prize == 2


def test_factory_seed_differs_between_copies_chunks_and_runs():
    env_factory = EnvFactory(ArgumentEnv)

    specs = [ChunkSpec(chunk_index, 2, seed) for chunk_index in range(2) for seed in range(3)]
    seeds = [seed for spec in specs for seed in collect_seeds(env_factory, spec)]

    assert len(set(seeds)) == 12
    assert collect_seeds(env_factory, specs[0]) == seeds[:2]


@pytest.mark.parametrize(
    ("env_factory", "expected"),
    [
        (EnvFactory(ArgumentEnv, {"seed": 5}), 5),
        (EnvFactory(functools.partial(ArgumentEnv, seed=5)), 5),
        (EnvFactory(ArgumentEnv, options=EnvOptions(pass_seed=False)), None),
    ],
)
def test_factory_seed_that_the_user_fixed_is_kept(env_factory, expected):
    assert collect_seeds(env_factory, ChunkSpec(0, 2, seed=0)) == [expected] * 2


def test_standalone_env_keeps_default_seed():
    assert make_standalone_env(EnvFactory(make_seeded_env)).prize == 7


class ConstructorSeededEnv(GuessEnv):
    def __init__(self, seed=0):
        super().__init__()
        self.np_random = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        return super().reset()


class SameSeedVectorWrapper(gymnasium.vector.VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=[seed] * self.num_envs)


@pytest.mark.parametrize(
    ("make_env", "expected"),
    [
        (GuessEnv, None),
        (CounterEnv, None),
        (ConstructorSeededEnv, None),
        (lambda: ConstructorSeededEnv(), "the env ignores its seed"),
        (lambda: SyncVectorEnv([ConstructorSeededEnv] * 2), "the env ignores its seed"),
        (lambda: SameSeedVectorWrapper(SyncVectorEnv([GuessEnv] * 2)), "the copies of the env ignore"),
    ],
)
def test_find_ignored_seeds_warns_only_for_random_envs_with_repeated_episodes(make_env, expected):
    env_factory = EnvFactory(make_env)

    warning = find_ignored_seeds(env_factory, probe_env(env_factory), seed=0, step_count=30)

    assert (warning and warning[: len(expected or "")]) == expected
