"""Run a training workload with Covey.

The options are Covey's settings, except for two:
    learner_only: Count only the time of the updates.
    nondeterministic_kernels: Let XLA choose its GPU kernels, which Covey otherwise restricts.
"""

import statistics
import tempfile

import covey
from covey.core.compilation import GPU_OPTIONS
from workloads import parse_runner_arguments, report_measurement


def main():
    workload, options = parse_runner_arguments()
    is_learner_only = options.pop("learner_only", False)
    if options.pop("nondeterministic_kernels", False):
        GPU_OPTIONS.clear()
    settings = workload.settings | options | {"steps": workload.steps, "anneal": False}
    with tempfile.TemporaryDirectory() as output_directory:
        result = covey.train(workload.algorithm, workload.env, out=output_directory, quiet=True, **settings)
    runs = result if isinstance(result, list) else [result]  # one for each seed, with a common start time

    rows_by_run = []  # the metrics from the first update on
    for run in runs:
        rows_by_run.append([row for row in run.metrics if row["updates"]])
    first_update_seconds = max(rows[0]["seconds"] for rows in rows_by_run)
    step_count = sum(rows[-1]["env_steps"] - rows[0]["env_steps"] for rows in rows_by_run)
    if is_learner_only:
        seconds = sum(row["learning_seconds"] for row in rows_by_run[0][1:])
    else:
        seconds = max(rows[-1]["seconds"] for rows in rows_by_run) - first_update_seconds

    mean_return = None
    if runs[0].summary["mean_return"] is not None:
        mean_return = statistics.fmean(run.summary["mean_return"] for run in runs)
    report_measurement(runs[0].summary["started_at"] + first_update_seconds, step_count, seconds, mean_return)


if __name__ == "__main__":
    main()
