"""What the shell offers for an option's value."""

# Importing them would load the scheduler and NumPy at each press of Tab. A test keeps this list the same.
PRESET_NAMES = (
    *("auto", "fifo", "greedy", "easy", "sjf", "srtf", "tiresias", "qssf", "gavel", "slurm"),
    *("random", "best-fit", "fgd", "mcg", "stbf", "defrags"),
    *("ecmp", "source-routing", "balanced-routing", "vclos", "ocs-vclos"),
    *("no-wait", "constant-wait", "compute-wait", "star-wait", "lhrs"),
    *("time-slice", "even-split", "max-sm"),
)


def presets(incomplete: str) -> list[str]:
    """Where none matches, bash offers files."""
    return [name for name in PRESET_NAMES if name.startswith(incomplete)]
