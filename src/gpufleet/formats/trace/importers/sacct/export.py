"""The command that exports a site's jobs, and the fields that an export must have."""

from collections.abc import Collection, Sequence

from gpufleet.formats.table import Table
from gpufleet.model.errors import InputError

# sacct escapes nothing, so no two fields of free text stand side by side.
FIELDS = (
    "JobID,User,SubmitLine,Account,Partition,QOS,State,Submit,Eligible,Start,End,Elapsed,AdminComment,"
    "Timelimit,NNodes,NodeList,ReqTRES,AllocTRES,JobName"
)
EXPORT = f"SLURM_TIME_FORMAT=%s sacct -a -X -D -P -S now-30days -o {FIELDS}"

IDS, RESOURCES = ["job_id", "job_id_raw"], ["alloc_tres", "req_tres", "alloc_gres", "req_gres"]
_ITS_OWN = {*RESOURCES, "alloc_cpus", "elapsed_raw", "job_id_raw", "timelimit_raw", "req_mem", "ncpus", "nnodes"}
KNOWN = {*_ITS_OWN, *IDS, "job_name", "submit", "eligible", "start", "end", "elapsed", "time_limit", "node_list"}
KNOWN |= {"state", "account", "exit_code", "partition", "qos", "submit_line", "admin_comment"}


def is_sacct(names: Collection[str]) -> bool:
    return bool({*names} & {*IDS, "submit"} and {*names} & _ITS_OWN)


def first_of(table: Table, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in table.cells), None)


def require_fields(table: Table) -> None:
    needs = {
        "Submit": ["submit", "eligible"],
        "Elapsed": ["elapsed_raw", "elapsed", *(["end"] if "start" in table.cells else [])],
        "AllocTRES": RESOURCES,
    }
    if missing := [field for field, names in needs.items() if not first_of(table, names)]:
        raise InputError(f"{table.path}: this output of sacct lacks {', '.join(missing)}. Export it with: {EXPORT}")
    for name in (*IDS, *RESOURCES, "elapsed"):
        if name in table.cells:
            cells = table.cells[name]
            is_range = cells.str.contains("_[", literal=True)  # of array tasks that never started
            table.refuse(name, cells.str.ends_with("+") & ~is_range, f"sacct cut it short. Export with: {EXPORT}")
