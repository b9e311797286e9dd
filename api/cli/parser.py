"""An argument parser that derives command-line flags from settings dataclasses.

`covey.config` imports JAX, so it is imported only where a command has settings. `covey status` has none.
"""

import argparse
import ast
import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

import docstring_parser

from covey.core.errors import InputError

_BOOLEAN_LITERALS = {"true": True, "1": True, "false": False, "0": False}


class CommandParser(argparse.ArgumentParser):
    """The parser of one command.

    It applies no defaults and validates no values. Those are left to the code that also handles settings from
    Python and TOML.
    """

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            f"covey {command}",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self._command = command
        self._setting_types: dict[str, Any] = {}

    def add_settings(self, title: str, defaults: Mapping[str, Any], exclude: Collection[str] = ()) -> None:
        """Add a group of flags, one for each setting that has no flag yet.

        Args:
            title: The group's heading in the help.
            defaults: Settings dataclass instances, by the name of the algorithm or command that has them.
            exclude: The names of settings to skip.
        """
        group = self.add_argument_group(title)
        defaults_by_setting: dict[str, dict[str, Any]] = defaultdict(dict)
        for owner, settings in defaults.items():
            for name, value in vars(settings).items():
                defaults_by_setting[name][owner] = value
        for name, defaults_by_owner in defaults_by_setting.items():
            if name in self._setting_types or name in exclude:
                continue
            first_owner = next(iter(defaults_by_owner))
            is_universal = len(defaults_by_owner) == len(defaults)
            help_suffix = _format_defaults(defaults_by_owner, is_universal)
            self._add_flag(group, type(defaults[first_owner]), name, help_suffix)

    def add_overrides(self, title: str, settings_class: type, setting_names: Collection[str]) -> None:
        """Add a group of flags for some settings of a stored run. Their help shows no defaults."""
        from covey.config.settings import get_setting_names

        group = self.add_argument_group(title)
        for name in get_setting_names(settings_class):
            if name in setting_names:
                self._add_flag(group, settings_class, name)

    def parse_arguments(self, argv: list[str]) -> dict[str, Any]:
        """Return the arguments that `argv` specifies, as keyword arguments for the command's function.

        Raises:
            InputError: An argument is unknown, missing or malformed.
        """
        namespace, unparsed = self.parse_known_args(self._normalize_flags(argv))
        if self._setting_types:
            from covey.config.validation import check_known_settings

            unknown_names = [_to_setting_name(argument) for argument in unparsed if argument.startswith("--")]
            check_known_settings(unknown_names, list(self._setting_types), self._command)
        if unparsed:
            message = f"unexpected {' '.join(unparsed)}"
            if "--data" in argv:
                message += ". Put a glob in quotes"
            self.error(message)
        return {name: self._convert_value(name, value) for name, value in vars(namespace).items()}

    def error(self, message: str) -> NoReturn:
        """Raise an `InputError`, where argparse would print the usage and exit."""
        raise InputError(f"{message}. See: {self.prog} --help")

    def _add_flag(
        self, group: argparse._ArgumentGroup, settings_class: type, name: str, help_suffix: str = ""
    ) -> None:
        annotation = get_type_hints(settings_class)[name]
        self._setting_types[name] = annotation
        help_text = read_field_docstrings(settings_class).get(name, "") + help_suffix
        group.add_argument(_to_flag(name), help=help_text.replace("%", "%%"), **_get_flag_options(annotation))

    def _normalize_flags(self, argv: list[str]) -> list[str]:
        """Rewrite `--num_envs` as `--num-envs`, and `--anneal false` or `--anneal=false` as `--no-anneal`."""
        boolean_flags = {
            _to_flag(name) for name, annotation in self._setting_types.items() if annotation is bool
        }
        tokens = []
        for argument in argv:
            if not argument.startswith("--"):
                tokens.append(argument)
                continue
            flag, separator, value = argument.partition("=")
            flag = flag.replace("_", "-")
            if separator and flag in boolean_flags:
                tokens += [flag, value]
            else:
                tokens.append(flag + separator + value)

        normalized: list[str] = []
        for token in tokens:
            boolean_value = _BOOLEAN_LITERALS.get(token.lower())
            follows_boolean_flag = bool(normalized) and normalized[-1] in boolean_flags
            if boolean_value is None or not follows_boolean_flag:
                normalized.append(token)
            elif not boolean_value:
                normalized[-1] = f"--no-{normalized[-1].removeprefix('--')}"
        return normalized

    def _convert_value(self, name: str, value: Any) -> Any:
        """Convert argparse's strings into the structure of a setting: a dict, a list or a scalar."""
        annotation = self._setting_types.get(name, str)
        if _is_type(annotation, dict):
            entries: dict[str, Any] = {}
            for argument in value:
                entries |= _parse_dict_entries(name, argument)
            return entries
        if _is_type(annotation, tuple):
            items = re.findall(r"[^\s,()\[\]]+", " ".join(value))
            if name == "seeds":
                return [seed for item in items for seed in _expand_range(item)]
            return items
        if _is_type(annotation, int):
            return value.replace("_", "")
        return value


