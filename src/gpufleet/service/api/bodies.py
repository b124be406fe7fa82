"""What callers send. Nothing in it reaches a shell: a command is a list of words from here to `exec`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticSerializationError, from_json, to_json

from gpufleet.backends.base import MOST_STEPS, Submission
from gpufleet.service.access.tokens import MOST_PRIORITY, USER_NAME

_SETTING = ("cwd", "env", "save_file", "progress_file")
_BACKEND_OF = {"command": "local", "script": "slurm", "manifest": "kubernetes"}
_KEYS_OF = {
    "command": ("gpus", "gpu_types", "cpus", "memory", *_SETTING),
    "script": ("path", "args", "account", *_SETTING),
    "manifest": (),
}


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it has a NUL character, which no program can be given")
    return text


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("give an absolute path")
    return path


def _whole_or_part(gpus: float) -> float:
    if gpus > 1 and not gpus.is_integer():
        raise ValueError("write a whole number, or a fraction below 1")
    return gpus


Text = Annotated[str, AfterValidator(_without_nul)]
Label = Annotated[str, Field(max_length=256), AfterValidator(_without_nul)]
Labels = Annotated[list[Label], Field(max_length=100)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Level = Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{0,256}$")]
Priority = Annotated[int, Field(ge=-MOST_PRIORITY, le=MOST_PRIORITY)]
Seconds = Annotated[float, Field(gt=0, le=1e10)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _is_plain_json(cls, content: object) -> object:
        """Python's parser lets through NaN, half characters and any depth, which would fail wherever they are shown."""
        try:
            return from_json(to_json(content), allow_inf_nan=False)
        except (ValueError, PydanticSerializationError):
            raise ValueError("send JSON with valid Unicode, finite numbers and under 200 levels") from None


class JobBody(_Body):
    """One of `command`, `manifest` and `script`. A repeated `key` gives the first job again."""

    command: Annotated[list[Text], Field(min_length=1)] | None = None
    manifest: dict[str, Any] | None = None
    script: Text | None = None
    path: Text = ""
    args: list[Text] = Field(default_factory=list)
    account: Label = ""
    cwd: Annotated[Text, AfterValidator(_absolute)] = ""
    env: dict[Variable, Text] = Field(default_factory=dict)
    gpus: Annotated[float, Field(ge=0, le=1e6), AfterValidator(_whole_or_part)] = 1.0
    gpu_types: Labels = Field(default_factory=list)
    cpus: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    memory: Annotated[float, Field(ge=0, le=2**60)] = 0.0
    name: Label = ""
    team: Label = ""
    profile: Label = ""
    max_latency: Seconds | None = None
    min_throughput: Annotated[float, Field(gt=0)] | None = None
    priority: Priority | None = None
    time_limit: Seconds | None = None
    checkpointable: bool | Literal["periodic"] | None = None
    checkpoint_interval: Seconds | None = None
    max_lost_work: Seconds | None = None
    save_file: Annotated[Text, AfterValidator(_absolute)] = ""
    progress_file: Annotated[Text, AfterValidator(_absolute)] = ""
    required_topology: Level = ""
    preferred_topology: Level = ""
    segment: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    segment_topology: Level = ""
    clusters: Labels = Field(default_factory=list)
    key: Label = ""
    dry_run: bool = False

    @property
    def form(self) -> str:
        return next(form for form in _KEYS_OF if getattr(self, form) is not None)

    @property
    def periodic(self) -> bool:
        settings = self.checkpoint_interval, self.max_lost_work, self.save_file
        return self.checkpointable == "periodic" or any(settings)

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if sum(getattr(self, form) is not None for form in _KEYS_OF) != 1:
            raise ValueError("give one of command, manifest and script")
        of_others = {key for keys in _KEYS_OF.values() for key in keys} - set(_KEYS_OF[self.form])
        if stray := sorted(of_others & self.model_fields_set):
            mend = "Leave it out" if self.command else f"Write it in the {self.form}"
            raise ValueError(f"a {self.form} takes no {stray[0]}. {mend}")
        if self.periodic and self.checkpointable is False:
            raise ValueError("a job that saves at intervals is checkpointable. Leave checkpointable out")
        if self.required_topology and self.preferred_topology:
            raise ValueError("a level is either required or preferred. Leave one out")
        if self.segment_topology and not self.segment:
            raise ValueError("a segment_topology needs a segment. Give its size too")
        if self.command and not self.command[0]:
            raise ValueError("the command's first word is empty")
        return self

    def submission(self, user: str, team: str) -> Submission:
        body = self.model_dump(include=set(_KEYS_OF[self.form]), exclude_unset=True)
        return Submission(
            user,
            _BACKEND_OF[self.form],
            body | {self.form: getattr(self, self.form)},
            name=self.name,
            team=team,
            priority=self.priority,
            checkpointable=True if self.periodic or self.checkpointable else self.checkpointable,
            periodic=self.periodic,
            checkpoint_interval=self.checkpoint_interval,
            max_lost_work=self.max_lost_work,
            time_limit=self.time_limit,
            required_topology=self.required_topology,
            preferred_topology=self.preferred_topology,
            segment=self.segment,
            segment_topology=self.segment_topology,
            clusters=tuple(self.clusters),
            key=self.key,
            profile=self.profile,
            max_latency=self.max_latency or 0.0,
            min_throughput=self.min_throughput or 0.0,
        )


class SaveBody(_Body):
    """`time` is the Unix time of the save, and by default the present."""

    job: Annotated[Text, Field(max_length=1000)] = ""
    time: Seconds | None = None


class ProgressBody(SaveBody):
    """`steps` is the job's own count of its work so far, in any unit."""

    steps: Annotated[float, Field(ge=0, le=MOST_STEPS)]


class SaveTokenBody(_Body):
    job: Annotated[Text, Field(max_length=1000)]


class DrainBody(_Body):
    """`node` may be a host list. `cluster` is needed only if two clusters have a node of one name."""

    node: Annotated[str, Field(min_length=1, max_length=1000)]
    cluster: Label = ""
    undo: bool = False


class ReleaseBody(_Body):
    """What a restore has held: jobs and tokens by their ids, renting, and teams' budgets."""

    jobs: list[Label] = Field(default_factory=list)
    all_jobs: bool = False
    tokens: list[Label] = Field(default_factory=list)
    renting: bool = False
    budgets: bool = False


class TokenBody(_Body):
    """`user` is also the Unix account that the holder's commands and sbatch scripts run as."""

    user: Annotated[str, Field(pattern=USER_NAME)]
    admin: bool = False
    read_only: bool = False
    teams: Labels = Field(default_factory=list)
    max_priority: Priority = 0
    expires_in: Seconds | None = None
