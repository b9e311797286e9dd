"""Envs and wrappers that keep state across episodes in many forms, and a helper that restores them."""

import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import io
import itertools
import json
import queue
import random
import zoneinfo
from contextlib import closing
from pathlib import Path
from typing import ClassVar, NamedTuple

import gymnasium
import lz4.frame
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

from covey.core import serialization
from covey.core.pytree import tree_equal
from covey.envs import EnvFactory
from covey.envs.instantiation import make_env_batch
from covey.envs.probing import probe_env, run_random_rollout
from covey.envs.restore_probe import probe_restore
from covey.envs.state.batch_snapshot import BatchSnapshotter

ONSET_STEP = 240  # state affects rewards only after more steps than a probe takes before its snapshot

global_totals = {"steps": 0}


class WalkEnv(gymnasium.Env):
    """A random walk whose episodes have random lengths."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position += self.np_random.normal(action - 0.5, size=2)
        terminated = self.np_random.random() < 0.1
        return self.position.astype(np.float32), float(self.position[0]), terminated, False, {}


def simulate_walk(rng):
    position = rng.normal(size=2)
    while True:
        action = yield position.astype(np.float32)
        position = position + rng.normal(action - 0.5, size=2)


class SimulatorEnv(WalkEnv):
    """Keeps each episode in a generator, which only a replay can restore."""

    def __init__(self, end_probability=0.1):
        self.end_probability = end_probability

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.simulation = simulate_walk(self.np_random)
        return next(self.simulation), {}

    def step(self, action):
        obs = self.simulation.send(action)
        return obs, float(obs[0]), self.np_random.random() < self.end_probability, False, {}


class StateMethodsEnv(WalkEnv):
    """Keeps its position in a stream, which only its `get_state` and `set_state` can restore."""

    def __init__(self):
        self.stream = io.BytesIO()

    @property
    def position(self):
        return np.frombuffer(self.stream.getvalue()).copy()

    @position.setter
    def position(self, value):
        self.stream = io.BytesIO(value.tobytes())

    def get_state(self):
        return self.position

    def set_state(self, state):
        self.position = state


class MemoryWrapper(gymnasium.Wrapper):
    """Adds a bonus that depends on all earlier steps. Subclasses keep that memory in different forms."""

    def __init__(self, env):
        super().__init__(env)
        self.create_memory()

    def create_memory(self):
        pass

    def update_memory(self, reward):
        """Record a step, and return a number that grows by about 1 with each step."""
        raise NotImplementedError

    def step(self, action):
        obs, reward, *flags_and_info = self.env.step(action)
        memory = float(self.update_memory(float(reward)))
        return obs, reward + max(memory - ONSET_STEP, 0) / 100, *flags_and_info


class NestedContainers(MemoryWrapper):
    def create_memory(self):
        self.totals = {"outer": [{"steps": 0}], (1, 2): collections.deque(maxlen=3)}

    def update_memory(self, reward):
        self.totals["outer"][0]["steps"] += 1
        self.totals[1, 2].append(np.float32(reward))
        return self.totals["outer"][0]["steps"] + np.tanh(sum(self.totals[1, 2]))


class StandardCollections(MemoryWrapper):
    def create_memory(self):
        self.visits = collections.defaultdict(lambda: collections.defaultdict(lambda: 0))
        self.recent = collections.OrderedDict()
        self.signs = collections.Counter()
        self.seen = set()

    def update_memory(self, reward):
        cell = round(reward)
        self.visits[cell % 3][cell] += 1
        self.recent[cell] = fractions.Fraction(cell, 3)
        self.recent.move_to_end(cell)
        self.signs[reward > 0] += 1
        self.seen.add((cell, frozenset({cell % 2})))
        return self.signs.total() + self.visits[cell % 3][cell] + next(iter(self.recent)) + len(self.seen)


class Generators(MemoryWrapper):
    def create_memory(self):
        self.generators = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
        self.total = 0.0

    def update_memory(self, reward):
        generator, legacy_generator, python_generator = self.generators
        (child,) = generator.spawn(1)
        self.total += generator.random() + child.random() + legacy_generator.normal() / 9
        self.total += python_generator.gauss() / 9
        return self.total


class Phase(enum.Enum):
    EVEN = 0
    ODD = 1


@dataclasses.dataclass(frozen=True)
class Record:
    steps: int
    phase: Phase


class Pair(NamedTuple):
    record: Record
    link: object


class Link:
    __slots__ = ("owner", "value")


class LazyObjects(MemoryWrapper):
    """Creates its attributes at the first step, and deletes one of its initial attributes."""

    def create_memory(self):
        self.is_new = True

    def update_memory(self, reward):
        if hasattr(self, "is_new"):
            del self.is_new
            self.statistics = RunningMeanStd()
            self.pair = Pair(Record(0, Phase.EVEN), Link())
            self.pair.link.owner = self
        self.statistics.update(np.array([reward]))
        steps = self.pair.record.steps + 1
        self.pair.link.value = self.statistics.mean
        self.pair = self.pair._replace(record=Record(steps, Phase(steps % 2)))
        return steps + self.pair.record.phase.value + np.tanh(self.pair.link.owner.statistics.var)


class Aliases(MemoryWrapper):
    """Writes through one reference or view, and reads through another."""

    def create_memory(self):
        self.table = np.zeros((40, 40))
        self.written = self.read = []

    def update_memory(self, reward):
        if not self.written:
            self.column = self.table[:, 3]
            self.written = self.read = [0]
        self.column[self.written[0] % 40] += 0.5
        self.written[0] += 1
        return self.table.sum() + self.read[0] / 2


class Closure(MemoryWrapper):
    def create_memory(self):
        count = 0

        def increment():
            nonlocal count
            count += 1
            return count

        self.increment = increment

    def update_memory(self, reward):
        return self.increment()


class ActionNoise(gymnasium.ActionWrapper):
    """Changes what the inner env receives, so a replay needs its state from the start of the episode."""

    def __init__(self, env):
        super().__init__(env)
        self.rng = np.random.default_rng(4)

    def action(self, action):
        return action if self.rng.random() < 0.7 else action * 0


class EventQueue(MemoryWrapper):
    """Schedules calls of its own method, and numbers them to break ties."""

    def create_memory(self):
        self.event_ids = itertools.count(1, 2)
        self.events = queue.PriorityQueue()
        self.visited_mask = 0

    def visit(self, event_id):
        self.visited_mask |= 1 << (40 * event_id)

    def update_memory(self, reward):
        event_id = next(self.event_ids)
        self.events.put((round(reward), event_id, functools.partial(self.visit, event_id=event_id)))
        if self.events.qsize() > 3:
            self.events.get()[-1]()
        return self.visited_mask.bit_count() + event_id % 7


class Calendar(MemoryWrapper):
    def create_memory(self):
        self.now = datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))

    def update_memory(self, reward):
        self.now += datetime.timedelta(days=1)
        return self.now.timetuple().tm_yday + self.now.utcoffset().seconds / 3600


class ClassCounter(MemoryWrapper):
    step_count: ClassVar = 0

    def update_memory(self, reward):
        ClassCounter.step_count += 1
        return ClassCounter.step_count / 2


class GlobalCounter(MemoryWrapper):
    def update_memory(self, reward):
        global_totals["steps"] += 1
        return global_totals["steps"] / 2


class IteratorCounter(MemoryWrapper):
    def create_memory(self):
        self.counter = iter(range(10**9))

    def update_memory(self, reward):
        return next(self.counter)


class GeneratorCounter(MemoryWrapper):
    def update_memory(self, reward):
        if not hasattr(self, "counter"):
            self.counter = (count for count in range(10**9))
        return next(self.counter)


class FileCounter(MemoryWrapper):
    def create_memory(self):
        self.file = Path(__file__).open("rb")  # noqa: SIM115

    def update_memory(self, reward):
        self.file.read(1)
        return self.file.tell()

    def close(self):
        self.file.close()
        super().close()


PLAIN_WRAPPERS = [
    NestedContainers,
    StandardCollections,
    Generators,
    LazyObjects,
    Aliases,
    Closure,
    EventQueue,
    Calendar,
    ActionNoise,
    ClassCounter,
    GlobalCounter,
    functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=9),
    functools.partial(gymnasium.wrappers.DelayObservation, delay=2),
    functools.partial(gymnasium.wrappers.StickyAction, repeat_action_probability=0.3),
]
OPAQUE_WRAPPERS = {
    IteratorCounter: "IteratorCounter.counter",
    GeneratorCounter: "GeneratorCounter.counter",
    FileCounter: "FileCounter.file",
}


def make_stack(base, *wrappers):
    """Return the constructor of `base` inside `wrappers`, of which the last is the outermost."""
    return lambda: functools.reduce(lambda env, wrapper: wrapper(env), wrappers, base())


def reset_shared_state():
    """Return the shared state to that of a new process."""
    ClassCounter.step_count = 0
    global_totals["steps"] = 0


class Recovery(NamedTuple):
    verdict: object
    failure: object
    has_same_steps: bool
    snapshot: bytes


def recover_env(env, step_count=260, later_step_count=60, restore_count=1, **env_kwargs):
    """Snapshot a batch after `step_count` steps, restore new batches in turn, and compare the later steps."""
    env_factory = EnvFactory(env, env_kwargs)
    env_properties = probe_env(env_factory)
    env_factory = env_properties.apply_mask_name(env_factory)
    chunk_spec = env_properties.make_probe_chunk_spec(seed=step_count)
    reset_shared_state()
    with closing(make_env_batch(env_factory, chunk_spec)) as batch:
        snapshotter = BatchSnapshotter(batch, env_factory.load_constructor())
        run_random_rollout(batch, step_count, seed=0)
        snapshot = serialization.dumps(snapshotter.take_snapshot())
        expected = [run_random_rollout(batch, later_step_count, seed).buffer for seed in range(restore_count)]

    reset_shared_state()
    verdict = probe_restore(env_factory, env_properties, chunk_spec)
    latest_snapshot = snapshot
    failure = None
    actual = []
    for seed in range(restore_count):
        reset_shared_state()
        with closing(make_env_batch(env_factory, chunk_spec)) as batch:
            snapshotter = BatchSnapshotter(batch, env_factory.load_constructor())
            failure = verdict.restore(snapshotter, serialization.loads(latest_snapshot)) or failure
            if failure is not None and failure.requires_reset:
                batch.reset()
            actual.append(run_random_rollout(batch, later_step_count, seed).buffer)
            latest_snapshot = serialization.dumps(snapshotter.take_snapshot())
    return Recovery(verdict, failure, tree_equal(actual, expected), snapshot)


def read_stored_nodes(snapshot):
    return json.loads(lz4.frame.decompress(snapshot["objects"]["delta"]["nodes"].tobytes()))


def write_stored_nodes(snapshot, nodes):
    content = lz4.frame.compress(json.dumps(nodes).encode())
    snapshot["objects"]["delta"]["nodes"] = np.frombuffer(content, np.uint8)


def make_plain_stack_env():
    return make_stack(SimulatorEnv, ActionNoise, LazyObjects, StandardCollections, Aliases)()
