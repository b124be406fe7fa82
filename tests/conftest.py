import gc
import os
import pickle
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

# On the tests' small tables, threads only wait for each other. test_commands.py compares one with several.
os.environ.setdefault("POLARS_MAX_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# With Python's default, scanning the imported modules again and again takes much of the tests' time.
gc.set_threshold(100_000)

pytest.register_assert_rewrite("support")

from support.kubelet import Kubelet  # noqa: E402
from support.needs import control_plane, missing  # noqa: E402

# No shrinking: most examples grow from one seed, which has no simpler form.
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=600)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since the tests of the service mostly wait."""
    return (yield) + 1


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("GPUFLEET_SHARED", Path(__file__).parents[2] / "shared")).resolve()
    if not (folder / "reference.py").exists():
        missing(f"the real traces are not in {folder}; set GPUFLEET_SHARED")
    return folder


@pytest.fixture
def quick_demo(tmp_path_factory, worker_id, monkeypatch):
    """The demo always replays the same, so the workers share its result. Each test writes the files anew."""
    from gpufleet.formats.atomic import staged
    from gpufleet.study import demo

    own = tmp_path_factory.getbasetemp()
    path = (own if worker_id == "master" else own.parent) / "demo.pickle"

    def compare(*arguments, compare=demo.compare, **options):
        if not path.exists():
            result = compare(*arguments, **options)
            with staged(path.parent) as scratch:
                (scratch / path.name).write_bytes(pickle.dumps(result))
        return pickle.loads(path.read_bytes())

    monkeypatch.setattr(demo, "compare", compare)


@pytest.fixture(scope="session")
def chromium():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        missing("no Chromium on PATH")
    return path


@pytest.fixture(scope="module")
def _tab(chromium):
    """Not for the whole session, since Playwright keeps an event loop running that other tests would meet."""
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*quiet, "--disable-gpu"])
        page = browser.new_page(has_touch=True, offline=True)
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@pytest.fixture
def visit(_tab, tmp_path_factory):
    """Opens a file offline, in the module's one tab, which has a touch screen.

    Every file is opened as a copy at one address, which spares compiling its scripts again. Any error, dialog
    or other request fails the test.
    """
    problems = []
    listeners = {
        "pageerror": problems.append,
        "dialog": problems.append,
        "console": lambda said: said.type == "error" and problems.append(said.text),
        "request": lambda request: request.url.startswith(("data:", "file:")) or problems.append(request),
    }

    def open_page(path, width=1200):
        _tab.set_viewport_size({"width": width, "height": 900})
        _tab.emulate_media(color_scheme="light")
        _tab.goto(shutil.copy(path, tmp_path_factory.getbasetemp() / "page.html").as_uri())
        _tab.wait_for_selector(".main-svg")
        return _tab

    for event, listener in listeners.items():
        _tab.on(event, listener)
    yield open_page
    _tab.goto("about:blank")
    for event, listener in listeners.items():
        _tab.remove_listener(event, listener)
    assert problems == []


@pytest.fixture(scope="session")
def _control_plane():
    with control_plane() as cluster:
        yield cluster


@pytest.fixture
def kube(_control_plane):
    """One cluster serves all the tests. Each finds it empty, and fails if a node is ever overbooked."""
    _control_plane.clear()
    with Kubelet(_control_plane) as _control_plane.kubelet:
        yield _control_plane


@pytest.fixture(scope="session")
def cuda():
    """NVIDIA's bindings, which load without a GPU."""
    try:
        from cuda.bindings import driver
    except ImportError:
        missing("cuda-bindings is not installed")
    return driver


@pytest.fixture(scope="session")
def real_gpu(cuda):
    """The one skip that CI allows, since it has no GPU."""
    try:
        found = cuda.cuInit(0)[0] == cuda.CUresult.CUDA_SUCCESS
    except RuntimeError:
        found = False
    if not found:
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # the tests keep the cores busy, and some patch this process
    for name in [*os.environ]:
        if name in ("GPUFLEET_SERVER", "GPUFLEET_CA") or name.startswith("GPUFLEET_TOKEN"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GPUFLEET_STATE", str(tmp_path / "state"))
