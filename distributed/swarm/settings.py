"""The settings that swarm planning, exploration and minimization share."""

from dataclasses import dataclass

from covey.core.errors import InputError
from covey.core.setting_types import NonNegativeFloat, NonNegativeInt, PositiveInt
from covey.distributed.swarm.distances import euclidean_distance
from covey.distributed.swarm.selection import Distance, Selection

_MAX_POWER = 10


@dataclass(frozen=True)
class SwarmSettings:
    """The settings of every swarm."""

    walkers: PositiveInt = 32
    """Population size: the number of walkers in a swarm."""
    reward_power: NonNegativeFloat = 1.0
    """Exponent of the return in a walker's virtual reward. Higher values favor exploitation."""
    distance_power: NonNegativeFloat = 1.0
    """Exponent of the distance to other walkers in the virtual reward. Higher values favor diversity."""

    def __post_init__(self) -> None:
        if self.walkers < 2:
            raise InputError(
                f"walkers must be at least 2, because each is compared with the others, but is {self.walkers}"
            )
        if max(self.reward_power, self.distance_power) > _MAX_POWER:
            raise InputError(
                f"reward_power and distance_power must be at most {_MAX_POWER}, but are "
                f"{self.reward_power:g} and {self.distance_power:g}"
            )

    def make_selection(self, distance: Distance = euclidean_distance) -> Selection:
        """Return the cloning rule with these exponents."""
        return Selection(self.reward_power, self.distance_power, distance)


@dataclass(frozen=True)
class EnvSwarmSettings(SwarmSettings):
    """The settings of a swarm that steps an env."""

    repeat: tuple[PositiveInt, ...] = (1, 12)
    """Action repeat: the minimum and maximum env steps per action of a walker, or one number for both."""
    mind_lives: bool = True
    """Death on life loss: a walker dies when info["lives"] decreases. Disable it if that is unavoidable."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.repeat) <= 2 or self.repeat[0] > self.repeat[-1]:
            raise InputError(
                f"repeat must be one number, or a minimum followed by a maximum, but is {list(self.repeat)}"
            )


@dataclass(frozen=True)
class IslandSettings(SwarmSettings):
    """The settings of the island model."""

    islands: PositiveInt = 1
    """Number of islands: separate swarms, each on a single worker, that periodically exchange walkers."""
    exchange_every: PositiveInt = 16
    """Migration interval: the number of epochs between exchanges of walkers."""
    migrants: NonNegativeInt = 2
    """Number of best walkers that each island sends to the next. Each also receives the overall best."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.islands > 1 and self.migrants >= self.walkers:
            raise InputError(
                f"migrants must be less than the {self.walkers} walkers of an island, but is {self.migrants}"
            )
