"""The solver's choice of sbps for an op."""

import pytest

from distrt._layout.rule import EITHER, FIRST, BoundRule, Rule
from distrt._layout.solver import Operand, solve
from tests.layouts import B, P, S

S0, S1 = S(0), S(1)
MATMUL = BoundRule(Rule.parse("mk,kn->mn", 2, 2, linear=EITHER), [(64, 64)] * 2, [(64, 64)])
ADD = BoundRule(Rule.elementwise(2, 2, linear=[(0, 1)]), [(64, 64)] * 2, [(64, 64)])


def choose(rule, *sbps, mesh=(4,), **options):
    operands = [Operand(s if isinstance(s, tuple) else (s,), 64 * 64 * 4, **options) for s in sbps]
    solution = solve(rule, operands, [64 * 64 * 4], mesh)
    found = (*solution.operands, *solution.outputs)
    return found if len(mesh) > 1 else tuple(sbp for (sbp,) in found)


@pytest.mark.parametrize("ranks", [1, 2, 512])
@pytest.mark.parametrize(
    "signature", [(B, B, B), (S0, B, S0), (B, S1, S1), (S1, S0, P), (P, B, P), (B, P, P)]
)
def test_operands_that_fit_stay(signature, ranks):
    assert choose(MATMUL, *signature[:2], mesh=(ranks,)) == signature


def test_a_split_with_a_broadcast_stays_split():
    assert choose(ADD, S1, B) == choose(ADD, B, S1) == (S1, S1, S1)


def test_the_first_operand_wins_a_tie():
    assert choose(ADD, S1, S0) == (S1, S1, S1)


def test_a_partial_sum_is_reduced_to_what_its_partner_is():
    assert choose(ADD, P, P) == (P, P, P)
    assert choose(ADD, P, B) == (B, B, B)
    assert choose(ADD, P, S1) == (S1, S1, S1)


def test_a_partial_sum_does_not_pass_a_narrowing_cast():
    assert choose(MATMUL, P, B, may_stay_partial=False) == (B, B, B)


def test_mesh_axes_are_solved_together():
    assert choose(MATMUL, (S0, S1), (B, S0), mesh=(2, 2))[2] == (S0, P)


def test_a_bias_counts_once():
    rule = Rule.parse("...k,nk,n->...n", 2, 2, 1, linear=EITHER, addends=(2,))
    bound = BoundRule(rule, [(64, 64), (64, 64), (64,)], [(64, 64)])
    assert choose(bound, S1, S1, B) == (S1, S1, P, P)


@pytest.mark.parametrize(("ranks", "expected"), [(2, S0), (4, S0), (3, B), (8, B)])
def test_dimensions_of_different_sizes_split_only_into_corresponding_pieces(ranks, expected):
    heads = BoundRule(Rule([["h"]], [["h", None]], linear=FIRST), [(48,)], [(4, 12)])
    assert choose(heads, S0, mesh=(ranks,)) == (expected, expected)


@pytest.mark.parametrize("shape", [(1, 64, 64), (5, 64, 64)])
def test_the_busiest_ranks_work_counts(shape):
    rows = BoundRule(Rule.parse("bt_->bt_"), [shape], [shape])
    assert choose(rows, S(2)) == (S1, S1)


def test_one_row_is_gathered_and_not_left_to_one_rank():
    row = BoundRule(Rule.parse("b_->b_"), [(1, 4096)], [(1, 4096)])
    assert choose(row, S1) == (B, B)
    assert choose(row, S0) == (S0, S0)
