import numpy as np

from nonlin.display.curves import Frame, side_by_side

BLANK = "\N{BRAILLE PATTERN BLANK}"


def test_a_line_runs_from_corner_to_corner_within_80_columns():
    y = np.linspace(-2, 2, 50)
    frame = Frame.around("line", 2, y)
    _, top, *_, bottom, _, labels = side_by_side([(frame, y)]).splitlines()
    assert top.split("┤")[0].strip() == "2" and top[-1] != BLANK and top[-9] == BLANK
    assert bottom.split("┤")[0].strip() == "-2" and bottom.split("┤")[1][0] != BLANK
    assert labels.split() == ["-2", "0", "2"]
    assert max(map(len, side_by_side([(frame, y)] * 2).splitlines())) <= 80


def test_a_curve_breaks_at_gaps_and_poles_which_do_not_flatten_it():
    y = np.array([*[1.0] * 10, np.nan, 1, 1, 1e9, -np.inf, 1, 1])
    frame = Frame.around("", 1, y)
    assert frame.high <= 5
    assert list(map(len, frame.strokes(y, 10, 10))) == [10, 2, 2]
