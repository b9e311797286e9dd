import pytest

from covey.distributed.cluster.resources import count_schedulable


@pytest.mark.parametrize(
    ("bundle", "learner_bundles", "expected_count"),
    [
        ({"CPU": 2}, [], 3),
        ({"CPU": 0.5, "GPU": 0.25}, [], 4),
        ({"CPU": 2}, [{"CPU": 1}], 3),
        ({"CPU": 2}, [{"CPU": 1, "GPU": 1}], 2),
        ({"CPU": 2}, [{"GPU": 2}], -1),
    ],
)
def test_count_schedulable_counts_by_node_after_placing_learner(bundle, learner_bundles, expected_count):
    nodes = [{"CPU": 3}, {"CPU": 3}, {"CPU": 2, "GPU": 1}]
    assert count_schedulable(bundle, nodes, learner_bundles) == expected_count
