"""Every report, in a real browser. A page takes long to open, so each test asks much of one."""

from pathlib import Path

import pytest

import gpufleet

from support.build import fleet_of, trace_of, write
from support.pages import PHONE, assert_usable, show
from support.serving import saved

HOSTILE = "</script></svg><script>window.hit=1</script><a href='//x'>y</a>"
LONG = "research-computer-vision-and-multimodal-pretraining"
WAVES = [(f"{wave}-{job}", 3600 * wave, 1800, 8) for wave in range(3) for job in range(4)]


def assert_no_markup_of_users(page):
    assert page.evaluate("window.hit") is None
    assert page.locator("a, img, b, u").count() == 0


def swipe_up(page, chart):
    chart.scroll_into_view_if_needed()
    box, touch = chart.bounding_box(), page.context.new_cdp_session(page)
    x, y = box["x"] + 0.7 * box["width"], box["y"] + 0.7 * box["height"]
    for kind, moved in (("touchStart", 0), ("touchMove", 40), ("touchMove", 80), ("touchEnd", None)):
        points = [] if moved is None else [{"x": x, "y": y - moved}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


@pytest.mark.usefixtures("quick_demo")
def test_the_demo(visit):
    result = gpufleet.demo("out")
    auto = result.runs["auto"]
    assert all(map(len, (auto.rentals, auto.routes, auto.shares, auto.outages, auto.stops.filter("moved"))))
    assert auto.allocations["cluster"].n_unique() == 4

    page = visit("out/report.html")
    ours, theirs = (result.summary["policies"][name]["cloud_cost"] for name in ("auto", "no-wait"))
    saving = f"${theirs - ours:,.0f} ({1 - ours / theirs:.0%})"
    assert page.inner_text("h1").endswith(
        f"auto pays the cloud least: ${ours:,.0f}, which is {saving} less than no-wait."
    )
    assert "synthetic" in page.inner_text(".warning")
    assert page.locator("#summary tr").count() == 1 + len(result.runs)
    assert page.locator("[data-figure]:visible").count() == 17
    assert_usable(page)
    assert page.locator("[data-figure=tails] .xtick text").all_text_contents() == ["1 s", "1 min", "1 h", "1 day"]


def test_a_comparison_on_a_phone_and_after_back(visit):
    """The trace has real start times, and neither teams nor users."""
    rows = "job_id,submit_time,start_time,duration,gpus\na,0,0,1000,8\nb,1,1401,100,8\nc,2,1202,10,4\nd,3,1003,10,4"
    gpufleet.compare(write("jobs.csv", rows), "1x8", ["fifo", "sjf"], clairvoyant=True, out="out")

    page = visit("out/report.html")
    assert "unproven" in page.inner_text("h1")
    assert "unproven" in page.inner_text("#reality")
    assert "as recorded\t15.0 min" in page.inner_text("#summary")
    assert page.locator("[data-figure=recorded-jobs] .point").count() == 4
    assert "(none)" not in page.inner_text("main")
    assert "Delay by team" not in page.inner_text("main")
    assert page.locator("[data-figure=sizes] .xtick text").count() >= 2
    assert_usable(page)

    chart = page.locator("[data-figure=utilization]")
    chart.scroll_into_view_if_needed()
    before = page.evaluate("scrollY")
    swipe_up(page, chart)
    page.wait_for_function("(before) => scrollY > before", arg=before)
    assert chart.evaluate("({ layout }) => layout.xaxis.autorange && layout.yaxis.autorange")

    page.get_by_role("group", name="Utilization").get_by_role("button", name="fifo").press("Enter")
    assert chart.locator(".trace").count() == 1
    assert "order=shortest" in page.inner_text("section:visible")
    page.locator("#policy").press("ArrowUp")
    page.goto(Path(write("other.html", "<link rel=icon href=data:,>")).resolve().as_uri())
    page.go_back()
    show(page, PHONE, "dark")
    assert page.inner_text("#policy option:checked") == "fifo (clairvoyant)"
    assert "order=arrival" in page.inner_text("section:visible")


def test_a_replay_on_fabrics_with_long_names_and_markup_in_them(visit):
    leaves = {HOSTILE: "two-[0-1]", "<b>": "two-[2-7]"}
    fabrics = {
        "two": {"leaves": leaves, "spines": 2, "failed": [{"leaf": "<b>", "spine": 1}]},
        "rails": {"nodes_per_leaf": 4, "rails": 2, "spines": 2},
        "three": {"nodes_per_leaf": 2, "spines": 2, "leaves_per_pod": 2, "cores": 1},
    }
    clusters = [{"name": name, "nodes": [{"count": 8, "gpus": 8}], "fabric": each} for name, each in fabrics.items()]
    clusters.append({"name": f"<u>{LONG}</u>", "nodes": [{"count": 1, "gpus": 8}]})
    teams = ["<b>bold</b>", f"{LONG}-a", f"{LONG}-b", "constructor", "var(--text)"]
    labels = {"name": HOSTILE, "user": HOSTILE, "team": teams[0], "gpu_type": None}
    jobs = [(f"<b>{name}", 0, 100, 64, labels | {"allowed_clusters": name}) for name in ("two", "three")]
    labels["allowed_clusters"] = clusters[-1]["name"]
    jobs += [(f"<img src={n}>", 100 * n, 200, 8, labels | {"team": team}) for n, team in enumerate(teams)]
    jobs.append(("never", 2, 5, 1, labels | {"gpu_type": HOSTILE}))
    jobs.append(("much later", 1e7, 1, 1, labels | {"allowed_clusters": "rails"}))
    gpufleet.simulate(trace_of(jobs), saved({"clusters": clusters}), "ecmp", comm_share=0.3, out="out")

    page = visit("out/report.html")
    assert page.locator("[data-figure=groups] .point").count() == len(teams)
    shown = page.locator("[data-figure=groups] .ytick").all_text_contents()
    assert {label.replace(" ", "") for label in shown} == set(teams)
    assert page.get_by_text(HOSTILE, exact=True).count() >= 1
    two, rails, three = page.locator(".fabric").all()

    def count(picture, what):
        return picture.locator(f".picture {what}").count()

    assert [count(each, ".box") for each in (two, rails, three)] == [2 + 2 + 2, 2 + 4 + 2, 4 + 4 + 4 + 2]
    assert [count(each, "line") for each in (two, rails, three)] == [2 + 4, 4 + 8, 4 + 8 + 4]
    assert (count(two, ".band3"), count(two, ".missing"), count(rails, ".band3"), count(three, ".pod")) == (2, 1, 0, 2)
    assert "every link was idle" in rails.locator("p").first.inner_text()
    assert f"The busiest link is from {HOSTILE} to spine0" in two.locator("p").first.inner_text()
    assert page.locator("[data-figure=parts] .point").count() == 2
    assert page.locator("[data-figure=slowed] .point").count() >= 1
    assert "of that, slowdown" in page.inner_text("section").lower()
    # The links were idle nearly all the time, and the busiest has the strongest colour all the same.
    assert (
        page.locator("[data-figure=links-0]").evaluate("({ data: [{ z, zmax }] }) => Math.max(...z.flat()) / zmax") == 1
    )
    assert_no_markup_of_users(page)
    assert_usable(page)


@pytest.mark.parametrize(
    ("prices", "answer", "traces"),
    [
        ({"gpu_price": 2}, "add 3 nodes: fifo needs 4 nodes with 32 GPUs.", 1),
        (
            {"buy": {"<b>A": 1, "B": 2}, "most_options": 1},
            "add 3 <b>A nodes, not 3 B nodes, and save €17,280 a month (50%).",
            3,
        ),
    ],
    ids=["sizes", "purchases"],
)
def test_a_plan(visit, prices, answer, traces):
    gpufleet.plan(trace_of(WAVES), "1x8", {"mean_delay": 60}, ["fifo"], repeats=2, currency="EUR", out="out", **prices)
    page = visit("out/plan.html")
    assert page.inner_text("h1").endswith(answer)
    assert ("The added GPUs cost €34,560" if "gpu_price" in prices else "That costs €17,280") in page.inner_text("main")
    assert page.locator(".scatterlayer .trace").count() == traces
    assert_no_markup_of_users(page)
    assert_usable(page)


def test_a_packing(visit):
    gpufleet.pack(write("pods.csv", "gpus\n3"), fleet_of([8] * 4), "best-fit", out="out")
    page = visit("out/pack.html")
    assert page.inner_text("h1") == "best-fit allocates 75.00% of the GPUs at 130% demand, and leaves 8 of 32 idle."
    assert page.locator(".scatterlayer .trace").count() == 3
    assert_usable(page)


def test_a_partition(visit):
    """Each has three quarters of its speed on half of the GPU."""
    name = f"<img src=x></script>{LONG}"
    rows = (f"{workload},{share},{speed}" for workload in (name, "b") for share, speed in ((0.5, 75), (1, 100)))
    found = gpufleet.partition([name, "b"], write("p.csv", "\n".join(["workload,share,speed", *rows])), out="out")
    page = visit("out/partition.html")
    saved_share = 1 - 1 / found["stp"]
    assert page.inner_text("h1").endswith(f"saves {60 * saved_share:.1f} min of every GPU-hour ({saved_share:.0%}).")
    assert page.locator(".scatterlayer .trace").count() == 4
    assert f"{name}\t{found['shares'][name]}\t" in page.inner_text("#shares")
    assert_no_markup_of_users(page)
    assert_usable(page)


def test_usage(visit):
    jobs = [("a", "2026-01-31 23:00", 7200, 8, {"team": HOSTILE}), ("b", "2026-02-02 09:00", 3600, 4, {"team": LONG})]
    gpufleet.usage(trace_of(jobs), prices=2, out="out")

    page = visit("out/usage.html")
    assert page.inner_text("h1").startswith("2 jobs used 20.0 GPU-hours, which cost $40.00. Team </script>")
    assert page.inner_text("tbody tr") == f"{HOSTILE}\t1\t16.0\t80.0%\t$32.00\tunknown\tunknown\tunknown"
    assert [page.locator(f"[data-figure={name}] .point").count() for name in ("groups", "months")] == [2, 2]
    assert_no_markup_of_users(page)
    assert_usable(page)
