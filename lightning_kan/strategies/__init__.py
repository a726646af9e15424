"""Training strategies. Importing this package registers `kan_ps`, `kan_ps_ensemble` and `kan_deepspeed`."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_kan._distributed.launch.joining import join
from lightning_kan._distributed.membership import WorkerError
from lightning_kan.strategies.deepspeed import KANDeepSpeedStrategy
from lightning_kan.strategies.parameter_server import ParameterServerStrategy

__all__ = ["KANDeepSpeedStrategy", "ParameterServerStrategy", "WorkerError", "join"]

ParameterServerStrategy.register_strategies(StrategyRegistry)
KANDeepSpeedStrategy.register_strategies(StrategyRegistry)
