"""The page, as headless Chromium shows it."""

import pickle
import re
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys
from torch.utils.data import DataLoader, DistributedSampler

import repro_loader
from repro_loader import Report, Scenario, Trace
from repro_loader.history import events
from repro_loader.history.storage import History
from repro_loader.history.values.rows import INDEX, Rows, column_of
from repro_loader.search.checking import investigate
from repro_loader.settings.options import Options

THREE_BUGS = Path(__file__).parents[2] / "examples" / "demo" / "three_bugs.py"
HOSTILE = """</pre></title></svg>"'><script>document.title='run'</script><img src=x>{{7*7}}&amp;"""


@pytest.fixture(scope="module")
def report():
    options = Options.parse({"profile": "quick", "seeding": "same"})
    return investigate(f"{THREE_BUGS}:build", options, ["coverage", "locks", "devices"])


def test_findings_grid_and_devices(show, report):
    page = show(report.to_html())
    assert page.texts(".finding h3 code") == ["shard-overlap", "lock-overlap", "wrong-pin-device"]
    for finding, text in zip(report.findings, page.texts(".finding"), strict=True):
        assert all(part in text for part in (finding.message, *finding.witness, finding.fix, finding.replay_command))
    alone, _, two_ranks, _ = page.texts(".grid tbody td")
    assert ("no finding" in alone, "error shard-overlap" in two_ranks) == (True, True)
    devices = page.texts(".devices td:not(:last-child)")
    assert devices == ["cuda:0", "cuda:0", "✓ no finding", "cuda:1", "cuda:0", "✕ error"]
    assert page.run("return [...document.links].every(link => document.querySelector(link.hash))")
    assert page.run("return performance.getEntriesByType('resource').length") == 0


def test_the_timeline_has_a_lane_for_each_reader_and_the_map_marks_repeats_and_gaps(show, report):
    page = show(report.to_html())
    delayed = ".run:has(.delay)"
    lanes = [f"rank {rank}{worker}" for rank in (0, 1) for worker in ("", " worker 0", " worker 1")]
    assert page.texts(f"{delayed} .timeline .lanes > span") == [*lanes, ""]
    assert [page.count(f"{delayed} .lanes .{kind}") for kind in ("fetch", "section")] == [24, 96]
    assert page.count(f"{delayed} .lanes .overlap") >= 2
    trace = next(each for each in report.traces if each.scenario == report.findings[0].scenario)
    epoch = int(re.search(r"epoch (\d)", page.texts("#run-1 .coverage figcaption")[0])[1])
    given = [each.sample.position for each in trace.samples if each.epoch == epoch]
    for kind, times in (("gap", 0), ("once", 1), ("repeat", 2)):
        expected = [f"sample {index}" for index in range(48) if given.count(index) == times]
        assert page.texts(f"#run-1 .total + svg .{kind}") == expected != []


