"""What a checkpoint implies, wherever the user has not chosen."""

from dataclasses import replace
from typing import Any

from torch import nn

from pippin.conversion.options import Options


def with_defaults(options: Options, **defaults: Any) -> Options:
    return replace(
        options, **{name: value for name, value in defaults.items() if not options.given(name)}
    )


def classifies(model: Any) -> bool:
    return any(f"For{kind}Classification" in type(model).__name__ for kind in ("Image", "Sequence"))


def as_classifier(model: Any, options: Options) -> tuple[nn.Module, Options]:
    """Gives a model with one score for each class its labels. Others are left as they are."""
    config = model.config
    if not classifies(model) or config.num_labels < 2 or config.problem_type == "regression":
        return model, options
    options = with_defaults(options, labels=[config.id2label[i] for i in range(config.num_labels)])
    is_multi_label = config.problem_type == "multi_label_classification"
    return (_MultiLabel(model) if is_multi_label else model), options


class _MultiLabel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, **inputs: Any) -> dict[str, Any]:
        logits = self.model(**inputs).logits
        return {"probabilities": logits.sigmoid(), "logits": logits}
