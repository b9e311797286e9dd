"""Recognizing credentials in settings and text, so that they are never stored or shown."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

REDACTED = "<redacted>"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Each pattern matches a name whose words are in lower case and joined by underscores.
_CREDENTIAL_NAME = re.compile(
    r"password|passwd|passphrase|passcode|credential|authorization|(^|_)(pwd|creds|bearer|jwt)(_|$)"
    r"|(api|access|secret|private|licen[cs]e|auth|signing|encryption|client|account|subscription|ssh|app)"
    r"_?keys?(_|$)|(api|access|auth|refresh)_?token(_|$)|(api|client|app)_?secret"
    r"|(secret|token)_(value|string)$|webhook"
)
_AMBIGUOUS_NAME = re.compile(r"(token|secrets?|(^|_)(o?auth|cookies?|login|pass|pw|sig|signature))$")
_ORDINARY_NAME = re.compile(
    r"(?<!webhook)_(file|path|dir|directory|env|var|name|url|uri|type|length|size|count|reward|penalty)$"
    r"|^(num|n|max|min|has|is)_"
    r"|(^|_)(eos|bos|pad|mask|unk|sep|cls|start|stop|end|per|special|target|goal|player|empty)_token$"
)
_RANDOM_TEXT = re.compile(r"(sk|pk)[-_]\S+|(?=.*\d)(?=.*[A-Za-z])[\w+=-]{20,}")
_URL_CREDENTIAL = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)|(https?://)([^\s/:@]+)(?=@)")
_AUTHORIZATION_VALUE = re.compile(r"(\bBearer )([\w.~+/=-]{6,})")
# As in a query string, a connection string, a flag or JSON.
_ASSIGNMENT_NAME = re.compile(r"""(?<![\w-])([\w-]+)(?:=|["']: )""")
_ASSIGNMENT_VALUE = re.compile(r""""([^"]+)"|'([^']+)'|([^\s&;,"'(){}\[\]]+)""")
_MIN_REGISTERED_LENGTH = 6  # a shorter value would also match ordinary text
_MAX_OBJECT_DEPTH = 8

_registered_credentials: set[str] = set()


def is_credential(name: Any, value: Any) -> bool:
    """Return whether `value`, under the key or attribute `name`, is a credential."""
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    if isinstance(value, str | list | tuple | dict) and not value:
        return False
    words = "_".join(_WORD.findall(name)).lower()
    if _ORDINARY_NAME.search(words):
        return False
    if _CREDENTIAL_NAME.search(words):
        return True
    if _AMBIGUOUS_NAME.search(words):  # `secret=7` is more likely the answer of a guessing game
        is_long_integer = isinstance(value, int) and len(str(value)) >= _MIN_REGISTERED_LENGTH
        return is_long_integer or any(isinstance(leaf, str | bytes) for leaf in _iterate_leaves(value))
    return words.endswith("key") and isinstance(value, str) and bool(_RANDOM_TEXT.fullmatch(value))


def redact_value(value: Any) -> Any:
    """Return a copy of nested dicts, lists and tuples, with `REDACTED` in place of each credential."""
    if isinstance(value, str):
        return _redact_patterns(value)
    if isinstance(value, dict):
        redacted_value: Any = {
            name: REDACTED if is_credential(name, entry) else redact_value(entry)
            for name, entry in value.items()
        }
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        redacted_value = tuple(redact_value(value._asdict()).values())
    elif isinstance(value, list | tuple):
        items = [
            REDACTED if is_credential(name, item) else redact_value(item) for name, item in _name_items(value)
        ]
        redacted_value = items if isinstance(value, list) else tuple(items)
    else:
        return value
    if type(redacted_value) is type(value) or find_redacted_paths(redacted_value, ""):
        return redacted_value
    return value  # an instance of a subclass, which keeps its type


def redact_text(text: str) -> str:
    """Replace the credentials in a message: registered values, and those that their context identifies."""
    for credential in sorted(_registered_credentials, key=len, reverse=True):
        text = text.replace(credential, REDACTED)
    return _redact_patterns(text)


def find_redacted_paths(value: Any, path: str) -> list[str]:
    """Return the dotted path of each string in `value`, itself at `path`, that has been redacted."""
    if isinstance(value, dict):
        return [found for name in value for found in find_redacted_paths(value[name], f"{path}.{name}")]
    if isinstance(value, list | tuple):
        return [path] if any(find_redacted_paths(item, path) for item in value) else []
    return [path] if isinstance(value, str) and REDACTED in value else []


def register_credentials(value: Any) -> None:
    """Find the credentials in `value`, so that this process recognizes them in any other text."""
    for credential in _iterate_credentials(value, _MAX_OBJECT_DEPTH, set()):
        if len(credential) >= _MIN_REGISTERED_LENGTH and credential != REDACTED:
            _registered_credentials.add(credential)


def contains_credential(text: str | bytes) -> bool:
    """Return whether `text` contains a credential that this process has registered."""
    if isinstance(text, bytes):
        return any(credential.encode() in text for credential in tuple(_registered_credentials))
    return any(credential in text for credential in tuple(_registered_credentials))


def _iterate_credentials(value: Any, max_depth: int, visited_ids: set[int]) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value[start:end] for start, end in _find_credential_spans(value))
        return
    if isinstance(value, int | float | type) or not max_depth or id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    for name, entry in _get_named_entries(value):
        if is_credential(name, entry):
            for leaf in _iterate_leaves(entry):
                if isinstance(leaf, str | int | bytes):
                    yield leaf.decode(errors="replace") if isinstance(leaf, bytes) else str(leaf)
        yield from _iterate_credentials(entry, max_depth - 1, visited_ids)


def _get_named_entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return list(value._asdict().items())
    if isinstance(value, list | tuple):
        return _name_items(value)
    return list(getattr(value, "__dict__", {}).items())


def _name_items(items: Sequence[Any]) -> list[tuple[str | None, Any]]:
    """Pair each item with the flag that precedes it, as in `["--token", "abc"]`, or else with None."""
    named_items: list[tuple[str | None, Any]] = []
    flag = None
    for item in items:
        is_flag = isinstance(item, str) and item.startswith("--")
        named_items.append((None if is_flag else flag, item))
        flag = item if is_flag and "=" not in item else None
    return named_items


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _redact_patterns(text: str) -> str:
    parts = []
    position = 0
    for start, end in sorted(_find_credential_spans(text)):
        if start >= position:
            parts += [text[position:start], REDACTED]
        position = max(position, end)
    return "".join([*parts, text[position:]]) if parts else text


def _find_credential_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in (_URL_CREDENTIAL, _AUTHORIZATION_VALUE):
        for match in pattern.finditer(text):
            yield match.span(match.lastindex or 0)
    for name in _ASSIGNMENT_NAME.finditer(text):
        value = _ASSIGNMENT_VALUE.match(text, name.end())
        if value is None:
            continue
        group = value.lastindex or 0
        is_query_key = text.endswith(("?key=", "&key="), 0, name.end())
        is_placeholder = value[group] in ("...", "VALUE", "None", "null", "True", "true", "False", "false")
        if not is_placeholder and (is_query_key or is_credential(name[1], value[group])):
            yield value.span(group)
