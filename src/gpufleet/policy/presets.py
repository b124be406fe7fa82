"""The named policies. Each is `fifo` with a few steps changed."""

from gpufleet.model.errors import InputError, suggest
from gpufleet.model.recipe import Choice, Recipe

NONE = Choice("none")

_FIFO = {
    "share": NONE,
    "order": Choice("arrival"),
    "walk": Choice("in-order"),
    "types": NONE,
    "cluster": NONE,
    "place": Choice("tightest"),
    "network": Choice("ecmp"),
    "room": NONE,
    "reserve": NONE,
    "tidy": NONE,
    "burst": NONE,
    "split": NONE,
    "estimate": Choice("learned"),
}
_SKIP = Choice("in-order", {"skip": True})


def _recipe(name: str, clairvoyant: bool = False, **steps: Choice | str) -> Recipe:
    changed = {step: Choice(stage) if isinstance(stage, str) else stage for step, stage in steps.items()}
    return Recipe(name, _FIFO | changed, clairvoyant)


PRESETS = {
    recipe.name: recipe
    for recipe in (
        _recipe("fifo"),
        _recipe("greedy", walk=_SKIP),
        _recipe("easy", walk=_SKIP, reserve="backfill", estimate="user-history"),
        _recipe("slurm", order="multifactor", walk="slurm", place="cons-tres"),
        _recipe("sjf", clairvoyant=True, order="shortest"),
        _recipe("srtf", clairvoyant=True, order="shortest", walk=_SKIP, room="outranked"),
        _recipe("tiresias", order="attained-service", walk=_SKIP, room="outranked"),
        _recipe("qssf", order="least-gpu-time"),
        _recipe("gavel", walk=_SKIP, types="rounds"),
        _recipe("random", place="random"),
        _recipe("best-fit", place="best-fit"),
        _recipe("fgd", place="fgd"),
        _recipe("mcg", walk="adaptive-window", cluster="balance", place="queue-aware"),
        _recipe("stbf", place="space-time"),
        _recipe("defrags", place="space-time", tidy="defragment"),
        _recipe("ecmp", network=Choice("ecmp", {"compact": True})),
        *(_recipe(name, network=name) for name in ("source-routing", "balanced-routing", "vclos", "ocs-vclos")),
        *(_recipe(name, walk=_SKIP, burst=name) for name in ("no-wait", "constant-wait")),
        _recipe("compute-wait", clairvoyant=True, walk=_SKIP, burst="compute-wait"),
        *(_recipe(name, walk=_SKIP, burst=name) for name in ("star-wait", "lhrs")),
        *(_recipe(name, split=name) for name in ("time-slice", "even-split", "max-sm")),
        _recipe(
            "auto",
            order="expected-work",
            walk=Choice("in-order", {"skip": True, "depth": 20, "breadth": 50}),
            types="most-gain",
            cluster="least-needed",
            place="least-waste",
            network="least-slowdown",
            room="cheapest",
            reserve="weighed",
            burst="round-trip",
            split="sooner",
        ),
    )
}


def placement_of(recipe: Recipe) -> Recipe:
    """Only the steps that say where a job goes."""
    return _recipe(recipe.name, cluster=recipe.steps["cluster"], place=recipe.steps["place"])


def preset(name: str) -> Recipe:
    if name not in PRESETS:
        raise InputError(f"Unknown policy '{name}'. {suggest(name, PRESETS)} A policy file must end in .yaml.")
    return PRESETS[name]
