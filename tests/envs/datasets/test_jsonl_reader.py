import gzip
import json

import numpy as np
import pytest

from covey import InputError
from covey.envs.datasets import jsonl_reader
from dataset_envs import ENV_CONSTRUCTORS, collect_random_steps, get_spaces, to_json_value
from dataset_files import (
    STEP_FIELDS,
    assert_matches_env_steps,
    format_jsonl,
    make_rows,
    make_sample_batch,
    read_transitions,
    write_file,
    write_jsonl,
)

CANONICAL_TEXT = format_jsonl(make_rows())
EXTRA_FIELDS = {"note": "[{" * 99, "loss": float("nan"), "type": 3}
EQUIVALENT_FILES = {
    "crlf.jsonl": CANONICAL_TEXT.replace("\n", "\r\n"),
    "bom.jsonl": "\ufeff" + CANONICAL_TEXT,
    "bom_on_each_line.jsonl": "\ufeff" + CANONICAL_TEXT.replace("\n", "\n\ufeff"),
    "blank_lines.jsonl": "\n" + CANONICAL_TEXT.replace("\n", "\n \r\n"),
    "no_final_newline.jsonl": CANONICAL_TEXT.strip(),
    "compressed.jsonl.gz": gzip.compress(CANONICAL_TEXT.encode()),
    "integers.jsonl": CANONICAL_TEXT.replace(".0", ""),
    "pandas.jsonl": CANONICAL_TEXT.replace('"action": 1', '"action": 1.0').replace("false", "0"),
    "reversed_keys.jsonl": format_jsonl(dict(reversed(row.items())) for row in make_rows()),
    "extra_fields.jsonl": format_jsonl(row | EXTRA_FIELDS for row in make_rows()),
    "aliases.jsonl": CANONICAL_TEXT.replace('"action"', '"actions"', 1).replace("next_obs", "new_obs", 2),
    "glob [1] characters.txt": CANONICAL_TEXT,
}
MULTI_POLICY_BATCH = {
    "type": "MultiAgentBatch",
    "policy_batches": {"a": make_sample_batch(), "b": make_sample_batch()},
}
MALFORMED_FILES = {
    "truncated": (CANONICAL_TEXT[:-20], "3: the last line is truncated"),
    "unclosed_object": (CANONICAL_TEXT.replace("}\n", "\n", 1), "1: the line is not valid JSON"),
    "json_array": (json.dumps(make_rows(), indent=1), "1: each line must be one complete JSON object"),
    "utf16": (CANONICAL_TEXT.encode("utf-16"), "1: the file is UTF-16"),
    "gzip": (gzip.compress(CANONICAL_TEXT.encode(), mtime=0), r"1: the line is not UTF-8.*\.gz"),
    "deep": (CANONICAL_TEXT + '{"a":' + "[" * 10**6, "4: the JSON is nested deeper than the limit of 64"),
    "two_policies": (format_jsonl([MULTI_POLICY_BATCH]), "1: .* the policies .* must have exactly one"),
}


@pytest.mark.parametrize("env_name", ENV_CONSTRUCTORS)
def test_jsonl_rows_match_env_steps(env_name):
    env = ENV_CONSTRUCTORS[env_name]()
    env_steps = collect_random_steps(env)
    path = write_jsonl(dict(zip(STEP_FIELDS, to_json_value(step))) for step in env_steps)

    transitions = read_transitions(path, *get_spaces(env))

    assert_matches_env_steps(transitions, env_steps, *get_spaces(env))


@pytest.mark.parametrize("file_name", EQUIVALENT_FILES)
def test_jsonl_variant_matches_canonical_file(file_name):
    expected = read_transitions(write_file(CANONICAL_TEXT))

    transitions = read_transitions(write_file(EQUIVALENT_FILES[file_name], file_name))

    np.testing.assert_equal(transitions, expected)


@pytest.mark.parametrize("case", MALFORMED_FILES)
def test_jsonl_malformed_line_error_names_file_and_line(case):
    content, message = MALFORMED_FILES[case]

    with pytest.raises(InputError, match=f"log.jsonl, line {message}"):
        read_transitions(write_file(content))


def test_jsonl_truncated_gzip_file_is_rejected():
    content = gzip.compress(format_jsonl(make_rows(999)).encode())

    with pytest.raises(InputError, match=r"log.jsonl.gz, line \d+: the compressed file is truncated"):
        read_transitions(write_file(content[:-99], "log.jsonl.gz"))


def test_jsonl_line_over_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(jsonl_reader, "MAX_LINE_BYTES", 2**20)

    with pytest.raises(InputError, match="line 4: the line is longer than the limit of 1 MiB"):
        read_transitions(write_file(CANONICAL_TEXT + " " * 2**21 + CANONICAL_TEXT))


def test_jsonl_error_in_later_batch_has_absolute_line_number():
    rows = make_rows(30_000)
    rows[23_456]["reward"] = float("inf")

    with pytest.raises(InputError, match="line 23458: reward is inf"):
        read_transitions(write_file("\n" + format_jsonl(rows)))
