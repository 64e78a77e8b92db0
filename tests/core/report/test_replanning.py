"""The report sections of a meta-policy."""

from gpl.evaluation.closed_loop import Evaluation
from gpl.evaluation.meta_comparison import Comparison
from gpl.replanning.options import KINDS, SIGNALS, Decision
from gpl.report.replanning import build_comparison_sections, build_timeline_sections
from support.evaluation_stubs import make_episode_result


def test_fixed_schedule_has_no_timeline():
    assert build_timeline_sections(Evaluation([make_episode_result()])) == []


def test_comparison_has_a_trade_off_plot_and_a_timeline():
    signals = dict.fromkeys(SIGNALS, 0.0)
    decisions = [Decision(step, kind, 1, "left", signals) for step, kind in enumerate(KINDS)]
    meta = Evaluation([make_episode_result(decisions=decisions)])
    fixed = {("once", 1): Evaluation([make_episode_result()])}
    sections = build_comparison_sections(Comparison(meta, fixed))
    assert [section.title for section in sections] == ["Results", "Timelines"]
    for section in sections:
        ((image,),) = section.image_groups
        assert image.content.startswith(b"\x89PNG")
