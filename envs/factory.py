"""Resolving the `env` setting to a constructor, in any process."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from covey.core.credentials import register_credentials
from covey.core.errors import InputError, format_suggestion
from covey.core.imports import ENV_OVERRIDE_WARNING, FILE_MODULE_PREFIX, import_user_module, require_extra
from covey.core.working_directory import get_import_directory
from covey.envs import adapters
from covey.envs.adapters.atari import Atari, is_atari_spec, register_atari_envs
from covey.envs.adapters.normalizers import bypass_normalizers
from covey.envs.base.action_mask import NO_MASK
from covey.envs.base.argument_copies import ArgumentCopier
from covey.envs.base.captured_arguments import find_captured_arguments, replace_variables
from covey.envs.base.constructor_arguments import fit_kwargs, get_constructor_signature
from covey.envs.base.directory_isolation import isolate_working_directory
from covey.envs.base.mask_attributes import wrap_action_masks
from covey.envs.base.multi_agent import adapt_pettingzoo_env
from covey.envs.base.seeding import derive_constructor_seed
from covey.envs.jax_envs.base import JaxEnv
from covey.envs.jax_envs.classic_control import BUILT_IN_ENVS

AnyEnv = gymnasium.Env | VectorEnv | JaxEnv
EnvLike = str | Callable[..., Any] | JaxEnv

_ATARI_ID_PATTERN = re.compile("^ALE/|NoFrameskip-")


class EnvOptions(NamedTuple):
    """The settings that change how an env is constructed. A policy is evaluated with those of its run."""

    keep_normalizers: bool = False
    pass_seed: bool = True

    @classmethod
    def from_settings(cls, values: Mapping[str, Any]) -> EnvOptions:
        """Select the options from settings by name."""
        return cls(**{name: bool(values[name]) for name in cls._fields if name in values})


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """A picklable description of how to construct an env, which can be sent to workers.

    Attributes:
        env: A Gymnasium id; a name with a prefix such as `jax/` or `brax/`; a callable; a `JaxEnv`; or
            `module:name` or `file.py:name`, where the name is a callable or an id that the code registers.
        kwargs: The keyword arguments of the env's constructor.
        mask_name: The `action_mask` setting, or the name to which `resolve_mask_name` resolved it.
        options: Whether to keep wrappers that normalize, and whether to pass `seed` to the constructor.
        changes_directory: Whether the env is known to change the working directory in `reset` or `step`.
        modified_variables: The variables that the factory captures and that the env is known to modify.
    """

    env: EnvLike
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    mask_name: str = NO_MASK
    options: EnvOptions = dataclasses.field(default_factory=EnvOptions)
    changes_directory: bool = False
    modified_variables: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.env, str | JaxEnv) or callable(self.env)):
            raise InputError(
                "env must be a name or a callable that constructs the env, because Covey needs many copies, "
                f"but its type is {type(self.env).__name__}. Try: lambda: gymnasium.make(...)"
            )
        register_credentials(self.kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return _unpickle_env_factory, (fields, Path.cwd(), _export_gymnasium_registry())

    @property
    def label(self) -> str:
        """The env's name in messages and stored files."""
        if isinstance(self.env, str):
            return self.env
        return getattr(self.env, "__name__", type(self.env).__name__)

    @property
    def task_id(self) -> str:
        """The id of the equivalent Gymnasium env for a built-in JAX env, and the label for any other env."""
        if self.label in BUILT_IN_ENVS:
            return BUILT_IN_ENVS[self.label].gymnasium_id
        return self.label

    @property
    def is_atari_id(self) -> bool:
        """Whether `env` is the id of an Atari game."""
        name = self.env.rpartition(":")[2] if isinstance(self.env, str) else ""
        if name and name not in gymnasium.registry and name not in BUILT_IN_ENVS:
            register_atari_envs()
        return name in gymnasium.registry and is_atari_spec(gymnasium.registry[name])

    def load_constructor(self) -> Callable[..., Any]:
        """Import whatever `env` refers to, and return the callable that constructs the env."""
        return self._constructor

    def accepts_argument(self, name: str) -> bool:
        """Return whether the constructor declares the parameter `name` and `kwargs` does not set it."""
        return name not in self.kwargs and name in get_constructor_signature(self._constructor).parameters

    def make_env(self, env_index: int = 0, num_envs: int = 1, run_seed: int | None = None) -> AnyEnv:
        """Construct one env from its own copy of the arguments, in an adapter if it needs one.

        Args:
            env_index: The env's index in the run. It is passed on if the constructor accepts it.
            num_envs: The size of a vector env. It is passed on if the constructor accepts it.
            run_seed: The seed from which the constructor's `seed` is derived. With None, the env is the same
                for every run, and a `seed` that has a default other than None keeps it.

        Raises:
            InputError: The env is unknown, `kwargs` do not match its constructor, or its type is unsupported.
        """
        constructor, kwargs, variables = self._argument_copier.make_copy()
        constructor = constructor or self._constructor
        if self.accepts_argument("env_index"):
            kwargs["env_index"] = env_index
        if self.accepts_argument("num_envs"):
            kwargs["num_envs"] = num_envs
        if self._should_pass_seed(run_seed):
            kwargs["seed"] = derive_constructor_seed(run_seed or 0, env_index)
        kwargs = fit_kwargs(constructor, kwargs, self.label, env_index)

        launch_directory = Path.cwd()
        with contextlib.chdir(get_import_directory(self._module)), replace_variables(constructor, variables):
            env = self._adapt_env(constructor(**kwargs))
            env_directory = Path.cwd()
        if not isinstance(env, JaxEnv) and (self.changes_directory or env_directory != launch_directory):
            isolate_working_directory(env, env_directory)
        return env

    def _adapt_env(self, env: Any) -> AnyEnv:
        env = adapters.adapt_jax_env(adapt_pettingzoo_env(env))
        if not isinstance(env, AnyEnv):
            raise InputError(
                f"{self.label} returned an object of type {type(env).__name__}, but an env must be "
                "a gymnasium.Env, a gymnasium.vector.VectorEnv, a pettingzoo.ParallelEnv, "
                "a covey.envs.JaxEnv, a FuncEnv, or an env of gymnax, Brax or MuJoCo Playground"
            )
        if not (isinstance(env, JaxEnv) or self.options.keep_normalizers):
            bypass_normalizers(env)
        return wrap_action_masks(env, self.mask_name)

    def _should_pass_seed(self, run_seed: int | None) -> bool:
        if not (self.options.pass_seed and self.accepts_argument("seed")):
            return False
        if isinstance(self._constructor, functools.partial) and "seed" in self._constructor.keywords:
            return False
        parameter = get_constructor_signature(self._constructor).parameters["seed"]
        return run_seed is not None or parameter.default is None or parameter.default is parameter.empty

    @functools.cached_property
    def _argument_copier(self) -> ArgumentCopier:
        """Copies the constructor if it is a `partial`, `kwargs`, and `modified_variables`."""
        partial = self._constructor if isinstance(self._constructor, functools.partial) else None
        captured_arguments = find_captured_arguments(self._constructor) if self.modified_variables else {}
        variables = {
            name: value for name, value in captured_arguments.items() if name in self.modified_variables
        }
        return ArgumentCopier((partial, dict(self.kwargs), variables))

    @functools.cached_property
    def _module(self) -> ModuleType | None:
        """The module or file that `env` names, if any."""
        module_name = self.env.rpartition(":")[0] if isinstance(self.env, str) else ""
        return import_user_module(module_name) if module_name else None

    @functools.cached_property
    def _constructor(self) -> Callable[..., Any]:
        if isinstance(self.env, JaxEnv):
            return lambda: self.env
        if isinstance(self.env, str):
            return _resolve_env_name(self.env, self._module)
        return self.env


