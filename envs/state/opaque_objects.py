"""Objects whose state a snapshot cannot carry, and the fingerprints that show whether it has changed."""

import functools
import io
import itertools
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import xxhash

from covey.envs.state.array_blocks import hash_sampled_blocks, is_large_mapped_file
from covey.envs.state.env_code import get_qualified_name, is_user_cache

# The fingerprints that are not digests.
STATELESS = "stateless"  # the object has no state that affects an env's steps
UNREADABLE = "unreadable"  # it may have any state
EPISODIC = "episodic"  # it is part of a known simulator whose state follows from the current episode

_CONSTANT_PREFIX = "constant "

# Module prefixes of objects that only receive output, synchronize threads or cache pure results.
_STATELESS_MODULES = (
    "logging.", "loguru.", "tqdm.", "rich.", "wandb.", "mlflow.", "tensorboard.", "tensorboardX.",
    "torch.utils.tensorboard.", "matplotlib.", "imageio.", "glfw.", "pyglet.", "OpenGL.", "pygame.surface.",
    "pygame.font.", "pygame.time.", "gymnasium.envs.mujoco.mujoco_rendering.", "mujoco.renderer.",
    "mujoco.rendering.", "gymnasium.envs.registration.", "threading.Condition.", "threading.Barrier.",
    "concurrent.futures.thread.", "weakref.finalize.",
    "tempfile.TemporaryDirectory.", "typing.", "_csv.writer.", "csv.DictWriter.",
    "_thread.lock.", "_thread.RLock.", "os._Environ.", "jax._src.", "jaxlib.", "numba.core.",
)  # fmt: skip
# Module prefixes of Python objects that are handles of state outside the process.
_HANDLE_MODULES = (
    "subprocess.", "multiprocessing.", "socket.", "ssl.", "asyncio.", "concurrent.", "ctypes.", "http.",
    "requests.", "urllib3.", "httpx.", "grpc.", "zmq.", "ray.", "pybullet_utils.", "random.SystemRandom.",
    "threading.Thread.", "weakref.Weak", "_weakrefset.",
)  # fmt: skip
# Module prefixes of Python objects whose attributes include caches, so that they are compared as a whole.
_PICKLED_MODULES = ("pandas.", "polars.", "h5py.")
_TEMPORARY_FILE_CLASSES = ("tempfile._TemporaryFileWrapper.",)
_IMMUTABLE_TYPE_FLAG = 1 << 8
_HEAP_TYPE_FLAG = 1 << 9


def cache_by_class[Function: Callable[..., Any]](function: Function) -> Function:
    """Memoize a function whose first argument is a class, which type checkers do not know to be hashable."""
    return cast(Function, functools.lru_cache(maxsize=4096)(function))


def find_native_base(cls: type) -> type:
    """Return the first class in the MRO of `cls` that is not written in Python. That may be `object`."""
    for base in cls.__mro__:
        has_native_constructor = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        is_static = bool(base.__flags__ & _IMMUTABLE_TYPE_FLAG) or not base.__flags__ & _HEAP_TYPE_FLAG
        if (has_native_constructor or is_static) and base.__module__ != "typing":
            return base
    return object


def is_opaque_class(cls: type) -> bool:
    """Return whether the instances of `cls` must not be read attribute by attribute."""
    prefixes = (*_STATELESS_MODULES, *_HANDLE_MODULES, *_PICKLED_MODULES, *_TEMPORARY_FILE_CLASSES)
    return _is_defined_in(cls, prefixes) or _is_box2d_class(cls)


def is_constant(fingerprint: str) -> bool:
    """Return whether any object of the same class and with this fingerprint can replace the original."""
    return fingerprint == STATELESS or fingerprint.startswith(_CONSTANT_PREFIX)


