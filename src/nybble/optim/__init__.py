"""Optimizers with 32-bit, 8-bit or 4-bit state, under the names of `bitsandbytes.optim`.

`Optimizer8bit`, their base, gives the shapes and dtypes.
"""

from nybble.moved import old_submodules
from nybble.optim.adagrad import Adagrad, Adagrad8bit, Adagrad32bit
from nybble.optim.adam import (
    Adam,
    Adam4bit,
    Adam8bit,
    Adam32bit,
    PagedAdam,
    PagedAdam8bit,
    PagedAdam32bit,
)
from nybble.optim.adamw import (
    AdamW,
    AdamW4bit,
    AdamW8bit,
    AdamW32bit,
    PagedAdamW,
    PagedAdamW8bit,
    PagedAdamW32bit,
)
from nybble.optim.ademamix import (
    AdEMAMix,
    AdEMAMix8bit,
    AdEMAMix32bit,
    PagedAdEMAMix,
    PagedAdEMAMix8bit,
    PagedAdEMAMix32bit,
)
from nybble.optim.analysis import AnalysisAdam
from nybble.optim.engine.overrides import GlobalOptimManager
from nybble.optim.lamb import LAMB, LAMB8bit, LAMB32bit
from nybble.optim.lars import LARS, LARS8bit, LARS32bit, PytorchLARS
from nybble.optim.lion import (
    Lion,
    Lion4bit,
    Lion8bit,
    Lion32bit,
    PagedLion,
    PagedLion8bit,
    PagedLion32bit,
)
from nybble.optim.muon import Muon, Muon8bit, Muon32bit
from nybble.optim.optimizer import to_torch_state_dict
from nybble.optim.rmsprop import RMSprop, RMSprop4bit, RMSprop8bit, RMSprop32bit
from nybble.optim.sgd import SGD, SGD4bit, SGD8bit, SGD32bit

__getattr__ = old_submodules(__name__)

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "AdEMAMix8bit",
    "AdEMAMix32bit",
    "Adagrad",
    "Adagrad8bit",
    "Adagrad32bit",
    "Adam",
    "Adam4bit",
    "Adam8bit",
    "Adam32bit",
    "AdamW",
    "AdamW4bit",
    "AdamW8bit",
    "AdamW32bit",
    "AnalysisAdam",
    "GlobalOptimManager",
    "LAMB8bit",
    "LAMB32bit",
    "LARS8bit",
    "LARS32bit",
    "Lion",
    "Lion4bit",
    "Lion8bit",
    "Lion32bit",
    "Muon",
    "Muon8bit",
    "Muon32bit",
    "PagedAdEMAMix",
    "PagedAdEMAMix8bit",
    "PagedAdEMAMix32bit",
    "PagedAdam",
    "PagedAdam8bit",
    "PagedAdam32bit",
    "PagedAdamW",
    "PagedAdamW8bit",
    "PagedAdamW32bit",
    "PagedLion",
    "PagedLion8bit",
    "PagedLion32bit",
    "PytorchLARS",
    "RMSprop",
    "RMSprop4bit",
    "RMSprop8bit",
    "RMSprop32bit",
    "SGD4bit",
    "SGD8bit",
    "SGD32bit",
    "to_torch_state_dict",
]
