import subprocess
import sys
from collections import Counter
from fractions import Fraction as F

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpurun.measure.exact import (
    Law,
    accept_or_resample,
    acceptance,
    acceptance_rate,
    residual,
    total_variation,
)

P = Law.from_weights([3, 1, 0, 2])
Q = Law.from_weights([1, 3, 2, 0])
laws = st.dictionaries(st.integers(0, 7), st.integers(1, 2**70), min_size=1).map(Law.from_weights)


def test_a_worked_example():
    assert P.masses == {0: F(1, 2), 1: F(1, 6), 3: F(1, 3)}
    assert [acceptance(P, Q, outcome) for outcome in (0, 1, 2)] == [1, F(1, 3), 0]
    assert acceptance_rate(P, Q) == F(1, 3)
    assert total_variation(P, Q) == F(2, 3)
    assert residual(P, Q).masses == {0: F(1, 2), 3: F(1, 2)}


def test_laws_are_equal_whatever_their_scale_order_and_zeros():
    same = Law.from_weights({3: 20, 9: 0, 1: 10, 0: 30})
    assert same == P
    assert len({same, P, Q}) == 2
    assert Law.from_weights([2**80, 2**80 + 1]) != Law.from_weights([1, 1])


def test_equal_laws_reject_nothing_and_disjoint_laws_everything():
    assert (residual(P, P), acceptance_rate(P, P)) == (None, 1)
    elsewhere = Law.from_weights({7: 1, 8: 4})
    assert (residual(P, elsewhere), acceptance_rate(P, elsewhere)) == (P, 0)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(laws, laws)
def test_speculative_sampling_recovers_the_target(target, draft):
    assert accept_or_resample(target, draft) == target
    assert accept_or_resample(draft, draft) == draft
    assert acceptance_rate(target, draft) == 1 - total_variation(draft, target)


def test_proposals_from_another_law_give_the_bias_that_enumeration_finds():
    # Every equally likely (proposal, uniform, residual draw), with the acceptances of the worked example.
    results = Counter(
        proposal if third < {0: 3, 1: 1, 2: 0}[proposal] else fallback
        for proposal in (0, 1, 2)
        for third in range(3)
        for fallback in (0, 3)
    )
    biased = accept_or_resample(P, Q, drawn_from=Law.from_weights([1, 1, 1]))
    assert biased == Law.from_weights(results)
    assert biased != P


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Law.from_weights([]), ValueError, "at least one positive weight"),
        (lambda: Law.from_weights([0, 0]), ValueError, "at least one positive weight"),
        (lambda: Law.from_weights([2, -1]), ValueError, "weight of 1 is negative"),
        (lambda: Law.from_weights([1, 0.5]), TypeError, "weight of 1 is 0.5, not an integer"),
        (lambda: Law.from_weights([7, 8], total=16), ValueError, "sum to 15, not 16"),
        (lambda: Law({0: F(1, 2)}), ValueError, "sum to 1/2, not 1"),
        (lambda: Law({0: 0.5, 1: 0.5}), TypeError, "not a Fraction"),
        (lambda: Law({0: F(2), 1: F(-1)}), ValueError, "mass of 1 is negative"),
        (lambda: acceptance(P, Q, 3), ValueError, "cannot propose 3"),
        (lambda: accept_or_resample(P, Q, drawn_from=P), ValueError, "cannot propose 3"),
    ],
)
def test_what_is_no_law_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_it_imports_without_torch():
    code = "import sys, gpurun.measure.exact; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