def _resolve_env_name(env_name: str, module: ModuleType | None) -> Callable[..., Any]:
    if env_name in BUILT_IN_ENVS:
        return BUILT_IN_ENVS[env_name].env_class
    if library_constructor := adapters.find_constructor(env_name):
        return library_constructor

    name = env_name.rpartition(":")[2]
    if name.endswith(".py"):
        raise InputError(
            f"env={env_name!r} names only a file. Add the callable that constructs the env, "
            f"as in {name}:make_env"
        )
    user_constructor = getattr(module, name, None)
    if callable(user_constructor):
        return user_constructor

    if name not in gymnasium.registry:
        is_ale_installed = register_atari_envs()
        if not is_ale_installed and _ATARI_ID_PATTERN.search(name):
            require_extra("atari", name, "ale_py")
    if name in gymnasium.registry:
        return _make_spec_constructor(gymnasium.registry[name])

    module_members = [member for member in dir(module) if not member.startswith("_")]
    suggestion = format_suggestion(name, [*gymnasium.registry, *BUILT_IN_ENVS, *module_members])
    hint = suggestion or f" If a package registers it, install that package and write package:{name}"
    raise InputError(f"unknown env {env_name!r}.{hint}")


def _make_spec_constructor(spec: EnvSpec) -> Callable[..., Any]:
    """Return the constructor for a registered Gymnasium id."""
    creator = _load_creator(spec)
    spec_copier = ArgumentCopier(spec.kwargs)

    def make_single_env(max_episode_steps: int | None = None, **kwargs: Any) -> gymnasium.Env:
        spec_kwargs = fit_kwargs(creator, spec_copier.make_copy() | kwargs, spec.id)
        # Covey validates every step itself, so Gymnasium's checker would only add warnings.
        bare_spec = dataclasses.replace(spec, kwargs={})
        return gymnasium.make(bare_spec, max_episode_steps, disable_env_checker=True, **spec_kwargs)

    def make_atari_env(max_episode_steps: int | None = None, **kwargs: Any) -> gymnasium.Env:
        register_atari_envs()  # a worker receives the id with the registry, without importing ale-py
        if "obs_type" in kwargs:
            return make_single_env(max_episode_steps, **kwargs)
        ale_kwargs = {key: value for key, value in kwargs.items() if key != "noop_max"}
        fit_kwargs(creator, spec.kwargs | ale_kwargs, spec.id)
        env = Atari(spec, **kwargs)
        return TimeLimit(env, max_episode_steps) if max_episode_steps else env

    def make_functional_env(max_episode_steps: int | None = spec.max_episode_steps, **kwargs: Any) -> JaxEnv:
        return adapters.Functional(creator(**(spec.kwargs | kwargs)).func_env, max_episode_steps)

    def make_vector_env(num_envs: int, **kwargs: Any) -> VectorEnv:
        return gymnasium.make_vec(spec, num_envs, **kwargs)

    # Compared by name, so that Gymnasium's JAX modules are not imported for other envs.
    step_method_name = getattr(getattr(creator, "step", None), "__qualname__", "")
    if step_method_name == "FunctionalJaxEnv.step" and not spec.additional_wrappers:
        return make_functional_env
    if is_atari_spec(spec):
        return make_atari_env
    return make_single_env if spec.entry_point else make_vector_env


