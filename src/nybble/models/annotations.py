"""The types of transformers and peft, for modules that must import without them."""

from typing import TYPE_CHECKING, Any

__all__ = ["AdaptedModel", "Config", "Model", "Tokenizer"]

if TYPE_CHECKING:
    from peft import PeftModel as AdaptedModel
    from transformers import PreTrainedConfig as Config
    from transformers import PreTrainedModel as Model
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    AdaptedModel = Config = Model = Tokenizer = Any
