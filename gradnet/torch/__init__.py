"""gradnet for PyTorch. The names in `__all__` are the public interface."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'gradnet.torch needs PyTorch: in gradnet\'s folder, pip install ".[torch]"', name="torch"
    )

from gradnet.torch.diloco import DiLoCo
from gradnet.torch.loader import LeaseLoader
from gradnet.torch.optimizer import DistributedOptimizer
from gradnet.torch.sampler import LeaseSampler

__all__ = ["DiLoCo", "DistributedOptimizer", "LeaseLoader", "LeaseSampler"]
