import numpy as np
import pytest

from covey import InputError
from covey.envs.datasets import DatasetReader
from covey.envs.datasets.episode_index import EpisodeIndex
from dataset_files import ACTION_SPACE, OBSERVATION_SPACE, make_rows, write_jsonl

# Two episodes, of 2 and 4 steps.
ROWS = [row | {"truncated": t == 1, "terminated": t == 5} for t, row in enumerate(make_rows(6))]
ROWS_WITH_IDS = [row | {"eps_id": episode_id} for row, episode_id in zip(ROWS, ["a", "a", 7, 7.0, "7", 7])]


def read_episode_lengths(rows, file_count):
    for file_index, file_rows in enumerate(np.array_split(rows, file_count)):
        write_jsonl(file_rows, f"dataset/{file_index}.jsonl")
    episode_index = EpisodeIndex()
    for batch in DatasetReader("dataset").read_batches((OBSERVATION_SPACE, ACTION_SPACE)):
        episode_index.add_batch(batch)
    _, lengths = episode_index.group_rows()
    return lengths.tolist()


def test_rows_without_ids_are_grouped_by_done_flags():
    assert read_episode_lengths(ROWS[:2] + ROWS, file_count=1) == [2, 2, 4]


def test_rows_with_ids_are_grouped_across_files_in_any_order():
    assert read_episode_lengths(ROWS_WITH_IDS[::-1], file_count=2) == [4, 2]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS, "0.jsonl: the last row does not end an episode"),
        (ROWS[::2] * 2, "obs differs from the next_obs of the previous row"),
        (ROWS_WITH_IDS * 2, "ends for a second time"),
        (ROWS_WITH_IDS + ROWS, "only some of the rows have an episode id"),
    ],
)
def test_ambiguous_episodes_are_rejected(rows, message):
    with pytest.raises(InputError, match=message):
        read_episode_lengths(rows, file_count=2)