CONTRAST = """
const light = colour => {
    const linear = v => v <= .04045 ? v / 12.92 : ((v + .055) / 1.055) ** 2.4;
    const [r, g, b] = colour.match(/[0-9.]+/g).map(v => linear(v / 255));
    return .2126 * r + .7152 * g + .0722 * b + .05;
};
const behind = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour == "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
};
const ratios = [...document.querySelectorAll("header *, main *")].map(node => {
    const style = getComputedStyle(node), isText = !(node instanceof SVGElement) || node.tagName == "text";
    if (!isText && !node.matches(".fetch, .once, .delay")) return 21;
    const pair = [light(node instanceof SVGElement ? style.fill : style.color), light(behind(node))];
    return Math.max(...pair) / Math.min(...pair);
});
return [Math.min(...ratios), light(behind(document.body))];
"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_contrast_meets_wcag_aa(show, report, scheme):
    least, background = show(report.to_html(), scheme).run(CONTRAST)
    assert least >= 4.5
    assert (background > 0.5) == (scheme == "light")


def test_marks_differ_in_more_than_colour(show, report):
    looks = show(report.to_html()).run("""
        return [...document.querySelectorAll(".run:has(.delay) .legend rect")].map(rect => {
            const style = getComputedStyle(rect);
            return [rect.y.baseVal.value, rect.getAttribute("height"), rect.getAttribute("width"),
                    style.fill.startsWith("url"), style.strokeDasharray].join();
        })""")
    assert len(set(looks)) == len(looks) == 8


def test_the_keyboard_reaches_and_opens_everything(show, report):
    page = show(report.to_html())
    closed, summaries = page.count("details:not([open])"), 0
    for _ in range(200):
        ActionChains(page.browser, duration=0).send_keys(Keys.TAB).perform()
        tag, outline, is_open = page.run(
            "const e = document.activeElement; return [e.tagName, getComputedStyle(e).outlineStyle, e.parentNode.open]"
        )
        if tag == "BODY":
            break
        assert outline == "solid"
        summaries += tag == "SUMMARY"
        if tag == "SUMMARY" and not is_open:
            page.browser.switch_to.active_element.send_keys(Keys.ENTER)
        if summaries == page.count("summary"):
            break
    assert (closed > 0, page.count("details:not([open])")) == (True, 0)


def test_a_phone_needs_no_sideways_scrolling_of_the_page(show, report):
    assert show(report.to_html(), width=360).run("return document.documentElement.scrollWidth") <= 360


def test_users_text_stays_text(show):
    class Words(list):
        def __getitem__(self, index):
            with repro_loader.section(HOSTILE):
                return {"id": f"{HOSTILE}\u202e\udcff{index}"}

    def build(env):
        if env.num_workers:
            raise KeyError(HOSTILE)
        return DataLoader(Words(range(8)), 2)

    build.__qualname__ = HOSTILE
    options = Options.parse({"profile": "quick", "ranks": "1,2", "key": "id", "delays": "off"})
    page = show(investigate(build, options, ["coverage"]).to_html())
    assert page.count("script, img") == 0
    assert HOSTILE in page.browser.title
    for place in ("h1", ".section title"):
        assert HOSTILE in page.texts(place)[0]
    assert "{{7*7}}&amp;" in page.texts(".repeat title")[0]
    assert "\u202e" not in page.texts("body")[0]


def test_a_large_trace_gives_a_small_page(show):
    happened = []
    for rank in range(16):
        happened += [events.EpochStart(0, rank=rank), events.Loader(workers=8, size=64000, parts=[64000], rank=rank)]
        for step in range(1000):
            place, now = {"rank": rank, "worker": step % 8}, 10**6 * (step + 1)
            samples = Rows(4, {INDEX: column_of([index * 16 + rank for index in range(4 * step, 4 * step + 4)])})
            happened += [
                events.Fetch(f"{rank}-{step}", samples, step, now - 1000, time=now, **place),
                events.SectionVisit("disk", now + 100 * rank, now + 100 * rank + 50 + 100 * (rank == 14), **place),
                events.Batch(0, f"{rank}-{step}", rank=rank, time=now),
            ]
        happened.append(events.EpochEnd(0, rank=rank))
    trace = Trace(History(Scenario(16, 8, epochs=1), [*happened, events.Finished()], 1))
    page = show(html := Report("large", 0, [], [], traces=[trace]).to_html())
    assert (len(html) < 10**6, page.count("*") < 10**4) == (True, True)
    assert "1000 overlaps" in page.texts(".timeline figcaption")[0]
    assert "rank 15 worker 7" in page.texts(".timeline .lanes > span")  # the lanes with overlaps are among those kept
    assert "Each of 64,000 samples came once" in page.texts(".coverage figcaption")[0]


def test_a_long_epoch_is_mapped_from_its_indices(show):
    def build(env):
        data = range(50_000)
        return DataLoader(data, 100, sampler=DistributedSampler(data, seed=env.rank))

    options = Options.parse({"profile": "quick", "workers": 0, "seeding": "same"})
    page = show(investigate(build, options, ["coverage"]).to_html())
    assert re.search(r"of 50,000 never came.* A column stands for 209 samples", page.texts(".coverage figcaption")[0])


def test_a_report_with_no_whole_run_still_has_a_page(show):
    page = show(
        pickle.loads(pickle.dumps(repro_loader.check(lambda env: env.skip("no data"), profile="quick"))).to_html()
    )
    assert "not checked" in page.texts("header")[0]
    assert all("did not apply" in cell or "not run" in cell for cell in page.texts(".grid tbody td"))


def test_a_pytest_run_gets_one_page_under_xdist(show, pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.mark.parametrize("step", [2, 1], ids=["<b>split", "<b>whole"])
        def test_ranks(repro, step):
            repro.assert_sharded(lambda env: range(12)[env.rank :: min(step, env.world_size)], ranks="1,2", workers=0)
    """)
    result = pytester.runpytest_subprocess("-n", "1", "--repro-loader-html=out/run.html")
    result.assert_outcomes(passed=1, failed=1)
    page = show((pytester.path / "out" / "run.html").read_text("utf-8"))
    assert "2 pipelines: 1 with errors, 1 with no finding" in page.texts("header")[0]
    assert page.texts(".pipeline[open] > summary small")[0].endswith("::test_ranks[<b>whole]: shard-overlap")
    assert page.texts(".command")[0].endswith("::test_ranks[<b>whole]' --repro-loader-seed=0")
    assert page.run("return new Set([...document.querySelectorAll('[id]')].map(e => e.id)).size") == page.count("[id]")
