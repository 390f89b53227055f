"""The labels of a model that classifies each token, for which Core ML's classifier has no form."""

from pippin.package.metadata import Section


class TokenLabels(Section):
    key = "token_labels"

    labels: list[str]
    """One for each place on the last axis of the logits."""
