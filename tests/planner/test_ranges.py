"""The costs of ranges of ops, beside a count of what each range reads."""

import itertools

import numpy as np
import pytest

from fxcost.planner.costs import Costs
from fxcost.planner.ranges import Ranges, Shared


@pytest.mark.parametrize("seed", range(5))
def test_a_range_pays_once_for_each_shared_value_that_it_reads(seed):
    random, ops = np.random.default_rng(seed), 20
    own = Costs.zeros(2, ops, forward=random.random((2, ops)))
    users = {tuple(sorted(random.choice(ops, random.integers(2, 6), replace=False).tolist())) for _ in range(3 * seed)}
    shared = [Shared(each, Costs.zeros(2, forward=random.random(2))) for each in users]
    ranges, kinds = Ranges(own, shared), np.arange(2)
    for start, stop in itertools.combinations(np.arange(ops + 1), 2):
        found = ranges.prefix.take(kinds, stop) - ranges.prefix.take(kinds, start)
        found += ranges.again.take(kinds, ranges.made_again(start, stop))
        read = [each.costs.forward for each in shared if any(start <= at < stop for at in each.users)]
        assert np.allclose(found.forward, own.forward[:, start:stop].sum(axis=1) + sum(read))
