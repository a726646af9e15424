"""Training strategies. Importing this package registers `kan_ps` and `kan_ps_ensemble` with Lightning."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_kan.strategies.parameter_server import ParameterServerStrategy
from lightning_kan.strategies.roster import WorkerError

__all__ = ["ParameterServerStrategy", "WorkerError"]

ParameterServerStrategy.register_strategies(StrategyRegistry)
