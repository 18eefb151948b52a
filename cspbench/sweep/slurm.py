"""Runs a sweep as one Slurm job array, through submitit."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from cspbench.config import Config
from cspbench.errors import RunError, UserError
from cspbench.sweep.job import Job, Runner

try:
    import submitit
    from submitit.core.utils import DelayedSubmission, FailedJobError
except ModuleNotFoundError:
    raise UserError("--slurm needs submitit. Run: pip install submitit") from None

TIME_LIMITS_SURVIVED = 20


class Slurm(Runner):
    seconds_between_polls = 10.0

    def __init__(self, logs: Path, parameters: Mapping[str, object], *, gpu: bool) -> None:
        """`parameters` are sbatch's, by their long names."""
        if not shutil.which("sbatch"):
            raise UserError("--slurm needs sbatch, which is not on this machine's PATH.")
        given = {key.lstrip("-").replace("_", "-"): value for key, value in parameters.items()}
        names_gpus = any(key.startswith(("gres", "gpus")) for key in given)
        defaults = {"time": 240} | ({"gres": "gpu:1"} if gpu and not names_gpus else {})
        # submitit would read a % in the folder's name as a placeholder.
        if "%" in str(logs.absolute()):
            raise UserError(f"Slurm cannot keep logs in {logs}, which has a %. Give another --out.")
        self._executor = submitit.SlurmExecutor(logs, max_num_timeout=TIME_LIMITS_SURVIVED)
        self._executor.update_parameters(
            job_name="cspbench",
            array_parallelism=int(str(given.pop("array-parallelism", 256))),
            additional_parameters={"requeue": True} | defaults | given,
        )
        self._ids: dict[Job, str] = {}

    def submit(self, jobs: Sequence[Job]) -> None:
        try:
            submitted = self._executor.map_array(_Resumable(), [job.config for job in jobs])
        except FailedJobError as error:
            raise UserError(f"Slurm refused the jobs: {str(error).strip()}") from None
        for job, own in zip(jobs, submitted, strict=True):
            self._ids[job], job.where, job.log = own.job_id, own.job_id, own.paths.stderr

    def poll(self, jobs: Sequence[Job]) -> None:
        if not self._ids:
            self.submit(jobs)
        # Not submitit's own state, which needs accounting, and some clusters keep none.
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i %T"]
        listing = subprocess.run(command, capture_output=True, text=True)
        if listing.returncode:  # The controller is busy or restarting.
            return
        states = dict(line.split() for line in listing.stdout.splitlines())
        for job in jobs:
            if state := states.get(self._ids[job]):
                job.state = "running" if state == "RUNNING" else "waiting"
            else:
                job.end()

    def close(self) -> None:
        if ids := [own for job, own in self._ids.items() if job.is_open]:
            subprocess.run(["scancel", *ids], capture_output=True)


class _Resumable:
    def checkpoint(self, config: Config) -> DelayedSubmission:
        """Having this gets a job queued again at its time limit. The run folder has the state."""
        return DelayedSubmission(self, config)

    def __call__(self, config: Config) -> None:
        from cspbench.cli.progress import Display
        from cspbench.protocol import run

        try:
            run(config, Display())
        except (UserError, RunError) as error:
            sys.exit(f"Error: {error}")
