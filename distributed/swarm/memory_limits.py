"""Refusing a swarm that cannot fit in memory, before its walkers are allocated."""

from covey.core.memory import check_available_memory

_MIN_WALKER_BYTES = 64  # its state, return, flags and tree node
_MIN_EDGE_BYTES = 48  # the random samples and the outcome of one walker's epoch
_WALKER_COPIES = 3  # before a move, after it, and after cloning


def check_swarm_fits(
    walker_count: int, island_count: int, observation_bytes: int, epoch_count: int = 1
) -> None:
    """Raise an `InputError` if a lower bound of the swarms' memory exceeds what is available.

    Args:
        walker_count: The walkers of each swarm.
        island_count: The number of swarms.
        observation_bytes: The size of a walker's observation or point.
        epoch_count: The number of epochs that are sampled at once.
    """
    walker_bytes = _WALKER_COPIES * (observation_bytes + _MIN_WALKER_BYTES) + epoch_count * _MIN_EDGE_BYTES
    check_available_memory(
        island_count * walker_count * walker_bytes,
        f"running {epoch_count:,} epochs at a time of {island_count:,} × {walker_count:,} walkers",
        "Lower walkers, islands, horizon or exchange_every.",
    )
