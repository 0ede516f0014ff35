"""The rule `differs_at_start`: where it must answer, and where it must not."""

from tests.diagnosis.runs import HandMade, blamed, half, normal


def test_a_gain_after_an_undumped_input_is_not_put_down_to_preprocessing(tmp_path):
    x = normal(30, 30)
    run = HandMade(tmp_path).add("x", "Data", [], half(x), dumped=False)
    run.add("hidden", "Custom", ["x"], (half(x)[0], None), dumped=False)
    run.add("out", "Custom", ["hidden"], (half(x * 1.08)[0], x))
    next((tmp_path / "reference").glob("x.*")).unlink()
    assert blamed(run.compare()) == [("out", "scale")]
