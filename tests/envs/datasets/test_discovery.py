import gzip

import fsspec
import pytest

from covey import InputError
from dataset_files import format_jsonl, make_rows, read_transitions, write_file, write_jsonl


@pytest.fixture
def dataset_directory(tmp_path):
    for name, row in zip(("a/2.json", "b/1.jsonl", "a/1.jsonl"), make_rows()):
        write_jsonl([row], tmp_path / "dataset" / name)
    for name in ("_SUCCESS", ".ipynb_checkpoints/1.json", "table.csv"):
        write_file("invalid", tmp_path / "dataset" / name)
    return "dataset"


def test_directory_is_read_in_path_order_and_warns_of_skipped_files(dataset_directory, caplog):
    transitions = read_transitions(dataset_directory)

    assert transitions.obs[:, 0].tolist() == [2, 0, 1]
    assert "skipping table.csv." in caplog.text


def test_glob_is_read_in_path_order(dataset_directory):
    assert read_transitions(f"{dataset_directory}/*/*.jsonl").obs[:, 0].tolist() == [2, 1]


def test_url_glob_reads_compressed_file():
    content = gzip.compress(format_jsonl(make_rows()).encode())
    fsspec.filesystem("memory").pipe("/discovery/rows.jsonl.gz", content)

    assert len(read_transitions("memory://discovery/*.gz").obs) == 3


def test_missing_path_is_rejected():
    with pytest.raises(InputError, match="no data at missing"):
        read_transitions("missing")


def test_empty_dataset_is_rejected():
    with pytest.raises(InputError, match=r"the dataset at log\.jsonl has no transitions"):
        read_transitions(write_file("\n"))