def compute_fingerprint(value: Any) -> str:
    """Return a digest of the state of an opaque object, or `STATELESS`, `UNREADABLE` or `EPISODIC`."""
    cls = type(value)
    if name := get_constant_name(value):
        return _CONSTANT_PREFIX + name
    if is_user_cache(value):
        return f"{value.cache_info().currsize} entries"
    if _is_box2d_class(cls):
        return EPISODIC
    if cls is object or cls in weakref.ProxyTypes or _is_defined_in(cls, _STATELESS_MODULES):
        return STATELESS
    if _is_defined_in(cls, _HANDLE_MODULES):
        return UNREADABLE
    try:
        return _compute_digest(value)
    except Exception:  # a class may refuse to be pickled with any exception
        return UNREADABLE


def get_constant_name(value: Any) -> str | None:
    """Return the name of a class, a module or a library's function, or None for any other value."""
    cls = type(value)
    if issubclass(cls, type):
        return get_qualified_name(value)
    if issubclass(cls, types.ModuleType):
        return value.__name__
    if cls is np.ufunc:
        return f"numpy:{value.__name__}"
    if is_user_cache(value):
        return None
    is_native_function = cls.__name__.endswith(("function_or_method", "_wrapper", "FunctionDispatcher"))
    if (
        cls is types.FunctionType
        or is_native_function
        or (callable(value) and _is_defined_in(cls, ("jaxlib.",)))
    ):
        return f"{getattr(value, '__name__', cls.__name__)}()"
    return None


def _compute_digest(value: Any) -> str:
    cls = type(value)
    if cls in (itertools.count, itertools.repeat):
        return xxhash.xxh3_64_hexdigest(repr(value).encode())
    if _is_defined_in(cls, _TEMPORARY_FILE_CLASSES):
        return _compute_digest(value.file)
    is_file = issubclass(cls, io.IOBase) and not issubclass(cls, io.StringIO | io.BytesIO)
    if is_file:
        is_input = not value.closed and value.readable() and value not in (sys.stdout, sys.stderr)
        return f"offset {value.tell()}" if is_input else STATELESS
    if _is_defined_in(cls, ("h5py.",)):
        return STATELESS if value.file.mode == "r" else UNREADABLE
    hasher = _HashingFile()
    pickler = pickle.Pickler(hasher, protocol=5, buffer_callback=lambda buffer: hasher.write(buffer.raw()))
    pickler.fast = True  # without a memo, the result does not depend on which equal objects are identical
    pickler.dump(_select_state(value))  # the pickle is only hashed, and never stored or loaded
    return hasher.state.hexdigest()


def _select_state(value: Any) -> Any:
    """Return the part of `value` that determines its behavior, without timers and addresses."""
    cls = type(value)
    if issubclass(cls, np.ndarray) and is_large_mapped_file(value):
        return value.dtype.str, value.shape, hash_sampled_blocks(value)
    if cls.__name__ == "MjData":
        mujoco = sys.modules["mujoco"]
        state_spec = mujoco.mjtState.mjSTATE_INTEGRATION
        state = np.empty(mujoco.mj_stateSize(value.model, state_spec))
        mujoco.mj_getState(value.model, value, state, state_spec)
        return state
    if cls.__name__ == "ALEInterface":
        return value.getRAM()
    if _is_defined_in(cls, ("torch.Tensor.",)):
        return value.detach().cpu().numpy()
    if cls is types.MappingProxyType:
        return dict(value)
    return value


class _HashingFile:
    def __init__(self) -> None:
        self.state = xxhash.xxh3_64()

    def write(self, data: Any) -> None:
        self.state.update(data)


def _is_box2d_class(cls: type) -> bool:
    return _is_defined_in(cls, ("Box2D.",))


@cache_by_class
def _is_defined_in(cls: type, prefixes: tuple[str, ...]) -> bool:
    """Return whether the dotted name of `cls`, or of a base class other than `Generic`, has such a prefix."""
    bases = [cls, *(base for base in cls.__mro__[1:] if base.__module__ != "typing")]
    return any(f"{base.__module__}.{base.__name__}.".startswith(prefixes) for base in bases)
