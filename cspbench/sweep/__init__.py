"""Many runs: methods by streams by orders by seeds, on this machine or on a cluster."""

from cspbench.sweep.grid import Grid, plan_jobs
from cspbench.sweep.job import Job, Runner, run_jobs
from cspbench.sweep.local import Local

__all__ = ["Grid", "Job", "Local", "Runner", "plan_jobs", "run_jobs"]
