"""Finding the columns that hold each field of a flat table, in which an array may span many columns."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.envs.base.spaces import SpaceLayout
from covey.envs.datasets.column_names import (
    COLUMN_NAMES,
    COLUMN_NAMES_BY_FIELD,
    RLLIB_MARKER_COLUMNS,
    find_rllib_markers,
)
from covey.envs.datasets.partitions import parse_partition_columns
from covey.envs.datasets.schema import DatasetSchema

ARRAY_FIELDS = ("obs", "action", "next_obs")

_TEXT_FIELDS = ("episode", "info")
_NAME_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")

type _Tokens = tuple[str, ...]


class ColumnGroup(NamedTuple):
    """The columns that hold the values of a space."""

    name: str
    space: Space
    indices: list[int]  # one column with whole values, or one for each component of an array, in C order


class FieldSource(NamedTuple):
    """The columns that hold one field."""

    layout: SpaceLayout | None  # None if the cells are passed on as text
    groups: list[ColumnGroup]


class ColumnFinder:
    """Looks up the columns of a header, ignoring case and the punctuation in their names.

    `obs_0`, `obs.0`, `Obs[0]` and `obs0` are thus one name.
    """

    def __init__(self, names: list[str], path: str) -> None:
        self._names = names
        self._tokens = list(map(split_name, names))
        self._path = path
        self._reserved_tokens = set(map(split_name, (*COLUMN_NAMES, *RLLIB_MARKER_COLUMNS)))

    def has_column(self, name: str) -> bool:
        return split_name(name) in self._tokens

    def mentions_name(self, name: str) -> bool:
        """Return whether there is a column `name`, or a column for a component of it."""
        return self.has_column(name) or bool(self._find_suffixes(split_name(name)))

    def mentions_field(self, field: str) -> bool:
        return any(map(self.mentions_name, COLUMN_NAMES_BY_FIELD[field]))

    def find_rllib_markers(self) -> frozenset[str]:
        """Return the columns that show that RLlib wrote the table."""
        return find_rllib_markers(set(filter(self.mentions_name, (*RLLIB_MARKER_COLUMNS, "new_obs"))))

    def get_index(self, name: str) -> int:
        """Return the index of the column `name`.

        Raises:
            InputError: There are several.
        """
        tokens = split_name(name)
        if (count := self._tokens.count(tokens)) > 1:
            raise InputError(f"{self._path}: the header has {count} columns {name}, but must have one")
        return self._tokens.index(tokens)

    def find_groups(self, name: str, space: Space) -> list[ColumnGroup]:
        """Return the groups of columns that together hold the leaves of `space`, in their order.

        Raises:
            InputError: The columns of a leaf are missing or ambiguous.
        """
        if self.has_column(name):
            return [ColumnGroup(name, space, [self.get_index(name)])]
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return [ColumnGroup(name, space, self._find_components(name, space.shape or ()))]
        if isinstance(space, spaces.Tuple) and (groups := self._find_flattened_tuple(name, space)):
            return groups
        children = sorted(space.items()) if isinstance(space, spaces.Dict) else enumerate(space)
        return [group for key, child in children for group in self.find_groups(f"{name}/{key}", child)]

    def _find_flattened_tuple(self, name: str, space: spaces.Tuple) -> list[ColumnGroup]:
        """Return the groups of a tuple whose components are numbered across its leaves, if they are."""
        leaves = SpaceLayout(space, name).leaves
        sizes = [math.prod(leaf.shape) for leaf in leaves]
        indices = self._find_numbered(split_name(name), (sum(sizes),))
        if indices is None or any(isinstance(key, str) for leaf in leaves for key in leaf.keys):
            return []
        remaining_indices = iter(indices)
        return [
            ColumnGroup(leaf.name, leaf.space, list(itertools.islice(remaining_indices, size)))
            for leaf, size in zip(leaves, sizes)
        ]

    def _find_components(self, name: str, shape: tuple[int, ...]) -> list[int]:
        prefix = split_name(name)
        size = math.prod(shape)
        if indices := self._find_numbered(prefix, shape) or self._find_numbered(prefix, (size,)):
            return indices
        suffixes = self._find_suffixes(prefix)
        is_numbered = any(suffix[0].isdecimal() for suffix in suffixes.values())
        if len(set(suffixes.values())) == len(suffixes) == size and not is_numbered:
            return list(suffixes)  # components with names of their own, as in obs_x and obs_angle
        names = ", ".join(self._names[index] for index in itertools.islice(suffixes, 8)) or "none"
        raise InputError(
            f"{self._path}: {name} has shape {shape}, and so needs one column of lists or {size} "
            f"consecutively numbered columns, but the header has {len(suffixes)}: {names}"
        )

    def get_suffixes(self, name: str, indices: Iterable[int]) -> list[_Tokens]:
        """Return what follows `name` in the names of these columns."""
        return [self._tokens[index][len(split_name(name)) :] for index in indices]

    def _find_numbered(self, prefix: _Tokens, shape: Sequence[int]) -> list[int] | None:
        """Return the columns that are numbered over all of `shape`, from 0 or from 1, in C order."""
        numbered = sorted(
            (tuple(map(int, suffix)), index)
            for index, suffix in self._find_suffixes(prefix).items()
            if all(map(str.isdecimal, suffix))
        )
        if len(numbered) != math.prod(shape):
            return None
        for start in (0, 1):
            expected = itertools.product(*(range(start, start + size) for size in shape))
            if [position for position, _ in numbered] == list(expected):
                return [index for _, index in numbered]
        return None

    def _find_suffixes(self, prefix: _Tokens) -> dict[int, _Tokens]:
        """Return the rest of the name of each column that extends `prefix`, by column index."""
        return {
            index: tokens[len(prefix) :]
            for index, tokens in enumerate(self._tokens)
            if tokens[: len(prefix)] == prefix != tokens and not self._is_reserved(tokens, len(prefix))
        }

    def _is_reserved(self, tokens: _Tokens, prefix_length: int) -> bool:
        """Return whether a column belongs to a longer known name, as action_prob does and not to action."""
        return any(tokens[:end] in self._reserved_tokens for end in range(prefix_length + 1, len(tokens) + 1))


def find_field_sources(
    finder: ColumnFinder, rllib_markers: frozenset[str], path: str, schema: DatasetSchema
) -> dict[str, FieldSource]:
    """Return the source of each field that the file has, by the field's column name."""
    available_names = {name for name in schema.column_names if finder.has_column(name)}
    for field in ARRAY_FIELDS:
        names = schema.names_by_field[field]
        if available_names.isdisjoint(names):
            available_names.update(filter(finder.mentions_name, names))
    partition_names = parse_partition_columns(path, 0, schema.column_names).keys()
    column_names = schema.match_column_names(available_names | partition_names, path, rllib_markers)

    sources = {}
    for field, name in column_names.items():
        if name not in available_names:
            continue
        if field in _TEXT_FIELDS:
            sources[name] = FieldSource(None, finder.find_groups(name, Space()))
        else:
            space = schema.spaces_by_field[field]
            sources[name] = FieldSource(SpaceLayout(space, name), finder.find_groups(name, space))

    # Named components are read in the order of the obs columns, whatever the order of next_obs's is.
    obs_name = column_names["obs"]
    next_obs_name = column_names["next_obs"]
    for obs_group, next_obs_group in zip(sources[obs_name].groups, sources[next_obs_name].groups):
        obs_suffixes = finder.get_suffixes(obs_name, obs_group.indices)
        next_obs_indices = next_obs_group.indices
        indices_by_suffix = dict(zip(finder.get_suffixes(next_obs_name, next_obs_indices), next_obs_indices))
        if indices_by_suffix.keys() == set(obs_suffixes):
            next_obs_indices[:] = map(indices_by_suffix.__getitem__, obs_suffixes)
    return sources


def split_name(name: str) -> _Tokens:
    """Return the lowercase words and the numbers in a column name."""
    return tuple(token.lower() for token in _NAME_TOKEN.findall(name))
