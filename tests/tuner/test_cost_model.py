import numpy as np

from tilewright.tuner.cost_model import CostModel


def test_a_ranking_is_learned_across_kernels_of_any_scale():
    rng, model = np.random.default_rng(0), CostModel()

    def cost(row):
        return 1 + 4 * (row[0] - 0.5) ** 2 + row[3]

    unseen = rng.random((60, 6)).tolist()
    assert model.scores(unseen) == [0] * 60
    for kernel, scale in (("small", 1e-6), ("large", 1e-1)):
        for row in rng.random((80, 6)).tolist():
            model.learn(kernel, row, cost(row) * scale)
    model.learn("broken", unseen[0], None)
    assert np.corrcoef(model.scores(unseen), list(map(cost, unseen)))[0, 1] < -0.8
    assert model.scores([]) == []