def _load_creator(spec: EnvSpec) -> Any:
    """Import the entry point of `spec`."""
    entry_point = spec.entry_point or spec.vector_entry_point
    try:
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        family = str(entry_point).removeprefix("gymnasium.envs.").split(".")[0]
        if family not in ("box2d", "mujoco"):
            raise InputError(f"{spec.id} cannot be loaded: {error}") from None
        message = f'{spec.id} needs an extra. Run: pip install "gymnasium[{family}]"'
        if family == "box2d":
            message += " (which needs the system's swig and a C++ compiler)"
        raise InputError(message) from None


def _export_gymnasium_registry() -> list[EnvSpec]:
    """Return the specs to send to another process, which lacks the ids that a script or notebook added."""
    specs = []
    for spec in gymnasium.registry.values():
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            creator: Any = load_env_creator(spec.entry_point)  # a worker has a different `__main__`
            spec = dataclasses.replace(spec, entry_point=creator)
        entry_point = spec.entry_point or spec.vector_entry_point
        is_from_file = getattr(entry_point, "__module__", "").startswith(FILE_MODULE_PREFIX)
        if not is_from_file:  # a worker imports such a file itself
            specs.append(spec)
    return specs


def _unpickle_env_factory(fields: dict[str, Any], sender_directory: Path, specs: list[EnvSpec]) -> EnvFactory:
    # A package that this process imports later will register some of these ids again.
    warnings.filterwarnings("ignore", ENV_OVERRIDE_WARNING)
    for spec in specs:
        gymnasium.registry[spec.id] = spec
    # This process may have another working directory. Only on another node can the sender's be missing.
    file_path, _, name = fields["env"].rpartition(":") if isinstance(fields["env"], str) else ("", "", "")
    if (
        file_path.endswith(".py")
        and sender_directory != Path.cwd()
        and (sender_directory / file_path).is_file()
    ):
        fields["env"] = f"{sender_directory / file_path}:{name}"
    return EnvFactory(**fields)
