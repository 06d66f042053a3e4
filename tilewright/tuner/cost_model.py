"""Learning from measurements which candidates are worth measuring."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xgboost

MIN_SAMPLES = 24
RETRAIN_GROWTH = 1.2
ROUNDS = 60
_PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 4,
    "max_depth": 5,
    "min_child_weight": 0.01,
    "eta": 0.25,
    "max_bin": 32,
    "nthread": 1,  # its idle threads would spin during measurements
}


class CostModel:
    """Gradient-boosted trees that rank the schedules of a kernel, trained on all kernels."""

    def __init__(self) -> None:
        self._samples: dict[str, list[tuple[Sequence[float], float]]] = defaultdict(list)
        self._booster: xgboost.Booster | None = None
        self._trained_on = 0

    def learn(self, kernel: str, features: Sequence[float], seconds: float | None) -> None:
        """Add a measurement. A failure, with no time, ranks last."""
        self._samples[kernel].append((features, 1 / seconds if seconds else 0))

    def scores(self, rows: Sequence[Sequence[float]]) -> list[float]:
        """A score for each candidate of one kernel: the higher, the faster."""
        count = sum(map(len, self._samples.values()))
        if count >= max(MIN_SAMPLES, self._trained_on * RETRAIN_GROWTH):
            self._booster, self._trained_on = self._train(), count
        if self._booster is None or not rows:
            return [0.0] * len(rows)
        return list(map(float, self._booster.inplace_predict(np.array(rows))))

    def _train(self) -> "xgboost.Booster":
        import xgboost  # slow to import, and neither compiling nor a very short run needs it

        rows, labels, groups = [], [], []
        for group, samples in enumerate(self._samples.values()):
            fastest = max(speed for _, speed in samples) or 1
            rows += [features for features, _ in samples]
            labels += [round(speed / fastest * 50) for _, speed in samples]  # 2% apart is a tie
            groups += [group] * len(samples)
        data = xgboost.DMatrix(np.array(rows), labels, qid=groups, nthread=1)
        return xgboost.train(_PARAMETERS, data, ROUNDS)