@functools.cache
def read_field_docstrings(settings_class: type) -> dict[str, str]:
    """Return the docstring of each field. A subclass's docstring overrides that of its base class."""
    docstrings = {}
    for cls in reversed(settings_class.__mro__[:-1]):
        for field in docstring_parser.parse_from_object(cls).params:
            docstrings[field.arg_name] = field.description or ""
    return docstrings


def _format_defaults(defaults_by_owner: Mapping[str, Any], is_universal: bool) -> str:
    """Format the end of a setting's help: its defaults, and which algorithms have it unless all do."""
    first_default = next(iter(defaults_by_owner.values()))
    if not all(default == first_default for default in defaults_by_owner.values()):
        listing = ", ".join(f"{owner} {default}" for owner, default in defaults_by_owner.items())
        return f" Default: {listing}."
    text = "" if is_universal else f" For {', '.join(defaults_by_owner)}."
    if first_default not in (None, {}, ()):
        text += f" Default: {first_default}."
    return text


def _get_flag_options(annotation: Any) -> dict[str, Any]:
    """Return the `add_argument` options for a setting of this type."""
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if _is_type(annotation, dict):
        return {"action": "extend", "nargs": "*", "metavar": "K=V"}
    if _is_type(annotation, tuple):
        return {"action": "extend", "nargs": "*", "metavar": "X"}
    return {"metavar": "VALUE"}


def _to_flag(setting_name: str) -> str:
    return f"--{setting_name.replace('_', '-')}"


def _to_setting_name(argument: str) -> str:
    return argument.lstrip("-").partition("=")[0].replace("-", "_")


def _is_type(annotation: Any, expected: type) -> bool:
    """Return whether `annotation` is `expected`, `expected[...]`, or an optional one of those."""
    is_optional = type(None) in get_args(annotation)
    alternatives = get_args(annotation) if is_optional else (annotation,)
    return any((get_origin(alternative) or alternative) is expected for alternative in alternatives)


def _expand_range(item: str) -> Iterable[int | str]:
    """Expand an inclusive range such as `0-9` into its integers. Any other item is kept as it is."""
    from covey.config.count_limits import expand_range

    if match := re.fullmatch(r"(\d+)-(\d+)", item):
        first, last = map(int, match.groups())
        if first <= last:
            return expand_range("seeds", range(first, last + 1))
    return [item]


def _parse_dict_entries(setting_name: str, argument: str) -> dict[str, Any]:
    """Parse one argument of a dict setting: a `key=value` pair or a whole object."""
    literal = _parse_literal(argument)
    if isinstance(literal, dict):
        return literal
    key, separator, value = argument.partition("=")
    if not separator or not re.fullmatch(r"[\w*/.:-]+", key):
        raise InputError(f"{_to_flag(setting_name)} takes key=value pairs or a JSON object, not {argument!r}")
    return {key: _parse_literal(value)}


def _parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal, since the string "False" would be truthy. Other text stays a string."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text
