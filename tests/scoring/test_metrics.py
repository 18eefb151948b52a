import pytest

from cspbench.scoring import metrics

MATRIX = [
    [60, 20, None],
    [70, 80, 35],
    [40, 50, 90],
]


def test_acc_a_is_the_mean_of_the_last_row():
    assert metrics.acc_a(MATRIX) == (40 + 50 + 90) / 3


def test_acc_w_weighs_tasks_by_their_rows():
    assert metrics.acc_w(MATRIX, [10, 30, 60]) == (400 + 1500 + 5400) / 100


def test_bwt_compares_the_end_with_the_diagonal():
    assert metrics.bwt(MATRIX) == ((40 - 60) + (50 - 80)) / 2


def test_fwt_subtracts_the_untrained_model():
    assert metrics.fwt(MATRIX, [99, 5, 10]) == ((20 - 5) + (35 - 10)) / 2


def test_forgetting_compares_the_end_with_the_best():
    assert metrics.forgetting(MATRIX) == ((70 - 40) + (80 - 50)) / 2


def test_forgetting_is_negative_when_the_end_is_the_best():
    assert metrics.forgetting([[60, 0], [75, 80]]) == -15


def test_one_task_has_no_transfer():
    assert metrics.acc_a([[30]]) == 30
    assert metrics.bwt([[30]]) is metrics.fwt([[30]], [0]) is metrics.forgetting([[30]]) is None


def test_tasks_that_cannot_be_scored_are_left_out():
    matrix = [[None, 20, None], [None, 80, 35], [None, 50, 90]]
    assert metrics.acc_a(matrix) == 70
    assert metrics.acc_w(matrix, [0, 1, 3]) == 80
    assert (metrics.bwt(matrix), metrics.forgetting(matrix)) == (-30, 30)


def test_rows_without_a_verdict_are_not_counted():
    assert metrics.percentage([True, None, False, False]) == pytest.approx(100 / 3)
    assert metrics.percentage([None]) is None
