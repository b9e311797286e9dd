import gzip

import numpy as np
import pandas
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from covey import InputError
from covey.envs.datasets import csv_reader
from dataset_envs import ENV_CONSTRUCTORS, collect_random_steps, get_spaces, to_json_value
from dataset_files import (
    STEP_FIELDS,
    assert_matches_env_steps,
    make_rows,
    read_transitions,
    write_csv,
    write_file,
    write_jsonl,
)

ROWS = [
    {"obs": [0.5, -1], "action": 1, "reward": 1.5, "next_obs": [2, 1e-5], "terminated": False},
    {"obs": [2, 1e-5], "action": -1, "reward": 0, "next_obs": [3, 4], "terminated": True},
]
HEADER = "obs_0,obs_1,action,reward,next_obs_0,next_obs_1,terminated\n"
BODY = "0.5,-1,1,1.5,2,1e-05,False\n2,1e-05,-1,0,3,4,True\n"
TEXT = HEADER + BODY
LIST_TEMPLATE = 'obs,action,reward,next_obs,terminated\n"{0}",1,1.5,"{1}",0\n"{1}",-1,0,"{2}",1.0\n'
EQUIVALENT_FILES = {
    "plain.csv": TEXT,
    "excel.csv": "\ufeff" + TEXT.replace("\n", "\r\n").replace("True", "TRUE").replace("1e", "1E"),
    "excel_german.csv": "sep=;\n" + TEXT.replace(",", ";").replace(".", ",").replace("True", "WAHR"),
    "tabs.tsv": TEXT.replace(",", "\t"),
    "compressed.csv.gz": gzip.compress(TEXT.encode()),
    "title_and_blank_rows.csv": "Robot log, day 3\n\n" + HEADER + ",,,,,,\n" + BODY + "\n,,,,,,\n",
    "old_mac.csv": TEXT.replace("\n", "\r"),
    "line_of_spaces.csv": TEXT + "  \n",
    "spaces.csv": TEXT.replace(",", ", "),
    "numpy_header.csv": "# " + TEXT,
    "brackets.csv": HEADER.replace("_0", "[0]").replace("_1", "[1]").title() + BODY,
    "named.csv": "obs_y,obs_x,action,reward,next_obs_x,next_obs_y,done\n"
    "0.5,-1,1,1.5,1e-5,2,0\n2,1e-5,-1,0,4,3,1",
    "r.csv": '"","obs.1","obs.2","action","reward","next_obs.1","next_obs.2","terminated"\n'
    '"1",0.5,-1,1,1.5,2,1e-05,FALSE\n"2",2,1e-05,-1,0,3,4,TRUE\n',
    "lists.csv": LIST_TEMPLATE.format("[0.5, -1]", "[2, 1e-05]", "[3, 4]"),
    "arrays.csv": LIST_TEMPLATE.format("[ 0.5 -1. ]", "[2.e+00\n 1.e-05]", "array([3., 4.], dtype=float32)"),
    "tuples.csv": LIST_TEMPLATE.format("(0.5, -1)", "[np.float32(2.0), np.float32(1e-05)]", "c(3, 4)"),
}
MALFORMED_FILES = {
    "empty_cell": (TEXT.replace("1.5", ""), ", row 1: reward is empty"),
    "missing_value": (TEXT.replace(",3,", ",NA,"), ", row 2: next_obs_0 is 'NA'"),
    "boolean_action": (TEXT.replace(",-1,0", ",True,0"), ", row 2: action is 'True'"),
    "accounting": (TEXT.replace("1.5", "(1.5)"), r", row 1: reward is '\(1.5\)'"),
    "short_row": (TEXT + "1,2\n", ", row 3: the row has 2 cells, but the header has 7"),
    "missing_component": (TEXT.replace("obs_1", "other", 1), r": obs has shape \(2,\).* has 1: obs_0"),
    "gap_in_numbers": (TEXT.replace("obs_1", "obs_2", 1), ": obs .* consecutively numbered"),
    "repeated_column": (
        TEXT.replace("obs_1", "reward", 1).replace("obs_0", "obs", 1),
        ": .* 2 columns reward",
    ),
    "two_separators": (TEXT.replace(",", ";").replace("1.5", "1,500"), ", row 1: .* ambiguous"),
    "abbreviated": (LIST_TEMPLATE.format("[1 ... 2]", "[1 2]", "[1 2]"), ", row 1: obs was abbreviated"),
    "long_list": (LIST_TEMPLATE.format("[1 2]", "[1 2]", "[1 2 3]"), r", row 2: next_obs .* shape \(2,\)"),
    "no_header": (BODY, ": .* needs a header"),
    "utf16": (TEXT.encode("utf-16"), " is UTF-16"),
    "huge_cell": (TEXT + '"' + "1," * 2**22, ": a row exceeds the limit of 4 MiB"),
}


