from bento.judging.crash.judges.rejection import Patience, Rejection


def waits(patience, needed, in_full=False):
    """The time-outs that a run which needs this long is given, and the verdict."""
    given = []

    def run(seconds):
        given.append(seconds)
        return Rejection("hung", "", timed_out=True) if seconds < needed else None

    return given, patience.judge(run, in_full)


def test_only_the_first_hang_takes_the_whole_time_out():
    patience = Patience(60)
    patience.note(0.01)
    given, verdict = waits(patience, 1000)
    assert (given, verdict.is_tentative) == ([1.5, 60], False)
    given, verdict = waits(patience, 1000)
    assert (given, verdict.is_tentative) == ([0.25], True)
    assert waits(patience, 6, in_full=True) == ([60], None)


def test_a_slow_run_is_no_hang():
    patience = Patience(60)
    patience.note(0.01)
    assert waits(patience, 6) == ([1.5, 60], None)


def test_no_wait_is_longer_than_the_time_out():
    patience = Patience(1)
    patience.note(0.1)
    assert waits(patience, 1000)[0] == [1]


def test_one_run_that_was_held_up_does_not_lengthen_every_hang():
    patience = Patience(60)
    for seconds in [0.1] * 7 + [9]:
        patience.note(seconds)
    assert [waits(patience, 1000)[0] for _ in range(2)] == [[1.5, 60], [0.5]]
