"""Collecting outlier columns across layers."""

import torch
from torch import Tensor

from nybble.singleton import Singleton


class GlobalOutlierPooler(Singleton):
    """The union of the outlier columns that were reported for the model's width."""

    def __init__(self) -> None:
        self.initialize()

    def initialize(self) -> None:
        """Forget everything."""
        self.outliers: set[int] = set()
        self.model_dim: int | None = None

    def add_outliers(self, outlier_idx: Tensor, feature_dim: int) -> None:
        """The first call sets the model's width; reports for another width are passed over."""
        if self.model_dim is None:
            self.model_dim = feature_dim
        if feature_dim == self.model_dim:
            self.outliers.update(outlier_idx.flatten().tolist())

    def get_current_outlier_idx(self) -> Tensor:
        """Return the columns in ascending order, int64."""
        return torch.tensor(sorted(self.outliers), dtype=torch.int64)