@pytest.mark.parametrize("file_name", EQUIVALENT_FILES)
def test_csv_variant_matches_jsonl(file_name):
    transitions = read_transitions(write_file(EQUIVALENT_FILES[file_name], file_name))

    np.testing.assert_equal(transitions, read_transitions(write_jsonl(ROWS)))


@pytest.mark.parametrize("case", MALFORMED_FILES)
def test_csv_malformed_file_error_names_cause(case):
    content, message = MALFORMED_FILES[case]

    with pytest.raises(InputError, match=f"log.csv{message}"):
        read_transitions(write_file(content, "log.csv"))


@pytest.mark.parametrize("env_name", ENV_CONSTRUCTORS)
@pytest.mark.parametrize("flatten_dicts", [False, True])
def test_csv_from_pandas_matches_env_steps(env_name, flatten_dicts):
    env = ENV_CONSTRUCTORS[env_name]()
    env_steps = collect_random_steps(env)
    rows = [dict(zip(STEP_FIELDS, to_json_value(step))) for step in env_steps]

    transitions = read_transitions(
        write_csv(pandas.json_normalize(rows) if flatten_dicts else rows), *get_spaces(env)
    )

    assert_matches_env_steps(transitions, env_steps, *get_spaces(env))


def test_csv_dict_of_arrays_as_python_prints_it_is_read():
    obs = {"x": np.array([[1, 2]], np.float32), "pair": (np.int64(1), 0)}
    space = Dict(x=Box(0, 9, (1, 2)), pair=Tuple([Discrete(2), Discrete(2)]))

    transitions = read_transitions(write_csv([ROWS[0] | {"obs": obs, "next_obs": obs}]), space)

    assert transitions.obs["x"].tolist() == [[[1, 2]]]
    assert transitions.obs["pair"][0].tolist() == [1]


def test_csv_components_are_ordered_by_number():
    columns = {f"{name}_{index}": index for name in ("obs", "next_obs") for index in range(12)}
    row = dict(sorted(columns.items())) | {"action": 0, "reward": 0, "terminated": 0}

    transitions = read_transitions(write_csv([row]), Box(0, 12, (3, 4)))

    assert transitions.obs.ravel().tolist() == list(range(12))


def test_csv_transposed_array_is_rejected():
    obs = np.zeros((3, 2)).tolist()

    with pytest.raises(InputError, match=r"row 1: obs .* shape \(2, 3\)"):
        read_transitions(write_csv([ROWS[0] | {"obs": obs, "next_obs": obs}]), Box(0, 1, (2, 3)))


def test_csv_error_in_later_block_has_absolute_row_number():
    with pytest.raises(InputError, match="row 120001: reward is inf"):
        read_transitions(write_file(HEADER + BODY * 60_000 + BODY.replace("1.5", "inf"), "log.csv"))


@pytest.mark.parametrize("block_bytes", [1, 7, 50])
def test_csv_quoted_newlines_survive_block_boundaries(monkeypatch, block_bytes):
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", block_bytes)

    transitions = read_transitions(write_file(EQUIVALENT_FILES["arrays.csv"], "log.csv"))

    np.testing.assert_equal(transitions, read_transitions(write_jsonl(ROWS)))


def test_directory_includes_csv_transitions_except_in_version_1():
    write_jsonl(make_rows(), "logs/a.jsonl")
    write_file(TEXT, "logs/b.csv")

    assert len(read_transitions("logs").reward) == 5
    assert len(read_transitions("logs", version="v1").reward) == 3
